"""The reference backend: one step at a time in plain JAX. The others are tested against it."""

import jax

from jaxrl_poison._runtime.backends import mark_backend
from jaxrl_poison.tabular.environment.simulator import StaticOptions
from jaxrl_poison.tabular.simulation.backends.recording import RecordSteps, run_intervals
from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult, RolloutState, Time


def run_reference(rollout: Rollout, record_steps: RecordSteps) -> RolloutResult:
    """Runs `rollout` without its static options, and records the score at `record_steps`."""
    rollout = rollout.replace_options(StaticOptions())

    def advance(time: Time, state: RolloutState) -> RolloutState:
        return rollout.advance(state, rollout.draw_samples(time), time)

    def run_steps(start: Time, stop: Time, states: list[RolloutState]) -> list[RolloutState]:
        return [jax.lax.fori_loop(start, stop, advance, states[0])]

    with mark_backend("reference"):
        return run_intervals([rollout], record_steps, run_steps)[0]
