"""Splits a list of models, with their targets and options, into groups of one shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.spec import Stack, stack_by_structure
from jaxrl_poison.tabular.certification.arguments import Target, parse_target
from jaxrl_poison.tabular.exact.array_types import Indices
from jaxrl_poison.tabular.exact.precision import check_dense_size
from jaxrl_poison.tabular.mdp import MDP


class ModelGroup(NamedTuple):
    """Models with the same labels, sense and array shapes.

    Attributes:
        indices: Their indices `[models]` in the caller's list.
        models: The stacked models.
        policies: Their validated targets `[models, states]`; 0 in a terminal state.
        total_count: The length of the caller's list.
    """

    indices: Indices
    models: Stack[MDP]
    policies: Int[np.ndarray, "models states"]
    total_count: int

    def select_option(self, option: Any) -> Any:
        """Restricts an argument to this group's models.

        Args:
            option: Any argument, or a tuple of arguments.

        Returns:
            This group's rows of an array `[total_count, states, actions]`, and otherwise `option`.
        """
        if isinstance(option, tuple):
            return tuple(self.select_option(item) for item in option)
        is_per_model = getattr(option, "ndim", 0) == 3 and len(option) == self.total_count
        return np.asarray(option)[self.indices] if is_per_model else option


def match_targets(
    mdps: MDP | Sequence[MDP], targets: Target | Sequence[Target]
) -> tuple[Sequence[MDP], Sequence[Target]]:
    """Broadcasts the first two arguments of `cheapest_attack` against each other.

    Args:
        mdps: One model, or a sequence of models.
        targets: One target for all models, or one for each.

    Returns:
        The models and the targets, as sequences of equal length.

    Raises:
        InputError: If an argument has the wrong type, or the lengths differ.
    """
    models = [mdps] if isinstance(mdps, MDP) else mdps
    if not isinstance(models, Stack):
        items: Sequence[object] = models if isinstance(models, Sequence) and models else [models]
        if invalid := [type(item).__name__ for item in items if not isinstance(item, MDP)]:
            raise InputError(
                f"mdps must be a tabular.MDP or a non-empty list of them, got {invalid[0]}"
            )
    value: Any = targets
    if isinstance(value, Mapping):
        return models, [value] * len(models)
    if isinstance(value, str) or not hasattr(value, "__len__"):
        raise InputError(
            "targets must list an action for each state, or be a dict from state to action, got "
            f"{value!r:.60}"
        )
    first: Any = next(iter(value), None)
    if isinstance(mdps, MDP) or not (isinstance(first, Mapping) or np.ndim(first)):
        return models, [value] * len(models)
    if len(value) != len(models):
        raise InputError(
            f"targets must have one entry for each of the {len(models):,} models, got "
            f"{len(value):,}"
        )
    return models, value


def iter_model_groups(
    models: Sequence[MDP], targets: Sequence[Target], is_batch: bool
) -> Iterator[ModelGroup]:
    """Groups models by shape, and validates their targets.

    Args:
        models: The models.
        targets: One target for each model.
        is_batch: Whether error messages give the index of the model.

    Yields:
        The groups, in the order of their first model.

    Raises:
        InputError: If a model has over 10,000 states, or a target takes an unavailable action.
    """
    for indices, leaves in stack_by_structure(models):
        first = models[int(indices[0])]
        check_dense_size(first.num_states)
        stack = Stack(jax.tree.unflatten(jax.tree.structure(first), leaves))
        policies = _parse_targets(stack, [targets[index] for index in indices])
        available = np.asarray(stack.tree.available)
        nonterminal = available.any(-1)
        is_valid = (available & (policies[..., None] == np.arange(first.num_actions))).any(-1)
        for model, state in np.argwhere(nonterminal & ~is_valid)[:1].tolist():
            with prefix_errors(f"model {indices[model]}" if is_batch else "target"):
                stack[model].get_pair_index(state, policies[model, state])  # Always raises.
        yield ModelGroup(indices, stack, np.where(nonterminal, policies, 0), len(models))


def merge_groups(
    results: Sequence[tuple[Indices, Sequence[np.ndarray]]],
) -> list[np.ndarray | list[np.ndarray]]:
    """Restores the caller's order of the models in the results of several groups.

    Args:
        results: For each group, its `indices` and its fields, each with a leading model axis.

    Returns:
        Each field for all models: an array, or a list if its shape differs between groups.
    """
    if len(results) == 1:
        return list(results[0][1])
    order = np.argsort(np.concatenate([indices for indices, _ in results]))
    merged: list[np.ndarray | list[np.ndarray]] = []
    for arrays in zip(*(fields for _, fields in results), strict=True):
        rows = [row for array in arrays for row in array]
        rows = [rows[index] for index in order]
        merged.append(np.array(rows) if len({array.shape[1:] for array in arrays}) == 1 else rows)
    return merged


def _parse_targets(stack: Stack[MDP], targets: list[Target]) -> Int[np.ndarray, "models states"]:
    shape = stack[0].shape[:1]

    def is_index_array(target: Any) -> bool:
        return getattr(target, "shape", None) == shape and target.dtype.kind in "iu"

    if all(map(is_index_array, targets)):  # Avoids unstacking the models.
        return np.array(targets, int)
    return np.array([parse_target(mdp, target) for mdp, target in zip(stack, targets, strict=True)])
