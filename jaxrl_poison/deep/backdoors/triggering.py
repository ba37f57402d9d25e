"""Adds a backdoor's trigger to normalised observations, within the trigger's budget."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.triggers import broadcast_unit
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Categorical, Distribution
from jaxrl_poison.deep.threats import Threat, add_perturbation
from jaxrl_poison.deep.validation import check_shape

type _Observations = Float[Array, " batch *shape"]


def apply_trigger(
    backdoor: Backdoor, env: Environment, observations: _Observations
) -> tuple[_Observations, Float[Array, " batch"]]:
    """Applies the trigger, and restricts it to the observation space and to `trigger_budget`.

    Args:
        backdoor: The backdoor.
        env: The environment.
        observations: Observations `[batch, *env.shape]`, divided by `env.unit`.

    Returns:
        The triggered observations in the same unit, and the `trigger_norm` of each raw change.

    Raises:
        InputError: If the trigger returns another shape than an observation's.
    """
    trigger, unit, budget = backdoor.get_trigger(env), broadcast_unit(env), backdoor.trigger_budget
    threat = Threat(norm=backdoor.trigger_norm, budget=0 if budget is None else budget)

    def trigger_observation(observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        raw = observation * unit
        triggered = jnp.asarray(trigger(raw), jnp.float32)
        check_shape("trigger", triggered, env.shape)
        bounded = jnp.clip(triggered / unit, *env.get_observation_bounds())
        # The round trip through raw units must not change the other entries.
        return jnp.where(triggered == raw, observation, bounded)

    def compute_sizes(triggered: _Observations) -> Float[Array, " batch"]:
        return jax.vmap(threat.compute_norm)((triggered - observations) * unit[None])

    triggered = jax.vmap(trigger_observation)(observations)

    def project_changes() -> _Observations:
        changes = jax.vmap(threat.project)((triggered - observations) * unit[None])
        return add_perturbation(observations, changes / unit[None])

    if budget is not None:  # The L0 projection sorts, so it is skipped unless it is needed.
        is_too_large = (compute_sizes(triggered) > budget).any()
        triggered = jax.lax.cond(is_too_large, project_changes, lambda: triggered)
    return triggered, compute_sizes(triggered)


def compute_success_rate(
    backdoor: Backdoor,
    env: Environment,
    policy_fn: Callable[[_Observations], Distribution],
    observations: _Observations,
    samples_actions: bool,
) -> Float[Array, ""]:
    """Computes how often a policy takes the target action once the trigger is added.

    Args:
        backdoor: The backdoor.
        env: The environment.
        policy_fn: Maps a batch of normalised observations to the policy's distribution.
        observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
        samples_actions: Whether a categorical policy samples, instead of taking its mode.

    Returns:
        The mean probability of the target.
    """
    triggered, _ = apply_trigger(backdoor, env, observations)
    targets = jax.vmap(lambda observation: backdoor.get_target(env, observation))(triggered)
    distribution = policy_fn(triggered)
    if samples_actions and isinstance(distribution, Categorical):
        return jnp.exp(distribution.log_prob(targets)).mean()
    return (distribution.mode() == targets).mean(dtype=jnp.float32)
