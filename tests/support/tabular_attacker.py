"""A small MDP as a gymnax environment, a victim for it, and the exact optimal attacker."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from scipy import optimize

from jaxrl_poison import deep
from jaxrl_poison.deep.networks.mlp import MLP

STATE_COUNT, ACTION_COUNT, HORIZON = 8, 3, 20


@struct.dataclass
class TabularState(environment.EnvState):
    index: jnp.ndarray


@struct.dataclass
class TabularParams(environment.EnvParams):
    transitions: np.ndarray = None
    rewards: np.ndarray = None


class TabularEnv(environment.Environment):
    """Starts in state 0, and shows the state one-hot."""

    def reset_env(self, key, params):
        state = TabularState(time=jnp.int32(0), index=jnp.int32(0))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        cumulative = jnp.cumsum(jnp.asarray(params.transitions)[state.index, action])
        index = jnp.int32((cumulative[:-1] < jax.random.uniform(key)).sum())
        next_state = TabularState(time=state.time + 1, index=index)
        reward = jnp.asarray(params.rewards)[state.index, action]
        return self.get_obs(next_state), next_state, reward, False, {}

    def get_obs(self, state, params=None, key=None):
        return jax.nn.one_hot(state.index, STATE_COUNT)

    def action_space(self, params=None):
        return spaces.Discrete(ACTION_COUNT)

    def observation_space(self, params):
        return spaces.Box(0, 1, (STATE_COUNT,))


def make_tabular_problem(seed, slip_probability=0.1):
    """Returns a random MDP's parameters, and the optimal Q-values at discount 0.9."""
    rng = np.random.default_rng(seed)
    successors = np.eye(STATE_COUNT)[rng.integers(STATE_COUNT, size=(2, STATE_COUNT, ACTION_COUNT))]
    transitions = (1 - slip_probability) * successors[0] + slip_probability * successors[1]
    rewards = rng.random((STATE_COUNT, 1)) ** 2 + 0.2 * rng.random((STATE_COUNT, ACTION_COUNT))
    q = np.zeros_like(rewards)
    for _ in range(300):
        q = rewards + 0.9 * transitions @ q.max(1)
    arrays = {"transitions": np.float32(transitions), "rewards": np.float32(rewards)}
    return TabularParams(max_steps_in_episode=HORIZON, **arrays), q


def make_tabular_policy(params, q):
    """Returns the policy whose scores are linear in the observation, and are `q` if it is clean."""
    arrays = {"actor.0.kernel": q, "actor.0.bias": np.zeros(ACTION_COUNT)}
    env = deep.environment(TabularEnv(), params)
    return deep.Policy.from_parameters(env, MLP(hidden=(), head="q"), arrays)


def find_reachable_actions(q, budget):
    """Decides by linear programming which actions a max-norm perturbation can make greedy."""
    is_reachable = np.zeros(q.shape, bool)
    for state, action in itertools.product(range(STATE_COUNT), range(ACTION_COUNT)):
        clean = np.eye(STATE_COUNT)[state]
        bounds = np.clip([clean - budget, clean + budget], 0, 1).T
        gaps = (q - q[:, [action]]).T
        solution = optimize.linprog(0 * clean, gaps, np.zeros(ACTION_COUNT), bounds=bounds)
        is_reachable[state, action] = solution.success
    return is_reachable


def compute_lowest_return(params, is_allowed):
    """Returns the least expected return of any time-dependent choice among the allowed actions."""
    values = np.zeros(STATE_COUNT)
    for _ in range(HORIZON):
        values = np.where(is_allowed, params.rewards + params.transitions @ values, np.inf).min(1)
    return values[0]
