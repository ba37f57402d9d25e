"""Heuristic search for the smallest verified perturbation whose regret exceeds a tolerance."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.certification.regret.ascent import EXPLORATION, REFINEMENT, ascend_regret
from jaxrl_poison.tabular.certification.regret.candidates import (
    CandidateGenerator,
    LearnedPolicy,
    solve_falsified,
)
from jaxrl_poison.tabular.certification.regret.upper_bounds import maximise_return
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import PairArray, Policy

_REGRET_ROUNDING = 1e-9
"""A regret that exceeds the tolerance by at most this fraction counts as equal to it."""
_MAX_INTERSECTIONS = 40
_MAX_SEARCH_ITERATIONS = 3
_ENLARGEMENTS = (1e-9, RELATIVE_ACCURACY / 5, 1e-4, 1e-2)
"""Fractions by which a perturbation that only ties is enlarged, until it passes verification."""


class _CostLine(NamedTuple):
    """A policy's falsified cost from the start, `regret + slope * size`, along one direction."""

    regret: float
    slope: float


class RegretWitnessSearch:
    """The incumbent, the smallest witness so far, with heuristics that try to improve it.

    Attributes:
        threat: The threat model.
        tolerance: The tolerated regret.
        max_regret: The largest computed regret that counts as within it.
        min_size: A lower bound on the size of a witness, by Theorem 1.2; may be inf.
        delta: The incumbent `[states, actions]`; NaN until there is one.
        size: Its size, an upper bound on the regret radius; inf until there is one.
        learned: The policy that the incumbent teaches; None until there is one.
    """

    def __init__(self, threat: Threat, tolerance: float) -> None:
        self.threat, self.tolerance = threat, tolerance
        self.max_regret = tolerance * (1 + _REGRET_ROUNDING)
        self.size, self.delta = np.inf, np.full(threat.gaps.shape, np.nan)
        self.learned: LearnedPolicy | None = None
        self._candidates = CandidateGenerator(threat)
        # Two policies' values, or two Q-values, move apart by at most `max_shift` per unit of size.
        max_shift = 2 * threat.model.horizon * threat.inverse_weights.max()
        min_shift = max(tolerance, threat.gaps[threat.gaps > 0].min(initial=np.inf))
        self.min_size = float(min_shift / max_shift) if max_shift else np.inf

    @property
    def pruning_threshold(self) -> float:
        """The lower bound at which the incumbent is optimal to within `RELATIVE_ACCURACY`."""
        return self.size * (1 - RELATIVE_ACCURACY / 2)

    def find_initial_witness(self) -> None:
        """Tries to teach the worst policy that is within reach to first order, as budgets grow."""
        threat, available = self.threat, self.threat.model.available
        local_radii = threat.compute_radius_bounds(threat.local_lipschitz)
        allowed_counts = {0}
        for budget in [*(self.min_size * 4.0 ** np.arange(1, 12)), np.inf]:
            allowed = available & (local_radii <= budget)
            if allowed.sum() in allowed_counts:
                continue
            allowed_counts.add(allowed.sum())
            bound, policy = maximise_return(threat, threat.gaps, allowed)
            if bound > self.max_regret:
                self.try_policy(policy)
            if budget > self.size or threat.monitor.should_stop():
                return

    def run_local_search(self) -> None:
        """Improves the incumbent, if there is one, by gradient ascent and neighbouring policies."""
        if self.learned is None or self.threat.monitor.should_stop():
            return
        for schedule in (EXPLORATION, REFINEMENT):
            self.try_direction(ascend_regret(self.threat, self.delta, schedule, self.max_regret))
        for _ in range(_MAX_SEARCH_ITERATIONS if self.threat.model.is_small else 0):
            previous_size = self.size
            self.try_policy(self.learned.policy)
            for policy in self._candidates.iter_neighbours(self.learned, self.size):
                self.try_policy(policy)
            if self.size == previous_size:
                break

    def try_policy(self, policy: Policy) -> None:
        """Tries the directions that favour `policy` over the baseline."""
        self.try_directions(self._candidates.iter_directions(policy))

    def try_directions(self, directions: Iterable[PairArray]) -> None:
        """Calls `try_direction` for each direction. After the time limit, stops at any witness."""
        for direction in directions:
            if self.learned is not None and self.threat.monitor.should_stop():
                return
            self.try_direction(direction)

    def try_direction(self, direction: PairArray) -> None:
        """Replaces the incumbent by the smallest harmful multiple of `direction`, if it is smaller.

        Args:
            direction: A perturbation `[states, actions]`. Its protected entries are ignored.
        """
        threat = self.threat
        direction = threat.rescale_perturbation(direction * (threat.inverse_weights > 0), 1)
        if not direction.any() or (size := self._find_breakpoint(direction)) is None:
            return
        for enlargement in _ENLARGEMENTS:
            delta = direction * size * (1 + enlargement)
            if not 0 < threat.compute_size(delta) < self.size:
                return
            learned = solve_falsified(threat, delta)
            # An iterative solve leaves noise in the regret of states that have none.
            if learned.regret > self.max_regret + 1e-13 * learned.state_regrets.max():
                self.size, self.delta, self.learned = threat.compute_size(delta), delta, learned
                return

    def _find_breakpoint(self, direction: PairArray) -> float | None:
        """Finds the least size at which a harmful policy is optimal; None if no improvement.

        The optimal falsified cost is the concave lower envelope of the policies' lines. Each step
        solves the model where a harmless and a harmful line intersect, and replaces one of them.
        """
        growing_sizes = self.min_size * 16.0 ** np.array([1, 2, 3, 5, 8])
        for harmful_size in [self.pruning_threshold] if self.size < np.inf else growing_sizes:
            if (harmful := self._solve_line(direction, harmful_size)).regret > self.max_regret:
                break
        else:
            return None
        harmless = _CostLine(0, (self.threat.baseline.visits * direction).sum())
        for _ in range(_MAX_INTERSECTIONS):
            if harmless.slope <= harmful.slope or self.threat.monitor.should_stop():
                break
            size = (harmful.regret - harmless.regret) / (harmless.slope - harmful.slope)
            line = self._solve_line(direction, size)
            improvement = harmful.regret - line.regret + size * (harmful.slope - line.slope)
            if improvement <= 1e-13 * (harmful.regret + size * abs(harmful.slope)):
                return min(size, harmful_size)
            if line.regret > self.max_regret:
                harmful, harmful_size = line, size
            else:
                harmless = line
        return harmful_size

    def _solve_line(self, direction: PairArray, size: float) -> _CostLine:
        threat, model = self.threat, self.threat.model
        policy = model.solve_optimum(threat.gaps + size * direction).policy
        visits = model.compute_pair_visits(policy, threat.baseline.start)
        return _CostLine((visits * threat.gaps).sum(), (visits * direction).sum())
