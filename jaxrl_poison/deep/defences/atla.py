"""ATLA: training against an attacker that learns alongside the agent."""

import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from jaxrl_poison.deep.agents.base import AgentSetup, PolicyFn
from jaxrl_poison.deep.agents.ppo import PPO, PPOState
from jaxrl_poison.deep.attacks.actuators import DirectActuator
from jaxrl_poison.deep.attacks.adversary import make_command_environment
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.defences.base import NoDefence, RampedDefence, compute_progress
from jaxrl_poison.deep.defences.regularisation import make_regularisers
from jaxrl_poison.deep.networks.distributions import Gaussian
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.spec import field
from jaxrl_poison.validation import NON_NEGATIVE, POSITIVE, PROBABILITY

type _Observations = Float[Array, " envs *shape"]
type _Losses = Float[Array, " batch"]


class ATLA(RampedDefence):
    """Alternating training with a learned adversary (Zhang et al. 2021), for `PPO`.

    The adversary is a second PPO agent of the same size. As in SA-RL, it sees the clean
    observation, chooses the perturbation, and receives minus the agent's reward. The two take turns
    to learn from each rollout, where the paper collects a rollout for each.

    Attributes:
        adversary_kl_weight: Coefficient of the KL divergence from the adversary's policy to a
            standard normal, which replaces its entropy bonus. It keeps the adversary random and
            its mean within the clipped range, so that the agent does not overfit to it.
        adversary_step_ratio: The adversary's learning rate, as a multiple of the agent's.
    """

    ramp: float = field(default=0.5, dtype=float, within=PROBABILITY)
    adversary_kl_weight: float = field(default=0.03, dtype=float, within=NON_NEGATIVE)
    adversary_step_ratio: float = field(default=3.0, dtype=float, within=POSITIVE)

    start_fraction = 0.125


@dataclasses.dataclass(frozen=True, eq=False)
class Adversary:
    """ATLA's attacker in one training run. It observes in the unit of the victim's input.

    Attributes:
        defence: The settings.
        victim_agent: The agent that is defended.
        victim_setup: The constants of its run.
        start: The first defended step.
    """

    defence: ATLA
    victim_agent: PPO
    victim_setup: AgentSetup
    start: int

    def init(self, key: PRNGKeyArray) -> PPOState:
        """Returns the attacker's initial state."""
        return self._agent.init(self._setup, key)

    def compute_perturbations(
        self,
        state: PPOState,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        clean: _Observations,
        victim: Victim,
        observations: _Observations,
    ) -> _Observations:
        """Samples the perturbations of one tick, which are 0 before `start`.

        Args:
            state: The attacker's state.
            key: PRNG key for its actions.
            tick: Index of the tick.
            clean: The attacker's inputs.
            victim: Supplies the observation bounds, in the unit of the budget.
            observations: The observations to perturb, in that unit.

        Returns:
            Perturbations within the current radius, in that unit.
        """
        step = tick * self.victim_agent.num_envs
        progress = compute_progress(step, self.start, self.victim_setup.num_steps)
        threat = self.defence.make_threat(progress)
        perturb = functools.partial(DirectActuator().compute_perturbation, victim, threat)
        commands = self._sample_commands(state, key, tick, clean)
        return jnp.where(step >= self.start, jax.vmap(perturb)(observations, commands), 0)

    def update(
        self,
        state: PPOState,
        action_keys: Key[Array, " time"],
        ticks: Int[Array, " time"],
        trajectory: Trajectory,
        final_observations: _Observations,
    ) -> PPOState:
        """Learns from the victim's trajectory, if that began at or after `start`.

        Args:
            state: The attacker's state, with which the trajectory was collected.
            action_keys: The keys that `compute_perturbations` received, which give its commands.
            ticks: Index of each tick.
            trajectory: The victim's steps.
            final_observations: The clean observations that follow them.

        Returns:
            The new state.
        """
        setup, step = self._setup, ticks[0] * self.victim_agent.num_envs

        def learn(state: PPOState) -> PPOState:
            clean, key = trajectory.clean_observation, jax.random.fold_in(action_keys[0], 1)
            sample_fn = jax.vmap(functools.partial(self._sample_commands, state))
            commands = sample_fn(action_keys, ticks, clean)
            steps = trajectory._replace(
                observation=clean, action=commands, reward=-trajectory.reward
            )
            regularisers = make_regularisers(NoDefence(), setup, setup.env.unit, 0, step)
            regularisers = regularisers._replace(policy_loss=self._add_kl_penalty)
            return self._agent.update(
                setup, state, key, ticks[0], steps, final_observations, regularisers
            )

        return jax.lax.cond(step >= self.start, learn, lambda state: state, state)

    @property
    def _agent(self) -> PPO:
        step_size = self.defence.adversary_step_ratio * self.victim_agent.step_size
        return self.victim_agent.replace(step_size=step_size, entropy_weight=0.0, initial_std=1.0)

    @property
    def _setup(self) -> AgentSetup:
        env = make_command_environment(self.victim_setup.env, DirectActuator())
        return self.victim_setup._replace(env=env)

    def _add_kl_penalty(
        self, losses: _Losses, policy_fn: PolicyFn, observations: _Observations, key: PRNGKeyArray
    ) -> _Losses:
        distribution = cast(Gaussian, policy_fn(observations))
        prior = Gaussian.broadcast(jnp.zeros_like(distribution.mean), 0, -1, 1)
        return losses + self.defence.adversary_kl_weight * distribution.kl_divergence(prior)

    def _sample_commands(
        self, state: PPOState, key: PRNGKeyArray, tick: Int[Array, ""], clean: _Observations
    ) -> Float[Array, "envs features"]:
        return self._agent.select_action(self._setup, state, key, tick, clean).action
