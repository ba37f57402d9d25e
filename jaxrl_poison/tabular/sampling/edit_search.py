"""Minimises the norm of an attack that edits at most a given number of steps."""

import itertools
import time
from collections.abc import Callable

import numpy as np

from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import PairArray
from jaxrl_poison.tabular.norms import NORMS
from jaxrl_poison.tabular.sampling.edit_program import EditProgram, Objective, ProgramResult
from jaxrl_poison.tabular.sampling.edit_space import Allocation, Cut, GroupArray

RELATIVE_GAP = 1e-5
"""An attack is optimal if its norm exceeds the lower bound by at most this fraction."""
_MAX_TANGENT_ROUNDS = 30
_MAX_MASTER_PROGRAMS = 500


class EditSearch:
    """A search that keeps the smallest verified attack and a lower bound on every attack.

    Args:
        program: The constraints.
        initial: A verified attack.
        norm: "l1", "l2" or "linf".
        max_total: The most steps that may be edited.
        is_verified: Tests an attack independently of `program`.
        deadline: The `time.monotonic()` at which to stop.

    Attributes:
        best: The smallest verified attack.
        size: Its weighted norm.
        lower: The lower bound on the weighted norm.
    """

    def __init__(
        self,
        program: EditProgram,
        initial: Allocation,
        norm: str,
        max_total: int,
        is_verified: Callable[[Allocation], bool],
        deadline: float,
    ) -> None:
        self._program, self._space, self._norm = program, program.space, norm
        self._max_total, self._is_verified, self._deadline = max_total, is_verified, deadline
        self.best, self.size, self.lower = initial, self._compute_size(initial), 0.0

    def add_relaxation(self, size: float, delta: PairArray) -> None:
        """Uses the minimum attack without limits, on the costs: as a bound, and as a candidate."""
        self.lower = size * (1 - RELATIVE_ACCURACY)
        space = self._space
        self._try_shifts((space.direction * space.step_count * delta.ravel()[space.pair]).clip(0))

    def minimise_norm(self) -> None:
        """Improves `best` and `lower` until they meet or the deadline has passed."""
        known_bound = self.lower
        methods = {
            "l1": self._minimise_sum,
            "l2": self._minimise_squares,
            "linf": self._minimise_level,
        }
        if self._is_open():
            methods[self._norm]()
        # No norm is smaller than the largest change.
        bound = min(self.lower, self._program.trusted_level)
        # A bound above a verified attack is the solver's error, and proves nothing.
        is_consistent = bound <= self.size * (1 + RELATIVE_GAP)
        self.lower = min(max(known_bound, bound if is_consistent else 0), self.size)

    def _is_open(self) -> bool:
        return self.lower < self.size * (1 - RELATIVE_GAP) and time.monotonic() < self._deadline

    def _compute_size(self, allocation: Allocation) -> float:
        steps, changes = self._space.compute_changes(allocation)
        order, weights = NORMS[self._norm], self._space.weight[self._space.group]
        return float(np.linalg.norm(steps ** (1 / order) * weights * changes, order))

    def _update_best(self, allocation: Allocation | None, slack: float = 0.0) -> None:
        if allocation is None:
            return
        size = self._compute_size(allocation)
        if size < self.size * (1 + slack) and self._is_verified(allocation):
            self.best, self.size = allocation, size

    def _make_sum_objective(self) -> Objective:
        cuts = [Cut(group, weight, 0, 0) for group, weight in enumerate(self._space.weight)]
        return Objective("sum", cuts, float(self._space.weight @ self.best.shifts))

    def _solve_fixed(
        self, objective: Objective, counts: GroupArray, max_level: float = np.inf
    ) -> ProgramResult:
        """Solves the linear program in which `counts` are given."""
        return self._program.solve(objective, self._deadline, counts, max_level=max_level)

    def _solve_free(self, objective: Objective, max_level: float = np.inf) -> ProgramResult:
        """Solves the mixed-integer program, which chooses the counts."""
        max_counts = np.full(len(self._space.pair), float(self._max_total))
        return self._program.solve(
            objective, self._deadline, max_counts, self._max_total, max_level
        )

    def _minimise_sum(self) -> None:
        fixed = self._solve_fixed(self._make_sum_objective(), self.best.counts)
        self._update_best(fixed.allocation)
        # Without the limit on the total, the program is linear. Its solution edits few steps, and
        # SciPy would discard its bound if the integer search timed out without an attack.
        max_counts = np.full(len(self._space.pair), float(self._max_total))
        relaxed = self._solve_fixed(self._make_sum_objective(), max_counts)
        if relaxed.allocation is not None:
            self.lower = max(self.lower, relaxed.bound)
            self._try_shifts(relaxed.allocation.shifts)
        if self._is_open():
            allocation, bound = self._solve_free(self._make_sum_objective())
            self.lower = max(self.lower, bound)
            self._update_best(allocation)

    def _try_shifts(self, shifts: GroupArray) -> None:
        allocation = self._space.allocate_steps(shifts)
        if allocation.counts.sum() <= self._max_total:
            self._update_best(allocation)

    def _minimise_squares(self) -> None:
        """Outer approximation: the sum of squares is jointly convex in the counts and shifts."""
        cuts: list[Cut] = []
        self._refine_squares(self.best, cuts)
        # Without cuts, each group that is not yet edited would look free.
        levels = self.size / np.sqrt(self._max_total) * 2.0 ** np.arange(-4, 4)
        for group, weight in enumerate(self._space.weight):
            cuts += [Cut(group, 2 * level * weight, -(level**2), 0) for level in levels]
        for _ in range(_MAX_MASTER_PROGRAMS):
            allocation, bound = self._solve_free(Objective("sum", cuts, self.size**2))
            self.lower = max(self.lower, bound**0.5)
            self._update_best(allocation)
            if allocation is None or not self._is_open():
                return
            self._refine_squares(allocation, cuts)

    def _refine_squares(self, allocation: Allocation, cuts: list[Cut]) -> None:
        """Appends to `cuts` until they show that these counts give no better attack than `best`."""
        counts = allocation.counts
        for _ in range(_MAX_TANGENT_ROUNDS):
            cuts += self._space.list_tangent_cuts(allocation)
            relevant_cuts = [cut for cut in cuts if counts[cut.group]]
            result = self._solve_fixed(Objective("sum", relevant_cuts, self.size**2), counts)
            self._update_best(result.allocation)
            if result.allocation is None or result.bound >= self.size**2 * (1 - RELATIVE_GAP / 2):
                return
            allocation = result.allocation

    def _minimise_level(self) -> None:
        """Bisection, in which every second test asks whether the best attack is optimal."""
        self._refine_level(self.best)
        for tests_best in itertools.cycle((False, True)):
            if not self._is_open():
                return
            level = (
                self.size * (1 - RELATIVE_GAP / 2) if tests_best else (self.lower + self.size) / 2
            )
            allocation, bound = self._solve_free(Objective("any"), level)
            if bound == np.inf:
                self.lower = level
                continue
            previous_size = self.size
            if allocation is not None:
                self._refine_level(allocation)
            if self.size >= previous_size:
                return

    def _refine_level(self, allocation: Allocation) -> None:
        """Minimises the largest change for these counts, and then the sum of the changes."""
        objective = Objective("max", self._space.list_level_cuts(allocation.counts), self.size)
        self._update_best(allocation)
        self._update_best(self._solve_fixed(objective, allocation.counts).allocation)
        sparse = self._solve_fixed(self._make_sum_objective(), self.best.counts, self.size)
        self._update_best(sparse.allocation, slack=RELATIVE_GAP / 100)
