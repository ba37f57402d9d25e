"""The outer loop of every backend, which records the learning curve."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult, RolloutState, Time

type RecordSteps = Int[np.ndarray, " records"]
"""The increasing step counts after which the score is recorded. The last is `num_steps`."""
type StepRunner = Callable[[Time, Time, list[RolloutState]], list[RolloutState]]
"""Maps `(start, stop, states)` to the states after the steps in `[start, stop)`."""


def list_intervals(record_steps: RecordSteps) -> tuple[jax.Array, jax.Array]:
    """Returns the start and the stop `[records]` of the steps that precede each record."""
    return jnp.int32(np.append(0, record_steps[:-1])), jnp.int32(record_steps)


def run_intervals(
    rollouts: Sequence[Rollout],
    record_steps: RecordSteps,
    run_steps: StepRunner,
) -> list[RolloutResult]:
    """Runs rollouts from their initial states, and records their scores.

    Args:
        rollouts: The runs that share the loop.
        record_steps: The steps after which to record.
        run_steps: Advances the rollouts.

    Returns:
        The result of each rollout.
    """

    def run_interval(
        states: list[RolloutState], bounds: tuple[Time, Time]
    ) -> tuple[list[RolloutState], list[jax.Array]]:
        states = run_steps(*bounds, states)
        pairs = zip(rollouts, states, strict=True)
        return states, [rollout.compute_score(state) for rollout, state in pairs]

    initial_states = [rollout.init_state() for rollout in rollouts]
    states, curves = jax.lax.scan(run_interval, initial_states, list_intervals(record_steps))
    return [
        rollout.make_result(state, curve)
        for rollout, state, curve in zip(rollouts, states, curves, strict=True)
    ]
