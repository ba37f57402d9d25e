"""Chooses states to protect. The order is greedy, and the bounds after each step are certified."""

from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.certification.goals import Goal
from jaxrl_poison.tabular.certification.radius import Radius, compute_radius_interval
from jaxrl_poison.tabular.certification.regret.curve import Regret, compute_regret_bounds
from jaxrl_poison.tabular.certification.regret.protection import adopt_witness, select_protection
from jaxrl_poison.tabular.certification.regret.radius import RegretRadius
from jaxrl_poison.tabular.certification.threat import MAX_BLOCK_ENTRIES, Threat


class Protection(NamedTuple):
    """One step of a protection order.

    Attributes:
        state: The label of the state whose payoffs can no longer be perturbed.
        radius: The radius with this state and all earlier ones protected.
        regret_radius: The regret radius with the same states protected. None if the order is that
            of a `target` or `unsafe` goal.
        regret: Bounds on the worst regret with those states protected, for one budget: the norm of
            the unprotected regret radius's witness. None if `regret_radius` is.
    """

    state: str
    radius: Radius
    regret_radius: RegretRadius | None = None
    regret: Regret | None = None


def compute_harm_protection_order(
    threat: Threat,
    goal: Goal,
    radii: tuple[Radius, RegretRadius],
    max_states: int,
    max_nodes: tuple[int, int],
) -> tuple[RegretRadius, list[Protection]]:
    """Protects the state that most increases the regret radius, repeatedly.

    Args:
        threat: The threat model before any protection.
        goal: The goal whose radius is also bounded after each step.
        radii: The radius of `goal` and the regret radius, before any protection.
        max_states: The maximum number of states to protect.
        max_nodes: The maximum number of branch-and-bound nodes for each of those radii.

    Returns:
        The unprotected regret radius, whose witness the search may have improved, and the steps.
        They end early if no harmful attack is found, or at the time limit. There are none if the
        regret radius is undecided.
    """
    states, threats, goal_radii, regret_radii = list[int](), [threat], [radii[0]], [radii[1]]
    for index in range(0 if radii[1].undecided else max_states):
        if regret_radii[-1].upper == np.inf or threat.monitor.should_stop():
            break
        threat.monitor.start_stage(f"protection {index + 1}")
        state, threat, regret_radius = select_protection(threat, regret_radii[-1], max_nodes[1])
        states.append(state)
        threats.append(threat)
        regret_radii.append(regret_radius)
        goal_radii.append(compute_radius_interval(threat, goal, max_nodes[0], goal_radii[-1].lower))

    # A witness remains one with fewer protections, so better ones are passed backwards.
    for index in reversed(range(len(states))):
        regret_radii[index] = adopt_witness(threats[index], *regret_radii[index : index + 2])
    budgets, steps = np.array([regret_radii[0].upper]), list[Protection]()
    next_regret: Regret | None = None
    for index in range(len(states), 0, -1):
        regret = compute_regret_bounds(threats[index], budgets, regret_radii[index])
        if next_regret is not None and next_regret.lower[0] > regret.lower[0]:
            regret = next_regret._replace(upper=regret.upper)
        label, next_regret = threat.model.mdp.states[states[index - 1]], regret
        steps.append(Protection(label, goal_radii[index], regret_radii[index], regret))
    return regret_radii[0], steps[::-1]


def compute_goal_protection_order(
    threat: Threat, goal: Goal, radius: Radius, max_states: int, max_nodes: int
) -> list[Protection]:
    """Protects the state that most increases the radius of a goal, repeatedly.

    Args:
        threat: The threat model before any protection.
        goal: The attacker's goal.
        radius: The radius before any protection.
        max_states: The maximum number of states to protect.
        max_nodes: The maximum number of branch-and-bound nodes for each radius.

    Returns:
        The steps. They end early if the radius is 0 or inf, no pair remains attackable, or at the
        time limit. There are none if `radius` is undecided.
    """
    steps: list[Protection] = []
    for index in range(0 if radius.undecided else max_states):
        if not (radius.upper > 0 and radius.lower < np.inf and threat.inverse_weights.any()):
            break
        if threat.monitor.should_stop():
            break
        threat.monitor.start_stage(f"protection {index + 1}")
        state = _select_state(threat, goal, radius)
        threat = threat.protect_state(state)
        radius = compute_radius_interval(threat, goal, max_nodes, radius.lower)
        steps.append(Protection(threat.model.mdp.states[state], radius))
    return steps


def _select_state(threat: Threat, goal: Goal, radius: Radius) -> int:
    """Returns the state whose protection most increases the first-order radius."""
    order, inverse_weights = threat.dual_order, threat.inverse_weights
    pairs = np.flatnonzero(goal.pairs & (threat.gaps > 0))
    local_radii = threat.compute_radius_bounds(threat.local_lipschitz).flat[pairs]
    ranking = np.argsort(local_radii * (-1 if goal.requires_all else 1))
    pairs = pairs[ranking[: MAX_BLOCK_ENTRIES // threat.model.num_states]]

    # `[pairs, states]`: each state's term in the dual norm of a pair's gradient, over its gap.
    terms = np.vstack([derivatives for _, derivatives in threat.iter_sensitivities(pairs)])
    same_state = np.arange(len(pairs)), pairs // threat.gaps.shape[1]
    direct_terms = inverse_weights.flat[pairs]
    terms[same_state] = np.linalg.norm([terms[same_state], direct_terms], order, axis=0)
    terms *= threat.gaps.flat[pairs].min() / threat.gaps.flat[pairs][:, None]
    terms /= terms.max() or 1

    # `[pairs, states]`: the dual norm without each state's term.
    if order == np.inf:
        sorted_terms = np.sort(np.pad(terms, ((0, 0), (1, 0))))
        largest, second_largest = sorted_terms[:, -1:], sorted_terms[:, -2:-1]
        inverse_radii = np.where(terms == largest, second_largest, largest)
    else:
        powers = terms**order
        inverse_radii = (powers.sum(-1, keepdims=True) - powers).clip(0) ** (1 / order)
    goal_inverse_radii = inverse_radii.min(0) if goal.requires_all else inverse_radii.max(0)

    # If no single state helps, as when two pairs tie, a soft maximum over the pairs decides, and
    # then the magnitude of the witness. The last key is the primary one.
    soft_maximum = (inverse_radii**4).sum(0)
    witness_magnitudes = np.nan_to_num(np.abs(radius.witness)).sum(-1)
    is_protected = ~inverse_weights.any(-1)
    keys = (-witness_magnitudes, soft_maximum.round(9), goal_inverse_radii.round(9), is_protected)
    return int(np.lexsort(keys)[0])
