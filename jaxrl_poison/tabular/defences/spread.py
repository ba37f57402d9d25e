"""The part that is common to defences which know the range of the unperturbed payoffs."""

from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float

from jaxrl_poison.spec import field
from jaxrl_poison.tabular.defences.base import Defence
from jaxrl_poison.tabular.exact.plausible_actions import check_pair_shape
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE


def get_rounding_error(dtype: DTypeLike) -> float:
    """Returns the relative error of a normalised cost after its cast to `dtype` and one change."""
    return 4 * float(jnp.finfo(dtype).eps)


class SpreadDefence(Defence):
    """Base class of defences that know the range of each pair's unperturbed payoffs.

    Attributes:
        spread: Largest difference between two unperturbed payoffs of a pair, as a scalar or
            `[states, actions]`. The default is read from the true model.
    """

    spread: Float[ArrayLike, ...] | None = field(default=None, dtype=float, within=NON_NEGATIVE)

    payoff_fields = ("spread",)

    def check(self, mdp: MDP) -> None:
        """Checks the shape of `spread`."""
        if self.spread is not None:
            check_pair_shape(mdp, "spread", self.spread)

    def resolve_defaults(self, mdp: MDP) -> Self:
        """Returns the defence with `spread` as an array `[states, actions]`."""
        spread = self.spread
        if spread is None:
            max_payoff = jnp.where(mdp.probability > 0, mdp.payoff, -jnp.inf).max(-1)
            min_payoff = jnp.where(mdp.probability > 0, mdp.payoff, jnp.inf).min(-1)
            spread = jnp.where(mdp.available, max_payoff - min_payoff, 0)
        return self.replace(spread=jnp.broadcast_to(spread, mdp.shape))
