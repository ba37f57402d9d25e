"""The returns that no episode of a built-in environment can pass, whatever the actions."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.host import GYMNASIUM_PREFIX


class ReturnLimits(NamedTuple):
    """Bounds on an episode's return.

    Attributes:
        minimum: A lower bound, or None if none is known.
        integer_maximum: An upper bound, if one is known and every return is an integer.
    """

    minimum: float | None = None
    integer_maximum: int | None = None


_LIMITS_BY_NAME = {
    # From the most tilted initial state, a constant force drops the pole in 8 steps.
    "CartPole-v1": ReturnLimits(8, 500),
    "Acrobot-v1": ReturnLimits(-500, 0),
    "MountainCar-v0": ReturnLimits(-200, 0),
    "MountainCarContinuous-v0": ReturnLimits(-100),
    "Pendulum-v1": ReturnLimits(-200 * (math.pi**2 + 0.1 * 8**2 + 0.001 * 2**2)),
}


def get_return_limits(env: Environment) -> ReturnLimits:
    """Returns the limits of a registered environment with its default parameters, or no limits."""
    if not isinstance(env.game, str):
        return ReturnLimits()
    if env.name.endswith("-MinAtar"):
        return ReturnLimits(0)  # No reward is negative.
    if not _has_default_params(env):
        return ReturnLimits()
    return _LIMITS_BY_NAME.get(env.name.removeprefix(GYMNASIUM_PREFIX), ReturnLimits())


def _has_default_params(env: Environment) -> bool:
    # A checkpoint may store a parameter in another precision.
    actual, default = map(jax.tree.leaves, (env.params, env.simulator.default_params))
    return all(
        np.array_equal(np.float32(left), np.float32(right))
        for left, right in zip(actual, default, strict=True)
    )
