"""Field rules from annotations, inherited documentation, and the pytree behaviour of `Spec`."""

import doctest
import pydoc
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import numpy as np
import pytest
from jaxtyping import Float, PyTree, ScalarLike

from jaxrl_poison import InputError, Spec, Stack, experiment, field, spec
from jaxrl_poison.spec import Array, stack_by_structure
from jaxrl_poison.validation import COUNT, convert_numbers

type Schedule = float | Callable[[int], float]
type Maybe[Item] = Item | None


def make_class(annotation, **rules):
    namespace = {"__annotations__": {"value": annotation}, "value": field(**rules)}
    return type("Example", (Spec,), namespace)


def is_accepted(cls, value):
    try:
        return cls(value=value).value is value
    except InputError:
        return False


@pytest.mark.parametrize(
    ("annotation", "accepts_none", "accepts_callable"),
    [
        (Float[Array, "states actions"], False, False),
        (Float[jax.Array, "None Callable"], False, False),
        (Float[Array, " states"] | None, True, False),
        (ScalarLike | Callable[[int], None], False, True),
        (tuple[Callable | None, ...], False, False),
        (Schedule | None, True, True),
        (Maybe[float], True, False),
        (Annotated[float | None, "unit"], True, False),
        (Literal[1, None], True, False),
        ("Undefined | Callable | None", True, True),
        (Any, False, False),
        (PyTree, False, False),
    ],
)
def test_annotation_decides_what_a_numeric_field_accepts(
    annotation, accepts_none, accepts_callable
):
    cls = make_class(annotation, dtype=float)
    assert (is_accepted(cls, None), is_accepted(cls, abs)) == (accepts_none, accepts_callable)


@pytest.mark.parametrize("annotation", [Any, object, PyTree, PyTree[Float[Array, "..."]], "PyTree"])
def test_unconstrained_field_accepts_anything(annotation):
    cls = make_class(annotation)
    values = None, abs, "text", {"bias": 1.0}, [np.ones(2), np.ones(3)], [{"bias": 1.0}]
    assert all(is_accepted(cls, value) for value in values)


def test_forward_reference_is_optional_only_with_none():
    type MaybeLater = Later | None

    class Node(Spec):
        parent: MaybeLater
        sibling: Later | None
        child: Later

    class Later: ...

    assert Node(parent=None, sibling=None, child=Later()).parent is None
    with pytest.raises(InputError, match="child of Node is not optional, got None"):
        Node(parent=None, sibling=None, child=None)


def test_list_of_numbers_becomes_an_array_except_in_a_pytree_or_static_field():
    assert make_class(Any)(value=[1, 2]).value.shape == (2,)
    assert make_class(PyTree)(value=[1, 2]).value == [1, 2]
    assert make_class(Any, static=True)(value=[1, 2]).value == (1, 2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1.5, r"count must be an integer \(int64\), got 1.5"),
        ([1, 0], "count must be an integer from 1 to .*, got 0"),
        ("3", "count must hold real numbers, got dtype <U1"),
        ([1, [2]], r"count must be a number or a rectangular array of numbers, got \[1, \[2\]\]"),
    ],
)
def test_conversion_error_names_the_argument_and_its_value(value, message):
    with pytest.raises(InputError, match=message):
        convert_numbers("count", value, int, COUNT)


class Base(Spec):
    """A base class.

    Attributes:
        rate: Learning rate,
            unit: per step.
        size: Width of the base.
    """

    rate: float = 0.1
    size: int = field(default=2, static=True)


class Derived(Base):
    """A derived class.

    Attributes:
        size: Width of the subclass.
        name: A label.
    """

    name: str = "label"


class Undocumented(Derived): ...


@pytest.mark.parametrize("cls", [Derived, Undocumented])
def test_help_describes_each_field_once(cls):
    text = pydoc.plaintext.docclass(cls)
    for line in ("Attributes:", "rate: Learning", "unit: per step", "of the subclass", "A label"):
        assert text.count(line) == 1
    assert "of the base" not in text


def test_static_fields_and_strings_are_not_leaves():
    doubled = jax.tree.map(lambda leaf: 2 * leaf, Derived())
    assert vars(doubled) == {"rate": 0.2, "size": 2, "name": "label"}


def test_generic_subclass_can_be_specialised():
    class Box[Item](Spec):
        item: Item

    class FloatBox(Box[float]): ...

    assert jax.tree.leaves(FloatBox(item=1.0)) == [1.0]


def test_stack_by_structure_separates_static_values():
    groups = stack_by_structure([Base(rate=1.0), Base(size=3), Base(rate=2.0)])
    assert [indices.tolist() for indices, _ in groups] == [[0, 2], [1]]
    stack = Stack(jax.tree.unflatten(jax.tree.structure(Base()), groups[0][1]))
    assert [item.rate for item in stack] == [1.0, 2.0] and len(stack[1:]) == 1


@pytest.mark.parametrize("module", [spec, experiment])
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted > 0 and result.failed == 0
