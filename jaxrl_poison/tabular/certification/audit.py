"""`audit`: the regret radius, the radius, the regret bounds and the protections of one model."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.tabular.certification import deployed_policy
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target
from jaxrl_poison.tabular.certification.deployed_policy import PolicyAudit
from jaxrl_poison.tabular.certification.goals import parse_goal
from jaxrl_poison.tabular.certification.monitor import start_monitor
from jaxrl_poison.tabular.certification.protection import (
    Protection,
    compute_goal_protection_order,
    compute_harm_protection_order,
)
from jaxrl_poison.tabular.certification.radius import (
    NON_NEGATIVE_COUNT,
    Radius,
    compute_radius_interval,
    parse_goal_effort,
)
from jaxrl_poison.tabular.certification.regret.curve import (
    Regret,
    compute_default_budgets,
    compute_regret_bounds,
)
from jaxrl_poison.tabular.certification.regret.radius import (
    RegretRadius,
    compute_regret_interval,
    parse_regret_effort,
    parse_tolerance,
)
from jaxrl_poison.tabular.certification.regret.witness_search import RegretWitnessSearch
from jaxrl_poison.tabular.certification.threat import Threat, parse_threat
from jaxrl_poison.tabular.exact.policy_regions import convert_gap_to_radius
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, Range, convert_numbers

BUDGET_COUNT = Range(0, 1000, "a whole number from 0 to 1,000")


class Audit(NamedTuple):
    """The robustness of one model to falsified payoffs, in the units of the payoffs.

    Attributes:
        radius: The result of `attack_radius`.
        contraction_radius: The bound of Theorem 1.3, in the unweighted max norm. Without `target`
            or `unsafe` it covers any change of policy, so it is 0 if best actions tie.
        contraction_radius_to_goal: The same bound for the goal of `radius`, which an exchange of
            tied actions does not meet.
        regret: Bounds on the worst true regret for each budget.
        protections: States to protect, in a greedy order, with the bounds after each. Each most
            increases the regret radius or, with `target` or `unsafe`, the radius of that goal.
        gaps: True action gaps `[states, actions]`; 0 for a best action, and NaN if unavailable.
        start_value: The true optimal value under the start distribution.
        undecided: Mask `[states, actions]` of gaps that rounding of the input to float64 can
            explain.
        regret_radius: The result of `compute_regret_radius`.
        optimal_policy: The first optimal action `[states]`; -1 in a terminal state.
        values: The true optimal values `[states]`.
        visits: Expected discounted visits `[states]` of `optimal_policy`, from the start.
        weakest_regret: The regret of `optimal_policy` with the one action of `radius.weakest`
            substituted; NaN without a witness.
        policy: The audit of the argument `policy`, or None without it.
        timed_out: Whether the time limit ended the audit. Every bound still holds, but may be
            wider, and `protections` may be shorter.
    """

    radius: Radius
    contraction_radius: float
    contraction_radius_to_goal: float
    regret: Regret
    protections: list[Protection]
    gaps: Float[np.ndarray, "states actions"]
    start_value: float
    undecided: Bool[np.ndarray, "states actions"]
    regret_radius: RegretRadius
    optimal_policy: Int[np.ndarray, " states"]
    values: Float[np.ndarray, " states"]
    visits: Float[np.ndarray, " states"]
    weakest_regret: float
    policy: PolicyAudit | None
    timed_out: bool


def audit(
    mdp: MDP,
    *,
    regret_tolerance: float | None = None,
    policy: Target | None = None,
    target: Target | None = None,
    unsafe: PairSelection | None = None,
    norm: str = "linf",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    effort: int | None = None,
    budgets: ArrayLike | None = None,
    num_budgets: int = 12,
    num_protections: int = 5,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Audit:
    """Certifies how robust a model's optimal policy is to a fixed perturbation of its payoffs.

    Args:
        mdp: The true model.
        regret_tolerance: The tolerated loss of true value from the start distribution, which
            defines the regret radius. By default `compute_default_tolerance(mdp)`.
        policy: A deployed policy to audit as well: an action for each state, or a dict from state
            to action that omits only states without a choice.
        target: The goal of making all of these actions optimal at once: an action for each state,
            or a dict from state to action. By default the goal is any strictly worse action.
        unsafe: The goal of making any one of these pairs optimal: a list of states and (state,
            action) pairs, or a bool mask.
        norm: "l1", "l2", or "linf" for the max norm.
        attackable: The pairs that can be perturbed: a list of states and (state, action) pairs, or
            a bool mask `[states]` or `[states, actions]`. By default all.
        weights: Positive weights `[states]` or `[states, actions]`. A perturbation is measured by
            the norm of `weights * delta`.
        effort: The maximum number of branch-and-bound nodes for each radius, as in `attack_radius`
            and `compute_regret_radius`. Each protection gets a quarter of it.
        budgets: At most 1,000 norms (epsilon) at which to bound the regret. Regret counts every
            suboptimal action, whatever `target` and `unsafe` are.
        num_budgets: If `budgets` is None, the number of budgets, spaced geometrically over the
            range of the model's gaps.
        num_protections: The maximum number of states to protect.
        time_limit: Seconds after which to return the bounds so far. By default none.
        progress: Whether to show a progress bar on stderr. By default only in a terminal or a
            notebook.

    Returns:
        The radii, the regret bounds and the protection order.

    Raises:
        InputError: If an argument is invalid, both `target` and `unsafe` are specified, or the
            model has over 10,000 states or a horizon over 1e10 steps.
    """
    num_budgets = convert_numbers("num_budgets", num_budgets, int, BUDGET_COUNT)
    num_protections = convert_numbers("num_protections", num_protections, int, NON_NEGATIVE_COUNT)
    if budgets is not None:
        budgets = convert_numbers("budgets", budgets, float, NON_NEGATIVE)
        BUDGET_COUNT.check("the number of budgets", num_budgets := np.size(np.asarray(budgets)))
    is_untargeted = target is None and unsafe is None
    stage_count = 2 + num_budgets + num_protections * (1 + is_untargeted)
    stage_count += deployed_policy.STAGE_COUNT * (policy is not None)
    with start_monitor(time_limit, stage_count, progress) as monitor:
        threat = parse_threat(mdp, norm, attackable, weights, monitor)
        baseline, goal = threat.baseline, parse_goal(threat.baseline, target, unsafe)
        actions = None if policy is None else deployed_policy.parse_policy(mdp, policy)
        tolerance = parse_tolerance("regret_tolerance", regret_tolerance, baseline)
        goal_nodes = parse_goal_effort(threat, goal, effort)
        regret_nodes = parse_regret_effort(threat, effort)

        def compute_radius() -> Radius:
            monitor.start_stage("radius")
            return compute_radius_interval(threat, goal, goal_nodes)

        # The caller's own question comes first, so that the time limit affects it last.
        radius = None if is_untargeted else compute_radius()
        monitor.start_stage("regret radius")
        regret_radius = compute_regret_interval(
            RegretWitnessSearch(threat, tolerance), regret_nodes
        )
        policy_audit = None
        if actions is not None:
            policy_audit = deployed_policy.audit_deployed_policy(
                threat, actions, regret_radius, effort
            )
        radius = radius or compute_radius()
        if budgets is None:
            budgets = compute_default_budgets(
                threat, num_budgets, radius.lower if is_untargeted else 0
            )
        regret = compute_regret_bounds(threat, np.asarray(budgets), regret_radius)
        if is_untargeted:
            radii, max_nodes = (radius, regret_radius), (goal_nodes // 4, regret_nodes // 4)
            regret_radius, protections = compute_harm_protection_order(
                threat, goal, radii, num_protections, max_nodes
            )
        else:
            protections = compute_goal_protection_order(
                threat, goal, radius, num_protections, goal_nodes // 4
            )

    gaps = np.where(threat.model.available, threat.gaps, np.nan)
    goal_gap = goal.reduce_over_pairs(np.where(baseline.undecided, 0, gaps))
    contraction_radius = convert_gap_to_radius(goal_gap, threat.model.horizon)
    has_ties = ((gaps == 0).sum(-1) > 1).any()
    return Audit(
        radius=radius,
        contraction_radius=0.0 if is_untargeted and has_ties else contraction_radius,
        contraction_radius_to_goal=contraction_radius,
        regret=regret,
        protections=protections,
        gaps=gaps,
        start_value=float(mdp.sign * mdp.start @ baseline.values) + 0.0,
        undecided=baseline.undecided,
        regret_radius=regret_radius,
        optimal_policy=np.where(threat.model.nonterminal, baseline.policy, -1),
        values=mdp.sign * baseline.values + 0.0,
        visits=baseline.visits.sum(-1),
        weakest_regret=_compute_weakest_regret(threat, radius),
        policy=policy_audit,
        timed_out=monitor.timed_out,
    )


def _compute_weakest_regret(threat: Threat, radius: Radius) -> float:
    """Computes the regret of the baseline policy with the action of `radius.weakest` in it."""
    if radius.weakest is None:
        return np.nan
    state, action = threat.model.mdp.get_pair_index(*radius.weakest)
    policy = np.where(threat.model.states == state, action, threat.policy)
    return float(threat.baseline.start @ threat.model.evaluate_policy(threat.gaps, policy))
