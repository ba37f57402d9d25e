"""The traced operations that turn a function of one run into a function of a batch."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import PRNGKeyArray, PyTree, UInt32

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Array

type Leaves = Mapping[int, Array]
"""A subset of a trial's pytree leaves, by index in the flattened trial."""
type OutputShapes = dict[str, jax.ShapeDtypeStruct]
"""The shape and dtype of each output of one run."""


def unflatten_trial(structure: PyTreeDef, *subsets: Leaves) -> PyTree:
    """Rebuilds a trial from disjoint subsets that together hold all its leaves."""
    leaves = {index: leaf for subset in subsets for index, leaf in subset.items()}
    return jax.tree.unflatten(structure, [leaves[index] for index in sorted(leaves)])


def make_run_key(seed: UInt32[jax.Array, ""]) -> PRNGKeyArray:
    """Returns a run's PRNG key, independently of JAX's default PRNG implementation."""
    return jax.random.key(seed, impl="threefry2x32")


def select_outputs(
    outputs: Mapping[str, jax.Array], names: tuple[str, ...] | None, hook: str
) -> Mapping[str, jax.Array]:
    """Selects the requested outputs of one run.

    Args:
        outputs: What the experiment returned.
        names: The outputs to select in addition to `status`, or None for all.
        hook: Name of the method that returned `outputs`, for error messages.

    Returns:
        The selected outputs.

    Raises:
        InputError: If `outputs` is not a mapping, or lacks one of `names`.
    """
    if not isinstance(outputs, Mapping):
        raise InputError(f"{hook} must return a dict of arrays, got {type(outputs).__name__}")
    if names is None:
        return outputs
    if missing := [name for name in names if name not in outputs]:
        raise InputError(
            f"outputs: the trial has no output {format_items(missing)}; "
            f"choose from {format_items(list(outputs), 30)}"
        )
    return {name: value for name, value in outputs.items() if name in (*names, "status")}


def map_rows(
    function: Callable[[PyTree], PyTree], rows: PyTree, vmap_size: int | None = None
) -> PyTree:
    """Maps `function` over the leading axis, vmapping `vmap_size` rows at a time (default: all)."""
    row_count = len(jax.tree.leaves(rows)[0])
    if row_count == 1:  # Without vmap, a cond stays a branch and an update stays in place.
        return add_leading_axis(function(jax.tree.map(lambda leaf: leaf[0], rows)))
    if vmap_size is None or vmap_size == row_count:
        return jax.vmap(function)(rows)
    return jax.lax.map(function, rows, batch_size=vmap_size if vmap_size > 1 else None)


def add_leading_axis(tree: PyTree) -> PyTree:
    """Prepends an axis of length 1 to every leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def replace_batch_axes(shapes: PyTree, axis_count: int, *batch_shape: int) -> PyTree:
    """Replaces the first `axis_count` axes of each `ShapeDtypeStruct` by `batch_shape`."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*batch_shape, *leaf.shape[axis_count:]), leaf.dtype),
        shapes,
    )
