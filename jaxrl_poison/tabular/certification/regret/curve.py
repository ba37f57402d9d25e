"""Bounds on the true regret that an attacker can cause with each budget."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.certification.regret.ascent import EXPLORATION, REFINEMENT, ascend_regret
from jaxrl_poison.tabular.certification.regret.candidates import (
    CandidateGenerator,
    solve_falsified,
)
from jaxrl_poison.tabular.certification.regret.radius import RegretRadius
from jaxrl_poison.tabular.certification.regret.teachable_pairs import find_teachable_pairs
from jaxrl_poison.tabular.certification.regret.upper_bounds import (
    iter_upper_bounds,
    maximise_return,
)
from jaxrl_poison.tabular.certification.relaxation import Relaxation
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import PairArray, Policy

_MAX_SEARCH_ITERATIONS = 3
_MAX_REFINEMENT_DISTANCE = 0.2
"""A budget this close to the regret radius, relatively, refines that radius's witness."""


class Regret(NamedTuple):
    """Bounds on the worst true regret, from the start distribution, under a fixed perturbation.

    Attributes:
        budgets: Increasing bounds (epsilon) `[budgets]` on the perturbation's weighted norm.
        lower: The regret `[budgets]` that each witness causes, however the learner breaks ties.
        upper: Certified upper bounds `[budgets]`.
        witnesses: Perturbations `[budgets, states, actions]` of the model's costs or rewards.
    """

    budgets: Float[np.ndarray, " budgets"]
    lower: Float[np.ndarray, " budgets"]
    upper: Float[np.ndarray, " budgets"]
    witnesses: Float[np.ndarray, "budgets states actions"]


def compute_default_budgets(
    threat: Threat, budget_count: int, radius: float
) -> Float[np.ndarray, " budgets"]:
    """Spaces budgets geometrically from the first change of policy to the worst policy.

    Args:
        threat: The threat model.
        budget_count: The number of budgets.
        radius: A lower bound on the size that makes any worse action optimal.

    Returns:
        Budgets `[budget_count]`, or none if no gap can be closed.
    """
    model = threat.model
    local_radii = threat.compute_radius_bounds(threat.local_lipschitz)[threat.gaps > 0]
    min_budget = 1.05 * max(local_radii.min(initial=np.inf), radius)
    if min_budget == np.inf or not budget_count:
        return np.zeros(0)
    # A forbidden action would extend the range to the magnitude of its penalty.
    allowed = threat.baseline.ordinary_pairs
    max_budget = threat.compute_size(threat.gaps * allowed * (threat.inverse_weights > 0))
    if model.is_small:
        worst_policy = model.solve_optimum(-threat.gaps, allowed).policy
        delta = Relaxation(threat).find_policy_attack(worst_policy, threat.baseline.start > 0)
        max_budget = 1.05 * threat.compute_size(delta) or max_budget
    min_ratio = 3 if threat.inverse_weights[model.available].all() else 30
    max_budget = max(max_budget, min_ratio * min_budget)
    # After a near tie, most budgets would otherwise be too small to cause any notable regret.
    return np.geomspace(max(min_budget, 1e-4 * max_budget), max_budget, budget_count)


