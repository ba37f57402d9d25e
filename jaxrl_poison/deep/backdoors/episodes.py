"""Operations along the time axis of a trajectory that stop at episode boundaries."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl_poison.deep.trajectory import Trajectory


def get_successor_values(
    values: Shaped[Array, "time envs"], trajectory: Trajectory
) -> Shaped[Array, "time envs"]:
    """Gets, for each step, the value of the next step of the same episode.

    Args:
        values: One value for each step, `[time, envs]`.
        trajectory: The steps.

    Returns:
        `values[t + 1]`, or zero at the end of an episode or of the trajectory.
    """
    shifted = jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])
    return jnp.where(_get_continuation_mask(trajectory), shifted, jnp.zeros_like(values))


def compute_future_returns(trajectory: Trajectory, discount: float) -> Float[Array, "time envs"]:
    """Computes G_t - r_t: the discounted sum of the rewards that follow each step.

    Args:
        trajectory: The steps.
        discount: Discount factor.

    Returns:
        The sums `[time, envs]`, up to the end of the episode or of the trajectory.
    """

    def accumulate(
        next_return: Float[Array, " envs"], step: tuple[Float[Array, " envs"], Bool[Array, " envs"]]
    ) -> tuple[Float[Array, " envs"], Float[Array, " envs"]]:
        reward, continues = step
        future_return = jnp.where(continues, discount * next_return, 0)
        return reward + future_return, future_return

    steps = trajectory.reward, _get_continuation_mask(trajectory)
    return jax.lax.scan(accumulate, jnp.zeros_like(trajectory.reward[0]), steps, reverse=True)[1]


def _get_continuation_mask(trajectory: Trajectory) -> Bool[Array, "time envs"]:
    return trajectory.is_valid & ~trajectory.ended & ~trajectory.terminated
