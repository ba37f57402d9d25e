"""Shapes of the NumPy arrays that describe one model on the host. A pair is a (state, action)."""

import numpy as np
from jaxtyping import Bool, Float, Int

type StateArray = Float[np.ndarray, " states"]
type StateMask = Bool[np.ndarray, " states"]
type PairArray = Float[np.ndarray, "states actions"]
type PairMask = Bool[np.ndarray, "states actions"]
type Policy = Int[np.ndarray, " states"]
"""The index of one action for each state."""
type Indices = Int[np.ndarray, " count"]
"""Indices of states or models, or of pairs in a flattened `[states, actions]` array."""
