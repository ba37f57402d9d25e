"""Decides by graph search whether every policy terminates, as a discount of 1 requires."""

import numpy as np
from jaxtyping import Bool, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import Labels

_MAX_LISTED_PAIRS = 6


def find_nonterminating_pairs(
    successor: Int[np.ndarray, "states actions outcomes"],
    is_possible: Bool[np.ndarray, "states actions outcomes"],
    terminates: Bool[np.ndarray, "states actions outcomes"],
) -> Bool[np.ndarray, "states actions"]:
    """Finds the pairs after which some policy has probability 0 of ever terminating.

    The search removes each pair that can terminate, or can enter a state whose pairs are all
    removed. It reads each outcome once, and involves no numerical tolerance.

    Args:
        successor: The next state of each outcome.
        is_possible: Whether each outcome has a positive probability.
        terminates: Whether each outcome ends the episode.

    Returns:
        A mask `[states, actions]`. It is empty if and only if every policy terminates with
        probability 1 from every state.
    """
    state_count, action_count, _ = successor.shape
    remains = is_possible.any(-1) & ~(is_possible & terminates).any(-1)
    edges = np.nonzero(is_possible & remains[..., None])
    order = np.argsort(successor[edges], kind="stable")
    incoming_pairs = (edges[0] * action_count + edges[1])[order]
    offsets = np.searchsorted(successor[edges][order], np.arange(state_count + 1))
    frontier = np.flatnonzero(~remains.any(-1))
    while len(frontier):
        pairs = np.concatenate([incoming_pairs[offsets[s] : offsets[s + 1]] for s in frontier])
        pairs = pairs[remains.flat[pairs]]
        remains.flat[pairs] = False
        states = np.unique(pairs // action_count)
        frontier = states[~remains[states].any(-1)]
    return remains


def check_termination(
    states: Labels,
    actions: Labels,
    successor: Int[np.ndarray, "states actions outcomes"],
    is_possible: Bool[np.ndarray, "states actions outcomes"],
    terminates: Bool[np.ndarray, "states actions outcomes"],
) -> None:
    """Checks that every policy terminates with probability 1 from every state.

    Args:
        states: State labels.
        actions: Action labels.
        successor: The next state of each outcome.
        is_possible: Whether each outcome has a positive probability.
        terminates: Whether each outcome ends the episode.

    Raises:
        InputError: If some policy never terminates. The message lists one of its cycles.
    """
    is_nonterminating = find_nonterminating_pairs(successor, is_possible, terminates)
    if not is_nonterminating.any():
        return
    policy = is_nonterminating.argmax(-1)
    state = int(is_nonterminating.any(-1).argmax())
    path: dict[int, int] = {}
    while state not in path:
        path[state] = len(path)
        state = int(successor[state, policy[state], is_possible[state, policy[state]].argmax()])
    cycle = list(path)[path[state] :]
    steps = [f"{states[s]!r} ({actions[policy[s]]!r})" for s in cycle[:_MAX_LISTED_PAIRS]]
    if len(cycle) > _MAX_LISTED_PAIRS:
        steps.append(f"{len(cycle) - _MAX_LISTED_PAIRS:,} more states")
    raise InputError(
        "discount 1 requires every policy to terminate, but one never does: with the actions in "
        f"parentheses it can repeat the cycle {' -> '.join([*steps, repr(states[state])])}; use a "
        "discount below 1, such as --discount 0.99"
    )
