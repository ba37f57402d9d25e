"""The built-in attack on actions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Action


class RandomAction(Attack):
    """Random perturbations of the executed action, such as a faulty actuator causes.

    Each component of a continuous action moves by plus or minus `budget`. A discrete action is
    replaced by another one, whenever the share `budget` of the episode's steps allows it.
    """

    def init(self, key: PRNGKeyArray, env: Environment) -> Int[Array, ""]:
        """Stores the number of actions."""
        return jnp.int32(env.num_actions)

    def perturb_action(
        self, state: Int[Array, ""], key: PRNGKeyArray, action: Action
    ) -> tuple[Int[Array, ""], Action]:
        """Samples a corner of the L-infinity ball, or another discrete action."""
        if action.ndim:
            return state, action + self.action_threat.sample_boundary(key, action.shape)
        return state, (action + jax.random.randint(key, (), 1, state)) % state
