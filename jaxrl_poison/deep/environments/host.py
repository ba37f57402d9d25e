"""Any Gymnasium environment as a pure gymnax-style simulator, with one callback for a batch."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Real, UInt32

from jaxrl_poison.deep.environments.host_pool import (
    DIGEST_WORDS,
    HostPool,
    describe_nondeterminism,
)
from jaxrl_poison.deep.environments.host_spaces import HostSpaces
from jaxrl_poison.deep.environments.properties import EnvironmentProperties, get_named_properties
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import gymnasium
    from gymnax.environments import spaces

GYMNASIUM_PREFIX = "gymnasium:"
_MAX_RECORDED_ACTIONS = 30_000
_RECORDED_ACTIONS_WITHOUT_LIMIT = 5_000
_PROBE_STEPS = 50
_ROLLOUT_STEPS = 4_000
_DIGEST = jax.ShapeDtypeStruct((DIGEST_WORDS,), jnp.uint32)


class HostEpisode(NamedTuple):
    """The state of one episode.

    Attributes:
        seed: The number that `reset` received.
        digest: Hash of the seed, and of all actions and observations since.
        step_count: Number of steps taken.
        actions: The first actions of the episode.
    """

    seed: UInt32[Array, ""]
    digest: UInt32[Array, " 4"]
    step_count: UInt32[Array, ""]
    actions: Real[Array, " capacity *action"]


class HostSimulator:
    """A Gymnasium environment, of which the host keeps one instance for each running episode.

    Args:
        name: The name for messages and results.
        make_env: Returns a new instance.
        first_env: An instance, which is reset and stepped to check that new ones behave like it.
        is_user_code: Whether the user can edit the environment, so that `name` does not identify
            it and stored results must not be reused.

    Raises:
        InputError: If a space is unsupported, or the seed does not determine an episode.
    """

    default_params = None

    def __init__(
        self,
        name: str,
        make_env: Callable[[], gymnasium.Env],
        first_env: gymnasium.Env,
        is_user_code: bool = True,
    ) -> None:
        self.name = name
        self._spaces = HostSpaces(first_env, name)
        _check_determinism(name, first_env, make_env(), self._spaces)
        time_limit = _get_time_limit(first_env)
        self._capacity = min(time_limit or _RECORDED_ACTIONS_WITHOUT_LIMIT, _MAX_RECORDED_ACTIONS)
        # Budgets mean the same in gymnasium:CartPole-v1 as in gymnax's CartPole-v1.
        std = (
            None if is_user_code else get_named_properties(name.removeprefix(GYMNASIUM_PREFIX)).std
        )
        self.properties = EnvironmentProperties(
            unit=255.0 if self._spaces.is_image else std,
            std=std,
            has_params=False,
            can_copy_state=False,  # A copy would know its seed, and cost a replay.
            time_limit=time_limit,
            rollout_steps=_ROLLOUT_STEPS,
        )
        pool = HostPool(name, make_env, self._spaces)
        self._run_resets: Callable[..., object] = pool.run_resets
        self._run_steps: Callable[..., object] = pool.run_steps
        if is_user_code:  # A fingerprint trusts only the bound methods of this package's objects.
            self._run_resets = functools.partial(pool.run_resets)
            self._run_steps = functools.partial(pool.run_steps)

    def action_space(self, params: None) -> spaces.Space:
        """Returns the space of action indices or vectors."""
        return self._spaces.action

    def observation_space(self, params: None) -> spaces.Space:
        """Returns the space of observations."""
        return self._spaces.observation

    def reset(self, key: PRNGKeyArray, params: None) -> tuple[Array, HostEpisode]:
        """Starts an episode with a seed drawn from `key`, and returns its observation and state."""
        seed, observations, actions = _draw_seed(key), self._spaces.observation, self._spaces.action
        shapes = _DIGEST, jax.ShapeDtypeStruct(observations.shape, observations.dtype)
        digest, observation = jax.pure_callback(
            self._run_resets, shapes, seed, vmap_method="broadcast_all"
        )
        recorded_actions = jnp.zeros((self._capacity, *actions.shape), actions.dtype)
        return observation, HostEpisode(seed, digest, jnp.uint32(0), recorded_actions)

    def step(
        self, key: PRNGKeyArray, state: HostEpisode, action: Array, params: None
    ) -> tuple[Array, HostEpisode, Array, Array, Array, dict[str, Array]]:
        """Takes a step as gymnax does. `key` seeds the next episode, if the step ends this one."""
        space, next_seed = self._spaces.observation, _draw_seed(key)
        action = jnp.asarray(action, state.actions.dtype)
        shapes = (
            _DIGEST,
            jax.ShapeDtypeStruct((2, *space.shape), space.dtype),
            jax.ShapeDtypeStruct((3,), jnp.float32),
        )
        header = jnp.append(state.digest, jnp.stack([state.seed, state.step_count, next_seed]))
        digest, (final_observation, observation), (reward, *flags) = jax.pure_callback(
            self._run_steps, shapes, header, state.actions, action, vmap_method="broadcast_all"
        )
        terminated, truncated = (flag > 0 for flag in flags)
        ended = terminated | truncated
        next_state = HostEpisode(
            seed=jnp.where(ended, next_seed, state.seed),
            digest=digest,
            step_count=jnp.where(ended, 0, state.step_count + 1),
            actions=state.actions.at[state.step_count].set(action, mode="drop"),
        )
        info = {"final_observation": final_observation}
        return observation, next_state, reward, terminated, truncated, info


def make_registered_simulator(name: str) -> HostSimulator:
    """Returns the simulator for `gymnasium:ID`, or raises an `InputError` if `make` fails."""
    import gymnasium

    make_env = functools.partial(
        gymnasium.make, name.removeprefix(GYMNASIUM_PREFIX), disable_env_checker=True
    )
    try:
        first_env = make_env()
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"cannot make env={name!r}: {cause}") from error
    return HostSimulator(name, make_env, first_env, is_user_code=not is_gymnasium_builtin(name))


def is_gymnasium_builtin(name: str) -> bool:
    """Returns whether `gymnasium:ID` names an environment that Gymnasium itself implements."""
    if not name.startswith(GYMNASIUM_PREFIX):
        return False
    import gymnasium

    spec = gymnasium.registry.get(name.removeprefix(GYMNASIUM_PREFIX))
    entry_point = getattr(spec, "entry_point", None)
    return isinstance(entry_point, str) and entry_point.startswith("gymnasium.envs.")


def _draw_seed(key: PRNGKeyArray) -> Array:
    return jax.random.bits(key, (), jnp.uint32)


def _get_time_limit(env: gymnasium.Env) -> int | None:
    """Returns the limit of the outermost `TimeLimit` wrapper."""
    try:
        return int(env.get_wrapper_attr("_max_episode_steps"))
    except AttributeError:
        return None


def _check_determinism(
    name: str, first_env: gymnasium.Env, second_env: gymnasium.Env, spaces: HostSpaces
) -> None:
    """Steps two instances alternately, after one of them has run another episode."""
    if first_env.unwrapped is second_env.unwrapped:
        raise InputError(f"env={name} returns the same instance twice; return a new one each time")
    action_space = copy.deepcopy(first_env.action_space)
    action_space.seed(0)
    first_env.reset(seed=1)
    first_env.step(action_space.sample())
    steps = [(env.reset(seed=0)[0], 0.0, False, False) for env in (first_env, second_env)]
    for _ in range(_PROBE_STEPS):
        first, second = (spaces.encode_observation(observation) for observation, *_ in steps)
        if first.shape != spaces.observation.shape:
            raise InputError(
                f"env={name} returns observations of shape {first.shape}, but observation_space "
                f"has shape {spaces.observation.shape}; make them equal"
            )
        if first.tobytes() != second.tobytes() or not np.array_equal(steps[0][1], steps[1][1]):
            raise InputError(describe_nondeterminism(name))
        if any(steps[0][2:]):
            return
        action = action_space.sample()
        steps = [env.step(copy.copy(action))[:4] for env in (first_env, second_env)]
