"""Dense linear algebra that is safe to `vmap` on a CPU.

A batched LAPACK call in jaxlib waits on the thread pool that it runs in, so one concurrent call for
each core deadlocks. No function here passes a batch to LAPACK.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Float, PyTree

from jaxrl_poison._runtime.backends import get_backend
from jaxrl_poison.spec import Array

_MAX_ELIMINATION_ROWS = 40
_MIN_ELIMINATION_BATCH = 8


def _make_sequential_on_cpu(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Makes `vmap` loop over `function` on a CPU. The result has no reverse-mode derivative."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def map_batch(batch_size: int, in_batched: list[bool], *args: jax.Array) -> PyTree:
        outputs = _map_by_platform(function, wrapped, batch_size, in_batched, args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped


def _map_by_platform(
    function: Callable[..., PyTree],
    wrapped: Callable[..., PyTree],
    batch_size: int,
    in_batched: list[bool],
    args: Sequence[jax.Array],
) -> PyTree:
    """Loops over `wrapped`, the `custom_vmap` of `function`, on a CPU; otherwise uses `vmap`."""

    def map_sequentially(*args: jax.Array) -> PyTree:
        def call_at(index: jax.Array) -> PyTree:
            flagged = zip(args, in_batched, strict=True)
            return wrapped(*(arg[index] if is_batched else arg for arg, is_batched in flagged))

        return jax.lax.map(call_at, jnp.arange(batch_size))

    in_axes = [0 if is_batched else None for is_batched in in_batched]
    return jax.lax.platform_dependent(
        *args, cpu=map_sequentially, default=jax.vmap(function, in_axes=in_axes)
    )


compute_thin_svd = _make_sequential_on_cpu(functools.partial(jnp.linalg.svd, full_matrices=False))
"""`jnp.linalg.svd` with `full_matrices=False`. Stop gradients before calling it."""


def _solve_by_elimination(
    matrices: Float[jax.Array, "batch rows rows"], rhs: Float[jax.Array, "batch rows columns"]
) -> Float[jax.Array, "batch rows columns"]:
    """Runs Gauss-Jordan elimination without pivoting, vectorised over a trailing batch axis."""
    row_count = matrices.shape[-1]
    rows = jnp.arange(row_count)[:, None, None]

    def eliminate_column(column: jax.Array, augmented: jax.Array) -> jax.Array:
        pivot_row = (augmented[column] / augmented[column, column][None])[None]
        eliminated = augmented - augmented[:, column, None] * pivot_row
        return jnp.where(rows == column, pivot_row, eliminated)

    augmented = jnp.moveaxis(jnp.concatenate([matrices, rhs], axis=-1), 0, -1)
    reduced = jax.lax.fori_loop(0, row_count, eliminate_column, augmented)
    return jnp.moveaxis(reduced[:, row_count:], -1, 0)


def _solve_by_lu(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    # The transpose of I - discount P needs no row swaps. A swap would mix the rounding error of a
    # large value into states that never reach it.
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(matrix.T), rhs, trans=1)


_solve_columns = jax.custom_batching.custom_vmap(_solve_by_lu)


@_solve_columns.def_vmap
def _solve_batch(
    batch_size: int, in_batched: list[bool], matrix: jax.Array, rhs: jax.Array
) -> tuple[jax.Array, bool]:
    if not in_batched[0]:
        columns = jnp.moveaxis(rhs, 0, -1)
        solution = _solve_columns(matrix, columns.reshape(len(matrix), -1))
        return jnp.moveaxis(solution.reshape(columns.shape), -1, 0), True
    if (
        matrix.shape[-1] > _MAX_ELIMINATION_ROWS
        or batch_size < _MIN_ELIMINATION_BATCH
        or get_backend() == "reference"
    ):
        args = (matrix, rhs)
        return _map_by_platform(_solve_by_lu, _solve_columns, batch_size, in_batched, args), True
    return _solve_by_elimination(matrix, jnp.broadcast_to(rhs, (batch_size, *rhs.shape[-2:]))), True


def solve_linear_system(
    matrix: Float[Array, "rows rows"], rhs: Float[Array, " rows *columns"]
) -> Float[jax.Array, " rows *columns"]:
    """Solves `matrix @ x = rhs`, with implicit derivatives.

    Args:
        matrix: Must be diagonally dominant, as I - discount P is, or have a positive definite
            symmetric part, because batches of small systems are solved without pivoting.
        rhs: A vector `[rows]`, or a matrix `[rows, columns]`.

    Returns:
        The solution x, with the shape of `rhs`.
    """
    columns = jax.lax.custom_linear_solve(
        lambda x: matrix @ x,
        rhs.reshape(len(rhs), -1),
        solve=lambda _, b: _solve_columns(matrix, b),
        transpose_solve=lambda _, b: _solve_columns(matrix.T, b),
    )
    return columns.reshape(rhs.shape)
