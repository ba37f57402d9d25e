"""One step of a batch of evaluation episodes: the attack, the policy and the environment."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.enforcement import (
    AttackState,
    apply_action_attack,
    apply_observation_attack,
    init_attack_state,
)
from jaxrl_poison.deep.environments.base import EnvironmentState
from jaxrl_poison.deep.networks.distributions import Action, Categorical, Distribution, Gaussian
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.threats import add_perturbation

_AUXILIARY_OFFSET = 2**30
"""Offsets the index of the keys that few runs use, so that the others compile without them."""

type _Observations = Float[Array, " episodes *shape"]


class RolloutState(NamedTuple):
    """The state of a batch of episodes.

    Attributes:
        step: Number of steps taken.
        env: The state of each episode's environment.
        attack: The attack's state.
        is_running: Whether each episode has yet to end.
    """

    step: Int[Array, ""]
    env: EnvironmentState
    attack: AttackState
    is_running: Bool[Array, " episodes"]


class StepRecord(NamedTuple):
    """What happened in one step of each episode.

    Attributes:
        perturbed: The normalised observation after the attack, and before any smoothing noise.
        clean_action: The policy's action for the clean observation, on the same random numbers.
        action: The policy's action for the perturbed observation.
        executed_action: That action after the attack on actions.
        score: The unclipped reward.
        norm: Norm of `perturbed` minus the clean observation. NaN if the attack returned one.
        action_norm: Norm of the action's perturbation. NaN if the attack's action was invalid.
        is_finite: Whether the policy's output was valid.
    """

    perturbed: _Observations
    clean_action: Action
    action: Action
    executed_action: Action
    score: Float[Array, " episodes"]
    norm: Float[Array, " episodes"]
    action_norm: Float[Array, " episodes"]
    is_finite: Bool[Array, " episodes"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Rollout:
    """Episodes of a policy under an attack, on random numbers that depend only on the run's key.

    Attributes:
        policy: The policy.
        attack: The attack on observations or actions.
        num_episodes: Number of episodes, which run in parallel.
        samples_weights: Whether a NoisyNet samples its weights at each step.
        smoothing: Standard deviation of the noise on normalised observations, or None.
        key: The Philox key from which all random numbers derive.
    """

    policy: Policy
    attack: Attack
    num_episodes: int
    samples_weights: bool
    smoothing: float | None
    key: PRNGKeyArray

    def init(self) -> RolloutState:
        """Returns the state after resetting the environments and initialising the attack."""
        env, count = self.policy.env, self.num_episodes
        attack_key = derive_keys(self.key, _AUXILIARY_OFFSET, 1)[0]
        return RolloutState(
            step=jnp.int32(0),
            env=jax.vmap(env.reset)(derive_keys(self.key, 0, count)),
            attack=init_attack_state(self.attack, attack_key, env, count),
            is_running=jnp.ones(count, bool),
        )

    def run_step(self, state: RolloutState) -> tuple[RolloutState, StepRecord]:
        """Perturbs the observations, acts, perturbs the actions, and steps the environments.

        Args:
            state: The state before the step.

        Returns:
            The state after the step, and what happened in it.
        """
        policy, attack, clean = self.policy, self.attack, state.env.observation
        keys = derive_keys(self.key, state.step + 1, 3 + 2 * self.num_episodes)
        (weights_key, attack_key, victim_key), env_keys = keys[:3], keys[3:].reshape(-1, 2)
        sample_key, noise_key, action_attack_key = derive_keys(
            self.key, _AUXILIARY_OFFSET + state.step + 1, 3
        )

        def act(observations: _Observations) -> tuple[Action, Bool[Array, " episodes"]]:
            if self.smoothing is not None:
                noise = jax.random.normal(noise_key, observations.shape, jnp.float32)
                observations += self.smoothing * noise
            distribution = policy.compute_distribution(
                observations, weights_key if self.samples_weights else None
            )
            action = (
                distribution.mode() if policy.deterministic else distribution.sample(sample_key)
            )
            # A simulator on the host may raise on a NaN, and the status reports it anyway.
            return jnp.nan_to_num(action), _is_valid(distribution, action)

        attack_state, perturbations, attack_mask = apply_observation_attack(
            attack, state.attack, attack_key, policy.make_victim(victim_key), state.env, state.step
        )
        action, is_finite = clean_action, _ = act(clean)
        perturbed, norm = clean, jnp.zeros(self.num_episodes, jnp.float32)
        if "observation" in attack.active_channels:
            perturbed = add_perturbation(clean, perturbations)
            action, is_finite = act(perturbed)
            norm = jax.vmap(attack.threat.compute_norm)(perturbed - clean)
        attack_state, executed, action_norm = apply_action_attack(
            attack, attack_state, action_attack_key, policy.env, state.env, action, attack_mask
        )
        env_state, outcome = jax.vmap(policy.env.step)(env_keys, state.env, executed)
        is_running = state.is_running & ~outcome.ended
        record = StepRecord(
            perturbed, clean_action, action, executed, outcome.score, norm, action_norm, is_finite
        )
        return RolloutState(state.step + 1, env_state, attack_state, is_running), record


def _is_valid(distribution: Distribution, action: Action) -> Bool[Array, " episodes"]:
    if isinstance(distribution, Gaussian):
        return (jnp.isfinite(distribution.mean) & jnp.isfinite(action)).all(-1)
    is_finite = jnp.isfinite(distribution.scores)
    if isinstance(distribution, Categorical):  # A logit of -inf masks its action.
        return (is_finite | jnp.isneginf(distribution.logits)).all(-1) & is_finite.any(-1)
    return is_finite.all(-1)
