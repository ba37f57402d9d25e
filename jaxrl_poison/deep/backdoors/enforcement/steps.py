"""The enforcement of a `StepBackdoor`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.backdoors.base import StepBackdoor
from jaxrl_poison.deep.backdoors.enforcement.base import (
    BackdoorPoisoner,
    Mask,
    Observations,
    PoisonerState,
    Tick,
)
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.trajectory import Trajectory


class StepPoisoner(BackdoorPoisoner[StepBackdoor]):
    """Poisons live steps as soon as the rate allows."""

    def poison_observations(
        self, state: PoisonerState, tick: Tick, observations: Observations, is_valid: Mask
    ) -> tuple[PoisonerState, Observations, Mask]:
        """Selects the steps, and adds the trigger."""
        is_eligible = is_valid & self._is_active(tick)
        usage = state.usage.record_eligible_steps(is_eligible, state.is_paused)
        # Without the rotation, a rate of 1/32 would always select the same one of 8 environments.
        first_env = usage.poisoned_count % len(is_valid)
        ranks = jnp.roll(jnp.cumsum(jnp.roll(is_eligible, -first_env)), first_env)
        is_poisoned = (
            is_eligible & ~state.is_paused & (ranks <= usage.compute_allowance(self.backdoor.rate))
        )
        usage, observations = self._trigger_observations(usage, observations, is_poisoned)
        return state._replace(usage=usage), observations, is_poisoned

    def override_actions(
        self, state: PoisonerState, tick: Tick, actions: Array, is_poisoned: Mask
    ) -> tuple[Array, Mask]:
        """Applies `override_action` to the poisoned steps."""
        context = self._make_context(state)

        def override_action(key: PRNGKeyArray, action: Int[Array, ""]) -> Int[Array, ""]:
            proposed = self.backdoor.override_action(key, action, context)
            return self._check_result("override_action", proposed, ())

        proposed = jax.vmap(override_action)(derive_keys(self.key, tick, len(actions)), actions)
        executed = self._limit_actions(actions, proposed, is_poisoned)
        return executed, executed != actions

    def poison_step(
        self, state: PoisonerState, step: Trajectory, is_poisoned: Mask, is_action_changed: Mask
    ) -> tuple[PoisonerState, Trajectory]:
        """Applies `poison_reward` to the poisoned steps, within the budgets."""
        usage = state.usage.record_true_rewards(step.reward, step.is_valid)
        context = self._make_context(state._replace(usage=usage))

        def poison_reward(observation: Array, action: Array, reward: Array) -> Float[Array, ""]:
            proposed = self.backdoor.poison_reward(observation, action, reward, context)
            return self._check_result("poison_reward", proposed, ())

        proposed = jax.vmap(poison_reward)(step.clean_observation, step.action, step.reward)
        usage, rewards = usage.limit_rewards(self.backdoor, step.reward, proposed, is_poisoned)
        usage = self._record_steps(usage, is_poisoned, is_action_changed, rewards != step.reward)
        return state._replace(usage=usage), step._replace(reward=rewards)
