"""Finds where an attack on the transitions can prevent termination, which matters at discount 1."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrl_poison.tabular.surfaces.transition_rows import (
    NEGLIGIBLE_PROBABILITY,
    Move,
    RowArray,
    TransitionRows,
)

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type StateMask = Bool[np.ndarray, " states"]


def find_closed_set(
    rows: TransitionRows,
    max_mass: RowArray,
    is_permitted: Bool[np.ndarray, "rows outcomes"] | bool = True,
) -> tuple[StateMask, Move]:
    """Finds the largest set of states that, under some move, some row of each state never leaves.

    Args:
        rows: The pairs that the agent may take.
        max_mass: `[rows]` probability that the attacker may move.
        is_permitted: Mask of the outcomes that may keep a positive probability.

    Returns:
        The set, and a move under which those rows enter no other state. It ends the episode where
        that is permitted.
    """
    num_states = rows.mdp.num_states
    is_permitted = np.broadcast_to(is_permitted, rows.probability.shape)
    is_inside = np.bincount(rows.state, minlength=num_states + 1) > 0
    while True:
        stays = is_permitted & (rows.probability > 0) & is_inside[rows.successor]
        removed = rows.probability * ~stays
        has_destination = is_permitted[:, 0] if rows.support == "full" else stays.any(-1)
        is_closed = has_destination & (removed.sum(-1) <= max_mass + NEGLIGIBLE_PROBABILITY)
        remaining = np.bincount(rows.state[is_closed], minlength=num_states + 1) > 0
        if (remaining == is_inside).all():
            break
        is_inside = remaining
    if rows.support == "full":
        return is_inside[:-1], Move(removed, np.full(len(removed), num_states))
    ends = is_permitted & (rows.probability > 0) & (rows.successor == num_states)
    return is_inside[:-1], Move(removed * ~ends, (2 * ends + stays).argmax(-1))


def find_ancestors(graph: csr_array, is_target: StateMask) -> StateMask:
    """Returns the mask of the states from which `graph` `[states, states]` reaches a target."""
    from scipy.sparse.csgraph import dijkstra

    if not is_target.any():
        return is_target
    targets = np.flatnonzero(is_target)
    return dijkstra(graph.T, indices=targets, unweighted=True, min_only=True) < np.inf
