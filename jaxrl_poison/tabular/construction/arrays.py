"""Converts dense or sparse transition arrays to a list of outcomes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeIs

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import Labels, make_default_labels, normalise_label
from jaxrl_poison.tabular.construction.limits import check_model_size
from jaxrl_poison.tabular.construction.outcomes import UNAVAILABLE_PAYOFF, Outcomes, Sense
from jaxrl_poison.validation import convert_numbers

if TYPE_CHECKING:
    from scipy.sparse import sparray

Layout = Literal["sas", "ass"]

type Transitions = ArrayLike | Sequence[sparray]
"""A dense array of transition probabilities, or one SciPy sparse matrix per action."""

# The numbers of states and actions; the (state, action, successor) indices; the probabilities.
type _Entries = tuple[tuple[int, int], tuple[np.ndarray, ...], Float[np.ndarray, " entries"]]


def convert_arrays(
    p: Transitions,
    *,
    cost: ArrayLike | None = None,
    reward: ArrayLike | None = None,
    layout: Layout,
    available: ArrayLike | None = None,
    states: Sequence[object] | None = None,
    actions: Sequence[object] | None = None,
) -> Outcomes:
    """Converts the arguments of `MDP.from_arrays`, which documents them, to a list of outcomes."""
    if (cost is None) == (reward is None):
        raise InputError(f"pass either cost or reward, got {'neither' if cost is None else 'both'}")
    if not isinstance(layout, str) or layout not in ("sas", "ass"):
        raise InputError(
            "layout must be 'sas' (state, action, next state) or 'ass' (action, state, next "
            f"state), got {layout!r}"
        )
    sense: Sense = "cost" if reward is None else "reward"
    shape, indices, probability = (
        _list_sparse_entries(p, layout) if _is_sparse(p) else _list_dense_entries(p, layout)
    )
    required_pairs = (
        np.ones(shape, bool) if available is None else convert_numbers("available", available, bool)
    )
    if np.shape(required_pairs) != shape:
        raise InputError(f"available must have shape {shape}, got {np.shape(required_pairs)}")
    is_available = required_pairs[indices[:2]]
    state, action, successor = (index[is_available] for index in indices)
    payoff = _convert_payoff(sense, cost if reward is None else reward, shape, layout)
    return Outcomes(
        states=_convert_labels("states", states, shape[0]),
        actions=_convert_labels("actions", actions, shape[1]),
        sense=sense,
        state=state,
        action=action,
        successor=successor,
        probability=probability[is_available],
        payoff=payoff[(state, action, successor)[: payoff.ndim]],
        terminates=np.zeros(len(state), bool),
        required_pairs=required_pairs,
        pair_payoff=_compute_pair_payoff(sense, payoff, required_pairs),
    )


def _is_sparse(p: Transitions) -> TypeIs[Sequence[sparray]]:
    return isinstance(p, Sequence) and len(p) > 0 and all(hasattr(item, "tocoo") for item in p)


def _list_sparse_entries(p: Sequence[sparray], layout: Layout) -> _Entries:
    num_states, num_actions = p[0].shape[0], len(p)
    shapes = {matrix.shape for matrix in p}
    if layout != "ass" or shapes != {(num_states, num_states)}:
        raise InputError(
            "sparse p must be one square matrix for each action, with layout 'ass', got shapes "
            f"{sorted(shapes)} and layout {layout!r}"
        )
    check_model_size(num_states, num_actions, 1)
    matrices = [matrix.tocoo() for matrix in p]
    state, successor, probability = (
        np.concatenate([getattr(matrix, name) for matrix in matrices])
        for name in ("row", "col", "data")
    )
    action = np.repeat(np.arange(num_actions), [matrix.nnz for matrix in matrices])
    probability = convert_numbers("p", probability, float)
    return (num_states, num_actions), (state, action, successor), probability


def _list_dense_entries(p: Transitions, layout: Layout) -> _Entries:
    array = np.asarray(convert_numbers("p", p, float))
    p_sas = array.swapaxes(0, 1) if layout == "ass" and array.ndim == 3 else array
    if p_sas.ndim != 3 or p_sas.shape[0] != p_sas.shape[2] or not p_sas.size:
        axes = "(states, actions, states)" if layout == "sas" else "(actions, states, states)"
        raise InputError(f"with layout {layout!r}, p must have shape {axes}, got {array.shape}")
    num_states, num_actions = p_sas.shape[:2]
    # The mean outcome count is a lower bound on the padded count, and needs no index arrays.
    mean_outcome_count = int(np.count_nonzero(p_sas)) // (num_states * num_actions)
    check_model_size(num_states, num_actions, max(1, mean_outcome_count))
    indices = np.nonzero(p_sas)
    return (num_states, num_actions), indices, p_sas[indices]


def _convert_payoff(
    sense: Sense, value: ArrayLike | None, shape: tuple[int, int], layout: Layout
) -> Float[np.ndarray, "states ..."]:
    """Returns the payoffs as `[states]`, `[states, actions]` or `[states, actions, states]`."""
    payoff = np.asarray(convert_numbers(sense, value, float))
    p_shape = (*shape, shape[0]) if layout == "sas" else (shape[1], shape[0], shape[0])
    if payoff.shape not in (shape[:1], shape, p_shape):
        raise InputError(
            f"{sense} must have shape {shape[:1]} by state, {shape} by state and action, "
            f"or {p_shape} like p, got {payoff.shape}"
        )
    return payoff.swapaxes(0, 1) if payoff.ndim == 3 and layout == "ass" else payoff


def _compute_pair_payoff(
    sense: Sense,
    payoff: Float[np.ndarray, "states ..."],
    required_pairs: Bool[np.ndarray, "states actions"],
) -> Float[np.ndarray, "states actions"]:
    """Returns the part of `payoff` that applies to a pair even if its row of `p` is zero."""
    if payoff.ndim == 1:
        return np.broadcast_to(payoff[:, None], required_pairs.shape)
    if payoff.ndim == 2:
        return np.where(required_pairs, payoff, 0)
    marker = UNAVAILABLE_PAYOFF[sense]
    return np.where(required_pairs & (payoff == marker).all(-1), marker, 0)


def _convert_labels(name: str, labels: Sequence[object] | None, label_count: int) -> Labels:
    if labels is None:
        return make_default_labels(label_count)
    is_scalar = not hasattr(labels, "__len__") or getattr(labels, "ndim", 1) == 0
    if is_scalar or isinstance(labels, set | frozenset):  # A set has no defined order.
        raise InputError(
            f"{name} must be a list of {label_count} labels, got {type(labels).__name__}"
        )
    if len(labels) != label_count:
        raise InputError(f"{name} must have {label_count} labels, got {len(labels)}")
    return tuple(map(normalise_label, labels))
