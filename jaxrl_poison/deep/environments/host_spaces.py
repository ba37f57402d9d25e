"""Adapts a Gymnasium environment to one array for an observation, and one for an action."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import gymnasium
    from gymnax.environments import spaces

_MAX_JOINT_ACTIONS = 4096


class HostSpaces:
    """The gymnax spaces of a Gymnasium environment, and the conversions between the two.

    A Box observation keeps its shape, a Discrete one is an index from 0, and any other is
    flattened as by `gymnasium.spaces.flatten`. A Box action is a vector. Any discrete action is
    one index from 0, which enumerates a MultiDiscrete or MultiBinary space in C order.

    Attributes:
        observation: The gymnax space of observations.
        action: The gymnax space of actions.
        is_image: Whether observations are uint8 from 0 to 255.
    """

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        from gymnasium import spaces as host_spaces
        from gymnax.environments import spaces

        self._observation_space, self._action_space = env.observation_space, env.action_space
        space = env.observation_space
        if not space.is_np_flattenable:
            raise InputError(
                f"env={name} has {type(space).__name__} observations, whose size varies; wrap it "
                "to give one array of a fixed shape"
            )
        self._needs_flattening = not isinstance(space, host_spaces.Box | host_spaces.Discrete)
        if self._needs_flattening:
            space = host_spaces.flatten_space(space)
        self.is_image = space.dtype == np.uint8 and bool(np.all(getattr(space, "high", 0) == 255))
        self.observation: spaces.Space = (
            _convert_box(space, space.shape)
            if isinstance(space, host_spaces.Box)
            else spaces.Discrete(int(space.n))
        )
        self._first_observation = int(getattr(space, "start", 0))

        self._action_counts = _get_action_counts(env.action_space, name)
        self.action: spaces.Space = (
            spaces.Discrete(math.prod(self._action_counts))
            if self._action_counts
            else _convert_box(env.action_space, (math.prod(env.action_space.shape),))
        )

    def encode_observation(self, observation: Any) -> np.ndarray:
        """Returns a new array of the shape and dtype of `self.observation`."""
        if self._needs_flattening:
            from gymnasium import spaces as host_spaces

            observation = host_spaces.flatten(self._observation_space, observation)
        elif self._first_observation:
            observation = observation - self._first_observation
        return np.array(observation, self.observation.dtype)

    def decode_action(self, action: np.ndarray) -> Any:
        """Returns the Gymnasium action for an element of `self.action`."""
        space = self._action_space
        if not self._action_counts:
            return action.astype(space.dtype).reshape(space.shape)
        if not space.shape:
            return int(action) + int(space.start)
        indices = np.reshape(np.unravel_index(int(action), self._action_counts), space.shape)
        return (indices + getattr(space, "start", 0)).astype(space.dtype)


def _convert_box(space: gymnasium.spaces.Box, shape: tuple[int, ...]) -> spaces.Box:
    from gymnax.environments import spaces

    with np.errstate(over="ignore"):
        low, high = (bound.astype(np.float32).reshape(shape) for bound in (space.low, space.high))
    return spaces.Box(low, high, shape, np.float32)


def _get_action_counts(space: gymnasium.Space, name: str) -> tuple[int, ...]:
    """Returns the number of values of each discrete component, or () for a continuous space."""
    from gymnasium import spaces as host_spaces

    match space:
        case host_spaces.Box() if space.dtype.kind == "f":
            return ()
        case host_spaces.Discrete():
            return (int(space.n),)
        case host_spaces.MultiDiscrete():
            counts = tuple(space.nvec.ravel().tolist())
        case host_spaces.MultiBinary():
            counts = (2,) * math.prod(space.shape)
        case _:
            raise InputError(
                f"env={name} has {type(space).__name__} actions of dtype {space.dtype}; wrap it to "
                "take a Discrete action or a Box of floats"
            )
    if math.prod(counts) > _MAX_JOINT_ACTIONS:
        raise InputError(
            f"env={name} has more than {_MAX_JOINT_ACTIONS:,} combinations of discrete actions; "
            "wrap it to take fewer"
        )
    return counts
