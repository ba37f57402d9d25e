"""`Spec`, the frozen and validated pytree that describes a run or any component of one.

A field is either traced or static. Traced fields are the pytree's leaves, so one compiled program
serves all their values and `sweep` batches over them. Static fields are part of the pytree's
structure, so each distinct value compiles a program of its own.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Self, TypedDict, dataclass_transform, overload

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxrl_poison._introspection import iter_type_kinds, merge_attribute_docs
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.validation import Range, convert_numbers

Array = jax.Array | np.ndarray


def field(
    *,
    default: object = dataclasses.MISSING,
    static: bool = False,
    dtype: type | None = None,
    within: Range | None = None,
    choices: Sequence[str] | None = None,
) -> Any:
    """Declares a field of a `Spec`, with the rules that convert and check its value.

    The annotation and the default decide what a field accepts besides numbers:

    - None, if it is the default or in the annotation's union. `Any`, `object` and `PyTree` also
      admit None, unless the field has a `dtype` or `choices`.
    - A callable, such as a schedule, if the field has no `dtype`, its default is callable, or
      `Callable` is in the annotation's union.

    Args:
        default: Default value. Without one, the field is required.
        static: Whether the value determines a shape or a Python branch. A static value must be
            hashable, and each distinct one compiles a separate program.
        dtype: Type to which numbers are converted, such as `float`, `int` or `bool`.
        within: Interval that must contain every number. Applies only with `dtype`.
        choices: The valid values of a string field.

    Returns:
        A dataclass field, to assign in the class body.
    """
    metadata = {"static": static, "dtype": dtype, "within": within, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


class FieldMetadata(TypedDict):
    """The arguments of `field`, and what the field's default and annotation imply."""

    static: bool
    dtype: type | None
    within: Range | None
    choices: Sequence[str] | None
    has_default: bool
    is_optional: bool
    is_pytree: bool
    accepts_callable: bool


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Spec:
    """Base class whose subclasses are frozen, keyword-only dataclasses and JAX pytrees.

    Fields are traced unless `field` declares them static. Strings and plain functions are always
    static. The constructor converts and checks each field, then calls `validate`. Both run on the
    host: they skip tracers, and neither runs when JAX unflattens the pytree.

    A subclass's docstring inherits its bases' `Attributes:` entries, so `help` shows every field.

    Example:
        >>> class Noise(Spec):
        ...     scale: float = field(default=1.0, dtype=float)
        ...     size: int = field(default=4, dtype=int, static=True)
        >>> jax.tree.leaves(Noise().replace(scale=2))
        [2.0]
    """

    field_metadata: ClassVar[dict[str, FieldMetadata]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass: Any = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
        cls.field_metadata = {
            declaration.name: _read_field_metadata(declaration)
            for declaration in dataclasses.fields(dataclass)
        }
        cls.__doc__ = merge_attribute_docs(cls)
        _register_pytree(cls)

    def __post_init__(self) -> None:
        has_tracers = False
        for name, value in vars(self).items():
            if is_traced(value):
                has_tracers = True
            else:
                object.__setattr__(self, name, self.convert_field(name, value))
        if not has_tracers:
            self.validate()

    def validate(self) -> None:
        """Checks the constraints that involve several fields. The default accepts everything.

        An override must not assign fields, since a sweep replaces leaves without calling it.

        Raises:
            InputError: If the fields are inconsistent.
        """

    def replace(self, **changes: object) -> Self:
        """Returns a copy with some fields changed.

        Args:
            **changes: New values, by field name.

        Returns:
            A new instance of the same class, converted and validated as by the constructor.

        Raises:
            InputError: If a value is invalid, or the fields are inconsistent.
        """
        return type(self)(**{**vars(self), **changes})

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts and checks one field's value. Override it to accept other forms of a value.

        Args:
            name: Name of the field.
            value: The value that the caller passed. It contains no tracers.

        Returns:
            The value to store. Without a `dtype`, a list becomes a tuple in a static field, and a
            list of numbers becomes an array in a traced field that is not annotated `PyTree`.

        Raises:
            InputError: If `value` violates the rules declared by `field`.
        """
        metadata = cls.field_metadata[name]
        dtype, choices = metadata["dtype"], metadata["choices"]
        if value is None and metadata["is_optional"]:
            return None
        if choices and value not in choices:
            raise InputError(f"{name} must be one of {format_items(choices)}, got {value!r}")
        if value is None:
            remedy = "omit it to use the default" if metadata["has_default"] else "pass a value"
            raise InputError(f"{name} of {cls.__name__} is not optional, got None; {remedy}")
        if dtype is None:
            return _convert_list(value, metadata) if isinstance(value, list) else value
        if callable(value) and metadata["accepts_callable"]:
            return value
        if callable(value) or isinstance(value, Spec):
            raise InputError(f"{name} must be a number or an array, got {type(value).__name__}")
        return convert_numbers(name, value, dtype, metadata["within"])

    def get_part(self, name: str, changes: Mapping[str, object]) -> object:
        """Returns the value that a field would have after `replace(**changes)`.

        A sweep applies nested paths, such as `"agent.step_size"`, to this value. Override it if
        `replace` derives one field from another.

        Args:
            name: Name of the field.
            changes: New values, by field name.

        Returns:
            The field's value, not yet converted or validated.
        """
        return changes.get(name, getattr(self, name))


class Stack[Item](Sequence[Item]):
    """A sequence of pytrees with one structure and shape, stored as a single batched pytree.

    Sweeps and solvers accept a `Stack` wherever they accept a list, and then do no Python work for
    each item. An integer index returns an item. A slice or an index array returns a `Stack`.

    Args:
        tree: Pytree whose leaves all have a leading axis over the items.

    Attributes:
        tree: That pytree.
    """

    def __init__(self, tree: Item) -> None:
        self.tree = tree

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.tree)[0])

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Stack[Item]: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Item | Stack[Item]:
        selection = jax.tree.map(lambda leaf: leaf[index], self.tree)
        return selection if isinstance(index, int | np.integer) else Stack(selection)

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))


def stack_by_structure[Item](
    items: Sequence[Item],
) -> list[tuple[Int[np.ndarray, " members"], list[np.ndarray]]]:
    """Groups pytrees by structure and leaf shapes, and stacks the leaves of each group.

    Args:
        items: A list of pytrees, or a `Stack`, which is one group.

    Returns:
        For each group, in order of first occurrence: the indices of its members in `items`, and
        its leaves, each of shape `[members, *leaf_shape]`.
    """
    if isinstance(items, Stack):
        return [(np.arange(len(items)), jax.tree.leaves(items.tree))]
    groups: dict[Hashable, tuple[list[int], list[list[object]]]] = {}
    for index, item in enumerate(items):
        leaves, structure = jax.tree.flatten(item)
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        indices, rows = groups.setdefault((structure, *shapes), ([], []))
        indices.append(index)
        rows.append(leaves)
    return [
        (np.array(indices), [np.array(column) for column in zip(*rows, strict=True)])
        for indices, rows in groups.values()
    ]


def is_traced(tree: PyTree) -> bool:
    """Returns whether any leaf of `tree` is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_static_value(value: object) -> bool:
    """Returns whether `value` is a string or a plain function, which JAX cannot trace."""
    return isinstance(value, str) or (callable(value) and not isinstance(value, Spec))


def _read_field_metadata(declaration: dataclasses.Field[object]) -> FieldMetadata:
    arguments, default = declaration.metadata, declaration.default
    kinds = set(iter_type_kinds(declaration.type))
    is_constrained = arguments.get("dtype") or arguments.get("choices")
    accepts_anything = bool(kinds & {"any", "pytree"}) and not is_constrained
    return FieldMetadata(
        static=arguments.get("static", False),
        dtype=arguments.get("dtype"),
        within=arguments.get("within"),
        choices=arguments.get("choices"),
        has_default=default is not dataclasses.MISSING,
        is_optional=default is None or "none" in kinds or accepts_anything,
        is_pytree="pytree" in kinds,
        accepts_callable=callable(default) or "callable" in kinds,
    )


def _convert_list(items: list[object], metadata: FieldMetadata) -> PyTree:
    if metadata["static"]:
        return tuple(items)
    if not metadata["is_pytree"]:
        with suppress(ValueError):  # The list is ragged.
            if (array := np.asarray(items)).dtype != object:
                return array
    return items


def _register_pytree(cls: type[Spec]) -> None:
    type StaticItems = tuple[tuple[str, Hashable], ...]
    static_names = [name for name, metadata in cls.field_metadata.items() if metadata["static"]]
    traced_names = [name for name in cls.field_metadata if name not in static_names]

    def flatten(spec: Spec) -> tuple[list[PyTree], StaticItems]:
        values = vars(spec)
        children, static_items = [], [(name, values[name]) for name in static_names]
        for name in traced_names:
            value = values[name]
            # The first test only saves time, since most values are arrays.
            if type(value) is not np.ndarray and is_static_value(value):
                static_items.append((name, value))
                value = None
            children.append(value)
        return children, tuple(static_items)

    def flatten_with_keys(spec: Spec) -> tuple[list[tuple[Hashable, PyTree]], StaticItems]:
        children, static_items = flatten(spec)
        keys = map(jax.tree_util.GetAttrKey, traced_names)
        return list(zip(keys, children, strict=True)), static_items

    def unflatten(static_items: StaticItems, children: Iterable[PyTree]) -> Spec:
        # Bypasses `__init__`, because JAX also unflattens tracers and placeholder objects.
        spec = object.__new__(cls)
        vars(spec).update(zip(traced_names, children, strict=True))
        vars(spec).update(static_items)
        return spec

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
