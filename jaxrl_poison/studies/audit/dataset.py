"""Converts the result of `tabular.audit` to the variables of a dataset."""

import numpy as np
import xarray as xr

from jaxrl_poison.tabular.certification.audit import Audit
from jaxrl_poison.tabular.certification.deployed_policy import PolicyAudit
from jaxrl_poison.tabular.exact.array_types import PairMask, Policy
from jaxrl_poison.tabular.mdp import MDP

type _Variables = dict[str, object]

_PAIR_DIMS = ("state", "action")
POLICY_RADIUS_NAMES = ("optimality_radius", "displacement_radius", "degradation_radius")


def build_dataset(mdp: MDP, attackable: PairMask, audit: Audit) -> xr.Dataset:
    """Labels the results of an audit.

    Args:
        mdp: The audited model.
        attackable: Mask `[states, actions]` of the pairs that can be perturbed.
        audit: The results.

    Returns:
        The variables that docs/attacks.md lists, without attributes.
    """
    variables = {
        **_build_radius_variables(audit),
        **_build_regret_variables(mdp, audit),
        **({} if audit.policy is None else _build_policy_variables(mdp, audit.policy)),
        "timed_out": audit.timed_out,
        "start_value": audit.start_value,
        "start": ("state", np.asarray(mdp.start)),
        "optimal_action": ("state", _get_action_labels(mdp, audit.optimal_policy)),
        "value": ("state", audit.values),
        "visits": ("state", audit.visits),
        "gap": (_PAIR_DIMS, audit.gaps),
        "payoff": (_PAIR_DIMS, np.where(mdp.available, mdp.mean_payoff, np.nan)),
        "attackable": (_PAIR_DIMS, attackable),
    }
    coords = {
        "protected": np.arange(1 + len(audit.protections)),
        "budget": audit.regret.budgets,
        "state": list(mdp.states),
        "action": list(mdp.actions),
    }
    if audit.policy is not None:
        coords["policy_radius"] = list(POLICY_RADIUS_NAMES)
    return xr.Dataset(variables, coords)


def _get_action_labels(mdp: MDP, policy: Policy) -> np.ndarray:
    """Returns the label `[states]` of each action index, and "" for -1."""
    return np.array([*mdp.actions, ""], str)[policy]


def _build_radius_variables(audit: Audit) -> _Variables:
    radii = [audit.radius, *(protection.radius for protection in audit.protections)]
    weakest_pairs = np.array([radius.weakest or ("", "") for radius in radii], str)
    return {
        "lower": ("protected", [radius.lower for radius in radii]),
        "upper": ("protected", [radius.upper for radius in radii]),
        "undecided": ("protected", [radius.undecided for radius in radii]),
        "undecided_pair": (_PAIR_DIMS, audit.undecided),
        "protected_state": ("protected", ["", *(step.state for step in audit.protections)]),
        "weakest_state": ("protected", weakest_pairs[:, 0]),
        "weakest_action": ("protected", weakest_pairs[:, 1]),
        "weakest_regret": audit.weakest_regret,
        "witness": (("protected", *_PAIR_DIMS), np.array([radius.witness for radius in radii])),
        "contraction_radius": audit.contraction_radius,
        "contraction_radius_to_goal": audit.contraction_radius_to_goal,
    }


def _build_regret_variables(mdp: MDP, audit: Audit) -> _Variables:
    radius = audit.regret_radius
    # The protections of a `target` or `unsafe` goal have no bounds on the regret.
    bounds = np.full((4, 1 + len(audit.protections)), np.nan)
    bounds[:3, 0] = radius.lower, radius.upper, radius.regret
    for index, step in enumerate(audit.protections, 1):
        if step.regret_radius is not None and step.regret is not None:
            bounds[:2, index] = step.regret_radius.lower, step.regret_radius.upper
            bounds[2:, index] = step.regret.lower[0], step.regret.upper[0]
    return {
        "regret_tolerance": radius.tolerance,
        "regret_radius_lower": ("protected", bounds[0]),
        "regret_radius_upper": ("protected", bounds[1]),
        "protected_regret_lower": ("protected", bounds[2]),
        "protected_regret_upper": ("protected", bounds[3]),
        "regret_radius_undecided": radius.undecided,
        "regret_radius_witness": (_PAIR_DIMS, radius.witness),
        "learned_action": ("state", _get_action_labels(mdp, radius.policy)),
        "learned_visits": ("state", radius.visits),
        "regret_lower": ("budget", audit.regret.lower),
        "regret_upper": ("budget", audit.regret.upper),
        "regret_witness": (("budget", *_PAIR_DIMS), audit.regret.witnesses),
    }


def _build_policy_variables(mdp: MDP, audit: PolicyAudit) -> _Variables:
    radii = (audit.optimality_radius, audit.displacement_radius, audit.degradation_radius)
    witnesses = np.array([radius.witness for radius in radii])
    return {
        "policy_action": ("state", _get_action_labels(mdp, audit.policy)),
        "policy_visits": ("state", audit.visits),
        "policy_value": audit.value,
        "policy_regret": audit.regret,
        "policy_lower": ("policy_radius", [radius.lower for radius in radii]),
        "policy_upper": ("policy_radius", [radius.upper for radius in radii]),
        "policy_undecided": ("policy_radius", [radius.undecided for radius in radii]),
        "policy_witness": (("policy_radius", *_PAIR_DIMS), witnesses),
    }
