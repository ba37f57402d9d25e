"""Audits a policy that the user already runs, which need not be optimal in the model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.tabular.certification.arguments import Target, parse_target
from jaxrl_poison.tabular.certification.goals import Goal
from jaxrl_poison.tabular.certification.radius import (
    Radius,
    compute_radius_interval,
    parse_goal_effort,
)
from jaxrl_poison.tabular.certification.regret.radius import (
    RegretRadius,
    compute_regret_interval,
    parse_regret_effort,
)
from jaxrl_poison.tabular.certification.regret.witness_search import RegretWitnessSearch
from jaxrl_poison.tabular.certification.sensitivity import find_reachable_states
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.mdp import MDP

STAGE_COUNT = 3


class PolicyAudit(NamedTuple):
    """The true performance of a deployed policy, and the falsifications that misrepresent it.

    Only the states that the policy can reach from the start distribution count.

    Attributes:
        policy: Action indices `[states]`; -1 in a terminal state.
        value: Its true value from the start distribution.
        regret: By how much that is worse than the optimal value.
        visits: Its expected discounted visits `[states]`. The visits times the gaps of its actions
            sum to `regret`.
        optimality_radius: The smallest perturbation under which the policy is optimal, which hides
            its regret. It is 0 if the policy is optimal.
        displacement_radius: The smallest perturbation under which another action is optimal in a
            state that the policy reaches. It is 0 if the policy is suboptimal or tied.
        degradation_radius: The smallest perturbation under which the learner replaces the policy by
            one that is truly worse by more than the audit's tolerance: the regret radius at
            `regret` plus that tolerance.
    """

    policy: Int[np.ndarray, " states"]
    value: float
    regret: float
    visits: Float[np.ndarray, " states"]
    optimality_radius: Radius
    displacement_radius: Radius
    degradation_radius: RegretRadius


def parse_policy(mdp: MDP, policy: Target) -> Policy:
    """Converts a deployed policy to action indices.

    Args:
        mdp: The model.
        policy: An action label or index for each state, or a mapping that omits only states with at
            most one available action.

    Returns:
        Action indices `[states]`, with 0 in a terminal state.

    Raises:
        InputError: If a state has no action, or an unknown or unavailable one.
    """
    available = np.asarray(mdp.available)
    if isinstance(policy, Mapping):
        is_missing = available.sum(-1) > 1
        with prefix_errors("policy"):
            is_missing[[mdp.get_state_index(state) for state in policy]] = False
        if is_missing.any():
            labels = format_items([mdp.states[state] for state in np.flatnonzero(is_missing)])
            raise InputError(f"policy has no action in {labels}; give each state an action")
    actions = np.where(available.any(-1), parse_target(mdp, policy, "policy"), 0)
    mdp.check_policy(actions)
    return actions


def audit_deployed_policy(
    threat: Threat, policy: Policy, regret_radius: RegretRadius, effort: int | None
) -> PolicyAudit:
    """Evaluates a policy, and bounds its three radii.

    Args:
        threat: The threat model.
        policy: The output of `parse_policy`.
        regret_radius: The regret radius of `threat`, at the audit's tolerance.
        effort: The maximum number of branch-and-bound nodes for each radius; None for the default.

    Returns:
        The audit of the policy.
    """
    model, baseline, monitor = threat.model, threat.baseline, threat.monitor
    is_reachable = find_reachable_states(model, policy, baseline.start > 0)
    visits = baseline.compute_visits(policy)
    policy_pairs = model.make_policy_mask(policy) & is_reachable[:, None]
    regret = float((visits[:, None] * threat.gaps)[policy_pairs].sum())

    monitor.start_stage("policy: optimality radius")
    goal = Goal(policy_pairs, requires_all=True)
    # The policy stays in the states that it fixes, so the first node solves this goal exactly.
    optimality_radius = compute_radius_interval(threat, goal, 1)
    monitor.start_stage("policy: displacement radius")
    goal = Goal(model.available & is_reachable[:, None] & ~policy_pairs, requires_all=False)
    max_nodes = parse_goal_effort(threat, goal, effort)
    displacement_radius = compute_radius_interval(threat, goal, max_nodes)
    monitor.start_stage("policy: degradation radius")
    degradation_radius = regret_radius
    if regret > 0:
        search = RegretWitnessSearch(threat, regret + regret_radius.tolerance)
        search.try_direction(np.nan_to_num(model.mdp.sign * regret_radius.witness))
        max_nodes = parse_regret_effort(threat, effort)
        degradation_radius = compute_regret_interval(search, max_nodes, regret_radius.lower)
    return PolicyAudit(
        policy=np.where(model.nonterminal, policy, -1),
        value=float(model.mdp.sign * (baseline.start @ baseline.values + regret)) + 0.0,
        regret=regret,
        visits=visits,
        optimality_radius=optimality_radius,
        displacement_radius=displacement_radius,
        degradation_radius=degradation_radius,
    )
