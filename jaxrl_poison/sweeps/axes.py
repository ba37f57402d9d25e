"""Validates the values of one swept field, and stacks those that can share a compiled program."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.spec import Spec, Stack, is_static_value, stack_by_structure
from jaxrl_poison.validation import SEED, convert_numbers

type FieldValues = Sequence[PyTree] | np.ndarray
type _ValueClass = tuple[Int[np.ndarray, " members"], list[np.ndarray]]
"""The indices of the values that share a compiled program, and their stacked leaves."""

_NUMBER_TYPES = (int, float, np.number, np.bool_)


@dataclass
class SweepAxis:
    """The values of one swept field, partitioned into classes that share a compiled program.

    Values are in one class if they have the same pytree structure, shapes and static fields.

    Attributes:
        path: Dotted path of the field in the trial, or `"seed"`.
        values: The validated values.
        labels: Coordinates, or None if the values are neither scalars nor named.
        class_indices: For each value, the index of its class in `stacked_leaves`.
        stack_rows: For each value, its row in the stacked leaves of its class.
        stacked_leaves: For each class, its pytree leaves with a leading axis over its values.
            Empty for a static value.
        has_explicit_labels: Whether `labels` came from strings or mapping keys, and so cannot be
            derived from `values`.
    """

    path: str
    values: FieldValues
    labels: Shaped[np.ndarray, " values"] | None
    class_indices: Int[np.ndarray, " values"]
    stack_rows: Int[np.ndarray, " values"]
    stacked_leaves: list[list[np.ndarray]]
    has_explicit_labels: bool

    def get_representatives(self) -> FieldValues:
        """Returns values that cover every class. The others differ only in array leaves."""
        if not isinstance(self.values, list):
            return self.values
        _, first_indices = np.unique(self.class_indices, return_index=True)
        return [self.values[index] for index in first_indices]


def make_axis(trial: Spec, path: str, raw_values: object) -> SweepAxis:
    """Validates and stacks the values of one grid entry.

    Args:
        trial: The spec that has the field.
        path: Dotted path of the field, or `"seed"`.
        raw_values: A sequence, an array, a `Stack`, or a mapping from labels to values.

    Returns:
        The axis.

    Raises:
        InputError: If the field does not exist, or a value or label is invalid.
    """
    with prefix_errors(f"cannot sweep {path!r}"):
        values = _convert_to_sequence(raw_values)
        labels = None
        if isinstance(raw_values, Mapping):
            labels = convert_labels(list(raw_values))
        elif not isinstance(values, Stack) and all(isinstance(value, str) for value in values):
            labels = convert_labels(values)  # `convert_field` may replace the names by objects.
        if path == "seed":
            values, is_static = convert_numbers(path, values, np.int64, SEED), False
        else:
            owner, name = resolve_path(trial, path)
            is_static = owner.field_metadata[name]["static"]
            values = _convert_values(owner, name, values, is_static)

    classes = _partition_values(values, is_static)
    class_indices, stack_rows = np.empty((2, len(values)), int)
    for class_index, (members, _) in enumerate(classes):
        class_indices[members], stack_rows[members] = class_index, np.arange(len(members))
    return SweepAxis(
        path=path,
        values=values,
        labels=_get_scalar_labels(values) if labels is None else labels,
        class_indices=class_indices,
        stack_rows=stack_rows,
        stacked_leaves=[leaves for _, leaves in classes],
        has_explicit_labels=labels is not None,
    )


def select_raw_values(raw_values: object, indices: Int[np.ndarray, " values"]) -> object:
    """Returns some of the values of a grid entry, in a container of the same kind."""
    if isinstance(raw_values, Mapping):
        items = list(raw_values.items())
        return dict(items[index] for index in indices)
    values = _convert_to_sequence(raw_values)
    if isinstance(values, np.ndarray | Stack):
        return values[indices]
    return [values[index] for index in indices]


def resolve_path(trial: Spec, path: str) -> tuple[Spec, str]:
    """Finds the field at a dotted path.

    Args:
        trial: The root of the path.
        path: Field names joined by dots, such as `"attack.budget"`.

    Returns:
        The spec that has the field, and the field's name.

    Raises:
        InputError: If a name in `path` is not a field.
    """
    value: Any = trial
    for name in path.split("."):
        owner = value
        field_names = list(owner.field_metadata) if isinstance(owner, Spec) else []
        if name not in field_names:
            choices = difflib.get_close_matches(name, field_names) or field_names
            remedy = f"use one of {format_items(choices, 20)}" if choices else "set it in the trial"
            raise InputError(f"{type(owner).__name__} has no field {name!r}; {remedy}")
        value = getattr(owner, name)
    return owner, name


def replace_paths[SpecT: Spec](spec: SpecT, changes: Mapping[str, object]) -> SpecT:
    """Replaces nested fields, with one `replace` per spec so that they are validated together.

    Args:
        spec: The root of the paths.
        changes: New values by dotted path.

    Returns:
        A validated copy of `spec`.

    Raises:
        InputError: If a path does not exist, or the result is invalid.
    """
    direct_changes: dict[str, object] = {}
    nested_changes: dict[str, dict[str, object]] = {}
    for path, value in changes.items():
        name, _, subpath = path.partition(".")
        resolve_path(spec, name)
        if subpath:
            nested_changes.setdefault(name, {})[subpath] = value
        else:
            direct_changes[name] = value
    for name, child_changes in nested_changes.items():
        child = spec.get_part(name, direct_changes)
        if not isinstance(child, Spec):
            raise InputError(
                f"cannot sweep the fields of {name!r}, which is {child!r:.60}; set it to a Spec"
            )
        direct_changes[name] = replace_paths(child, child_changes)
    return spec.replace(**direct_changes)


def convert_labels(labels: FieldValues) -> Shaped[np.ndarray, " labels"]:
    """Converts labels to coordinates that netCDF can store.

    Args:
        labels: Hashable values.

    Returns:
        A numeric array if all labels are numbers, and otherwise an array of their `str`.

    Raises:
        InputError: If a label contains NUL or invalid Unicode, or two labels have the same text.
    """
    is_numeric = all(isinstance(label, _NUMBER_TYPES) for label in labels)
    if is_numeric and (numbers := np.array(labels)).dtype.kind in "biuf":
        return numbers
    texts = [str(label) for label in labels]
    if invalid := [text for text in texts if re.search("[\0\ud800-\udfff]", text)]:
        raise InputError(f"labels must be valid Unicode without NUL, got {format_items(invalid)}")
    if len(set(texts)) < len(set(labels)):
        raise InputError(f"labels must differ as text, got {format_items(texts)}; rename one")
    return np.array(texts)


def list_leaf_paths(tree: PyTree) -> list[str]:
    """Returns the dotted path of each leaf of `tree`, in flattening order."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def _convert_to_sequence(raw_values: object) -> FieldValues:
    values = raw_values
    if isinstance(raw_values, Mapping):
        values = list(raw_values.values())
    elif hasattr(raw_values, "__array__"):
        array = np.asarray(raw_values)
        values = array if array.dtype.kind in "biuf" and array.ndim else array.tolist()
    if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray) or not len(values):
        raise InputError(f"give a list or array with at least one value, got {values!r:.60}")
    return values


