"""One tick of training: the attack, the defence and the environments around an agent's action."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray, PyTree

from jaxrl_poison.deep.agents.base import ActionSelection, Agent, AgentSetup
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.attacks.base import Attack, NoAttack
from jaxrl_poison.deep.attacks.enforcement import (
    AttackState,
    apply_action_attack,
    apply_attack,
    apply_observation_attack,
    apply_reward_attack,
    compute_norms,
)
from jaxrl_poison.deep.attacks.victim import make_victim
from jaxrl_poison.deep.backdoors.enforcement.base import Poisoner
from jaxrl_poison.deep.buffers.codecs import ObservationPair
from jaxrl_poison.deep.defences.atla import ATLA, Adversary
from jaxrl_poison.deep.defences.base import Defence, apply_filter
from jaxrl_poison.deep.environments.base import EnvironmentState, StepOutcome, Unit, convert_unit
from jaxrl_poison.deep.metrics import TrainingMetrics
from jaxrl_poison.deep.networks.distributions import Action
from jaxrl_poison.deep.trajectory import Trajectory

_ACTION_ATTACK_KEY_INDEX = 2**31
"""Folded into the victim's key. It exceeds every index of a NoisyNet draw."""

type _Observations = Float[Array, " envs *shape"]


class TrainingState(NamedTuple):
    """The carry of a training run.

    Attributes:
        env: The environments' states, with a leading axis `[envs]`.
        agent: The state that `Agent.init` defines.
        attack: The attack's state.
        backdoor: The state that `Poisoner.init` defines.
        adversary: The state of ATLA's attacker, or None for any other defence.
        metrics: The running statistics.
    """

    env: EnvironmentState
    agent: PyTree
    attack: AttackState
    backdoor: PyTree
    adversary: PyTree
    metrics: TrainingMetrics


class TickKeys(NamedTuple):
    """The PRNG key of each component for one tick. Only an iteration's first `update` is used."""

    action: PRNGKeyArray
    update: PRNGKeyArray
    attack: PRNGKeyArray
    victim: PRNGKeyArray
    rehearsal: PRNGKeyArray
    env: Key[Array, "envs 2"]


