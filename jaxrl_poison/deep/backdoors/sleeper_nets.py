"""SleeperNets (Rathbun et al. 2024)."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxrl_poison.deep.backdoors.base import PoisoningContext, TrajectoryBackdoor
from jaxrl_poison.deep.backdoors.episodes import compute_future_returns, get_successor_values
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.spec import field
from jaxrl_poison.validation import NON_NEGATIVE, PROBABILITY


class SleeperNets(TrajectoryBackdoor):
    """SleeperNets (Rathbun et al. 2024): rewards that cancel the return after a poisoned step.

    A poisoned step's reward becomes ±c - alpha (G_t - r_t), with G_t the true discounted return.
    The reward of the previous step, unless it is also poisoned, falls by the discounted change, so
    that earlier returns are preserved.

    Attributes:
        reward: The constant c: positive for the target action, and negative for any other.
        alpha: The fraction of the later return that is cancelled.
    """

    reward: float = field(default=5.0, dtype=float, within=NON_NEGATIVE)
    alpha: float = field(default=0.5, dtype=float, within=PROBABILITY)

    def poison_trajectory(
        self,
        key: PRNGKeyArray,
        trajectory: Trajectory,
        is_poisoned: Bool[Array, "time envs"],
        context: PoisoningContext,
    ) -> Trajectory:
        """Replaces the poisoned rewards, and compensates in the previous ones."""
        true_reward = trajectory.reward
        poisoned_reward = jnp.where(trajectory.action == self.target, self.reward, -self.reward)
        poisoned_reward -= self.alpha * compute_future_returns(trajectory, context.discount)
        # Clipped here too, so that the compensation matches the change that the trial allows.
        clipped_reward = jnp.clip(poisoned_reward, context.min_reward, context.max_reward)
        poisoned_reward = jnp.where(self.clip_rewards, clipped_reward, poisoned_reward)
        change = jnp.where(is_poisoned, poisoned_reward - true_reward, 0)
        change = jnp.clip(change, -self.reward_budget, self.reward_budget)
        compensation = -context.discount * get_successor_values(change, trajectory)
        return trajectory._replace(
            reward=true_reward + jnp.where(is_poisoned, change, compensation)
        )