def _convert_values(owner: Spec, name: str, values: FieldValues, is_static: bool) -> FieldValues:
    """Applies the field's conversion and range check, to a whole array at once if possible."""
    if isinstance(values, Stack):
        return values
    if isinstance(values, np.ndarray):
        array = owner.convert_field(name, values)
        return array.tolist() if is_static else array
    return [owner.convert_field(name, value) for value in values]


def _partition_values(values: FieldValues, is_static: bool) -> list[_ValueClass]:
    if isinstance(values, np.ndarray) and not is_static:
        return [(np.arange(len(values)), [values])]
    samples = values[:1] if isinstance(values, Stack) else values
    if not is_static and not any(map(is_static_value, samples)):
        return stack_by_structure(values)  # type: ignore[arg-type]
    # Equal static values form one class. A traced value among them is a class by itself.
    classes: dict[object, list[int]] = {}
    for index, value in enumerate(values):
        key = value if is_static or is_static_value(value) else index
        classes.setdefault(key, []).append(index)
    return [(np.array(members), []) for members in classes.values()]


def _get_scalar_labels(values: FieldValues) -> Shaped[np.ndarray, " values"] | None:
    if isinstance(values, np.ndarray):
        return values if values.ndim == 1 else None
    if isinstance(values, Stack) or not all(isinstance(value, _NUMBER_TYPES) for value in values):
        return None
    return np.array(values)
