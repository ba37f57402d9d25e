"""Decides whether the GPU kernel may run: on a tested JAX and GPU, and after a self-check."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from jaxrl_poison._runtime.backends import get_backend
from jaxrl_poison._runtime.devices import get_compute_capabilities
from jaxrl_poison._runtime.internals import get_version_mismatch
from jaxrl_poison.tabular.environment.sampling import sample_uniforms
from jaxrl_poison.tabular.indexing import lowest, read, write
from jaxrl_poison.tabular.simulation.loops.gpu_loop import run_gpu_loop

TESTED_COMPUTE_CAPABILITIES = frozenset({"9.0"})
_MIN_COMPUTE_CAPABILITY = 8.0

_NUM_STATES, _NUM_ACTIONS, _NUM_STEPS = 7, 3, 200
# 3 x 67 runs fill one block of threads and part of a second.
_NUM_MODELS, _NUM_SEEDS = 3, 67
_SELF_CHECK_LOCK = threading.Lock()


class _CheckState(NamedTuple):
    """Carry of the self-check: an epsilon-greedy Q-learner with leaves of several dtypes."""

    q: Float[jax.Array, "states actions"]
    visits: Int[jax.Array, "states actions"]
    state: UInt32[jax.Array, ""]
    explore: Bool[jax.Array, ""]
    step_size_sum: Float[jax.Array, ""]


type _Step = Callable[[Int[jax.Array, ""], _CheckState], _CheckState]


def get_kernel_fallback_reason() -> str | None:
    """Returns why the GPU kernel must not run, or None. Runs the self-check once per process."""
    if mismatch := get_version_mismatch():
        return mismatch
    for capability in sorted(get_compute_capabilities() - TESTED_COMPUTE_CAPABILITIES):
        if float(capability) < _MIN_COMPUTE_CAPABILITY:
            return f"the GPU kernel needs compute capability 8.0 or more, got {capability}"
        # An illegal instruction would disable the CUDA context, so a self-check is not enough.
        if get_backend() != "gpu-kernel":
            return (
                f"the GPU kernel is untested on compute capability {capability} "
                "(select the backend gpu-kernel to try it)"
            )
    # The caller is tracing. A new thread is outside that trace, so it can execute programs.
    with _SELF_CHECK_LOCK, ThreadPoolExecutor(1) as pool:
        return pool.submit(run_self_check).result()


@functools.cache
def run_self_check() -> str | None:
    """Compares the kernel, in both memory layouts, with a plain JAX loop on the same device.

    Returns:
        A description of the first difference or error, or None if the results agree.
    """

    def run_reference(step: _Step, carry: _CheckState) -> _CheckState:
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(_NUM_STEPS), step, carry)

    expected = _run_batch(run_reference)
    for coalesced in (False, True):
        try:
            actual = _run_batch(functools.partial(_run_kernel, coalesced))
        except Exception as error:  # Mosaic, MLIR and the driver each raise their own types.
            summary = str(error).partition("\n")[0][:200]
            return f"the GPU kernel's self-check raised {type(error).__name__}: {summary}"
        for name, values, reference in zip(expected._fields, actual, expected, strict=True):
            tolerance = 1e-5 if name == "step_size_sum" else 0  # exp and log are approximate.
            if mismatch_count := np.sum(~np.isclose(values, reference, rtol=tolerance, atol=0)):
                return (
                    f"the GPU kernel failed its self-check: {mismatch_count} of {values.size} "
                    f"entries of {name} differ from the reference"
                )
    return None


def _run_kernel(coalesced: bool, step: _Step, carry: _CheckState) -> _CheckState:
    return run_gpu_loop(jnp.int32(_NUM_STEPS), step, carry, coalesced)


def _run_batch(loop: Callable[[_Step, _CheckState], _CheckState]) -> _CheckState:
    """Runs every pair of a cost table and a random stream, so that no two trajectories agree."""

    def run(
        costs: Float[jax.Array, "states actions"], stream: UInt64[jax.Array, ""]
    ) -> _CheckState:
        initial = _CheckState(
            q=-costs,
            visits=jnp.zeros(costs.shape, jnp.int32),
            state=jnp.uint32(stream % _NUM_STATES),
            explore=jnp.array(False),
            step_size_sum=jnp.float64(0),
        )
        return loop(functools.partial(_run_q_learning_step, costs, stream), initial)

    generator = np.random.default_rng(0)
    costs = np.float32(generator.uniform(1, 2, (_NUM_MODELS, _NUM_STATES, _NUM_ACTIONS)))
    streams = generator.integers(2**64, size=_NUM_SEEDS, dtype=np.uint64)
    with jax.enable_x64(True):
        return jax.device_get(
            jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(costs, streams)
        )


def _run_q_learning_step(
    costs: Float[jax.Array, "states actions"],
    stream: UInt64[jax.Array, ""],
    time: Int[jax.Array, ""],
    carry: _CheckState,
) -> _CheckState:
    q, visits, state, explore, step_size_sum = carry
    action_sample, state_sample = sample_uniforms(stream, time.astype(jnp.uint64))
    action = jnp.where(explore, action_sample % _NUM_ACTIONS, lowest(q, state)[1])
    next_state = (state_sample + action) % _NUM_STATES
    visits = write(visits, read(visits, state, action) + 1, state, action)
    # Halving is exact, so a fused multiply-add cannot change a bit of q or a greedy action.
    target = read(costs, state, action) + 0.5 * lowest(q, next_state)[0]
    q = write(q, 0.5 * read(q, state, action) + 0.5 * target, state, action)
    step_size = jnp.exp(-0.8 * jnp.log(jnp.float32(read(visits, state, action))))
    return _CheckState(q, visits, next_state, state_sample < 2**30, step_size_sum + step_size)
