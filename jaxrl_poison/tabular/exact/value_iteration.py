"""Solves one model for many cost tables by value iteration, certified by the Bellman residual.

Values whose residual is r are within H r of the solution, whichever steps led to them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxrl_poison.tabular.exact.backup_operator import (
    BackupOperator,
    Preconditioner,
    SlotValues,
    Values,
    compute_next_values,
    compute_residuals,
    gather_rows,
)
from jaxrl_poison.tabular.exact.precision import EPSILON

_RESIDUAL_TOLERANCE = 32 * EPSILON
"""The largest certified residual, as a fraction of the largest value."""
_MAX_MAGNITUDE_RATIO = 2**10
"""A value this many times below the largest one is resolved relative to its own magnitude."""
_MAX_ITERATIONS_PER_HORIZON = 80
"""Enough for a contraction by 1 - 1 / H to reduce a residual by 34 orders of magnitude."""
_MAX_STALLED_ITERATIONS = 6
_SWEEPS_PER_TEST = 6
"""The test for convergence takes as long as a sweep."""


class IteratedSolution(NamedTuple):
    """The optimum for one cost table. Its entries are NaN if iteration did not converge.

    Attributes:
        values: Values `[states]`.
        next_values: The discounted expected next value `[states, actions]` of each available pair.
        errors: The horizon times the tolerance of each state's residual, `[states]`.
    """

    values: Float[jax.Array, " states"]
    next_values: Float[jax.Array, "states actions"]
    errors: Float[jax.Array, " states"]


def solve_by_iteration(
    operator: BackupOperator, costs: Float[jax.Array, "states actions"]
) -> IteratedSolution:
    """Minimises the expected discounted cost. Under `vmap`, only `costs` may be batched.

    Args:
        operator: The transitions.
        costs: One-step costs `[states, actions]`: inf for an available pair that no policy may
            take, and 0 throughout a terminal state.

    Returns:
        The solution, which has no derivative.
    """
    return jax.tree.map(lambda leaf: leaf[..., 0], _solve_runs(operator, costs[..., None]))


@jax.custom_batching.custom_vmap
def _solve_runs(
    operator: BackupOperator, costs: Float[jax.Array, "states actions runs"]
) -> IteratedSolution:
    """Solves for each of `costs`. The results have the same trailing axis."""
    run_count = costs.shape[-1]
    costs = gather_rows(costs.reshape(-1, run_count), operator.slot_pairs)
    values = jnp.zeros(costs.shape[1:])
    if operator.preconditioner is not None:
        values = _iterate_with_preconditioner(operator, operator.preconditioner, costs, values)
    values, is_certified = _iterate_with_extrapolation(operator, costs, values)
    values = jnp.where(is_certified[None], values, jnp.nan)
    next_values = compute_next_values(operator, values).reshape(-1, run_count)
    errors = operator.horizon * _compute_tolerances(operator, values, jnp.abs(values).max(0))
    return IteratedSolution(values, gather_rows(next_values, operator.pair_slots), errors)


@_solve_runs.def_vmap
def _solve_batch(
    batch_size: int, in_batched: object, operator: BackupOperator, costs: jax.Array
) -> tuple[IteratedSolution, IteratedSolution]:
    merged = jnp.moveaxis(costs, 0, -2).reshape(*costs.shape[1:-1], -1)
    solution = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], batch_size, -1), -2, 0),
        _solve_runs(operator, merged),
    )
    return solution, jax.tree.map(lambda _: True, solution)


def _compute_tolerances(
    operator: BackupOperator, values: Values, max_value: Float[jax.Array, " runs"]
) -> Values:
    magnitudes = _MAX_MAGNITUDE_RATIO * (jnp.abs(values) + operator.scale)
    return _RESIDUAL_TOLERANCE * jnp.minimum(max_value[None], magnitudes)


class _NewtonState(NamedTuple):
    """The loop state of `_iterate_with_preconditioner`.

    Attributes:
        values: The current values.
        best_values: The values when the residual last halved or met the tolerance.
        best_residual: The max norm of their residual, or 0 if it met the tolerance.
        stalled_count: The number of iterations since then.
    """

    values: Values
    best_values: Values
    best_residual: Float[jax.Array, " runs"]
    stalled_count: Int[jax.Array, " runs"]


def _iterate_with_preconditioner(
    operator: BackupOperator, preconditioner: Preconditioner, costs: SlotValues, values: Values
) -> Values:
    """Runs Newton's method with the Jacobian of the reference policy, until it stops improving.

    One step is exact if that policy is optimal. Far from it the iteration can diverge, so each run
    returns its best values.
    """

    def run_iteration(state: _NewtonState) -> _NewtonState:
        residuals = compute_residuals(operator, costs, state.values, preconditioner.dwell_times)
        residual = jnp.abs(residuals).max(0)
        is_converged = residual <= _RESIDUAL_TOLERANCE / 2 * jnp.abs(state.values).max(0)
        residual = jnp.where(is_converged, 0, residual)
        is_better = residual < state.best_residual / 2
        return _NewtonState(
            state.values + jnp.matmul(preconditioner.inverse, residuals),
            jnp.where(is_better[None], state.values, state.best_values),
            jnp.where(is_better, residual, state.best_residual),
            jnp.where(is_better, 0, state.stalled_count + 1),
        )

    def is_improving(state: _NewtonState) -> Bool[jax.Array, ""]:
        return ((state.best_residual > 0) & (state.stalled_count < _MAX_STALLED_ITERATIONS)).any()

    run_count = values.shape[-1]
    state = _NewtonState(values, values, jnp.full(run_count, jnp.inf), jnp.zeros(run_count, int))
    return jax.lax.while_loop(is_improving, run_iteration, state).best_values


def _iterate_with_extrapolation(
    operator: BackupOperator, costs: SlotValues, values: Values
) -> tuple[Values, Bool[jax.Array, " runs"]]:
    """Runs value iteration, which always converges. Returns the values and which are certified.

    In a continuing model, each iteration ends at the midpoint of MacQueen's bounds. That removes
    the constant part of the error, which otherwise decays most slowly.
    """
    type State = tuple[Values, jax.Array, jax.Array, jax.Array]
    # After the preconditioned iteration, the first test usually succeeds.
    sweep_count = _SWEEPS_PER_TEST if operator.preconditioner is None else 1

    def run_sweep(_: jax.Array, carry: tuple[Values, Values]) -> tuple[Values, Values]:
        values = carry[0] + carry[1]
        return values, compute_residuals(operator, costs, values)

    def run_iteration(state: State) -> State:
        values, was_finished, was_certified, iteration = state
        values, residuals = jax.lax.fori_loop(
            0, sweep_count, run_sweep, (values, jnp.zeros_like(values))
        )
        max_value = jnp.abs(values).max(0)
        high, low = residuals.max(0), residuals.min(0)
        is_certified = jnp.maximum(high, -low) <= _RESIDUAL_TOLERANCE * max_value
        # A backup does not increase the residual, but a shift would add rounding error to every
        # state, also to those whose values are far below `max_value`.
        is_certified |= was_certified
        shift = jnp.where(is_certified, 0, operator.extrapolation * (high + low) / 2)
        is_resolved = jax.lax.cond(
            is_certified.any(),
            lambda: (jnp.abs(residuals) <= _compute_tolerances(operator, values, max_value)).all(0),
            lambda: is_certified,
        )
        is_finished = was_finished | (is_certified & is_resolved) | ~jnp.isfinite(high + low)
        values += residuals + shift[None]
        return values, is_finished, is_certified, iteration + sweep_count

    def is_active(state: State) -> Bool[jax.Array, ""]:
        return ~state[1].all() & (state[3] < _MAX_ITERATIONS_PER_HORIZON * operator.horizon)

    flags = jnp.zeros(values.shape[-1], bool)
    state = (values, flags, flags, jnp.asarray(0))
    values, _, is_certified, _ = jax.lax.while_loop(is_active, run_iteration, state)
    return values, is_certified
