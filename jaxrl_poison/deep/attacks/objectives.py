"""The losses that attacks maximise, and the target actions that they promote."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Action, Distribution, Gaussian
from jaxrl_poison.deep.validation import check_shape
from jaxrl_poison.errors import InputError

type Target = int | Callable[[Float[Array, " *shape"]], Action]
"""A discrete action, or a function from a normalised observation to any action."""


def compute_reversal_loss(perturbed: Distribution, clean: Distribution) -> Float[Array, ""]:
    """Computes an untargeted loss that has a gradient at the clean observation.

    For discrete actions it is `attack_loss`. For continuous ones it is the mean's displacement
    towards the bounds that are farthest from the clean action.
    """
    if not (isinstance(perturbed, Gaussian) and isinstance(clean, Gaussian)):
        return perturbed.attack_loss(clean)
    centre = jnp.nan_to_num((clean.low + clean.high) / 2, posinf=0, neginf=0)
    return jnp.where(clean.mode() > centre, -perturbed.mean, perturbed.mean).sum(-1)


def resolve_target(
    target: Target, observation: Float[Array, " *shape"], action_shape: tuple[int, ...] = ()
) -> Action:
    """Returns the target action for one observation."""
    action = jnp.asarray(target(observation) if callable(target) else target)
    check_shape("target", action, action_shape)
    return action


def check_target(target: Target | None, env: Environment) -> None:
    """Raises InputError if `target` is an action that `env` does not have."""
    if target is None or callable(target):
        return
    env.check_discrete(f"target={target}", "pass a function from an observation to an action")
    if target >= env.num_actions:
        raise InputError(
            f"target must be an action of {env.name}, from 0 to {env.num_actions - 1}, got {target}"
        )
