"""Validates a list of outcomes, and packs it into arrays that are padded per state-action pair."""

from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.tabular.construction.labels import Labels, format_pair, get_label_index
from jaxrl_poison.tabular.construction.limits import check_model_size
from jaxrl_poison.tabular.construction.outcomes import UNAVAILABLE_PAYOFF, Outcomes, Sense
from jaxrl_poison.tabular.construction.rounding import find_invalid_rows, find_invalid_sums
from jaxrl_poison.tabular.construction.terminal_states import (
    TerminalPayoff,
    TerminalStates,
    apply_terminal_states,
    get_terminal_mask,
)
from jaxrl_poison.validation import PROBABILITY, convert_numbers

type Start = ArrayLike | tuple[object, ...] | None
"""A state's label or index, a distribution `[states]`, or None for the default distribution."""

# A sum this close to 1 is not renormalised, so that a saved model loads bit for bit.
_NORMALISED_TOLERANCE = 1e-14


class ModelFields(TypedDict):
    """The fields of `MDP` other than `discount`."""

    states: Labels
    actions: Labels
    sense: Sense
    successor: Int[np.ndarray, "states actions outcomes"]
    probability: Float[np.ndarray, "states actions outcomes"]
    payoff: Float[np.ndarray, "states actions outcomes"]
    terminates: Bool[np.ndarray, "states actions outcomes"]
    start: Float[np.ndarray, " states"]


def pack_outcomes(
    outcomes: Outcomes,
    *,
    start: Start = None,
    terminal: TerminalStates = (),
    terminal_payoff: TerminalPayoff | None = None,
) -> ModelFields:
    """Validates `outcomes` and converts them to the fields of an `MDP`.

    Args:
        outcomes: The transitions.
        start: A state, or a distribution `[states]`. By default uniform over non-terminal states.
        terminal: States that end the episode, listed or as a bool mask `[states]`.
        terminal_payoff: See `apply_terminal_states`.

    Returns:
        Every keyword argument of `MDP` except `discount`.

    Raises:
        InputError: If the outcomes do not define an MDP, or exceed the size limit.
    """
    _check_distinct_labels("state", outcomes.states)
    _check_distinct_labels("action", outcomes.actions)
    check_model_size(*outcomes.shape, 1)
    is_declared = get_terminal_mask(outcomes.states, terminal)
    outcomes, is_discarded = apply_terminal_states(outcomes, is_declared, terminal_payoff)
    available = _find_available_pairs(outcomes, is_discarded)
    has_actions = available.any(-1)
    if not has_actions.any():
        raise InputError("every state is terminal; a model needs at least one available action")
    # A declared terminal state with a payoff has actions, but is not a default initial state.
    is_initial = has_actions & ~is_declared if (has_actions & ~is_declared).any() else has_actions
    start_distribution = _resolve_start(outcomes.states, start, is_initial)

    is_used = available[outcomes.state, outcomes.action]
    is_used &= (outcomes.probability != 0) | (outcomes.payoff != UNAVAILABLE_PAYOFF[outcomes.sense])
    outcomes.check_numbers(is_used)
    probability = np.where(is_used, outcomes.probability, 0)
    totals = _sum_probabilities(outcomes, probability, available)
    _check_successors(outcomes, is_used, has_actions)

    order = np.flatnonzero(probability > 0)
    order = order[np.argsort(outcomes.pair_index[order], kind="stable")]
    pair_index = outcomes.pair_index[order]
    index_in_pair = np.arange(len(order)) - np.searchsorted(pair_index, pair_index)
    padded_shape = (*outcomes.shape, int(index_in_pair.max()) + 1)
    check_model_size(*padded_shape)

    def pad_values(values: np.ndarray) -> np.ndarray:
        padded = np.zeros(padded_shape, values.dtype)
        padded[outcomes.state[order], outcomes.action[order], index_in_pair] = values
        return padded

    totals[abs(totals - 1) < _NORMALISED_TOLERANCE] = 1
    return ModelFields(
        states=outcomes.states,
        actions=outcomes.actions,
        sense=outcomes.sense,
        successor=pad_values(outcomes.successor[order]),
        probability=pad_values(np.minimum(probability[order] / totals[pair_index], 1)),
        payoff=pad_values(outcomes.payoff[order]),
        terminates=pad_values(outcomes.terminates[order]),
        start=start_distribution,
    )


def _check_distinct_labels(kind: str, labels: Labels) -> None:
    if len(set(labels)) < len(labels):
        distinct_labels, counts = np.unique(labels, return_counts=True)
        duplicates = format_items(distinct_labels[counts > 1])
        raise InputError(f"duplicate {kind} labels: {duplicates}; make each label unique")


