"""Reads the declarations of a learner, attack or defence, and checks what its methods return."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree, Shaped

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec


def is_declared(component: Spec, name: str) -> bool:
    """Returns whether the exact class of `component` sets the flag `name`.

    Flags are not inherited, because a subclass can override the method that a flag describes.
    """
    return bool(vars(type(component)).get(name, False))


def require_scalar(component: Spec, hook: str, value: ArrayLike) -> Shaped[jax.Array, ""]:
    """Returns `value`, the result of the method `hook` of `component`, as a scalar array.

    Raises:
        InputError: If `value` is not a scalar.
    """
    try:
        chex.assert_rank(array := jnp.asarray(value), 0)
    except AssertionError, TypeError, ValueError:
        raise InputError(
            f"{type(component).__name__}.{hook} must return a scalar, got {_format_shapes(value)}"
        ) from None
    return array


def check_memory(component: Spec, hook: str, memory: PyTree, previous_memory: PyTree) -> None:
    """Checks that the method `hook` of `component` preserved the structure of its memory.

    Raises:
        InputError: If `memory` and `previous_memory` differ in tree structure or shapes.
    """
    try:
        chex.assert_trees_all_equal_structs(memory, previous_memory)
        for pair in zip(jax.tree.leaves(memory), jax.tree.leaves(previous_memory), strict=True):
            chex.assert_equal_shape([jnp.asarray(leaf) for leaf in pair])
    except AssertionError:
        raise InputError(
            f"{type(component).__name__}.{hook} must return a memory like that of start, with "
            f"{_format_shapes(previous_memory)}, got {_format_shapes(memory)}"
        ) from None


def _format_shapes(tree: PyTree) -> str:
    return "None" if tree is None else f"shape {jax.tree.map(jnp.shape, tree)}"