def compute_regret_bounds(
    threat: Threat, budgets: Float[np.ndarray, " budgets"], regret_radius: RegretRadius
) -> Regret:
    """Bounds the worst regret for each budget, by Lagrangian relaxation and local search.

    After the time limit, a budget gets the witness of a smaller one, and the worst policy's regret.

    Args:
        threat: The threat model.
        budgets: Non-negative budgets, in any order.
        regret_radius: The regret radius of `threat`, with which the bounds are made consistent.

    Returns:
        The bounds for the sorted, distinct budgets.
    """
    budgets, model = np.unique(budgets), threat.model
    max_regret = maximise_return(threat, threat.gaps, model.available)[0] if len(budgets) else 0
    upper = np.where(budgets > 0, max_regret, 0.0)
    is_tolerated = budgets < regret_radius.lower * (1 - RELATIVE_ACCURACY)
    upper[is_tolerated] = upper[is_tolerated].clip(max=regret_radius.tolerance)
    search, witness = _CurveSearch(threat, budgets), model.mdp.sign * regret_radius.witness
    if len(budgets) and regret_radius.upper < np.inf:
        search.update_incumbent(0, witness)  # Even after the time limit, one attack is tried.
    for index, budget in enumerate(budgets):
        search.copy_incumbent(max(index - 1, 0), index)
        if budget >= regret_radius.upper and regret_radius.regret > search.regrets[index]:
            search.regrets[index], search.deltas[index] = regret_radius.regret, witness
        if budget > 0 and not threat.monitor.should_stop():
            threat.monitor.start_stage(f"regret at budget {budget:.3g}")
            teachable = find_teachable_pairs(threat, budget)
            bounds, policies = zip(*iter_upper_bounds(threat, budget, teachable), strict=True)
            upper[index] = min(upper[index], *bounds)
            search.run_local_search(index, np.nan_to_num(witness), policies, upper[index])
    for index in range(len(budgets) - 2, -1, -1):
        if not threat.monitor.should_stop():
            search.update_incumbent(index, search.deltas[index + 1])
    for index in range(1, len(budgets)):
        search.copy_incumbent(index - 1, index)
    upper = np.maximum(np.minimum.accumulate(upper[::-1])[::-1], 0)
    # Where the bounds coincide, rounding could put the upper one below the lower.
    upper = np.where(np.isclose(upper, search.regrets, 1e-9, 0), search.regrets, upper)
    return Regret(budgets, search.regrets, upper, model.mdp.sign * search.deltas + 0.0)


class _CurveSearch:
    """The most harmful perturbation found for each budget.

    Regret is non-decreasing along a ray, so each candidate is rescaled to the full budget.
    """

    def __init__(self, threat: Threat, budgets: Float[np.ndarray, " budgets"]) -> None:
        self.threat, self.budgets = threat, budgets
        self.regrets = np.zeros(len(budgets))
        self.deltas = np.zeros((len(budgets), *threat.gaps.shape))
        self._candidates = CandidateGenerator(threat)

    def run_local_search(
        self, index: int, direction: PairArray, policies: Sequence[Policy], max_regret: float
    ) -> None:
        """Improves the witness of budget `index`, unless it attains the bound `max_regret`."""
        for delta in self._iter_candidates(index, direction, policies):
            if self.regrets[index] >= max_regret * (1 - 1e-9) or self.threat.monitor.should_stop():
                return
            self.update_incumbent(index, delta)

    def copy_incumbent(self, source: int, index: int) -> None:
        """Gives budget `index` the witness of the smaller budget `source`, if it is better."""
        if self.regrets[source] > self.regrets[index]:
            self.regrets[index], self.deltas[index] = self.regrets[source], self.deltas[source]

    def update_incumbent(self, index: int, delta: PairArray) -> None:
        """Rescales `delta` to budget `index`, and stores it if it causes more regret."""
        if delta.any():
            delta = self.threat.rescale_perturbation(delta, self.budgets[index])
            regret = solve_falsified(self.threat, delta).regret
            if regret > self.regrets[index] * (1 + 1e-12):
                self.regrets[index], self.deltas[index] = regret, delta

    def _iter_candidates(
        self, index: int, direction: PairArray, policies: Sequence[Policy]
    ) -> Iterator[PairArray]:
        """Yields perturbations, the later of which are derived from the incumbent at that time."""
        threat, candidates, budget = self.threat, self._candidates, self.budgets[index]
        yield self.deltas[index]
        yield direction
        distinct_policies = [*{policy.tobytes(): policy for policy in policies}.values()]
        for policy in distinct_policies[: None if threat.model.is_small else 1]:
            yield from candidates.iter_directions(policy)
        if abs(threat.compute_size(direction) / budget - 1) < _MAX_REFINEMENT_DISTANCE:
            yield ascend_regret(threat, threat.rescale_perturbation(direction, budget), REFINEMENT)
        elif (delta := self.deltas[index] if self.regrets[index] else direction).any():
            yield ascend_regret(threat, threat.rescale_perturbation(delta, budget), EXPLORATION)
        for _ in range(_MAX_SEARCH_ITERATIONS if threat.model.is_small else 1):
            previous_regret = self.regrets[index]
            learned = solve_falsified(threat, self.deltas[index])
            for policy in candidates.iter_neighbours(learned, budget):
                yield from candidates.iter_directions(policy)
            if self.regrets[index] == previous_regret:
                break
