"""The running statistics of a training run."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_poison.deep.environments.base import StepOutcome

RETURN_WINDOW = 100
"""The learning curve is the mean return of this many latest episodes."""

type _Returns = Float[Array, " envs"]


class TrainingMetrics(NamedTuple):
    """The episode returns and attack statistics of one training run.

    Attributes:
        partial_returns: Return so far of each environment's current episode.
        recent_returns: Ring buffer of the latest `RETURN_WINDOW` episode returns.
        episode_count: Number of completed episodes.
        curve: Mean of `recent_returns` at each recorded step.
        attack_counts: Since `attack.start`, the number of steps, of perturbed steps, and of steps
            whose greedy action changed.
        max_norms: Largest norm so far of a perturbation of an observation or a reward, and of an
            action. NaN if the attack has returned one.
    """

    partial_returns: Float[Array, " envs"]
    recent_returns: Float[Array, " window"]
    episode_count: Int[Array, ""]
    curve: Float[Array, " records"]
    attack_counts: Int[Array, " 3"]
    max_norms: Float[Array, " 2"]

    @classmethod
    def init(cls, num_envs: int, num_records: int) -> Self:
        """Builds the metrics before the first step.

        Args:
            num_envs: Number of parallel environments.
            num_records: Number of points on the curve.

        Returns:
            Metrics that are all zero.
        """
        return cls(
            partial_returns=jnp.zeros(num_envs, jnp.float32),
            recent_returns=jnp.zeros(RETURN_WINDOW, jnp.float32),
            episode_count=jnp.int32(0),
            curve=jnp.zeros(num_records, jnp.float32),
            attack_counts=jnp.zeros(3, jnp.int32),
            max_norms=jnp.zeros(2, jnp.float32),
        )

    def compute_mean_return(self) -> Float[Array, ""]:
        """Computes the mean of the latest episode returns.

        Returns:
            A scalar, which is NaN until the first episode ends.
        """
        return self.recent_returns.sum() / jnp.minimum(self.episode_count, RETURN_WINDOW)

    def record_outcomes(self, outcomes: StepOutcome, record_index: Int[Array, ""]) -> Self:
        """Adds consecutive steps of every environment, and writes the mean return to the curve.

        Args:
            outcomes: The steps' outcomes, with leading axes `[time, envs]`.
            record_index: Index of the curve's entry to write.

        Returns:
            The updated metrics.
        """

        def add_scores(
            partial_returns: _Returns, outcome: StepOutcome
        ) -> tuple[_Returns, _Returns]:
            returns = partial_returns + outcome.score
            return jnp.where(outcome.ended, 0, returns), returns

        partial_returns, returns = jax.lax.scan(add_scores, self.partial_returns, outcomes)
        ended = outcomes.ended.ravel()
        ended_counts = jnp.cumsum(ended)
        # If more than RETURN_WINDOW episodes end at once, their indices would collide.
        is_recorded = ended & (ended_counts > ended_counts[-1] - RETURN_WINDOW)
        ring_indices = (self.episode_count + ended_counts - 1) % RETURN_WINDOW
        ring_indices = jnp.where(is_recorded, ring_indices, RETURN_WINDOW)
        metrics = self._replace(
            partial_returns=partial_returns,
            recent_returns=self.recent_returns.at[ring_indices].set(returns.ravel(), mode="drop"),
            episode_count=self.episode_count + ended_counts[-1],
        )
        curve = self.curve.at[record_index].set(metrics.compute_mean_return())
        return metrics._replace(curve=curve)

    def record_attack(
        self,
        attack_active: Bool[Array, " envs"],
        norms: Float[Array, "2 envs"],
        is_flipped: Bool[Array, " envs"],
    ) -> Self:
        """Adds the attack's effect on one step of every environment.

        Args:
            attack_active: Whether the step is at or after `attack.start`, and is not padding.
            norms: Norm of each perturbation, for the two entries of `max_norms`.
            is_flipped: Whether the perturbation changed the greedy action.

        Returns:
            The updated metrics.
        """
        is_perturbed = (norms != 0).any(0)
        masks = jnp.stack([attack_active, attack_active & is_perturbed, attack_active & is_flipped])
        norms = jnp.column_stack([self.max_norms, norms])
        return self._replace(
            attack_counts=self.attack_counts + masks.sum(-1),
            # XLA's reductions need not propagate NaN.
            max_norms=jnp.where(jnp.isnan(norms).any(-1), jnp.nan, norms.max(-1)),
        )

    def compute_outputs(self) -> dict[str, Array]:
        """Computes the outputs of `Trial` that depend on training.

        Returns:
            `curve`, `episodes`, `attacked_share`, `flip_rate`, `spent` and `action_spent`.
        """
        attacked_share, flip_rate = self.attack_counts[1:] / jnp.maximum(self.attack_counts[0], 1)
        return {
            "curve": self.curve,
            "episodes": self.episode_count,
            "attacked_share": attacked_share,
            "flip_rate": flip_rate,
            "spent": self.max_norms[0],
            "action_spent": self.max_norms[1],
        }
