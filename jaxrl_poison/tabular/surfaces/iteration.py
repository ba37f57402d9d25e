"""The result and the stopping test of policy iteration over an attacker's choices."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.exact.array_types import StateArray
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel

type Strategy = Int[np.ndarray, " states"] | FixedTransitions

_INITIAL_TOLERANCE = 1e-13


class Evaluation(NamedTuple):
    """The worst case of one policy, in costs.

    Attributes:
        values: Values `[states]`; inf where the cost is unbounded.
        strategy: The attack that attains them.
        residual: The largest error of a finite value in the robust Bellman equation.
        nonterminating: Mask `[states]` of the states from which, at discount 1, an episode may
            never end under `strategy`.
    """

    values: StateArray
    strategy: Strategy
    residual: float
    nonterminating: Bool[np.ndarray, " states"]


class ImprovementTest:
    """Separates the improvements of policy iteration from rounding errors.

    Each comparison has a separate tolerance, so one large value affects no other.
    """

    def __init__(self, model: SparseModel) -> None:
        costs = abs(model.costs[model.available & (model.costs != 0)])
        # A value that should be 0 has an error on the scale of the other values.
        self._min_magnitude = np.quantile(costs, 0.5, method="lower") / 16 if costs.size else 0.0
        self._tolerance = _INITIAL_TOLERANCE
        self._max_values = np.full(model.num_states, -np.inf)

    def find_improvements(
        self,
        values: StateArray,
        advantages: Float[np.ndarray, " rows"],
        magnitudes: Float[np.ndarray, " rows"],
    ) -> Bool[np.ndarray, " rows"]:
        """Tests the candidates of one iteration.

        Args:
            values: The current values `[states]`, which the iteration maximises.
            advantages: By how much each candidate is better than the current choice.
            magnitudes: The magnitude of the terms in each advantage.

        Returns:
            Mask of the candidates to adopt.
        """
        # Rounding can make tied choices alternate, so an iteration without progress is stricter.
        if not (values - self._tolerance * abs(values) > self._max_values).any():
            self._tolerance *= 4
        self._max_values = np.maximum(self._max_values, values)
        return advantages > self._tolerance * (magnitudes + self._min_magnitude)
