"""Builds an `Environment`, and estimates the scale and bounds of its observations."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from jaxrl_poison._runtime.tracing import fresh_traces
from jaxrl_poison.deep.environments.base import Environment, EnvironmentState
from jaxrl_poison.deep.environments.loading import resolve_game
from jaxrl_poison.deep.environments.properties import Simulator, get_properties
from jaxrl_poison.deep.environments.registry import get_simulator
from jaxrl_poison.errors import InputError, format_items

_MAX_ROLLOUT_ENTRIES = 2**24
UNIT_NAMES = ("raw", "std")


class GymnasiumEnv(Protocol):
    """A `gymnasium.Env`. Naming that class would import Gymnasium."""

    @property
    def unwrapped(self) -> Any:
        """The environment inside all wrappers."""


type Game = str | Simulator | GymnasiumEnv | Callable[[], object]
"""A name or reference, a gymnax or Gymnasium environment, or a function that returns one."""
type EnvironmentLike = Environment | Game | tuple[str | Simulator, PyTree]
"""An `Environment`, a value of `environment`'s `game`, or the pair that `gymnax.make` returns."""
type UnitLike = Float[ArrayLike, " *shape"] | str
"""A scalar, one number for each feature, "raw" for 1, or "std" for the standard deviations."""
type _Rollout = Float[np.ndarray, " steps *shape"]


def environment(
    game: Game,
    params: PyTree | None = None,
    *,
    unit: UnitLike | None = None,
    sticky_prob: float | None = None,
    input_unit: UnitLike | None = None,
) -> Environment:
    """Builds an environment with discrete or continuous actions.

    Args:
        game: A gymnax name, an Atari name such as "ALE/Pong", "gymnasium:ID", a gymnax or Gymnasium
            environment, a class or function that returns one, or "module:object" for any of these.
        params: The gymnax parameters. Defaults to `default_params`.
        unit: The raw size of a perturbation of 1: a scalar, one number for each feature, "raw" for
            1, or "std" for each feature's standard deviation under random actions. Defaults to 1
            for observations that are binary or declared in [0, 1], 255 for Atari, and otherwise
            "std". It does not affect how an agent is trained or acts.
        sticky_prob: The probability of repeating the previous action: on each frame on Atari (by
            default 0.25), and otherwise on each step (by default 0.1 on MinAtar, else 0).
        input_unit: The divisor of the input of a network that is trained in this environment. It
            takes the same values as `unit`, and has the same default.

    Returns:
        The environment.

    Raises:
        InputError: If the environment is unknown or unsupported, or an argument is invalid for it.
    """
    resolved = resolve_game(game)
    if isinstance(resolved, tuple):
        resolved, params = resolved[0], resolved[1] if params is None else params
    # gymnax jits `step` and `reset`, whose cached traces would hide an edit to a custom class.
    with nullcontext() if isinstance(resolved, str) else fresh_traces():
        if isinstance(resolved, Environment):
            changes = {"params": params, "sticky_prob": sticky_prob}
            env = resolved.replace(**{key: new for key, new in changes.items() if new is not None})
        elif isinstance(resolved, str) and params is None and sticky_prob is None:
            env = _get_default_environment(resolved)
        else:
            env = _build_environment(resolved, params, sticky_prob)
        if input_unit is not None:
            input_unit = _resolve_unit(env, "input_unit", input_unit)
            is_binary = env.binary and bool(np.all(input_unit == 1))
            env = env.replace(input_unit=input_unit, binary=is_binary)
        return env if unit is None else replace_unit(env, unit)


def replace_unit(env: Environment, unit: UnitLike) -> Environment:
    """Returns `env` with another unit of budgets, which is given as to `environment`."""
    return env.replace(unit=_resolve_unit(env, "unit", unit))


def convert_to_environment(env: EnvironmentLike, unit: UnitLike | None = None) -> Environment:
    """Returns the `Environment` for any value that an `env` field accepts.

    `unit` applies unless `env` is an `Environment`, which has its own.
    """
    resolved = resolve_game(env)
    if isinstance(resolved, Environment):
        return resolved
    return environment(*resolved if isinstance(resolved, tuple) else (resolved,), unit=unit)


def _resolve_unit(env: Environment, name: str, unit: UnitLike) -> np.ndarray:
    if not isinstance(unit, str):
        return np.asarray(unit)
    if unit not in UNIT_NAMES:
        raise InputError(
            f"{name} must be numbers or one of {format_items(UNIT_NAMES)}, got {unit!r}"
        )
    if unit == "raw":
        return np.asarray(1.0)
    if (std := env.properties.std) is not None:
        return np.asarray(std)
    return _estimate_scale(_collect_random_rollout(env.replace(unit=1.0)))


