"""An environment whose reward is its continuous action, so a return shows what a policy did."""

import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl_poison import deep
from jaxrl_poison.deep.environments.properties import EnvironmentProperties


@struct.dataclass
class EchoEnvParams(environment.EnvParams):
    max_steps_in_episode: int = 4
    offset: float = 0.0


class EchoEnv(environment.Environment):
    """Shows `(offset + time, 0)`, takes an action in [-10, 10] x [0, 1], and pays `action[0]`."""

    default_params = EchoEnvParams()
    properties = EnvironmentProperties(unit=1.0)

    def reset_env(self, key, params):
        state = environment.EnvState(time=jnp.int32(0))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = environment.EnvState(time=state.time + 1)
        return self.get_obs(state, params), state, action[0], jnp.array(False), {}

    def get_obs(self, state, params=None, key=None):
        return jnp.array([params.offset + state.time, 0], jnp.float32)

    def action_space(self, params=None):
        return spaces.Box(jnp.array([-10.0, 0]), jnp.array([10.0, 1]), (2,))

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,))


ECHO_ENV = deep.environment(EchoEnv())
ECHO_POLICY = deep.Policy.from_function(lambda observation: observation, ECHO_ENV)
"""Its clean return is 0 + 1 + 2 + 3."""
