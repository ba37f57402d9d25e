"""One iteration of training: a trajectory, and the update of any `Agent` from it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.enforcement import init_attack_state
from jaxrl_poison.deep.defences.regularisation import make_regularisers
from jaxrl_poison.deep.metrics import TrainingMetrics
from jaxrl_poison.deep.networks.functional import Weights
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.deep.training_tick import TickKeys, TickRunner, TrainingState
from jaxrl_poison.experiment import Stream


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingLoop:
    """The training loop. An *iteration* is `agent.trajectory_length` ticks and one update.

    Attributes:
        runner: The components of the run.
        key: The run's PRNG key. All random numbers depend only on it and on the iteration.
        record_iterations: The iteration counts after which the learning curve is recorded.
    """

    runner: TickRunner
    key: PRNGKeyArray
    record_iterations: Int[np.ndarray, " records"]

    def init(self, weights: Weights | None) -> TrainingState:
        """Resets the environments, and initialises the agent, the attack and the metrics.

        Args:
            weights: Trained weights to start from, or None for random ones.

        Returns:
            The state before the first iteration.
        """
        runner, agent, env = self.runner, self.runner.agent, self.runner.setup.env
        attack_key = Stream.ATTACK.derive_key(self.key)
        adversary_key = Stream.LEARNER.derive_key(attack_key)
        attack_env = env.replace(unit=runner.budget_unit)
        return TrainingState(
            env=jax.vmap(env.reset)(derive_keys(self._derive_loop_key(), 0, agent.num_envs)),
            agent=agent.init(runner.setup, Stream.LEARNER.derive_key(self.key), weights),
            attack=init_attack_state(runner.attack, attack_key, attack_env, agent.num_envs),
            backdoor=runner.poisoner.init(),
            adversary=runner.adversary and runner.adversary.init(adversary_key),
            metrics=TrainingMetrics.init(agent.num_envs, len(self.record_iterations)),
        )

    def run_iterations(
        self, state: TrainingState, start: Int[Array, ""], stop: Int[Array, ""]
    ) -> TrainingState:
        """Runs the iterations from `start` up to, but excluding, `stop`."""
        run_iteration = functools.partial(self._run_iteration, self._derive_loop_key())
        return jax.lax.fori_loop(start, stop, run_iteration, state)

    def _run_iteration(
        self, loop_key: PRNGKeyArray, iteration: Int[Array, ""], state: TrainingState
    ) -> TrainingState:
        """Collects one trajectory, and lets the agent learn from it."""
        runner, agent, length = self.runner, self.runner.agent, self.runner.agent.trajectory_length
        ticks = iteration * length + jnp.arange(length, dtype=jnp.int32)
        # Each component has a fixed key, used or not, so a run is paired with its control.
        keys = derive_keys(loop_key, iteration + 1, length * (5 + 2 * agent.num_envs))
        keys = keys.reshape(length, -1)
        tick_keys = TickKeys._make([*keys[:, :5].T, keys[:, 5:].reshape(length, -1, 2)])
        state, records = jax.lax.scan(runner.run_tick, state, (ticks, tick_keys))
        trajectory, outcomes = records
        if runner.adversary is not None:
            adversary_state = runner.adversary.update(
                state.adversary, tick_keys.rehearsal, ticks, trajectory, state.env.observation
            )
            state = state._replace(adversary=adversary_state)
        backdoor, trajectory = runner.poisoner.poison_rollout(state.backdoor, ticks[0], trajectory)

        step = ticks[0] * agent.num_envs
        filter_fn = functools.partial(runner.filter_observation, ticks[-1] * agent.num_envs)
        regularisers = make_regularisers(
            runner.defence, runner.setup, runner.budget_unit, runner.defence_start, step
        )
        agent_state = agent.update(
            runner.setup,
            state.agent,
            tick_keys.update[0],
            ticks[0],
            trajectory,
            jax.vmap(filter_fn)(state.env.observation),
            regularisers,
        )
        backdoor, agent_state = runner.poisoner.finish_iteration(
            backdoor, ticks[0], trajectory, agent_state
        )
        record_index = (iteration >= jnp.asarray(self.record_iterations, jnp.int32)).sum()
        metrics = state.metrics.record_outcomes(outcomes, record_index)
        return state._replace(agent=agent_state, backdoor=backdoor, metrics=metrics)

    def _derive_loop_key(self) -> PRNGKeyArray:
        return make_philox_key(Stream.ENVIRONMENT.derive_key(self.key))
