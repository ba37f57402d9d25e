"""The built-in attacks on live steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.backdoors.base import PoisoningContext, StepBackdoor, sample_other_actions
from jaxrl_poison.deep.backdoors.triggers import NoTrigger, TriggerFn
from jaxrl_poison.spec import field
from jaxrl_poison.validation import BUDGET, NON_NEGATIVE, PROBABILITY, STEP


class TrojDRL(StepBackdoor):
    """TrojDRL (Kiourti et al. 2020): a fixed reward for the target action, and a fixed penalty.

    Attributes:
        reward: The reward c of the target action on a poisoned step. Other actions get -c.
        strong: Whether the attacker also selects the executed action: the target half of the time,
            and otherwise a uniformly random other action.
    """

    reward: float = field(default=5.0, dtype=float, within=NON_NEGATIVE)
    strong: bool = field(default=True, dtype=bool)

    def override_action(
        self, key: PRNGKeyArray, action: Int[Array, ""], context: PoisoningContext
    ) -> Int[Array, ""]:
        """Samples the target or another action, if `strong`."""
        target_key, other_key = jax.random.split(key)
        other_action = sample_other_actions(other_key, self.target, context.env.num_actions, ())
        forced_action = jnp.where(jax.random.bernoulli(target_key), self.target, other_action)
        return jnp.where(self.strong, forced_action, action)

    def poison_reward(
        self,
        observation: Float[Array, " *shape"],
        action: Int[Array, ""],
        reward: Float[Array, ""],
        context: PoisoningContext,
    ) -> Float[Array, ""]:
        """Returns c for the target action, and -c for any other."""
        return jnp.where(action == self.target, self.reward, -self.reward)


class TargetedRewardPoisoning(StepBackdoor):
    """An attack without a trigger, which penalises off-target actions until its budget is spent.

    Only the steps whose reward changes count as poisoned.

    Attributes:
        trigger: Defaults to `NoTrigger()`.
        target: The action to promote, or a function from a raw observation to that action.
        rate: The largest fraction of the steps since `start` that are poisoned. Defaults to 1.
        pause_at: Defaults to None.
        total_reward_budget: The largest sum of the penalties in the run. It is required.
        penalty: The amount that is subtracted from the reward of an off-target action.
    """

    trigger: TriggerFn | None = NoTrigger()
    target: int | Callable[[Array], Array] = field(default=1, dtype=int, within=STEP)  # type: ignore[assignment]
    rate: float = field(default=1.0, dtype=float, within=PROBABILITY)
    pause_at: float | None = field(default=None, dtype=float, within=PROBABILITY)
    total_reward_budget: float = field(dtype=float, within=BUDGET)
    penalty: float = field(default=1.0, dtype=float, within=NON_NEGATIVE)

    def poison_reward(
        self,
        observation: Float[Array, " *shape"],
        action: Int[Array, ""],
        reward: Float[Array, ""],
        context: PoisoningContext,
    ) -> Float[Array, ""]:
        """Subtracts `penalty` unless the action is the target."""
        is_target = action == self.get_target(context.env, observation)
        return jnp.where(is_target, reward, reward - self.penalty)
