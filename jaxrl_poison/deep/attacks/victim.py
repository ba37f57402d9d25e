"""White-box access to an agent, and the perturbations that its observation space allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.environments.base import Environment, Unit, compute_unit_ratio
from jaxrl_poison.deep.networks.architectures import Architecture
from jaxrl_poison.deep.networks.distributions import Distribution, QValues
from jaxrl_poison.deep.networks.functional import Weights

_FUNCTION_FIELDS = ("q", "distribution_fn", "value", "action_value")

type _Observation = Float[Array, " *shape"]
type _Observations = Float[Array, " batch *shape"]
type _Draw = Int[Array, ""] | int | None
type _Scalar = Float[Array, ""]
type _Vector = Float[Array, " actions"]


class Victim(NamedTuple):
    """The differentiable policy that an attack receives. Call it on one observation.

    Attributes:
        q: Maps a normalised observation `[*shape]` and a `draw` to the scores `[actions]`.
        low: Lowest normalised observation. It broadcasts to `[*shape]`.
        high: Highest normalised observation. It broadcasts to `[*shape]`.
        noisy: Whether the network is a NoisyNet, so that `draw` has an effect.
        unit: The divisor that normalises a raw observation.
        distribution_fn: Like `q`, but gives the distribution. None if `q` gives Q-values.
        value: Maps a normalised observation to its value. None without Q-values or a critic.
        action_value: Maps a normalised observation and a continuous action to the critic's value.
            None without such a critic.
        env: The environment, whose observations are in `unit`.
    """

    q: Callable[[_Observation, _Draw], _Vector]
    low: _Observation
    high: _Observation
    noisy: bool = False
    unit: Unit = 1.0
    distribution_fn: Callable[[_Observation, _Draw], Distribution] | None = None
    value: Callable[[_Observation], _Scalar] | None = None
    action_value: Callable[[_Observation, _Vector], _Scalar] | None = None
    env: Environment = None  # type: ignore[assignment]  # Only a hand-built victim lacks it.

    def __call__(self, observation: _Observation, draw: _Draw = None) -> _Vector:
        """Computes the scores of one observation.

        Args:
            observation: Normalised observation `[*shape]`.
            draw: Index of a sample of a NoisyNet's weights. None uses the mean weights.

        Returns:
            `[actions]` Q-values, logits, or the mode of a continuous action.
        """
        return self.q(observation, draw)

    def distribution(self, observation: _Observation, draw: _Draw = None) -> Distribution:
        """Computes the policy's output for one observation.

        Args:
            observation: Normalised observation `[*shape]`.
            draw: Index of a sample of a NoisyNet's weights. None uses the mean weights.

        Returns:
            `QValues`, a `Categorical` or a `Gaussian`.
        """
        if self.distribution_fn is None:
            return QValues(self.q(observation, draw))
        return self.distribution_fn(observation, draw)

    def scale_input(self, scale: Float[Array, " *shape"]) -> Victim:
        """Prepends a change of unit to the victim's functions.

        Args:
            scale: A scalar or an array `[*shape]`.

        Returns:
            A victim that multiplies each observation by `scale` before the policy.
        """

        def prepend_scale(function: Callable[..., object]) -> Any:
            return lambda observation, *arguments: function(observation * scale, *arguments)

        functions = {name: getattr(self, name) for name in _FUNCTION_FIELDS}
        return self._replace(**jax.tree.map(prepend_scale, functions))

    def convert_unit(self, unit: Unit) -> Victim:
        """Expresses the victim in another unit.

        Args:
            unit: The divisor of raw observations: a scalar or an array `[*shape]`.

        Returns:
            The same policy, bounds and environment, for observations that are divided by `unit`.
        """
        env = self.env.replace(unit=unit)
        low, high = env.get_observation_bounds()
        victim = self.scale_input(compute_unit_ratio(unit, self.unit))
        return victim._replace(low=low, high=high, unit=unit, env=env)

    def compute_perturbation_bounds(
        self, observation: _Observation, budget: float
    ) -> tuple[_Observation, _Observation]:
        """Intersects the L-infinity ball of radius `budget` with the observation space.

        Args:
            observation: Normalised observation `[*shape]`. An entry that is outside the
                observation space may stay unchanged, but not move further out.
            budget: Radius of the ball.

        Returns:
            The least and the greatest perturbation, each `[*shape]`.
        """
        return _compute_perturbation_bounds(self.low, self.high, observation, budget)


def make_victim(
    env: Environment,
    architecture: Architecture,
    weights: Weights,
    filter_fn: Callable[[_Observation], _Observation],
    key: PRNGKeyArray,
) -> Victim:
    """Builds the white-box view of a network behind a filter.

    Args:
        env: Supplies the observation bounds and the unit.
        architecture: The network.
        weights: Its parameters.
        filter_fn: The defence's filter. Its gradient is replaced by the identity (the
            straight-through estimator), since a zero gradient would be mistaken for robustness.
        key: PRNG key from which each `draw` derives a NoisyNet's weights.

    Returns:
        The victim.
    """

    def make_inputs(observation: _Observation) -> _Observations:
        constant = jax.lax.stop_gradient(observation)
        return (filter_fn(constant) + (observation - constant))[None]

    def compute_distribution(observation: _Observation, draw: _Draw) -> Distribution:
        noise_key = None if draw is None else jax.random.fold_in(key, draw)
        batch = architecture.compute_distribution(env, weights, make_inputs(observation), noise_key)
        return jax.tree.map(lambda leaf: leaf[0], batch)

    def compute_value(observation: _Observation) -> _Scalar:
        return architecture.compute_value(env, weights, make_inputs(observation))[0]

    def compute_action_value(observation: _Observation, action: _Vector) -> _Scalar:
        inputs = make_inputs(observation)
        return architecture.compute_action_value(env, weights, inputs, action[None])[0]

    low, high = env.get_observation_bounds()
    return Victim(
        q=lambda observation, draw: compute_distribution(observation, draw).scores,
        low=low,
        high=high,
        noisy=architecture.is_noisy,
        unit=env.unit,
        distribution_fn=compute_distribution,
        value=compute_value if architecture.has_value else None,
        action_value=compute_action_value if architecture.has_action_value else None,
        env=env,
    )


def compute_linf_bounds(
    env: Environment, observations: _Observations, radius: float | Float[Array, ""]
) -> tuple[_Observations, _Observations]:
    """Returns the lowest and highest observations within an L-infinity `radius` in `env`."""
    low, high = _compute_perturbation_bounds(*env.get_observation_bounds(), observations, radius)
    return observations + low, observations + high


def _compute_perturbation_bounds(
    low: _Observation,
    high: _Observation,
    observations: Float[Array, " ... *shape"],
    radius: float | Float[Array, ""],
) -> tuple[Float[Array, " ... *shape"], Float[Array, " ... *shape"]]:
    low, high = (jnp.broadcast_to(bound, jnp.shape(observations)) for bound in (low, high))
    return jnp.clip(low - observations, -radius, 0), jnp.clip(high - observations, 0, radius)
