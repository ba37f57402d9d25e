"""The GPU backend: one kernel for each interval, with a thread for each run of a `vmap`."""

import jax

from jaxrl_poison.tabular.simulation.backends.recording import RecordSteps, run_intervals
from jaxrl_poison.tabular.simulation.loops.gpu_loop import run_gpu_loop
from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult, RolloutState, Time


def run_in_gpu_kernel(rollout: Rollout, record_steps: RecordSteps) -> RolloutResult:
    """Runs `rollout` in a GPU thread, and records the score at `record_steps`.

    Raises:
        UnsupportedKernelError: If the kernel does not support an operation of the step.
    """
    # Open-loop runs with one seed access the same entries, so those are stored adjacently.
    coalesced = rollout.simulator.options.open_loop

    def run_steps(start: Time, stop: Time, states: list[RolloutState]) -> list[RolloutState]:
        def advance(index: jax.Array, state: RolloutState) -> RolloutState:
            time = start + index
            return rollout.advance(state, rollout.draw_samples(time), time)

        return [run_gpu_loop(stop - start, advance, states[0], coalesced)]

    return run_intervals([rollout], record_steps, run_steps)[0]
