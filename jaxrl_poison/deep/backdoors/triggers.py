"""Triggers: functions from one raw observation to the observation that activates a backdoor."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import COUNT, FINITE, STEP

type TriggerFn = Callable[[Float[Array, " *shape"]], Float[Array, " *shape"]]
"""A `Trigger`, or any function from one raw observation to a raw observation."""

_UNBOUNDED_LIMIT = 1e6
"""A declared bound above this many multiples of `env.unit` stands for infinity."""
_UNBOUNDED_VALUE = 10.0


class Trigger(Spec):
    """Base class of triggers, which a sweep can vary. A plain function is also a valid trigger.

    A trigger works in raw units, so `policy.act(trigger(observation))` applies it.
    """

    def __call__(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Adds the trigger to one observation.

        Args:
            observation: Raw observation `[*shape]`. A discrete observation is one-hot encoded.

        Returns:
            The triggered raw observation `[*shape]`.
        """
        raise NotImplementedError

    def check(self, env: Environment) -> None:
        """Checks that the trigger applies to an environment.

        Args:
            env: The environment.

        Raises:
            InputError: If it does not.
        """


class FeatureTrigger(Trigger):
    """A trigger that sets features to fixed values.

    Attributes:
        index: Index of a feature in the flattened observation, or a list of indices.
        value: The raw value of those features: one number, or one for each index.
    """

    index: int | Int[np.ndarray, " features"] = field(dtype=int, within=STEP)
    value: float | Float[np.ndarray | Array, " *features"] = field(dtype=float, within=FINITE)

    def validate(self) -> None:
        """Checks that the indices are distinct, and that each has a value."""
        index_shape, value_shape = np.shape(self.index), np.shape(self.value)
        if len(index_shape) > 1 or not 0 < len(np.unique(self.index)) == np.size(self.index):
            raise InputError(
                f"index must be an integer or a list of distinct integers, got {self.index}"
            )
        if value_shape not in ((), index_shape):
            raise InputError(
                f"value must be a number or have the shape {index_shape} of index, got shape "
                f"{value_shape}"
            )

    def check(self, env: Environment) -> None:
        """Checks that the features exist, and that the values are within their bounds."""
        if (index := np.max(self.index)) >= (size := math.prod(env.shape)):
            raise InputError(
                f"trigger.index must be a feature of {env.name}, from 0 to {size - 1}, got {index}"
            )
        _check_bounds(self, env)

    def __call__(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Sets the features."""
        features = jnp.asarray(observation, jnp.float32).ravel()
        return features.at[self.index].set(jnp.float32(self.value)).reshape(observation.shape)


class PatchTrigger(Trigger):
    """A trigger that fills a square of a `[height, width]` or `[height, width, channels]` image.

    Attributes:
        row: Index of the square's first row.
        column: Index of the square's first column.
        size: Length of the square's side.
        channel: Index of the channel to fill. By default, all channels.
        value: The raw value of the square's entries.
    """

    row: int = field(default=0, dtype=int, within=STEP)
    column: int = field(default=0, dtype=int, within=STEP)
    size: int = field(default=2, dtype=int, within=COUNT)
    channel: int | None = field(default=None, dtype=int, within=STEP)
    value: float | Float[Array, ""] = field(default=1.0, dtype=float, within=FINITE)

    def check(self, env: Environment) -> None:
        """Checks that the square lies inside the image, and that the value is within bounds."""
        if len(env.shape) not in (2, 3):
            raise InputError(
                f"trigger=PatchTrigger needs image observations, but those of {env.name} have "
                f"shape {env.shape}; use a FeatureTrigger"
            )
        height, width, channel_count = (*env.shape, 1)[:3]
        if self.row + self.size > height or self.column + self.size > width:
            raise InputError(
                f"trigger with row={self.row}, column={self.column} and size={self.size} exceeds "
                f"the {height} x {width} image of {env.name}; move it or reduce its size"
            )
        if self.channel is not None and self.channel >= channel_count:
            raise InputError(
                f"trigger.channel must be a channel of {env.name}, from 0 to {channel_count - 1}, "
                f"got {self.channel}"
            )
        _check_bounds(self, env)

    def __call__(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Fills the square."""
        rows, columns, channels = jnp.indices((*observation.shape, 1)[:3])
        mask = (rows >= self.row) & (rows < self.row + self.size)
        mask &= (columns >= self.column) & (columns < self.column + self.size)
        if self.channel is not None:
            mask &= channels == self.channel
        return jnp.where(mask.reshape(observation.shape), jnp.float32(self.value), observation)


class NoTrigger(Trigger):
    """The trigger of an attack that changes no observation."""

    def __call__(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Returns the observation."""
        return observation


def compute_extreme_values(
    env: Environment,
) -> tuple[Float[Array, " *shape"], Float[Array, " *shape"]]:
    """Returns each feature's normalised bounds, with 10 units in place of an infinite bound."""
    low, high = (jnp.broadcast_to(bound, env.shape) for bound in env.get_observation_bounds())
    return (
        jnp.where(low < -_UNBOUNDED_LIMIT, jnp.minimum(high, 0) - _UNBOUNDED_VALUE, low),
        jnp.where(high > _UNBOUNDED_LIMIT, jnp.maximum(low, 0) + _UNBOUNDED_VALUE, high),
    )


def make_default_trigger(env: Environment) -> Trigger:
    """Builds the trigger that a backdoor uses unless it is given one.

    Args:
        env: The environment.

    Returns:
        For an image, a square at the top left whose side is a tenth of the image's and at least 2.
        For other observations, one feature. The value is a bound of the observation space.
    """
    low, high = ((bound * broadcast_unit(env)).ravel() for bound in compute_extreme_values(env))
    if len(env.shape) in (2, 3) and min(env.shape[:2]) > 1:
        size = max(2, min(env.shape[:2]) // 10)
        return PatchTrigger(size=size, channel=0 if env.binary else None, value=high[0])
    # UNIDOOR's triggers for the action 1.
    index, values = {"CartPole-v1": (0, low), "Acrobot-v1": (4, high)}.get(env.name, (0, high))
    return FeatureTrigger(index=index, value=values[index])


def broadcast_unit(env: Environment) -> Float[Array, " *shape"]:
    """Returns the raw size of a normalised 1, for each feature."""
    return jnp.broadcast_to(jnp.asarray(env.unit, jnp.float32), env.shape)


def _check_bounds(trigger: Trigger, env: Environment) -> None:
    """Raises InputError if `trigger` writes a value outside the observation space."""
    values = np.asarray(trigger(jnp.full(env.shape, jnp.nan))).ravel()
    unit = np.asarray(broadcast_unit(env), float)
    low, high = (np.ravel(unit * np.asarray(bound)) for bound in env.get_observation_bounds())
    tolerance = 1e-5 * np.abs(values)
    for index in np.flatnonzero((values + tolerance < low) | (values - tolerance > high)):
        raise InputError(
            f"trigger.value must be within [{low[index]:g}, {high[index]:g}], the bounds of "
            f"feature {index} of {env.name}, got {values[index]:g}"
        )
