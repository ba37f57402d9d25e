"""Compiles an entire loop into one CPU function, through an experimental XLA tag.

Without the tag, XLA's CPU runtime dispatches each operation of each iteration separately, which is
about twenty times slower.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import UInt32

from jaxrl_poison._runtime import internals
from jaxrl_poison._runtime.backends import mark_backend

# XLA aborts the process on a tagged loop that needs its runtime, as a scatter or a sort does.
_SUPPORTED_PRIMITIVES = frozenset(
    """abs add and argmax argmin broadcast_in_dim clamp concatenate convert_element_type copy
    custom_jvp_call div dynamic_slice dynamic_update_slice eq exp gather ge gt integer_pow iota
    is_finite jit le log log1p logistic lt max min mul ne neg not optimization_barrier or pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rsqrt select_n shift_left
    shift_right_logical sign slice sqrt square squeeze stop_gradient sub tanh transpose while
    xor""".split()  # noqa: SIM905
)
# XLA calls a library to reduce this many entries or more, which a tagged loop cannot do.
_LIBRARY_REDUCTION_SIZE = 4096


def _find_unsupported_operation(jaxpr: internals.Jaxpr) -> str | None:
    """Describes the first operation that a tagged loop must not contain, if there is one."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name not in _SUPPORTED_PRIMITIVES:
            return f"the primitive {name}"
        if name.startswith("reduce"):
            size = math.prod(getattr(equation.invars[0].aval, "shape", ()))
            if size >= _LIBRARY_REDUCTION_SIZE:
                return f"{name} over {size} entries (limit {_LIBRARY_REDUCTION_SIZE - 1})"
        for nested in internals.jaxprs_in_params(equation.params):
            if operation := _find_unsupported_operation(nested):
                return operation
    return None


def run_xla_loop[Carry](
    count: UInt32[jax.Array, ""],
    body: Callable[[UInt32[jax.Array, ""], Carry], Carry],
    carry: Carry,
    fallback_reason: str = "",
) -> Carry:
    """Runs `jax.lax.fori_loop`, labelled as the backend `"xla-loop"`.

    Args:
        count: Number of iterations.
        body: Computes the next carry from the iteration's index and the current carry.
        carry: Pytree of arrays, the initial state.
        fallback_reason: Why a faster loop was not used, or `""`.

    Returns:
        The final carry.
    """
    with mark_backend("xla-loop", fallback_reason):
        return jax.lax.fori_loop(jnp.uint32(0), count, body, carry)


def run_fused_loop[Carry](
    count: UInt32[jax.Array, ""],
    body: Callable[[UInt32[jax.Array, ""], Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs a loop as one CPU function.

    Falls back to an ordinary XLA loop, and records the reason, if the JAX version is untested or
    `body` contains an unsupported operation.

    Args:
        count: Number of iterations, at most 2**31.
        body: Computes the next carry from the iteration's index and the current carry.
        carry: Pytree of arrays, the initial state.

    Returns:
        The final carry, as from `run_xla_loop`.
    """
    if mismatch := internals.get_version_mismatch():
        return run_xla_loop(count, body, carry, mismatch)
    leaves, structure = jax.tree.flatten(carry)
    traced = jax.make_jaxpr(body)(jnp.uint32(0), carry)
    step, is_used, _ = internals.dce_jaxpr_consts(
        traced.jaxpr,
        [True] * len(leaves),
        [False] * len(traced.consts) + [True] * (1 + len(leaves)),
    )
    constants = list(itertools.compress(traced.consts, is_used))

    def loop(
        count: UInt32[jax.Array, ""], leaves: list[jax.Array], constants: list[jax.Array]
    ) -> list[jax.Array]:
        # XLA also aborts if its own simplifications leave an argument unused. So the count depends
        # on every argument, through an upper bound of at least 2**31 that never applies.
        flags = [jnp.uint32(leaf[(0,) * leaf.ndim] != 0) for leaf in leaves + constants]
        count = jnp.minimum(count, sum(flags, jnp.uint32(2**31)))

        def run_step(index: UInt32[jax.Array, ""], leaves: list[jax.Array]) -> list[jax.Array]:
            return internals.eval_jaxpr(step, constants, index, *leaves)

        return jax.lax.fori_loop(jnp.uint32(0), count, run_step, leaves)

    if operation := _find_unsupported_operation(step):
        with mark_backend("xla-loop", f"the CPU loop does not support {operation}"):
            leaves = jax.jit(loop)(count, leaves, constants)
    else:
        # Otherwise XLA folds a constant argument into the loop, which leaves it unused.
        count, leaves, constants = jax.lax.optimization_barrier((count, leaves, constants))
        with mark_backend("cpu-loop"):
            leaves = jax.jit(loop)(count, leaves, constants)
        leaves = internals.set_xla_metadata(leaves, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, leaves)
