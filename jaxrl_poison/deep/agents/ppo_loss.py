"""The clipped surrogate loss of PPO (Schulman et al. 2017)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian

_MAX_LOG_RATIO = 20.0
"""Prevents an overflow for a stored action that the policy did not sample, as after a backdoor."""


class Samples(NamedTuple):
    """The steps of a trajectory on one axis, with what was computed before the first epoch.

    Attributes:
        observation: The agent's inputs.
        action: The agent's actions, before any clipping.
        log_prob: Log-probability of each action under the weights that collected the trajectory.
        advantage: The standardised advantages.
        value_target: The standardised lambda-returns.
        is_valid: 0 for a padding step, and otherwise 1.
    """

    observation: Float[Array, " batch *shape"]
    action: Real[Array, " batch *action_shape"]
    log_prob: Float[Array, " batch"]
    advantage: Float[Array, " batch"]
    value_target: Float[Array, " batch"]
    is_valid: Float[Array, " batch"]


def compute_ppo_losses(
    distribution: Categorical | Gaussian,
    values: Float[Array, " batch"],
    samples: Samples,
    clip_range: float,
    value_weight: float,
    entropy_weight: float,
) -> Float[Array, " batch"]:
    """Computes -min(r A, clip(r) A) + value_weight (V - target)^2 / 2 - entropy_weight H.

    Args:
        distribution: The current policy at each observation, whose entropy is H.
        values: The current standardised value V of each observation.
        samples: The steps, with their advantages A.
        clip_range: The probability ratio r of each action is clipped to 1 plus or minus this.
        value_weight: Coefficient of the value loss.
        entropy_weight: Coefficient of the entropy.

    Returns:
        The loss of each step, which is 0 for a padding step.
    """
    # Masked before `exp`, so that a padding step's ratio cannot overflow into the gradient.
    log_ratio = samples.is_valid * (distribution.log_prob(samples.action) - samples.log_prob)
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    clipped_ratio = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    surrogate = jnp.minimum(ratio * samples.advantage, clipped_ratio * samples.advantage)
    value_loss = (values - samples.value_target) ** 2 / 2
    losses = value_weight * value_loss - surrogate - entropy_weight * distribution.entropy()
    return samples.is_valid * losses