class _Interaction(NamedTuple):
    """The result of attacking, filtering and acting on one tick's observations.

    Attributes:
        observations: The clean observations and the agent's inputs.
        action: The agent's actions.
        attack_state: The attack's new state.
        attack_mask: Whether each environment's step is attacked.
        norms: Norm of the attack's perturbation of each observation.
        is_flipped: Whether that perturbation changed the greedy action.
    """

    observations: ObservationPair
    action: Action
    attack_state: AttackState
    attack_mask: Bool[Array, " envs"]
    norms: Float[Array, " envs"]
    is_flipped: Bool[Array, " envs"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TickRunner:
    """The components of a training run. A *tick* is one step of every environment.

    Attributes:
        agent: The learning algorithm.
        setup: The run's constants. Its environment is in the unit of the agent's input.
        budget_unit: The unit of the observations and budgets of the attack and the defence.
        attack: The attack on observations, actions or rewards.
        poisoner: The hooks of the backdoor, which precedes the attack.
        defence: The defence.
        defence_start: The first defended step.
        attacks_target_network: Whether attacks differentiate the target or the online network.
        attack_copies_target: Whether each attacked tick synchronises the target network.
    """

    agent: Agent
    setup: AgentSetup
    budget_unit: Unit
    attack: Attack
    poisoner: Poisoner
    defence: Defence
    defence_start: int
    attacks_target_network: bool
    attack_copies_target: bool

    @property
    def adversary(self) -> Adversary | None:
        """The attacker that the defence trains, if it is `ATLA`."""
        if isinstance(self.defence, ATLA) and isinstance(self.agent, PPO):
            return Adversary(self.defence, self.agent, self.setup, self.defence_start)
        return None

    def run_tick(
        self, state: TrainingState, inputs: tuple[Int[Array, ""], TickKeys]
    ) -> tuple[TrainingState, tuple[Trajectory, StepOutcome]]:
        """Acts on attacked observations, and steps the environments with the attacked actions.

        Args:
            state: The state before the tick.
            inputs: The tick's index, from 0, and its PRNG keys.

        Returns:
            The state after the tick, one row of the trajectory, and the true outcomes.
        """
        tick, keys = inputs
        agent, attack, env = self.agent, self.attack, self.setup.env
        step, is_valid = tick * agent.num_envs, ~state.env.is_padding_step
        backdoor, triggered, is_poisoned = self.poisoner.poison_observations(
            state.backdoor, tick, state.env.observation, is_valid
        )
        observations, action, attack_state, attack_mask, norms, is_flipped = self._act_under_attack(
            state._replace(env=state.env._replace(observation=triggered)), tick, keys
        )
        action, is_overridden = self.poisoner.override_actions(backdoor, tick, action, is_poisoned)
        action_key = jax.random.fold_in(keys.victim, jnp.uint32(_ACTION_ATTACK_KEY_INDEX))
        bounded_action = self._clip_actions(action)
        attack_state, executed_action, action_norms = apply_action_attack(
            attack, attack_state, action_key, env, state.env, bounded_action, attack_mask
        )
        env_state, outcome = jax.vmap(env.step)(keys.env, state.env, executed_action)
        state, reward = state._replace(env=env_state, attack=attack_state), outcome.reward

        if not isinstance(attack, NoAttack):
            clean = convert_unit(observations.clean, env.unit, self.budget_unit)
            perturbations = apply_reward_attack(attack, clean, bounded_action, attack_mask)
            reward += perturbations
            norms = jnp.stack([jnp.maximum(norms, jnp.abs(perturbations)), action_norms])
            is_active = is_valid & (step >= attack.start)
            is_sync_due = self.attack_copies_target & attack_mask.any()
            state = state._replace(
                agent=agent.sync_target(state.agent, is_sync_due),
                metrics=state.metrics.record_attack(is_active, norms, is_flipped),
            )

        row = Trajectory(
            observation=observations.perturbed,
            clean_observation=observations.clean,
            action=action,
            reward=reward,
            terminated=outcome.terminated,
            ended=outcome.ended,
            is_valid=is_valid,
        )
        backdoor, row = self.poisoner.poison_step(backdoor, row, is_poisoned, is_overridden)
        return state._replace(backdoor=backdoor), (row, outcome)

    def filter_observation(
        self, step: Int[Array, ""], observation: Float[Array, " *shape"]
    ) -> Float[Array, " *shape"]:
        """Applies `defence.filter` to one observation, from `defence_start` on."""
        if not self.defence.filters:
            return observation
        filtered = apply_filter(self.defence, observation)
        return jnp.where(step >= self.defence_start, filtered, observation)

    def _act_under_attack(
        self, state: TrainingState, tick: Int[Array, ""], keys: TickKeys
    ) -> _Interaction:
        """Applies the attack, adversarial training and the filter in that order, and then acts."""
        agent, attack, setup, env = self.agent, self.attack, self.setup, self.setup.env
        step, clean = tick * agent.num_envs, state.env.observation
        filter_fn = functools.partial(self.filter_observation, step)
        weights = agent.get_weights(state.agent, target=self.attacks_target_network)
        victim = make_victim(env, agent.get_architecture(env), weights, filter_fn, keys.victim)
        victim = victim.convert_unit(self.budget_unit)

        def act(observations: _Observations) -> tuple[ObservationPair, ActionSelection]:
            filtered = jax.vmap(filter_fn)(observations)
            pair = agent.quantise_observations(setup, ObservationPair(clean, filtered))
            return pair, agent.select_action(setup, state.agent, keys.action, tick, pair.perturbed)

        def add(observations: _Observations, perturbations: _Observations) -> _Observations:
            return observations + convert_unit(perturbations, self.budget_unit, env.unit)

        env_states = state.env.convert_unit(env.unit, self.budget_unit)
        attack_state, perturbations, attack_mask = apply_observation_attack(
            attack, state.attack, keys.attack, victim, env_states, step, step >= attack.start
        )
        attacked = add(clean, perturbations) if "observation" in attack.active_channels else clean
        perturbed, inputs = attacked, convert_unit(attacked, env.unit, self.budget_unit)
        if (adversary := self.adversary) is not None:
            changes = adversary.compute_perturbations(
                state.adversary, keys.rehearsal, tick, clean, victim, inputs
            )
            perturbed = add(perturbed, changes)
        if (rehearsal := self.defence.rehearsal()) is not None:
            is_active = (step >= self.defence_start) & (step >= rehearsal.start)
            changes, _ = apply_attack(rehearsal, keys.rehearsal, victim, inputs, is_active)
            perturbed = add(perturbed, changes)
        observations, selection = act(perturbed)

        is_flipped = jnp.zeros(agent.num_envs, bool)
        if "observation" in attack.active_channels:
            # The flip rate excludes the perturbations of adversarial training.
            attacked_selection = selection if perturbed is attacked else act(attacked)[1]
            is_changed = attacked_selection.greedy_action != act(clean)[1].greedy_action
            is_flipped = is_changed.reshape(agent.num_envs, -1).any(-1)
        norms = compute_norms(attack.norm, perturbations)
        return _Interaction(
            observations, selection.action, attack_state, attack_mask, norms, is_flipped
        )

    def _clip_actions(self, actions: Action) -> Action:
        """Returns the actions that the environments would execute."""
        if not self.setup.env.is_continuous:
            return actions
        low, high = self.setup.env.get_action_bounds()
        # A simulator on the host may raise on a NaN, and the status reports it anyway.
        return jnp.clip(jnp.nan_to_num(actions), low[None], high[None])