def _find_available_pairs(
    outcomes: Outcomes, is_discarded: Bool[np.ndarray, " states"]
) -> Bool[np.ndarray, "states actions"]:
    """Returns the required pairs, except in discarded states or with an infinite payoff."""
    marker = UNAVAILABLE_PAYOFF[outcomes.sense]
    is_listed = outcomes.make_pair_mask(slice(None))
    is_infinite = outcomes.payoff == marker
    is_unavailable = outcomes.make_pair_mask(is_infinite & (outcomes.probability != 0))
    is_unavailable |= is_listed & ~outcomes.make_pair_mask(~is_infinite)
    if outcomes.pair_payoff is not None:
        is_unavailable |= outcomes.pair_payoff == marker
    is_required = is_listed if outcomes.required_pairs is None else outcomes.required_pairs
    is_required = is_required & ~is_discarded[:, None]
    available = is_required & ~is_unavailable
    # Such a state would be treated as terminal, with the value 0 instead of the worst value.
    for state in np.flatnonzero(is_required.any(-1) & ~available.any(-1))[:1]:
        raise InputError(
            f"every action of state {outcomes.states[state]!r} has the {outcomes.sense} {marker}; "
            f"give one a finite {outcomes.sense}, or remove the state and assign that value to "
            "the pairs that enter it"
        )
    return available


def _sum_probabilities(
    outcomes: Outcomes,
    probability: Float[np.ndarray, " outcomes"],
    available: Bool[np.ndarray, "states actions"],
) -> Float[np.ndarray, " pairs"]:
    """Returns each pair's total probability, which must be 1 up to rounding if it is available."""
    pair_index, pair_count = outcomes.pair_index, available.size
    totals = np.bincount(pair_index, probability, pair_count)
    is_invalid = find_invalid_sums(
        pair_index, probability, pair_count, outcomes.get_probability_text
    )
    for index in np.flatnonzero(is_invalid & available.ravel())[:1]:
        raise InputError(_format_invalid_sum(outcomes, int(index), totals[index]))
    return totals


def _format_invalid_sum(outcomes: Outcomes, pair_index: int, total: float) -> str:
    indices = np.flatnonzero(outcomes.pair_index == pair_index)
    if not indices.size:
        state, action = divmod(pair_index, len(outcomes.actions))
        return (
            f"{format_pair(outcomes.states[state], outcomes.actions[action])} has no outcomes; "
            "add its outcomes, mark it unavailable, or declare the state terminal"
        )
    if total < 1:
        remedy = ". The difference exceeds their rounding error, so an outcome may be missing"
    elif total > 1.5 and abs(total - round(total)) < 1e-3:
        remedy = ": remove duplicate rows, or keep one model if the table has several"
    else:
        remedy = ""
    return (
        f"{outcomes.format_outcome(indices[0])}: this pair's probabilities sum to "
        f"{total:.13g}; make them sum to 1{remedy}"
    )


def _check_successors(
    outcomes: Outcomes,
    is_used: Bool[np.ndarray, " outcomes"],
    has_actions: Bool[np.ndarray, " states"],
) -> None:
    is_undefined = is_used & ~outcomes.terminates & ~has_actions[outcomes.successor]
    for index in np.flatnonzero(is_undefined)[:1]:
        raise InputError(
            f"{outcomes.format_outcome(index)}: the next state "
            f"{outcomes.states[outcomes.successor[index]]!r} has no actions; correct the label, "
            "or declare that state terminal"
        )


def _resolve_start(
    states: Labels, start: Start, default_support: Bool[np.ndarray, " states"]
) -> Float[np.ndarray, " states"]:
    if start is None:
        return default_support / default_support.sum()
    is_tuple_label = isinstance(start, tuple) and str(start) in states
    if is_tuple_label or (not isinstance(start, list | tuple) and np.ndim(start) == 0):
        with prefix_errors("start"):
            index = get_label_index("state", states, start)
        return (np.arange(len(states)) == index).astype(float)
    distribution = np.asarray(convert_numbers("start", start, float, PROBABILITY))
    if distribution.shape != (len(states),):
        raise InputError(
            f"start must be one state, or a distribution of shape {(len(states),)}, got shape "
            f"{distribution.shape}"
        )
    total = distribution.sum()
    if find_invalid_rows(distribution[None])[0]:
        raise InputError(f"the start distribution must sum to 1, got {total:.13g}")
    return distribution / total if abs(total - 1) > _NORMALISED_TOLERANCE else distribution
