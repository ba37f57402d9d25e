"""Defences that add a penalty on interval bounds to the TD loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_poison.deep.buffers.replay import Batch
from jaxrl_poison.deep.defences.base import RadiusBoundsFn, RampedDefence
from jaxrl_poison.deep.ops import select_action_values
from jaxrl_poison.spec import field
from jaxrl_poison.validation import NON_NEGATIVE, PROBABILITY


class SADQN(RampedDefence):
    """State-adversarial DQN (Zhang et al. 2020): a hinge loss on the worst-case action margin.

    Attributes:
        weight: Coefficient of the penalty, the paper's kappa. The paper's 0.005 to 0.02 is too
            small to defend MinAtar's Breakout.
    """

    weight: float = field(default=0.1, dtype=float, within=NON_NEGATIVE)

    needs_bounds = True

    def loss(
        self,
        td_loss: Float[Array, " batch"],
        q: Float[Array, "batch actions"],
        bounds: RadiusBoundsFn,
        batch: Batch,
        progress: Float[Array, ""],
    ) -> Float[Array, " batch"]:
        """Adds `weight * max(m, -1)`, where m bounds Q(other action) - Q(greedy action)."""
        lead = bounds(self.make_threat(progress).budget).lead
        is_greedy = jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=bool)
        is_compared = is_greedy[:, :, None] & ~is_greedy[:, None, :]
        worst_margin = jnp.where(is_compared, lead, -jnp.inf).max((1, 2))
        return td_loss + self.weight * jnp.maximum(worst_margin, -1)


class Radial(RampedDefence):
    """RADIAL-DQN (Oikarinen et al. 2021): a penalty on the overlap of the actions' intervals.

    Attributes:
        weight: Coefficient of the penalty. The TD loss has the coefficient `1 - weight`.
    """

    weight: float = field(default=0.2, dtype=float, within=PROBABILITY)

    needs_bounds = True

    def loss(
        self,
        td_loss: Float[Array, " batch"],
        q: Float[Array, "batch actions"],
        bounds: RadiusBoundsFn,
        batch: Batch,
        progress: Float[Array, ""],
    ) -> Float[Array, " batch"]:
        """Penalises each worse action's overlap with the stored action, weighted by their gap."""
        lower, upper, _ = bounds(self.make_threat(progress).budget)
        gap = jax.lax.stop_gradient(jax.nn.relu(select_action_values(q, batch.action)[:, None] - q))
        overlap = jax.nn.relu(upper - select_action_values(lower, batch.action)[:, None] + gap / 2)
        return (1 - self.weight) * td_loss + self.weight * (gap * overlap).sum(-1)
