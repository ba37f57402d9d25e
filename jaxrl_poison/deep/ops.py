"""Array operations and loops, in the form that each device runs fastest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl_poison._runtime.devices import is_on_cpu

_MAX_UNROLLED_ITERATIONS = 4


def select_action_values(
    q: Float[Array, " *batch actions"], action: Int[Array, " *batch"]
) -> Float[Array, " *batch"]:
    """Returns `q[..., action]` as a masked sum, whose gradient needs no scatter."""
    return jnp.where(jax.nn.one_hot(action, q.shape[-1], dtype=bool), q, 0).sum(-1)


@jax.custom_batching.custom_vmap
def is_true_in_any_run(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Returns `condition`, or under `vmap` its disjunction over the batch, which is not batched."""
    return condition


@is_true_in_any_run.def_vmap
def _reduce_runs(
    _run_count: int, _is_batched: list[bool], conditions: Bool[Array, " runs"]
) -> tuple[Bool[Array, ""], bool]:
    return is_true_in_any_run(conditions.any()), False


def bounded_fori_loop[Carry](
    lower: Int[Array, ""] | int,
    upper: Int[ArrayLike, ""],
    max_iterations: int,
    body_fn: Callable[[Int[Array, ""], Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `jax.lax.fori_loop` for a trip count that has a static upper bound.

    On a CPU, a loop with no iteration does not copy the carry. An accelerator synchronises with the
    host at each loop condition, so there a short loop is unrolled and its excess iterations masked.

    Args:
        lower: First index.
        upper: One past the last index.
        max_iterations: Static upper bound on `upper - lower`.
        body_fn: Maps an index and the carry to the next carry.
        carry: Initial carry.

    Returns:
        The carry after the last iteration.
    """
    if is_on_cpu() or max_iterations > _MAX_UNROLLED_ITERATIONS:
        return jax.lax.fori_loop(lower, upper, body_fn, carry)
    for offset in range(max_iterations):
        index = jnp.asarray(lower + offset)
        select_if_active = functools.partial(jnp.where, index < upper)
        carry = jax.tree.map(select_if_active, body_fn(index, carry), carry)
    return carry
