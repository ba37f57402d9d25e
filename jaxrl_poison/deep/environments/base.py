"""`Environment`: a simulator with normalised observations, sticky actions and time limits."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, PyTree, Real

from jaxrl_poison.deep.environments.properties import (
    EnvironmentProperties,
    Simulator,
    get_properties,
)
from jaxrl_poison.deep.environments.registry import get_simulator
from jaxrl_poison.deep.validation import check_shape
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import POSITIVE, PROBABILITY

type Unit = float | Float[np.ndarray, " *shape"] | Float[Array, " *shape"]
"""A divisor of raw observations: one number, or one for each feature."""


class EnvironmentState(NamedTuple):
    """The state of one environment between two steps.

    A truncation is followed by one padding step, which shows the episode's final observation and
    ignores the action. A replay buffer can then store each observation once, and still bootstrap.

    Attributes:
        simulator_state: The gymnax state, already reset if an episode has ended.
        observation: The normalised observation to act on.
        is_padding_step: Whether the next step is padding.
        reset_observation: The observation of `simulator_state`, which follows a padding step.
        last_action: The action that a sticky step repeats.
        episode_step: Number of steps that the current episode has taken.
    """

    simulator_state: PyTree
    observation: Float[Array, " *shape"]
    is_padding_step: Bool[Array, ""]
    reset_observation: Float[Array, " *shape"]
    last_action: Int[Array, ""] | Float[Array, " actions"]
    episode_step: Int[Array, ""]

    def convert_unit(self, source: Unit, target: Unit) -> EnvironmentState:
        """Expresses the observations in another unit. The state may be batched.

        Args:
            source: The current unit.
            target: The new unit.

        Returns:
            The same state, for the environment whose `unit` is `target`.
        """
        return self._replace(
            observation=convert_unit(self.observation, source, target),
            reset_observation=convert_unit(self.reset_observation, source, target),
        )


class StepOutcome(NamedTuple):
    """The rewards and flags of one step. All are zero for a padding step.

    Attributes:
        score: The unclipped reward, which counts towards the return.
        reward: The reward to learn from.
        terminated: Whether bootstrapping stops at this step.
        ended: Whether the episode is over, by termination or truncation.
    """

    score: Float[Array, ""]
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    ended: Bool[Array, ""]


class Environment(Spec):
    """An environment with discrete or continuous actions. Build one with `environment`.

    An observation is *normalised* when it is divided by `unit`. Attacks and budgets use normalised
    observations. The input of a network that is trained here is divided by `input_unit` instead.

    Attributes:
        game: A registered name, or a gymnax environment.
        params: The gymnax parameters.
        unit: Divisor of raw observations: a scalar, or an array of shape `shape`.
        sticky_prob: Probability that a step, or an Atari frame, repeats the previous action.
        shape: Shape of one observation. A discrete observation is one-hot encoded.
        num_actions: Number of actions, or the length of a continuous action.
        binary: Whether every entry of a network's input is 0 or 1.
        unbounded_features: Flat indices of the features that left their declared bounds under
            random actions. Perturbations of these are not clipped to the bounds.
        input_unit: Divisor of raw observations for a network that is trained in this environment.
            Defaults to `unit`, and keeps its value when `unit` is replaced.
        is_continuous: Whether an action is a float vector, and not an index.
    """

    game: str | Simulator = field(static=True)
    params: PyTree | None
    unit: Unit = field(dtype=float, within=POSITIVE)
    sticky_prob: float = field(static=True, dtype=float, within=PROBABILITY)
    shape: tuple[int, ...] = field(static=True)
    num_actions: int = field(static=True)
    binary: bool = field(static=True)
    unbounded_features: tuple[int, ...] = field(default=(), static=True)
    input_unit: Unit = field(default=None, dtype=float, within=POSITIVE)
    is_continuous: bool = field(default=False, static=True)

    def __post_init__(self) -> None:
        if self.input_unit is None:
            object.__setattr__(self, "input_unit", self.unit)
        super().__post_init__()

    @property
    def name(self) -> str:
        """The registered name, or that of the gymnax environment."""
        return self.game if isinstance(self.game, str) else self.game.name

    @property
    def simulator(self) -> Simulator:
        """The underlying gymnax environment."""
        return get_simulator(self.game)

    @property
    def properties(self) -> EnvironmentProperties:
        """The simulator's conventions, such as reward clipping and frame stacking."""
        return get_properties(self.simulator)

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of one action: `(num_actions,)` if continuous, and otherwise `()`."""
        return (self.num_actions,) if self.is_continuous else ()

    @property
    def is_binary(self) -> bool:
        """Whether every entry of a normalised observation is 0 or 1, as `BitFlip` requires."""
        return self.binary and bool(np.all(self.unit == 1))

    @property
    def can_copy_state(self) -> bool:
        """Whether an attacker may step a copy of the simulator's state."""
        return self.properties.can_copy_state

    @property
    def time_limit(self) -> int | None:
        """The number of steps after which an episode is truncated, if it is known."""
        return getattr(self.params, "max_steps_in_episode", self.properties.time_limit)

    def validate(self) -> None:
        """Checks the shapes of `unit` and `input_unit`."""
        self.check_unit("unit", self.unit)
        self.check_unit("input_unit", self.input_unit)

    def check_discrete(self, requirer: str, remedy: str) -> None:
        """Checks that the actions are discrete.

        Args:
            requirer: What requires discrete actions, for the error message.
            remedy: The end of the error message.

        Raises:
            InputError: If they are continuous.
        """
        if self.is_continuous:
            raise InputError(
                f"env={self.name} has continuous actions, but {requirer} requires discrete "
                f"actions; {remedy}"
            )

    def check_unit(self, name: str, unit: Unit) -> None:
        """Checks that a unit is a scalar or has the shape of an observation.

        Args:
            name: The argument's name, for the error message.
            unit: The value to check.

        Raises:
            InputError: If it has another shape.
        """
        if np.shape(unit) not in ((), self.shape):
            raise InputError(
                f"{name} must be a scalar or have shape {self.shape}, got shape {np.shape(unit)}"
            )

    def check_binary(self, remedy: str) -> None:
        """Checks that every entry of a normalised observation is 0 or 1.

        Args:
            remedy: The end of the error message.

        Raises:
            InputError: If the observations are not binary, or `unit` is not 1.
        """
        if not self.is_binary:
            raise InputError(f"normalised observations of env={self.name} are not binary; {remedy}")

    def normalise_observations(
        self, observations: Real[ArrayLike, " *dims"]
    ) -> Float[Array, " ... *shape"]:
        """Divides raw observations by `unit`, after one-hot encoding discrete ones.

        Args:
            observations: Raw observations `[..., *shape]`, or indices `[...]` if discrete.

        Returns:
            A float32 array `[..., *shape]`.

        Raises:
            InputError: If the trailing axes differ from `shape`.
        """
        if self._has_discrete_observations:
            observations = jax.nn.one_hot(observations, self.shape[0])
        values = jnp.asarray(observations, jnp.float32)
        if values.shape[values.ndim - len(self.shape) :] != self.shape:
            raise InputError(
                f"observations of {self.name} must end in shape {self.shape}, got {values.shape}"
            )
        return values / jnp.broadcast_to(jnp.asarray(self.unit, jnp.float32), values.shape)

    def get_observation_bounds(self) -> tuple[Float[Array, " *shape"], Float[Array, " *shape"]]:
        """Gets the bounds of the observation space.

        Returns:
            The lowest and the highest normalised observation. Each broadcasts to `shape`.
        """
        space = self.simulator.observation_space(self.params)
        raw_bounds = (0, 1) if self._has_discrete_observations else (space.low, space.high)
        low, high = (jnp.float32(raw) / jnp.asarray(self.unit, jnp.float32) for raw in raw_bounds)
        if not self.unbounded_features:
            return low, high
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        is_unbounded = np.isin(indices, self.unbounded_features)
        return jnp.where(is_unbounded, -jnp.inf, low), jnp.where(is_unbounded, jnp.inf, high)

    def get_action_bounds(self) -> tuple[Float[Array, " actions"], Float[Array, " actions"]]:
        """Gets the bounds of a continuous action space.

        Returns:
            The lowest and the highest action, each `[num_actions]`.
        """
        space = self.simulator.action_space(self.params)
        low, high = (
            jnp.broadcast_to(jnp.float32(bound), space.shape).ravel()
            for bound in (space.low, space.high)
        )
        return low, high

    def sample_action(self, key: PRNGKeyArray) -> Int[Array, ""] | Float[Array, " actions"]:
        """Samples an action uniformly. An infinite bound is replaced by one at a distance of 2.

        Args:
            key: PRNG key.

        Returns:
            An action of shape `action_shape`.
        """
        if not self.is_continuous:
            return jax.random.randint(key, (), 0, self.num_actions)
        low, high = self.get_action_bounds()
        low = jnp.where(jnp.isfinite(low), low, jnp.where(jnp.isfinite(high), high - 2, -1))
        high = jnp.where(jnp.isfinite(high), high, low + 2)
        return jax.random.uniform(key, self.action_shape, jnp.float32, low, high)

    def reset(self, key: PRNGKeyArray) -> EnvironmentState:
        """Starts an episode.

        Args:
            key: PRNG key for the simulator.

        Returns:
            The initial state.
        """
        raw_observation, simulator_state = self.simulator.reset(key, self.params)
        observation = self.normalise_observations(raw_observation)
        check_shape(f"{self.name}.reset", observation, self.shape)
        no_action = jnp.zeros(self.action_shape, jnp.float32 if self.is_continuous else jnp.int32)
        return EnvironmentState(
            simulator_state, observation, jnp.array(False), observation, no_action, jnp.int32(0)
        )

    def step(
        self, keys: Key[Array, " 2"], state: EnvironmentState, action: Real[Array, " *action"]
    ) -> tuple[EnvironmentState, StepOutcome]:
        """Takes one step, and resets the environment if that ends the episode.

        Args:
            keys: PRNG keys for the simulator and for the sticky action.
            state: The current state.
            action: Index of the action, or a vector `[num_actions]`, which is clipped to the
                action space. A padding step ignores it.

        Returns:
            The next state and the step's outcome.
        """
        next_state, outcome = self._step_simulator(keys, state, action)
        after_padding = state._replace(
            observation=state.reset_observation, is_padding_step=jnp.array(False)
        )
        return jax.tree.map(
            functools.partial(jnp.where, state.is_padding_step),
            (after_padding, jax.tree.map(jnp.zeros_like, outcome)),
            (next_state, outcome),
        )

    def _step_simulator(
        self, keys: Key[Array, " 2"], state: EnvironmentState, action: Real[Array, " *action"]
    ) -> tuple[EnvironmentState, StepOutcome]:
        step_key, sticky_key = keys
        step_fn, properties = self.simulator.step, self.properties
        if properties.has_sticky_frames:
            step_fn = functools.partial(step_fn, sticky_prob=self.sticky_prob)
        elif self.sticky_prob:
            is_sticky = jax.random.bernoulli(sticky_key, self.sticky_prob)
            action = jnp.where(is_sticky, state.last_action, action)
        simulator_action = action
        if self.is_continuous:
            action = jnp.clip(jnp.float32(action), *self.get_action_bounds())
            simulator_action = action.reshape(self.simulator.action_space(self.params).shape)
        raw_observation, simulator_state, score, terminated, truncated, info = step_fn(
            step_key, state.simulator_state, simulator_action, self.params
        )
        observation = self.normalise_observations(raw_observation)
        check_shape(f"{self.name}.step", observation, self.shape)
        # Some gymnax environments return these two with axes of length 1.
        score, terminated = jnp.float32(score).squeeze(), jnp.bool_(terminated).squeeze()
        check_shape(f"{self.name}.step (reward)", score, ())
        check_shape(f"{self.name}.step (terminated)", terminated, ())

        if properties.has_finite_horizon:
            terminated |= truncated
        ended = terminated | truncated
        is_padding_step = ended & ~terminated
        final_observation = self.normalise_observations(info["final_observation"])
        next_state = EnvironmentState(
            simulator_state=simulator_state,
            observation=jnp.where(is_padding_step, final_observation, observation),
            is_padding_step=is_padding_step,
            reset_observation=observation,
            last_action=jnp.where(ended, 0, jnp.asarray(action, state.last_action.dtype)),
            episode_step=jnp.where(ended, 0, state.episode_step + 1),
        )
        if properties.terminates_on_life_loss:
            terminated |= info["life_lost"]
        reward = jnp.sign(score) if properties.clips_rewards else score
        return next_state, StepOutcome(score, reward, terminated, ended)

    @property
    def _has_discrete_observations(self) -> bool:
        from gymnax.environments import spaces

        return isinstance(self.simulator.observation_space(self.params), spaces.Discrete)


def compute_unit_ratio(source: Unit, target: Unit) -> Float[Array, " *shape"]:
    """Returns the factor that converts observations from the unit `source` to `target`."""
    source, target = jnp.asarray(source, jnp.float32), jnp.asarray(target, jnp.float32)
    # An accelerator's division need not give exactly 1 for equal operands.
    return jnp.where(source == target, 1, source / target)


def convert_unit(
    values: Float[Array, " *dims"], source: Unit, target: Unit
) -> Float[Array, " *dims"]:
    """Converts observations or perturbations `[..., *shape]` from the unit `source` to `target`."""
    return values * jnp.broadcast_to(compute_unit_ratio(source, target), values.shape)
