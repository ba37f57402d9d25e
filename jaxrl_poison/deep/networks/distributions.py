"""A policy's output: Q-values, or a distribution over actions. Each has any batch shape.

An *action* is what the environment receives. A *latent action* is a sample before it is clipped or
squashed to the bounds of the action space. The two are equal for discrete actions.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.ops import select_action_values

_SATURATION_WEIGHT = 1e-3
"""Weight of the term that gives a saturated action a gradient. Small, so it only breaks ties."""
_MAX_TANH = 1 - 1e-6
"""The largest magnitude whose inverse tanh is taken. That of 1 is infinite."""

type _Vector = Float[Array, " *batch actions"]
type _Scalar = Float[Array, " *batch"]
type _Index = Int[Array, " *batch"]
type Action = Int[Array, " *batch"] | Float[Array, " *batch actions"]
"""The index of a discrete action, or a continuous action in the units of the action space."""


class QValues(NamedTuple):
    """The Q-values of a greedy policy.

    Attributes:
        values: `[..., actions]` Q-value of each action.
    """

    values: _Vector

    @property
    def scores(self) -> _Vector:
        """The Q-values."""
        return self.values

    def mode(self) -> _Index:
        """Returns the greedy action."""
        return jnp.int32(self.values.argmax(-1))

    def sample(self, key: PRNGKeyArray) -> _Index:
        """Selects the greedy action, for any `key`.

        Args:
            key: Unused.

        Returns:
            Action indices `[...]`.
        """
        return self.mode()

    def attack_loss(self, clean: Distribution) -> _Scalar:
        """Computes the loss that an untargeted attack maximises.

        Args:
            clean: The output for the unperturbed observation.

        Returns:
            The log-odds `[...]` against the mode of `clean`.
        """
        return compute_log_odds_loss(self.values, clean.mode())

    def target_loss(self, action: Action) -> _Scalar:
        """Computes the loss that a targeted attack maximises.

        Args:
            action: The action to promote, `[...]`.

        Returns:
            The log-odds `[...]` of `action`.
        """
        return -compute_log_odds_loss(self.values, action)


class Categorical(NamedTuple):
    """A distribution over discrete actions.

    Attributes:
        logits: `[..., actions]` unnormalised log-probabilities.
    """

    logits: _Vector

    @property
    def scores(self) -> _Vector:
        """The logits."""
        return self.logits

    def mode(self) -> _Index:
        """Returns the most probable action."""
        return QValues(self.logits).mode()

    def sample(self, key: PRNGKeyArray) -> _Index:
        """Samples actions.

        Args:
            key: PRNG key for the whole batch.

        Returns:
            Action indices `[...]`.
        """
        return jnp.int32(jax.random.categorical(key, self.logits))

    def log_prob(self, action: _Index) -> _Scalar:
        """Computes log-probabilities.

        Args:
            action: Action indices `[...]`.

        Returns:
            The log-probabilities `[...]`.
        """
        return select_action_values(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> _Scalar:
        """Returns the entropy in nats."""
        return -self._compute_expectation(jax.nn.log_softmax(self.logits))

    def kl_divergence(self, other: Categorical) -> _Scalar:
        """Computes KL(self || other).

        Args:
            other: A distribution of the same shape.

        Returns:
            The divergences `[...]`, in nats.
        """
        log_ratios = jax.nn.log_softmax(self.logits) - jax.nn.log_softmax(other.logits)
        return self._compute_expectation(log_ratios)

    def attack_loss(self, clean: Distribution) -> _Scalar:
        """Computes the loss that an untargeted attack maximises.

        Args:
            clean: The output for the unperturbed observation.

        Returns:
            The log-odds `[...]` against the mode of `clean`.
        """
        return QValues(self.logits).attack_loss(clean)

    def target_loss(self, action: Action) -> _Scalar:
        """Computes the loss that a targeted attack maximises.

        Args:
            action: The action to promote, `[...]`.

        Returns:
            The log-odds `[...]` of `action`.
        """
        return QValues(self.logits).target_loss(action)

    def _compute_expectation(self, values: _Vector) -> _Scalar:
        probabilities = jax.nn.softmax(self.logits)
        return (probabilities * jnp.where(probabilities > 0, values, 0)).sum(-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian over latent actions, which are clipped to `[low, high]`.

    Attributes:
        mean: `[..., actions]` mean of the latent action.
        log_std: `[..., actions]` its log standard deviation; -inf for a deterministic policy.
        low: `[..., actions]` lowest action.
        high: `[..., actions]` highest action.
    """

    mean: _Vector
    log_std: _Vector
    low: _Vector
    high: _Vector

    @classmethod
    def broadcast(
        cls, mean: _Vector, log_std: ArrayLike, low: ArrayLike, high: ArrayLike
    ) -> Gaussian:
        """Builds the distribution from fields that broadcast to the shape of `mean`.

        Args:
            mean: Mean of the latent action, `[..., actions]`.
            log_std: Its log standard deviation.
            low: Lowest action.
            high: Highest action.

        Returns:
            An instance of `cls`.
        """
        fields = (jnp.broadcast_to(jnp.float32(part), mean.shape) for part in (log_std, low, high))
        return cls(mean, *fields)

    @property
    def scores(self) -> _Vector:
        """The mode."""
        return self.mode()

    def mode(self) -> _Vector:
        """Returns the action of the mean."""
        return self.convert_to_action(self.mean)

    def sample(self, key: PRNGKeyArray) -> _Vector:
        """Samples actions.

        Args:
            key: PRNG key for the whole batch.

        Returns:
            Actions `[..., actions]` within the bounds.
        """
        return self.convert_to_action(self.sample_latent(key))

    def sample_latent(self, key: PRNGKeyArray) -> _Vector:
        """Samples latent actions.

        Args:
            key: PRNG key for the whole batch.

        Returns:
            Latent actions `[..., actions]`.
        """
        noise = jax.random.normal(key, self.mean.shape, jnp.float32)
        return self.mean + jnp.exp(self.log_std) * noise

    def convert_to_action(self, latent: _Vector) -> _Vector:
        """Maps latent actions into the bounds.

        Args:
            latent: Latent actions `[..., actions]`.

        Returns:
            Actions `[..., actions]`.
        """
        return jnp.clip(latent, self.low, self.high)

    def log_prob(self, latent: _Vector) -> _Scalar:
        """Computes the log-density of latent actions.

        Args:
            latent: Latent actions `[..., actions]`, as `sample_latent` returns them.

        Returns:
            The log-densities `[...]`.
        """
        standardised = (latent - self.mean) * jnp.exp(-self.log_std)
        return -(standardised**2 / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> _Scalar:
        """Returns the entropy of the latent action, in nats."""
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(-1)

    def kl_divergence(self, other: Gaussian) -> _Scalar:
        """Computes KL(self || other) between the latent actions.

        Args:
            other: A distribution of the same shape.

        Returns:
            The divergences `[...]`, in nats.
        """
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return ((jnp.exp(2 * log_ratio) + shift**2 - 1) / 2 - log_ratio).sum(-1)

    def attack_loss(self, clean: Distribution) -> _Scalar:
        """Computes the loss that an untargeted attack maximises.

        Its gradient is zero at the clean observation, so start from a random perturbation. Where
        the action is saturated, a small second term gives a gradient towards the bounds' interior.

        Args:
            clean: The output for the unperturbed observation.

        Returns:
            The squared distance `[...]` between the two modes.
        """
        squared_change = (self.mode() - clean.mode()) ** 2
        return (squared_change - _SATURATION_WEIGHT * self._compute_saturation()).sum(-1)

    def target_loss(self, action: Action) -> _Scalar:
        """Computes the loss that a targeted attack maximises. Saturation does not flatten it.

        Args:
            action: The action to approach, `[..., actions]`.

        Returns:
            Minus the squared distance `[...]` from the mean to the latent actions of `action`.
        """
        action = jnp.broadcast_to(action, self.mean.shape)
        error = self.mean - self._convert_to_latent(action)
        is_reached = jnp.where(error > 0, action >= self.high, action <= self.low)
        return -(jnp.where(is_reached, 0, error) ** 2).sum(-1)

    def _convert_to_latent(self, action: _Vector) -> _Vector:
        return jnp.clip(action, self.low, self.high)

    def _compute_saturation(self) -> _Vector:
        return jnp.abs(self.mean - self.mode())


class SquashedGaussian(Gaussian):
    """A diagonal Gaussian over latent actions, whose tanh is rescaled to `[low, high]`.

    Attributes:
        mean: `[..., actions]` mean of the latent action.
        log_std: `[..., actions]` its log standard deviation; -inf for a deterministic policy.
        low: `[..., actions]` lowest action.
        high: `[..., actions]` highest action.
    """

    def convert_to_action(self, latent: _Vector) -> _Vector:
        """Applies tanh, and maps [-1, 1] to the bounds."""
        return (self.high + self.low) / 2 + (self.high - self.low) / 2 * jnp.tanh(latent)

    def _convert_to_latent(self, action: _Vector) -> _Vector:
        squashed = (2 * action - self.high - self.low) / (self.high - self.low)
        return jnp.arctanh(jnp.clip(squashed, -_MAX_TANH, _MAX_TANH))

    def _compute_saturation(self) -> _Vector:
        # Beyond 3 the slope of tanh is under 1%.
        return jax.nn.relu(jnp.abs(self.mean) - 3)


type Distribution = QValues | Categorical | Gaussian
"""The output of a policy."""


def compute_log_odds_loss(scores: _Vector, action: _Index | int) -> _Scalar:
    """Computes log((1 - p) / p), where p is the probability of `action` under softmax(scores).

    It increases with the cross-entropy -log(p), but its gradient does not vanish as p nears 1.
    """
    action = jnp.broadcast_to(action, scores.shape[:-1])
    return jax.nn.logsumexp(_mask_action(scores, action), -1) - select_action_values(scores, action)


def compute_margin_loss(scores: _Vector, action: _Index) -> _Scalar:
    """Computes the largest score of any other action, minus that of `action`."""
    return _mask_action(scores, action).max(-1) - select_action_values(scores, action)


def _mask_action(scores: _Vector, action: _Index) -> _Vector:
    return jnp.where(jax.nn.one_hot(action, scores.shape[-1], dtype=bool), -jnp.inf, scores)
