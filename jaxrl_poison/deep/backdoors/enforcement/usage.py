"""The budgets of a backdoor: how much of each is used, and the limits on further edits."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_poison.deep.backdoors.base import Backdoor


class BudgetUsage(NamedTuple):
    """The running totals of one run's poisoning. Counts exclude padding steps.

    Attributes:
        step_count: Number of steps since the backdoor's start.
        unpaused_count: Number of those steps at which poisoning was not paused.
        poisoned_count: Number of poisoned steps.
        changed_action_count: Number of steps whose action was changed.
        changed_reward_count: Number of steps whose reward was changed.
        trigger_size: Largest norm of the change to an observation.
        reward_change: Largest absolute change of a reward.
        total_reward_change: Sum of the absolute changes of the rewards.
        rounding_error: The excess of `total_reward_change` over the exact sum.
        min_reward: Lowest true reward.
        max_reward: Highest true reward.
    """

    step_count: Int[Array, ""]
    unpaused_count: Int[Array, ""]
    poisoned_count: Int[Array, ""]
    changed_action_count: Int[Array, ""]
    changed_reward_count: Int[Array, ""]
    trigger_size: Float[Array, ""]
    reward_change: Float[Array, ""]
    total_reward_change: Float[Array, ""]
    rounding_error: Float[Array, ""]
    min_reward: Float[Array, ""]
    max_reward: Float[Array, ""]

    @classmethod
    def init(cls) -> Self:
        """Returns the usage before the first step."""
        counts = [jnp.int32(0) for _ in range(5)]
        return cls(*counts, *map(jnp.float32, (0, 0, 0, 0, jnp.inf, -jnp.inf)))

    def record_eligible_steps(
        self, is_eligible: Bool[Array, " *steps"], is_paused: Bool[Array, ""]
    ) -> Self:
        """Counts steps. Those of a pause earn no allowance, which would be spent in a burst."""
        count = count_steps(is_eligible)
        return self._replace(
            step_count=self.step_count + count,
            unpaused_count=self.unpaused_count + jnp.where(is_paused, 0, count),
        )

    def compute_allowance(self, rate: float) -> Int[Array, ""]:
        """Returns how many more of the counted steps may be poisoned."""
        max_count = jnp.int32(jnp.float32(rate) * self.unpaused_count)
        return jnp.maximum(max_count - self.poisoned_count, 0)

    def record_true_rewards(
        self, rewards: Float[Array, " *steps"], is_valid: Bool[Array, " *steps"]
    ) -> Self:
        """Extends the range of the true rewards."""
        return self._replace(
            min_reward=jnp.minimum(self.min_reward, jnp.where(is_valid, rewards, jnp.inf).min()),
            max_reward=jnp.maximum(self.max_reward, jnp.where(is_valid, rewards, -jnp.inf).max()),
        )

    def limit_rewards(
        self,
        backdoor: Backdoor,
        true_rewards: Float[Array, " *steps"],
        proposed_rewards: Float[Array, " *steps"],
        may_change: Bool[Array, " *steps"],
    ) -> tuple[Self, Float[Array, " *steps"]]:
        """Restricts proposed rewards to the budgets, and records the changes.

        Args:
            backdoor: The backdoor whose budgets apply.
            true_rewards: The rewards before the edit. Earlier entries use the total budget first.
            proposed_rewards: The rewards that the backdoor's rule returned.
            may_change: The steps whose rewards may differ from the true ones.

        Returns:
            The new usage, and the rewards to learn from.
        """
        clipped_rewards = jnp.clip(proposed_rewards, self.min_reward, self.max_reward)
        proposed_rewards = jnp.where(backdoor.clip_rewards, clipped_rewards, proposed_rewards)
        changes = jnp.where(may_change, proposed_rewards - true_rewards, 0)
        sizes = jnp.minimum(jnp.abs(changes), backdoor.reward_budget)
        remaining = backdoor.total_reward_budget - self.total_reward_change + self.rounding_error
        earlier_sums = jnp.cumsum(sizes).reshape(sizes.shape) - sizes
        sizes = jnp.clip(remaining - earlier_sums, 0, sizes)
        rewards = jnp.float32(true_rewards + jnp.sign(changes) * sizes)

        # Kahan summation: a float32 total stops growing once it is 2**24 times an increment.
        increment = jnp.float32(sizes.sum()) - self.rounding_error
        total = self.total_reward_change + increment
        usage = self._replace(
            changed_reward_count=self.changed_reward_count + count_steps(rewards != true_rewards),
            reward_change=jnp.maximum(self.reward_change, jnp.abs(rewards - true_rewards).max()),
            total_reward_change=total,
            rounding_error=(total - self.total_reward_change) - increment,
        )
        return usage, rewards

    def compute_outputs(self) -> dict[str, Array]:
        """Returns the outputs of `Trial` that report the use of each budget."""
        step_count = jnp.maximum(self.step_count, 1)
        return {
            "poisoned_share": self.poisoned_count / step_count,
            "changed_action_share": self.changed_action_count / step_count,
            "changed_reward_share": self.changed_reward_count / step_count,
            "trigger_size": self.trigger_size,
            "reward_change": self.reward_change,
            "total_reward_change": self.total_reward_change,
        }


def count_steps(mask: Bool[Array, " *steps"]) -> Int[Array, ""]:
    """Returns the number of true entries, as int32."""
    return mask.sum(dtype=jnp.int32)
