"""The steps of a log, linked to its model so that it can be estimated again from changed data."""

import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.tabular.mdp import MDP


class LoggedSteps(Spec):
    """The rows of a log that its model uses.

    Attributes:
        outcome: `[rows]` index of each row's outcome in the model's flattened `probability`.
        payoff: `[rows]` cost or reward of one step.
        count: `[rows]` number of identical steps that each row represents.
        episode: `[rows]` index of each row's episode, or None if the episodes are unknown.
    """

    outcome: Int[np.ndarray, " rows"]
    payoff: Float[np.ndarray, " rows"]
    count: Int[np.ndarray, " rows"]
    episode: Int[np.ndarray, " rows"] | None = field(default=None)

    def estimate_model(self, mdp: MDP, weights: Float[np.ndarray, " rows"] | None = None) -> MDP:
        """Estimates the probabilities and payoffs from these rows.

        Args:
            mdp: The log's model, which supplies the outcomes, the start and the discount.
            weights: Positive weights `[rows]` that replace `count`.

        Returns:
            The maximum-likelihood model.

        Raises:
            InputError: If the rows do not have exactly the outcomes of `mdp`.
        """
        weights = 1.0 * self.count if weights is None else weights
        shape, size = mdp.probability.shape, mdp.probability.size
        totals = np.bincount(self.outcome, weights, size)
        if not np.array_equal(totals > 0, np.ravel(mdp.probability) > 0):
            raise InputError("steps must belong to mdp; pass log.mdp and log.steps of one log")
        payoff = np.bincount(self.outcome, weights * self.payoff, size) / (totals + (totals == 0))
        pair_totals = totals.reshape(shape).sum(-1, keepdims=True)
        probability = totals.reshape(shape) / (pair_totals + (pair_totals == 0))
        return mdp.replace(probability=probability, payoff=payoff.reshape(shape))
