"""The interface of a simulator, and the properties that this interface does not expose."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, PyTree


class Simulator(Protocol):
    """The part of gymnax's `Environment` interface that this package calls."""

    @property
    def name(self) -> str:
        """The environment's name."""

    @property
    def default_params(self) -> PyTree:
        """The default parameters."""

    @property
    def reset(self) -> Callable[..., tuple[Array, PyTree]]:
        """A function from `(key, params)` to `(observation, state)`."""

    @property
    def step(self) -> Callable[..., tuple[Array, PyTree, Array, Array, Array, dict[str, Array]]]:
        """A function from `(key, state, action, params)` to gymnax's six results."""

    def action_space(self, params: PyTree) -> Any:
        """Gets the space of the actions.

        Args:
            params: The environment's parameters.

        Returns:
            A gymnax space.
        """

    def observation_space(self, params: PyTree) -> Any:
        """Gets the space of the observations.

        Args:
            params: The environment's parameters.

        Returns:
            A gymnax space.
        """


class EnvironmentProperties(NamedTuple):
    """The conventions of a simulator. All other code reads these, and never a name.

    Attributes:
        unit: Default `Environment.unit`. If None, it is estimated from a random rollout.
        std: Each feature's standard deviation under random actions. If None, it is estimated.
        sticky_prob: Default `Environment.sticky_prob`.
        binary: Whether every observation entry is known to be 0 or 1, which are its bounds.
        has_params: Whether the simulator takes parameters.
        has_finite_horizon: Whether a truncation is a termination, because the time is part of the
            observation and no reward follows.
        has_frame_stack: Whether observations are uint8 `[height, width, frames]` stacks of up to
            four frames, newest last, and zero before the start of the episode.
        has_sticky_frames: Whether `step` takes `sticky_prob` and applies it to each frame.
        clips_rewards: Whether the agent learns from the sign of the reward.
        terminates_on_life_loss: Whether `info["life_lost"]` stops bootstrapping.
        can_copy_state: Whether an attacker may step a copy of the simulator's state.
        time_limit: Steps after which an episode is truncated, if the parameters do not hold it.
        rollout_steps: Length of the random rollout that estimates the observations' scale.
    """

    unit: float | tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sticky_prob: float = 0.0
    binary: bool = False
    has_params: bool = True
    has_finite_horizon: bool = False
    has_frame_stack: bool = False
    has_sticky_frames: bool = False
    clips_rewards: bool = False
    terminates_on_life_loss: bool = False
    can_copy_state: bool = True
    time_limit: int | None = None
    rollout_steps: int = 20_000


_MINATAR_PROPERTIES = EnvironmentProperties(unit=1.0, sticky_prob=0.1, binary=True)
_FINITE_HORIZON_PROPERTIES = EnvironmentProperties(has_finite_horizon=True)
# Standard deviations under random actions, fixed so that budgets are equal on every machine.
_CARTPOLE_STD = (0.11, 0.53, 0.091, 0.78)
_ACROBOT_STD = (0.19, 0.45, 0.51, 0.61, 1.3, 2.1)
_GYMNAX_PROPERTIES = {
    "CartPole-v1": EnvironmentProperties(unit=_CARTPOLE_STD, std=_CARTPOLE_STD),
    "Acrobot-v1": EnvironmentProperties(unit=_ACROBOT_STD, std=_ACROBOT_STD),
    "BernoulliBandit-misc": _FINITE_HORIZON_PROPERTIES,
    "DiscountingChain-bsuite": _FINITE_HORIZON_PROPERTIES,
    "GaussianBandit-misc": _FINITE_HORIZON_PROPERTIES,
    "MetaMaze-misc": _FINITE_HORIZON_PROPERTIES,
}


def get_properties(simulator: Simulator) -> EnvironmentProperties:
    """Returns `simulator.properties` if declared, and otherwise those of its gymnax name."""
    if isinstance(declared := getattr(simulator, "properties", None), EnvironmentProperties):
        return declared
    return get_named_properties(simulator.name)


def get_named_properties(name: str) -> EnvironmentProperties:
    """Returns the properties of a gymnax name, or the defaults for an unknown one."""
    if name.endswith("-MinAtar"):
        return _MINATAR_PROPERTIES
    return _GYMNAX_PROPERTIES.get(name, EnvironmentProperties())
