"""Reads, writes and small reductions that compile to in-place scalar operations.

Use them in a per-step rule instead of `table[index]` and `table.at[index]`, whose scatter the fast
backends do not support. An index that is out of bounds is clamped to the last entry.
"""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Integer, Shaped, UInt32

from jaxrl_poison.spec import Array

_MAX_UNROLLED_COLUMNS = 16


def _get_start_indices(table: Array, index: tuple[ArrayLike, ...]) -> list[jax.Array]:
    # With unsigned indices, JAX omits the wrap-around of negative ones.
    padded_index = (*index, *[0] * (table.ndim - len(index)))
    return [jnp.asarray(component, jnp.uint32) for component in padded_index]


def read(table: Shaped[Array, ...], *index: Integer[ArrayLike, ""]) -> Shaped[jax.Array, ...]:
    """Computes `table[index]`.

    Args:
        table: Array with at least `len(index)` axes.
        *index: A non-negative scalar index for each leading axis.

    Returns:
        An array of shape `table.shape[len(index):]`.
    """
    shape = table.shape[len(index) :]
    sizes = (1,) * len(index) + shape
    return jax.lax.dynamic_slice(table, _get_start_indices(table, index), sizes).reshape(shape)


def write(
    table: Shaped[Array, ...], value: ArrayLike, *index: Integer[ArrayLike, ""]
) -> Shaped[jax.Array, ...]:
    """Computes `table.at[index].set(value)`.

    Args:
        table: Array with at least `len(index)` axes.
        value: Array of shape `table.shape[len(index):]`. It is cast to the dtype of `table`.
        *index: A non-negative scalar index for each leading axis.

    Returns:
        The updated table.
    """
    block = jnp.asarray(value, table.dtype).reshape((1,) * len(index) + table.shape[len(index) :])
    return jax.lax.dynamic_update_slice(table, block, _get_start_indices(table, index))


def lowest(
    table: Shaped[Array, "rows columns"], row: Integer[ArrayLike, ""]
) -> tuple[Shaped[jax.Array, ""], UInt32[jax.Array, ""]]:
    """Computes the minimum and the argmin of `table[row]`.

    Args:
        table: Array `[rows, columns]`, such as Q-values in costs.
        row: Non-negative scalar index.

    Returns:
        A tuple of the minimum and the index of the first column that attains it.
    """
    entries = read(table, row)
    if len(entries) > _MAX_UNROLLED_COLUMNS:
        return entries.min(0), entries.argmin(0).astype(jnp.uint32)
    minimum, argmin = entries[0], jnp.uint32(0)
    for column in range(1, len(entries)):
        entry = entries[column]
        is_lower = entry < minimum
        minimum, argmin = jnp.where(is_lower, entry, minimum), jnp.where(is_lower, column, argmin)
    return minimum, argmin
