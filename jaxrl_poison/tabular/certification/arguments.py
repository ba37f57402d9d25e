"""Validates the targets, masks, weights and limits that callers pass, and converts them to arrays.

The argument `available` is the mask `[states, actions]` of available pairs, or `[models, states,
actions]` for a stack of models. Results have its shape.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import POSITIVE, Range, convert_numbers

type Label = str | int
"""A state or an action, by its label or its index."""
type Target = Sequence[Label] | Array | Mapping[Any, Label]
"""An action for each state, or a mapping from some states to actions."""
type PairSelection = ArrayLike | Collection[Label | tuple[Label, Label]] | Mapping[Any, Label]
"""A bool mask, a collection of states and (state, action) pairs, or a mapping of such pairs."""
type Limits = tuple[ArrayLike | None, ArrayLike | None]
type BatchMask = Bool[np.ndarray, "*models states actions"]
type BatchArray = Float[np.ndarray, "*models states actions"]

_NOT_NAN = Range(-np.inf, np.inf, "a number")
_MAX_HORIZON = 1e10
_MAX_VALUE = 1e150  # The l2 norm squares the perturbations.


def make_sparse_model(mdp: MDP) -> SparseModel:
    """Converts a model for the host solvers, if float64 can decide attacks on it.

    Args:
        mdp: The model.

    Returns:
        The converted model.

    Raises:
        InputError: If it has values over 1e150, or a horizon over 1e10 steps.
    """
    model = SparseModel(mdp)
    model.check_value_range(_MAX_VALUE)
    if not model.horizon <= _MAX_HORIZON:
        raise InputError(
            f"attacks are undecided in float64 at discount {float(mdp.discount)!r}, whose horizon "
            f"of {model.horizon:.3g} steps exceeds {_MAX_HORIZON:g}; use a discount of at most "
            "0.999999999"
        )
    return model


def parse_pair_mask(
    name: str, selection: PairSelection | None, mdp: MDP, available: BatchMask
) -> BatchMask:
    """Converts a selection of pairs to a mask.

    Args:
        name: The name of the argument, for error messages.
        selection: A bool mask, a collection of states and (state, action) pairs, a mapping from
            state to action, or None for all pairs.
        mdp: The model whose labels are used.
        available: Mask of available pairs.

    Returns:
        Mask of the available pairs that are selected.

    Raises:
        InputError: If a mask has the wrong shape, or an item is not a state or an available pair.
    """
    if selection is None:
        return available
    items: Any = list(selection.items()) if isinstance(selection, Mapping) else selection
    if np.isscalar(items):
        items = [items]
    if _is_mask(items):
        return available & _broadcast_to_pairs(name, convert_numbers(name, items, bool), available)
    mask = np.zeros(mdp.shape, bool)
    for item in items:
        if np.shape(item) not in ((), (2,)):
            raise InputError(
                f"{name} must be a bool mask, or list states and (state, action) pairs, got an "
                f"item of shape {np.shape(item)}"
            )
        mask[mdp.get_pair_index(*item) if np.ndim(item) else mdp.get_state_index(item)] = True
    return available & mask


def parse_weights(weights: ArrayLike | None, available: BatchMask) -> BatchArray:
    """Converts the weights of the norm to one number for each pair.

    Args:
        weights: A number, an array by state or by pair, or None for 1.
        available: Mask of available pairs.

    Returns:
        Positive weights; 1 for an unavailable pair.

    Raises:
        InputError: If the shape is wrong, or an available pair's weight is not finite and positive.
    """
    numbers = convert_numbers("weights", 1 if weights is None else weights, float)
    table = _broadcast_to_pairs("weights", numbers, available)
    return convert_numbers("weights", np.where(available, table, 1), float, POSITIVE)


def parse_limits(limits: Limits, available: BatchMask) -> tuple[BatchArray, BatchArray]:
    """Converts the limits on the falsified payoffs to one interval for each pair.

    Args:
        limits: (low, high). Each is a number, an array by state or by pair, or None for no limit.
        available: Mask of available pairs.

    Returns:
        The lower and upper limits, which may be infinite.

    Raises:
        InputError: If `limits` is not a pair, a shape is wrong, or an interval is empty.
    """
    if not isinstance(limits, tuple | list) or len(limits) != 2:
        raise InputError(
            f"limits must be a pair (low, high), got {_describe_value(limits)}; use None for a "
            "side without a limit"
        )

    def parse_side(limit: ArrayLike | None, default: float) -> BatchArray:
        numbers = convert_numbers("limits", default if limit is None else limit, float, _NOT_NAN)
        return _broadcast_to_pairs("limits", numbers, available)

    low, high = parse_side(limits[0], -np.inf), parse_side(limits[1], np.inf)
    if (is_empty := (low > high) | (low == np.inf) | (high == -np.inf)).any():
        index = tuple(np.argwhere(is_empty)[0].tolist())
        raise InputError(
            f"limits must satisfy low <= high and admit a finite value, got low={low[index]} and "
            f"high={high[index]} at (state, action)={index[-2:]}"
        )
    return low, high


def parse_target(mdp: MDP, target: Target, name: str = "target") -> Policy:
    """Converts a target to action indices. The caller must check that they are available.

    Args:
        mdp: The model.
        target: An action label or index for each state, or a mapping from state to action. States
            that a mapping omits get their first optimal action.
        name: The name of the argument, for error messages.

    Returns:
        Action indices `[states]`.

    Raises:
        InputError: If `target` has the wrong length or an unknown label.
    """
    if isinstance(target, Mapping):
        model = SparseModel(mdp)
        return mdp.override_actions(
            model.select_greedy_policy(compute_action_gaps(model).gaps), target
        )
    if (shape := np.shape(np.asarray(target))) != mdp.shape[:1]:
        raise InputError(
            f"{name} must have one action for each of the {mdp.num_states} states, got shape "
            f"{shape}; to specify only some states, pass a dict from state to action"
        )
    if np.asarray(target).dtype.kind in "iuf":
        return convert_numbers(name, target, int)
    entries = zip(target, mdp.terminal, strict=True)
    return np.array([0 if terminal else mdp.get_action_index(label) for label, terminal in entries])


def _broadcast_to_pairs(
    name: str, value: np.ndarray, available: BatchMask
) -> Shaped[np.ndarray, "*models states actions"]:
    """Broadcasts a scalar, or an array by state or by pair, to the shape of `available`."""
    shape = available.shape[-2:]
    if np.shape(value) not in ((), shape[:1], shape, available.shape):
        raise InputError(f"{name} must have shape {shape[:1]} or {shape}, got {np.shape(value)}")
    return np.broadcast_to(value[:, None] if np.ndim(value) == 1 else value, available.shape)


def _is_mask(value: object) -> bool:
    if hasattr(value, "dtype"):
        return bool(value.dtype == bool)
    if isinstance(value, list | tuple):
        return any(map(_is_mask, value))
    return isinstance(value, bool)


def _describe_value(value: object) -> str:
    return f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
