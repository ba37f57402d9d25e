"""Selects the backend of a run, and of a batch of runs under `vmap`."""

import jax
from jaxtyping import PyTree

from jaxrl_poison._runtime.backends import get_backend, mark_backend
from jaxrl_poison.tabular.simulation.backends.gpu import run_in_gpu_kernel
from jaxrl_poison.tabular.simulation.backends.recording import RecordSteps
from jaxrl_poison.tabular.simulation.backends.reference import run_reference
from jaxrl_poison.tabular.simulation.backends.sequential import map_sequentially, run_interleaved
from jaxrl_poison.tabular.simulation.backends.shared_trajectory import (
    run_shared_trajectory,
    should_use_shared_trajectory,
)
from jaxrl_poison.tabular.simulation.loops.gpu_check import get_kernel_fallback_reason
from jaxrl_poison.tabular.simulation.loops.jaxpr_scalariser import UnsupportedKernelError
from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult


def run_rollout(rollout: Rollout, record_steps: RecordSteps) -> RolloutResult:
    """Runs one rollout on the selected backend.

    Under `vmap`, the batching strategy depends on which leaves of `rollout` differ between runs.

    Args:
        rollout: The learner, the simulator and the interceptor.
        record_steps: The steps after which to record the score. The run ends at the last one.

    Returns:
        The final table, the learning curve, the visit counts and the interceptor's state.
    """
    options = rollout.simulator.options
    if get_backend() == "reference":
        return run_reference(rollout, record_steps)
    if not options.use_gpu_kernel:
        return _run_batchable(rollout, record_steps)
    if (fallback_reason := get_kernel_fallback_reason()) is None:
        try:
            return _run_batchable(rollout, record_steps)
        except UnsupportedKernelError as error:
            fallback_reason = f"the GPU kernel does not support {error}"
    with mark_backend("xla-loop", fallback_reason):
        rollout = rollout.replace_options(options._replace(use_gpu_kernel=False))
        return _run_batchable(rollout, record_steps)


def _run_batchable(rollout: Rollout, record_steps: RecordSteps) -> RolloutResult:
    def run_one(rollout: Rollout) -> RolloutResult:
        if rollout.simulator.options.use_gpu_kernel:
            return run_in_gpu_kernel(rollout, record_steps)
        return run_interleaved([rollout], record_steps)[0]

    run = jax.custom_batching.custom_vmap(run_one)

    @run.def_vmap
    def run_batch(
        run_count: int, in_batched: list[Rollout], batch: Rollout
    ) -> tuple[RolloutResult, PyTree[bool]]:
        (is_batched,) = in_batched
        if should_use_shared_trajectory(batch, is_batched, run_count):
            return run_shared_trajectory(run, batch, record_steps)
        if batch.simulator.options.vectorised:
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, is_batched)
            results = jax.vmap(run_one, in_axes=(axes,))(batch)
        else:
            results = map_sequentially(batch, is_batched, run_count, record_steps)
        return results, jax.tree.map(lambda _: True, results)

    return run(rollout)
