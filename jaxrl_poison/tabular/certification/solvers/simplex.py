"""Pivoting methods for small dense problems, written for one problem and run under `vmap`.

A tableau encodes `basic = tableau[:, 0] + tableau[:, 1:] @ nonbasic`, with the nonbasic variables
at zero. Neither method guards against cycling or loss of precision, so callers must verify results.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

_FEASIBILITY_TOLERANCE = 1e-12
_PIVOT_TOLERANCE = 1e-9

type _Carry = tuple[jax.Array, ...]


def solve_linear_program(
    matrix: Float[jax.Array, "rows columns"],
    rhs: Float[jax.Array, " rows"],
    costs: Float[jax.Array, " columns"],
) -> tuple[Float[jax.Array, " columns"], Float[jax.Array, " rows"]]:
    """Minimises `costs @ x` over x >= 0 with `matrix @ x >= rhs`, by the dual simplex method.

    Args:
        matrix: Constraint matrix `[rows, columns]`, with entries of order 1.
        rhs: Right-hand sides `[rows]`.
        costs: Non-negative costs `[columns]`, so that the initial basis is dual feasible.

    Returns:
        x `[columns]` and the multipliers `[rows]`, which are a Farkas certificate if the problem is
        infeasible.
    """
    row_count, column_count = matrix.shape
    rows, columns = jnp.arange(row_count), jnp.arange(column_count)
    # Distinct perturbations of the costs prevent stalling on degenerate pivots.
    costs += 1e-13 * (1 + jnp.sin(columns + 1.0) / 2)
    tableau = jnp.block([[-rhs[:, None], matrix], [jnp.zeros((1, 1)), costs[None]]])

    def select_pivot(tableau: jax.Array) -> tuple[jax.Array, ...]:
        row = tableau[:-1, 0].argmin()
        entries = tableau[row]
        is_eligible = entries[1:] > _PIVOT_TOLERANCE
        reduced_costs = jnp.maximum(tableau[-1, 1:], 0) + 1e-15
        column = jnp.where(is_eligible, reduced_costs / entries[1:], jnp.inf).argmin()
        return row, column, entries[0] < -_FEASIBILITY_TOLERANCE, is_eligible.any()

    def run_step(carry: _Carry) -> tuple[_Carry, jax.Array]:
        tableau, basic, nonbasic = carry
        row, column, is_violated, has_pivot = select_pivot(tableau)
        is_active = is_violated & has_pivot
        leaving, entering = basic[row], nonbasic[column]
        basic = jnp.where(is_active & (rows == row), entering, basic)
        nonbasic = jnp.where(is_active & (columns == column), leaving, nonbasic)
        return (_apply_pivot(tableau, row, column + 1, is_active), basic, nonbasic), is_active

    tableau, basic, nonbasic = _run_until_inactive(
        run_step, (tableau, column_count + rows, columns), 4 * (row_count + column_count)
    )
    row, _, is_violated, _ = select_pivot(tableau)
    zeros = jnp.zeros(row_count + column_count)
    dual = zeros.at[nonbasic].set(jnp.where(is_violated, -tableau[row, 1:], tableau[-1, 1:]))
    dual = dual.at[basic[row]].set(is_violated * 1.0)[column_count:]
    dual = jnp.where(dual > jnp.where(is_violated, _PIVOT_TOLERANCE, 0), dual, 0)
    return zeros.at[basic].set(tableau[:-1, 0])[:column_count], dual


def solve_complementarity_problem(
    gram: Float[jax.Array, "rows rows"], rhs: Float[jax.Array, " rows"]
) -> Float[jax.Array, " rows"]:
    """Solves a linear complementarity problem by Bard's principal pivoting method.

    Args:
        gram: Positive semidefinite matrix `[rows, rows]`.
        rhs: Right-hand sides `[rows]`.

    Returns:
        The y >= 0 `[rows]` with `gram @ y >= rhs`, and equality wherever y is positive.
    """
    row_count = len(rhs)

    def run_step(carry: _Carry) -> tuple[_Carry, jax.Array]:
        tableau, is_basic = carry
        row = tableau[:, 0].argmin()
        is_violated = tableau[row, 0] < -_FEASIBILITY_TOLERANCE
        is_active = is_violated & (tableau[row, row + 1] > _PIVOT_TOLERANCE**2)
        is_basic ^= is_active & (jnp.arange(row_count) == row)
        return (_apply_pivot(tableau, row, row + 1, is_active), is_basic), is_active

    carry = (jnp.column_stack([-rhs, gram]), jnp.zeros(row_count, bool))
    tableau, is_basic = _run_until_inactive(run_step, carry, 4 * row_count)
    return jnp.where(is_basic, jnp.maximum(tableau[:, 0], 0), 0)


def _apply_pivot(
    tableau: jax.Array, row: jax.Array, column: jax.Array, is_active: jax.Array
) -> jax.Array:
    """Exchanges a basic and a nonbasic variable by a rank-one update, if `is_active`."""
    row_count, column_count = tableau.shape
    pivot_row, pivot_column = tableau[row], tableau[:, column]
    pivot = jnp.where(is_active, pivot_row[column], 1)
    update = jnp.where(is_active, (pivot_row - (jnp.arange(column_count) == column)) / pivot, 0)
    return tableau - (pivot_column + (jnp.arange(row_count) == row))[:, None] * update[None]


@jax.custom_batching.custom_vmap
def _reduce_any_over_batch(flag: Bool[jax.Array, ""]) -> Bool[jax.Array, ""]:
    """Returns `flag` or, under `vmap`, whether it is true anywhere in the batch, unbatched."""
    return flag


@_reduce_any_over_batch.def_vmap
def _reduce_batch(
    batch_size: int, in_batched: list[bool], flags: jax.Array
) -> tuple[jax.Array, bool]:
    return _reduce_any_over_batch(flags.any()), False


def _run_until_inactive(
    run_step: Callable[[_Carry], tuple[_Carry, jax.Array]], carry: _Carry, max_steps: int
) -> _Carry:
    """Iterates `run_step` until it reports that no problem of the batch is active.

    Steps of finished problems are no-ops. The loop condition is therefore unbatched, and `vmap`
    adds no select over the tableaus.
    """

    def run_body(state: tuple[_Carry, jax.Array, jax.Array]) -> tuple[_Carry, jax.Array, jax.Array]:
        carry, _, step = state
        carry, is_active = run_step(carry)
        return carry, _reduce_any_over_batch(is_active), step + 1

    state = (carry, jnp.asarray(True), jnp.asarray(0))
    return jax.lax.while_loop(lambda state: state[1] & (state[2] < max_steps), run_body, state)[0]
