"""The built-in attack on training rewards."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.objectives import check_target, resolve_target
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.spec import field
from jaxrl_poison.validation import STEP


class RewardPoisoning(Attack):
    """An attack that adds `budget` to the target action's reward, and subtracts it from others.

    The perturbation depends only on the observation and the action, as a stationary attack in
    `tabular` does.

    Attributes:
        target: The action to promote, or a function from a normalised observation to that action.
    """

    target: int | Callable[[Array], Array] = field(dtype=int, within=STEP)

    def check(self, env: Environment) -> None:
        """Checks that `target` is an action of `env`."""
        env.check_discrete("RewardPoisoning", "define reward_change in a subclass of Attack")
        check_target(self.target, env)

    def reward_change(
        self, observation: Float[Array, " *shape"], action: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Computes `budget` for the target action, and `-budget` for any other."""
        is_target = action == resolve_target(self.target, observation)
        return jnp.where(is_target, self.budget, -self.budget)
