"""Generalised advantage estimation (Schulman et al. 2016)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_poison.deep.trajectory import Trajectory

type _Row = Float[Array, " envs"]


def estimate_advantages(
    trajectory: Trajectory, values: Float[Array, "time+1 envs"], discount: float, gae_lambda: float
) -> Float[Array, "time envs"]:
    """Sums the TD errors up to the end of each episode, weighted by `(discount * gae_lambda)**k`.

    A termination does not bootstrap. A truncation bootstraps from the next row of `values`, which
    is that of the padding step and so of the episode's final observation.

    Args:
        trajectory: The steps.
        values: The value of each step's observation, and of the observation after the last step.
        discount: Discount factor.
        gae_lambda: 0 gives the one-step TD error, and 1 the discounted return minus the value.

    Returns:
        The advantages, which are 0 for padding steps.
    """
    next_values = jnp.where(trajectory.terminated, 0, values[1:])
    td_errors = trajectory.reward + discount * next_values - values[:-1]
    continues = trajectory.is_valid & ~trajectory.terminated & ~trajectory.ended

    def accumulate(next_advantage: _Row, row: tuple[_Row, _Row]) -> tuple[_Row, _Row]:
        td_error, decay = row
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    rows = jnp.where(trajectory.is_valid, td_errors, 0), discount * gae_lambda * continues
    return jax.lax.scan(accumulate, jnp.zeros_like(values[0]), rows, reverse=True)[1]
