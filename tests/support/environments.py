"""A two-state environment with known Q-values, and small agents that compile quickly."""

import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from gymnax.environments import environment, spaces

from jaxrl_poison import deep


@struct.dataclass
class TwoStateEnvState(environment.EnvState):
    index: jnp.ndarray


@struct.dataclass
class TwoStateEnvParams(environment.EnvParams):
    max_steps_in_episode: int = 3
    terminates: bool = False


class TwoStateEnv(environment.Environment):
    """Starts in state 0, and every step leads to state 1. The reward is `state + action / 2`."""

    default_params = TwoStateEnvParams()

    def reset_env(self, key, params):
        state = TwoStateEnvState(time=jnp.int32(0), index=jnp.int32(0))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        next_state = TwoStateEnvState(time=state.time + 1, index=jnp.int32(1))
        terminated = params.terminates & (state.index == 1)
        return self.get_obs(next_state), next_state, state.index + 0.5 * action, terminated, {}

    def get_obs(self, state, params=None, key=None):
        return jnp.float32(jnp.arange(2) == state.index)

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (2,))


class LinearNetwork(nnx.Module):
    """A custom network that takes no PRNG key and has no interval bounds."""

    def __init__(self, shape, num_actions, rngs):
        self.layer = nnx.Linear(shape[0], num_actions, rngs=rngs)

    def __call__(self, observations):
        return self.layer(observations)


TWO_STATE_ENV = deep.environment(TwoStateEnv())
SMALL_AGENT = deep.DQN(
    hidden=(16,),
    num_envs=3,
    steps_per_update=2,
    batch_size=16,
    buffer_size=300,
    return_steps=1,
    warmup_steps=30,
    discount=0.5,
    step_size=0.02,
    target_period=7,
    explore_prob=0.5,
    explore_steps=0,
)
SMALL_TRIAL = deep.Trial(
    env=TWO_STATE_ENV, agent=SMALL_AGENT, num_steps=3000, num_episodes=2, num_records=10
)
SMALL_PPO = deep.PPO(
    hidden=(8,),
    num_envs=4,
    rollout_length=6,
    num_epochs=2,
    num_minibatches=2,
    discount=0.5,
    step_size=0.02,
)
SMALL_PPO_TRIAL = SMALL_TRIAL.replace(agent=SMALL_PPO, num_steps=3072)


def make_random_policy(game, seed=0, scale=1.0, **settings):
    """Returns a policy with normally distributed weights. `settings` are fields of `DQN`."""
    env, agent = deep.environment(game), deep.DQN(**{"hidden": (16, 16), **settings})
    size = agent.get_network(env.shape, env.num_actions).size
    weights = scale * np.random.default_rng(seed).normal(size=size)
    return deep.Policy(env=env, agent=agent, weights=weights)
