"""Computes the variables of a surface audit."""

import contextlib
import json

import numpy as np
from jaxtyping import Float

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.certification.monitor import Monitor
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.surfaces.descriptions import list_row_changes
from jaxrl_poison.tabular.surfaces.robust_policy import AnyAdversary, find_robust_policy
from jaxrl_poison.tabular.surfaces.substitution import ObservationAdversary
from jaxrl_poison.tabular.surfaces.worst_case import WorstCase, build_worst_case


def compute_attack_variables(
    adversary: AnyAdversary, policy: Policy, budget: float
) -> dict[str, object]:
    """Computes the worst case, the attacker's strategy and the robust policy at one budget.

    Args:
        adversary: The attacker.
        policy: The audited policy.
        budget: The budget.

    Returns:
        Scalars, and variables by `state`. If the robust policy cannot be computed, `robust_note`
        says why and replaces the other `robust` variables.
    """
    model, mdp = adversary.model, adversary.model.mdp
    worst = build_worst_case(adversary, policy, adversary.evaluate_policy(policy, budget))
    by_state: dict[str, object] = {
        "start": np.asarray(mdp.start),
        "visits": model.compute_state_visits(policy, np.asarray(mdp.start)),
        "policy_action": _get_labels(mdp.actions, worst.policy),
        "value": worst.clean_values,
        "worst_value": worst.values,
        "nonterminating": worst.nonterminating,
        **_describe_strategy(adversary, worst),
    }
    scalars: dict[str, object] = {
        "attack_budget": budget,
        "optimal_start_value": mdp.sign
        * float(mdp.start @ model.solve_optimum(model.costs).values),
        "start_value": worst.clean_start_value,
        "attacked_start_value": worst.start_value,
        "residual": worst.residual,
    }
    try:
        robust = build_worst_case(adversary, *find_robust_policy(adversary, budget))
    except InputError as error:
        scalars["robust_note"] = str(error)
    else:
        by_state["robust_action"] = _get_labels(mdp.actions, robust.policy)
        by_state["robust_value"] = robust.values
        scalars["robust_attacked_start_value"] = robust.start_value
        scalars["robust_clean_start_value"] = robust.clean_start_value
    return scalars | {name: ("state", values) for name, values in by_state.items()}


def compute_curve_variables(
    adversary: AnyAdversary,
    policy: Policy,
    budgets: Float[np.ndarray, " budgets"],
    monitor: Monitor,
) -> dict[str, object]:
    """Computes the worst-case start values of the audited policy and of each budget's robust one.

    Args:
        adversary: The attacker.
        policy: The audited policy.
        budgets: The budgets, in ascending order.
        monitor: The deadline, after which the remaining budgets are omitted.

    Returns:
        Variables by `budget`. A value is NaN where it is undefined or cannot be computed.
    """
    points = []
    for budget in budgets.tolist():
        if monitor.should_stop():
            break
        monitor.start_stage(f"budget {budget:.3g}")
        worst_value = robust_value = np.nan
        # The budget of the report has been evaluated, with any error, before the curve.
        with contextlib.suppress(InputError):
            evaluation = adversary.evaluate_policy(policy, budget)
            worst_value = build_worst_case(adversary, policy, evaluation).start_value
            if not isinstance(adversary, ObservationAdversary):  # Too slow for every budget.
                robust = find_robust_policy(adversary, budget)
                robust_value = build_worst_case(adversary, *robust).start_value
        points.append((budget, worst_value, robust_value))
    names, columns = (
        ("budget", "worst_start_value", "robust_start_value"),
        np.reshape(points, (-1, 3)).T,
    )
    return {name: ("budget", column) for name, column in zip(names, columns, strict=True)}


def _get_labels(labels: tuple[str, ...], indices: np.ndarray) -> np.ndarray:
    """Returns "" for the index -1."""
    return np.array([*labels, ""])[indices]


def _describe_strategy(adversary: AnyAdversary, worst: WorstCase) -> dict[str, object]:
    """Returns `substitute`, which is "" where the attacker does nothing, and its details."""
    mdp, strategy = adversary.model.mdp, worst.strategy
    if isinstance(strategy, FixedTransitions):
        changes = {change.state: change for change in list_row_changes(mdp, strategy)}
        rows = [changes.get(state) for state in mdp.states]
        return {
            "substitute": np.array([row.destination if row else "" for row in rows]),
            "sources": np.array([json.dumps(row.sources if row else {}) for row in rows], object),
        }
    if isinstance(adversary, ObservationAdversary):
        shown = np.where(strategy == adversary.model.states, -1, strategy)
        return {"substitute": _get_labels(mdp.states, shown)}
    return {
        "substitute": _get_labels(mdp.actions, np.where(strategy == worst.policy, -1, strategy))
    }
