"""Exact float64 kernels for use under `jit`, `vmap` and `grad`.

Call them inside `with jax.enable_x64(True):`. Outside that scope they raise `InputError`, as they
do for a dense system of over 10,000 states. Payoffs, values and Q-values are costs or rewards, as
`mdp.sense` says. Result and equation numbers refer to Huang and Zhu's chapter (docs/chapter.md).
"""

from jaxrl_poison.tabular.exact.bellman import (
    action_gaps,
    best_values,
    greedy_policy,
    optimal_policy,
    optimal_q,
    regret,
)
from jaxrl_poison.tabular.exact.bounds import Check, TDChecks, check_q_bound, check_td_bounds
from jaxrl_poison.tabular.exact.horizon import compute_horizon
from jaxrl_poison.tabular.exact.markov_chains import (
    recurrence,
    stationary_distribution,
    weighted_norm,
)
from jaxrl_poison.tabular.exact.policy_evaluation import policy_q, policy_transitions, policy_values
from jaxrl_poison.tabular.exact.policy_regions import (
    condition_matrix,
    condition_slack,
    contraction_radius,
    in_region,
    nearest_in_region,
    q_derivative,
    region_distance,
)
from jaxrl_poison.tabular.exact.td_fixed_point import TDGain, TDLimit, projection, td_gain, td_limit

__all__ = [
    "Check",
    "TDChecks",
    "TDGain",
    "TDLimit",
    "action_gaps",
    "best_values",
    "check_q_bound",
    "check_td_bounds",
    "compute_horizon",
    "condition_matrix",
    "condition_slack",
    "contraction_radius",
    "greedy_policy",
    "in_region",
    "nearest_in_region",
    "optimal_policy",
    "optimal_q",
    "policy_q",
    "policy_transitions",
    "policy_values",
    "projection",
    "q_derivative",
    "recurrence",
    "region_distance",
    "regret",
    "stationary_distribution",
    "td_gain",
    "td_limit",
    "weighted_norm",
]
