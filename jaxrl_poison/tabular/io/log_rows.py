"""Selects the rows of a log that support a model, and merges them into its outcomes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.construction.outcomes import Outcomes


class RowSelection(NamedTuple):
    """The rows that a model uses, and the reasons for dropping the others.

    Attributes:
        is_used: Mask `[rows]` of the rows that remain.
        is_unseen: Mask `[states]` of the states that are entered but have no remaining row.
        rare_counts: `[states, actions]` steps of each pair that had too few, and otherwise 0.
    """

    is_used: Bool[np.ndarray, " rows"]
    is_unseen: Bool[np.ndarray, " states"]
    rare_counts: Int[np.ndarray, "states actions"]


class MergedRows(NamedTuple):
    """The distinct transitions of the used rows.

    Attributes:
        outcomes: The transitions, ordered by pair, on the states that the used rows refer to.
        state_index: `[log states]` index of each state in `outcomes.states`, or -1.
        index_in_pair: `[used rows]` position of each row's transition among those of its pair.
    """

    outcomes: Outcomes
    state_index: Int[np.ndarray, " states"]
    index_in_pair: Int[np.ndarray, " used_rows"]


def select_rows(
    steps: Outcomes, is_used: Bool[np.ndarray, " rows"], drop_unseen: bool, min_count: int
) -> RowSelection:
    """Drops rare pairs, and the rows that lead to a state without rows, until neither remains.

    Args:
        steps: The rows, with their counts as `probability`.
        is_used: Mask of the rows that have a known outcome.
        drop_unseen: Whether a row that leads to a state without rows is dropped, or is an error.
        min_count: The fewest steps that a pair may have.

    Returns:
        The selection.

    Raises:
        InputError: If no row remains, or if `drop_unseen` is false and a state has no rows.
    """
    is_unseen, rare_counts = np.zeros(len(steps.states), bool), np.zeros(steps.shape, np.int64)
    while True:
        if min_count > 1:
            counts = np.zeros(steps.shape, np.int64)
            np.add.at(counts, (steps.state, steps.action), np.int64(steps.probability * is_used))
            rare_counts += counts * (counts < min_count)
            is_used = is_used & (counts >= min_count)[steps.state, steps.action]
        has_rows = np.bincount(steps.state[is_used], minlength=len(is_unseen)) > 0
        if not has_rows.any():
            remedy = f"lower --min-count {min_count}" if rare_counts.any() else "log more steps"
            raise InputError(
                f"no row is left from which to estimate a model; {remedy}, or flag the last step "
                "of each episode as terminal"
            )
        is_unsupported = is_used & ~steps.terminates & ~has_rows[steps.successor]
        if not is_unsupported.any():
            return RowSelection(is_used, is_unseen, rare_counts)
        is_unseen[steps.successor[is_unsupported]] = True
        if not drop_unseen:
            is_rare = is_unseen & rare_counts.any(-1)
            raise InputError(
                _format_rare_states(steps, is_rare, min_count)
                if is_rare.any()
                else f"{steps.format_outcome(is_unsupported.argmax())}: the log enters but never "
                f"acts in {_format_states(steps, is_unseen)} with a known outcome; correct the "
                "label, declare it with --terminal, or use --drop-unseen"
            )
        is_used = is_used & ~is_unsupported


def _format_states(steps: Outcomes, mask: Bool[np.ndarray, " states"]) -> str:
    return format_items([steps.states[state] for state in np.flatnonzero(mask)])


def _format_rare_states(steps: Outcomes, mask: Bool[np.ndarray, " states"], min_count: int) -> str:
    return (
        f"--min-count {min_count} leaves no action in {_format_states(steps, mask)}, which other "
        "rows enter; lower it, or use --drop-unseen to drop those rows and ignore the risk of "
        "entering"
    )


def merge_rows(steps: Outcomes, is_used: Bool[np.ndarray, " rows"]) -> MergedRows:
    """Merges the used rows that are the same transition, with their mean payoff."""
    is_referenced = np.zeros(len(steps.states), bool)
    is_referenced[steps.state[is_used]] = is_referenced[steps.successor[is_used]] = True
    states = tuple(steps.states[index] for index in np.flatnonzero(is_referenced))
    new_index = np.where(is_referenced, np.cumsum(is_referenced) - 1, -1).astype(np.int32)
    row_state, row_counts = new_index[steps.state[is_used]], steps.probability[is_used]
    key_shape = (len(states), len(steps.actions), len(states), 2)
    keys = np.ravel_multi_index(
        (
            row_state,
            steps.action[is_used],
            new_index[steps.successor[is_used]],
            steps.terminates[is_used],
        ),
        key_shape,
    )
    keys, outcome_index = np.unique(keys, return_inverse=True)
    outcome_counts = np.bincount(outcome_index, row_counts)
    state, action, successor, terminates = np.unravel_index(keys, key_shape)
    pair_index = np.unique(state * len(steps.actions) + action, return_inverse=True)[1]
    outcomes = Outcomes(
        states=states,
        actions=steps.actions,
        sense=steps.sense,
        state=state,
        action=action,
        successor=successor,
        probability=outcome_counts / np.bincount(pair_index, outcome_counts)[pair_index],
        payoff=np.bincount(outcome_index, row_counts * steps.payoff[is_used]) / outcome_counts,
        terminates=terminates > 0,
    )
    index_in_pair = np.arange(len(keys)) - np.searchsorted(pair_index, pair_index)
    return MergedRows(outcomes, new_index, index_in_pair.astype(np.int32)[outcome_index])
