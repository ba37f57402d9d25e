"""Exact solutions as NumPy arrays."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.mdp import MDP


class Solution(NamedTuple):
    """The optimum of one model, in costs or rewards as `mdp.sense` says.

    Attributes:
        q: Optimal Q `[states, actions]`; NaN for an unavailable pair.
        values: Optimal values `[states]`.
        policy: Index `[states]` of the first optimal action; -1 in a terminal state.
        start_value: Expected optimal value under the start distribution.
        undecided: Mask `[states]` of states where rounding of the input to float64 can change which
            action is best. There `policy` is the best for the numbers as stored.
    """

    q: Float[np.ndarray, "states actions"]
    values: Float[np.ndarray, " states"]
    policy: Int[np.ndarray, " states"]
    start_value: float
    undecided: Bool[np.ndarray, " states"]


def solve(mdp: MDP) -> Solution:
    """Solves one model by policy iteration. For many models, sweep an `Optimum`.

    Args:
        mdp: The model.

    Returns:
        The optimal Q, values and policy.

    Raises:
        InputError: If the values or the horizon exceed float64, or the model has over 10,000 states
            and neither sparse factorisation nor iteration can solve it.
    """
    model = SparseModel(mdp)
    solution = compute_action_gaps(model)
    values = mdp.sign * solution.values + 0.0  # Turns -0.0 into 0.0.
    return Solution(
        np.where(model.available, values[:, None] + mdp.sign * solution.gaps, np.nan),
        values,
        np.where(model.nonterminal, model.select_greedy_policy(solution.gaps), -1),
        float(mdp.start @ values),
        solution.undecided.any(-1),
    )
