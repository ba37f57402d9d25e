"""Applies the arguments `terminal` and `terminal_payoff` to a list of outcomes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Int

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.tabular.construction.label_lists import LabelParser, StateList
from jaxrl_poison.tabular.construction.labels import LabelOrIndex, Labels, get_label_index
from jaxrl_poison.tabular.construction.outcomes import Outcomes

TerminalPayoff = Literal["once", "drop"]

type TerminalStates = LabelOrIndex | Iterable[LabelOrIndex] | StateList | None
"""One state, a collection of states, or a bool mask `[states]`."""


def list_terminal_states(states: Labels, terminal: TerminalStates) -> list[LabelOrIndex]:
    """Expands a `terminal` argument to a list.

    Args:
        states: The model's state labels.
        terminal: One state, a collection of states, or a bool mask `[states]`.

    Returns:
        The labels and indices in `terminal`, which are not yet checked against `states`.

    Raises:
        InputError: If `terminal` is a dict, a mask of the wrong shape, or a mask of integers.
    """
    if isinstance(terminal, StateList):
        parser = LabelParser(states)
        return [*parser.split_items(terminal.text, parser.is_state)]
    if terminal is None:
        return []
    if isinstance(terminal, Mapping):
        raise InputError("terminal takes states or a bool mask, got a dict; pass its keys")
    is_scalar = isinstance(terminal, str | bytes) or getattr(terminal, "ndim", 1) == 0
    items: list[Any] = (
        [*terminal] if isinstance(terminal, Iterable) and not is_scalar else [terminal]
    )
    is_boolean = [np.ndim(item) == 0 and np.asarray(item).dtype == bool for item in items]
    if any(is_boolean):
        shape = np.asarray(terminal, object).shape
        if not all(is_boolean) or shape != (len(states),):
            raise InputError(
                f"terminal takes states, or a bool mask of shape {(len(states),)}, got bool "
                f"values of shape {shape}"
            )
        return [states[index] for index in np.flatnonzero(items)]
    has_mask_length = len(items) == len(states) > 1
    if has_mask_length and all(np.ndim(item) == 0 and item in (0, 1) for item in items):
        raise InputError(
            "terminal has a 0 or 1 for each state, which would be read as indices; convert the "
            "mask to bool"
        )
    return items


def get_terminal_mask(states: Labels, terminal: TerminalStates) -> Bool[np.ndarray, " states"]:
    """Converts a `terminal` argument to a mask.

    Args:
        states: The model's state labels.
        terminal: One state, a collection of states, or a bool mask `[states]`.

    Returns:
        Whether `terminal` includes each state.

    Raises:
        InputError: If `terminal` is malformed, or names an unknown state.
    """
    if (
        isinstance(terminal, np.ndarray)
        and terminal.dtype == bool
        and terminal.shape == (len(states),)
    ):
        return terminal
    mask = np.zeros(len(states), bool)
    terminal_states = list_terminal_states(states, terminal)
    with prefix_errors("terminal"):
        mask[[get_label_index("state", states, state) for state in terminal_states]] = True
    return mask


def apply_terminal_states(
    outcomes: Outcomes,
    is_declared: Bool[np.ndarray, " states"],
    terminal_payoff: TerminalPayoff | None,
) -> tuple[Outcomes, Bool[np.ndarray, " states"]]:
    """Makes the episode end in the states that are declared terminal.

    Args:
        outcomes: The transitions of a model or a log.
        is_declared: Mask of the terminal states.
        terminal_payoff: How to treat a declared state's non-zero payoffs. "once" keeps the state's
            actions, each of which ends the episode. "drop" discards them.

    Returns:
        The updated outcomes, and a mask of the states whose outcomes are to be discarded.

    Raises:
        InputError: If a non-zero payoff would be discarded and `terminal_payoff` is None, or if
            `terminal_payoff` is set and no state is declared.
    """
    if terminal_payoff not in (None, "once", "drop"):
        raise InputError(f"terminal_payoff must be 'once' or 'drop', got {terminal_payoff!r}")
    if not is_declared.any():
        if terminal_payoff:
            raise InputError(
                f"terminal_payoff={terminal_payoff!r} (--terminal-payoff) has no terminal state "
                "to apply to; declare one with terminal= (--terminal), or remove it"
            )
        return outcomes, is_declared
    has_payoff = np.zeros_like(is_declared)
    if terminal_payoff != "drop":
        outcomes = _add_missing_self_loops(outcomes, is_declared)
        payoff_indices = _find_terminal_payoffs(outcomes, is_declared)
        if terminal_payoff is None and payoff_indices.size:
            raise InputError(_format_dropped_payoffs(outcomes, payoff_indices))
        has_payoff[outcomes.state[payoff_indices]] = True
    is_discarded, is_final = is_declared & ~has_payoff, has_payoff[outcomes.state]
    successor = np.where(is_final, outcomes.state, outcomes.successor)
    terminates = (outcomes.terminates & ~has_payoff[successor]) | is_discarded[successor] | is_final
    return replace(outcomes, successor=successor, terminates=terminates), is_discarded


def _find_terminal_payoffs(
    outcomes: Outcomes, is_declared: Bool[np.ndarray, " states"]
) -> Int[np.ndarray, " matches"]:
    """Returns the indices of the possible outcomes of declared states with a non-zero payoff."""
    is_possible = is_declared[outcomes.state] & (outcomes.probability != 0)
    # If the state also has a finite payoff, an infinite one only marks an unavailable action.
    has_finite_payoff = np.zeros_like(is_declared)
    has_finite_payoff[outcomes.state[is_possible & np.isfinite(outcomes.payoff)]] = True
    is_marker = np.isinf(outcomes.payoff) & has_finite_payoff[outcomes.state]
    # The comparison excludes NaN, which is a placeholder.
    return np.flatnonzero(is_possible & ~is_marker & (abs(outcomes.payoff) > 0))


def _add_missing_self_loops(
    outcomes: Outcomes, is_declared: Bool[np.ndarray, " states"]
) -> Outcomes:
    """Adds an outcome to each pair of a declared state that has a payoff but a zero row in `p`."""
    pair_payoff, required_pairs = outcomes.pair_payoff, outcomes.required_pairs
    if pair_payoff is None or required_pairs is None:
        return outcomes
    is_listed = outcomes.make_pair_mask(outcomes.probability != 0)
    has_payoff = is_declared & (abs(pair_payoff) > 0).any(-1)
    is_candidate = required_pairs | ~required_pairs.any(-1, keepdims=True)
    is_missing = has_payoff[:, None] & is_candidate & ~is_listed
    state, action = np.nonzero(is_missing)
    return replace(
        outcomes,
        state=np.append(outcomes.state, state),
        action=np.append(outcomes.action, action),
        successor=np.append(outcomes.successor, state),
        probability=np.append(outcomes.probability, np.ones(len(state))),
        payoff=np.append(outcomes.payoff, pair_payoff[state, action]),
        terminates=np.append(outcomes.terminates, np.ones(len(state), bool)),
        required_pairs=required_pairs | is_missing,
    )


def _format_dropped_payoffs(outcomes: Outcomes, indices: Int[np.ndarray, " matches"]) -> str:
    first_indices = indices[np.unique(outcomes.state[indices], return_index=True)[1]]
    payoffs = [
        f"{outcomes.states[outcomes.state[index]]}: {outcomes.payoff[index]:g}"
        for index in first_indices
    ]
    return (
        f"the terminal states have {outcomes.sense}s that would be dropped "
        f"({format_items(payoffs)}); pass --terminal-payoff once (terminal_payoff='once') to count "
        "them once and then end the episode, or --terminal-payoff drop to discard them"
    )
