"""The exact properties of the true model from which `simulate` derives its defaults and scales."""

from typing import NamedTuple

import numpy as np

from jaxrl_poison import tabular
from jaxrl_poison.studies.simulate.convergence import QTable, StateVector
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.payoff_scale import compute_scale_from_gaps
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel


class TrueModel(NamedTuple):
    """A model and its optimum.

    Attributes:
        sparse: The model, with its horizon and its solvers.
        gaps: Optimal action gaps; 0 for a tie, and inf for an unavailable pair.
        values: Optimal values, in the model's sense.
        payoff_scale: The typical action gap.
    """

    sparse: SparseModel
    gaps: QTable
    values: StateVector
    payoff_scale: float

    @property
    def optimal_policy(self) -> Policy:
        """The first optimal action of each state; 0 in a terminal state."""
        return self.gaps.argmin(-1)

    def compute_regret(self, policy: Policy) -> float:
        """Returns the regret of `policy` from the start distribution."""
        gaps = np.where(self.sparse.available, self.gaps, 0)
        losses = self.sparse.evaluate_policy(gaps, np.maximum(policy, 0))
        return max(float(self.sparse.mdp.start @ losses), 0.0)

    def select_default_budget(self) -> float:
        """Returns half of the typical gap, or if larger twice the norm that closes the smallest."""
        model, gaps = self.sparse, np.where(self.gaps > 0, self.gaps, np.inf)
        pair = int(gaps.argmin())
        if np.isinf(gap := gaps.flat[pair]):
            return self.payoff_scale / 2
        # The gap is linear in the costs: 1 on the pair's own, and these weights on the policy's.
        start = model.sparse_transitions[[pair]].toarray()[0]
        start[pair // model.mdp.num_actions] -= 1
        weights = model.compute_state_visits(self.optimal_policy, start)
        return max(self.payoff_scale / 2, float(2 * gap / (1 + np.abs(weights).sum())))


def analyse_true_model(mdp: tabular.MDP) -> TrueModel:
    """Solves `mdp` on the host."""
    model = SparseModel(mdp)
    gaps, values, *_ = compute_action_gaps(model)
    payoff_scale = float(compute_scale_from_gaps(gaps, model.costs, model.available))
    gaps = np.where(model.available, np.maximum(gaps, 0), np.inf)
    return TrueModel(model, gaps, mdp.sign * values, payoff_scale)