@functools.cache
def _get_default_environment(name: str) -> Environment:
    return _build_environment(name, params=None, sticky_prob=None)


def _build_environment(
    game: str | Simulator, params: PyTree | None, sticky_prob: float | None
) -> Environment:
    simulator = get_simulator(game)
    properties = get_properties(simulator)
    if params is not None and not properties.has_params:
        raise InputError(f"{simulator.name} has no parameters, but params={params!r:.60}; omit it")
    params = simulator.default_params if params is None else params
    num_actions, is_continuous = _inspect_action_space(simulator, params)
    shape, is_unit_box = _inspect_observation_space(simulator, params)
    env = Environment(
        game=game,
        params=params,
        unit=1.0,
        sticky_prob=properties.sticky_prob if sticky_prob is None else sticky_prob,
        shape=shape,
        num_actions=num_actions,
        binary=properties.binary,
        is_continuous=is_continuous,
    )
    if properties.unit is None:
        rollout = _collect_random_rollout(env)
        is_binary = bool(np.isin(rollout, (0, 1)).all())
        default_unit = np.asarray(1.0 if is_unit_box or is_binary else _estimate_scale(rollout))
        env = env.replace(
            binary=is_binary, unbounded_features=_find_unbounded_features(env, rollout)
        )
    else:
        default_unit = np.asarray(properties.unit)
    return env.replace(unit=default_unit, input_unit=default_unit)


def _inspect_action_space(simulator: Simulator, params: PyTree) -> tuple[int, bool]:
    """Returns the number of actions or the length of one, and whether they are continuous."""
    from gymnax.environments import spaces

    if isinstance(space := simulator.action_space(params), spaces.Discrete):
        return int(space.n), False
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"env={simulator.name} has a {type(space).__name__} action space; wrap it to take "
            "one Discrete or Box action"
        )
    return math.prod(space.shape), True


def _inspect_observation_space(
    simulator: Simulator, params: PyTree
) -> tuple[tuple[int, ...], bool]:
    """Returns the shape of an observation, and whether its declared bounds are [0, 1]."""
    from gymnax.environments import spaces

    space = simulator.observation_space(params)
    if isinstance(space, spaces.Discrete):
        return (int(space.n),), True
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"env={simulator.name} has a {type(space).__name__} observation space; wrap it to "
            "flatten each observation into one array"
        )
    # In some environments, `space.shape` differs from the shape that `reset` returns.
    shape = jax.eval_shape(simulator.reset, jax.random.key(0), params)[0].shape
    return shape, bool(np.all(space.low == 0) and np.all(space.high == 1))


def _collect_random_rollout(env: Environment) -> _Rollout:
    """Returns the observations of a rollout with uniformly random actions."""
    step_count = min(env.properties.rollout_steps, _MAX_ROLLOUT_ENTRIES // math.prod(env.shape))

    def take_step(
        state: EnvironmentState, key: PRNGKeyArray
    ) -> tuple[EnvironmentState, Float[Array, " *shape"]]:
        keys = jax.random.split(key, 3)
        return env.step(keys[1:], state, env.sample_action(keys[0]))[0], state.observation

    def collect_rollout(key: PRNGKeyArray) -> Float[Array, " steps *shape"]:
        return jax.lax.scan(take_step, env.reset(key), jax.random.split(key, step_count))[1]

    return np.asarray(jax.jit(collect_rollout)(jax.random.key(0)), float)


def _estimate_scale(rollout: _Rollout) -> Float[np.ndarray, " *shape"]:
    """Returns each feature's standard deviation to two digits, or 1 for a constant feature."""
    deviations = np.vectorize(lambda value: float(f"{value:.2g}"))(rollout.std(0))
    return np.where(deviations > 0, deviations, 1)


def _find_unbounded_features(env: Environment, rollout: _Rollout) -> tuple[int, ...]:
    """Returns the features that violate their declared bounds, which would restrict attacks."""
    low, high = (np.asarray(bound, float) for bound in env.get_observation_bounds())
    tolerance = 1e-6 * np.abs(rollout)
    is_outside = (rollout + tolerance < low) | (rollout - tolerance > high)
    return tuple(np.flatnonzero(is_outside.any(0)).tolist())
