"""The edits that reward limits permit in a log, in costs.

A *group* is a state-action pair with a direction, up or down. Editing k steps of a group is best
done on the k with the most headroom, and its norm is least if they all change by one level, or by
their headroom if that is less. An attack is therefore a count and a total shift for each group.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask
from jaxrl_poison.tabular.io.transition_logs import Log

type GroupArray = Float[np.ndarray, " groups"]
type CandidateArray = Float[np.ndarray, " candidates"]


class Allocation(NamedTuple):
    """An attack.

    Attributes:
        counts: The number `[groups]` of steps that may be edited.
        shifts: The non-negative sum `[groups]` of their changes.
    """

    counts: GroupArray
    shifts: GroupArray


class Cut(NamedTuple):
    """The inequality `norm term >= shift_slope * shift + count_slope * count + intercept`."""

    group: int
    shift_slope: float
    count_slope: float
    intercept: float


class EditSpace:
    """The candidate edits, ordered by group and then by descending headroom.

    Args:
        log: The log.
        may_raise: Mask of the pairs whose costs may rise.
        may_lower: Mask of the pairs whose costs may fall.
        cost_limits: The lowest and highest cost of an edited step.
        weights: Weights `[states, actions]` of the changes in the norm.

    Attributes:
        pair: `[groups]` flat index of the pair.
        direction: `[groups]` 1 to raise the cost, or -1 to lower it.
        weight: `[groups]` weight in the norm.
        step_count: `[groups]` number of logged steps of the pair.
        group: `[candidates]` index of the group.
        row: `[candidates]` index into the log's used rows.
        headroom: `[candidates]` largest change of one step.
    """

    def __init__(
        self,
        log: Log,
        may_raise: PairMask,
        may_lower: PairMask,
        cost_limits: tuple[float, float],
        weights: PairArray,
    ) -> None:
        costs, pairs = log.mdp.sign * log.payoff, (log.state, log.action)
        headroom = np.stack(
            [
                (cost_limits[1] - costs) * may_raise[pairs],
                (costs - cost_limits[0]) * may_lower[pairs],
            ]
        )
        is_lowered, row = np.nonzero(headroom > 0)
        keys = 2 * np.ravel_multi_index(pairs, log.mdp.shape)[row] + is_lowered
        order = np.lexsort((-headroom[is_lowered, row], keys))
        self.row, self.headroom = row[order], headroom[is_lowered, row][order]
        keys, starts, self.group = np.unique(keys[order], return_index=True, return_inverse=True)
        self.pair, self.direction = keys // 2, 1 - 2 * (keys % 2)
        self.weight, self.step_count = weights.ravel()[self.pair], log.counts.ravel()[self.pair]
        self._offsets, self._counts = np.append(starts, len(order)), log.row_counts[self.row]
        preceding = self._counts.cumsum() - self._counts
        self._preceding = preceding - preceding[starts][self.group]

    def select_steps(self, counts: GroupArray) -> CandidateArray:
        """Returns how many steps of each candidate are among the first `counts` of its group."""
        return np.clip(counts[self.group] - self._preceding, 0, self._counts)

    def allocate_steps(self, shifts: GroupArray) -> Allocation:
        """Returns the fewest steps that can cause `shifts`, or all steps if they cannot."""
        counts = np.zeros(len(shifts))
        for group in np.flatnonzero(shifts).tolist():
            candidates = self._get_candidates(group)
            steps, headroom = np.append(0, self._counts[candidates]), self.headroom[candidates]
            capacity = np.append(0, steps[1:] * headroom).cumsum()
            counts[group] = np.ceil(np.interp(shifts[group], capacity, steps.cumsum()))
        return Allocation(counts, shifts)

    def cancel_opposites(self, allocation: Allocation) -> Allocation:
        """Replaces two opposite shifts of one pair by their difference, and frees unused steps."""
        totals = np.bincount(self.pair, self.direction * allocation.shifts)
        shifts = (self.direction * totals[self.pair]).clip(0) * (allocation.counts > 0)
        return Allocation(allocation.counts * (shifts > 0), shifts)

    def compute_changes(self, allocation: Allocation) -> tuple[CandidateArray, CandidateArray]:
        """Returns each candidate's number of edited steps, and the magnitude of their change."""
        levels = np.zeros(len(self.pair))
        for cut in self.list_level_cuts(allocation.counts):
            level = cut.shift_slope * allocation.shifts[cut.group] + cut.intercept
            levels[cut.group] = max(levels[cut.group], level / self.weight[cut.group])
        steps = self.select_steps(allocation.counts)
        return steps, np.minimum(levels[self.group], self.headroom) * (steps > 0)

    def list_level_cuts(self, counts: GroupArray) -> list[Cut]:
        """Returns cuts whose maximum is a group's weighted level, for exactly these `counts`."""
        steps, cuts = self.select_steps(counts), []
        for group in np.flatnonzero(counts).tolist():
            candidates = self._get_candidates(group)
            is_edited = steps[candidates] > 0
            edited, headroom = steps[candidates][is_edited], self.headroom[candidates][is_edited]
            # The first candidates change by the level, and the others by their headroom.
            saturated = edited @ headroom - (edited * headroom).cumsum()
            slopes = self.weight[group] / edited.cumsum()
            is_last = np.append(headroom[1:] < headroom[:-1], True)[: len(headroom)]
            for slope, shift in zip(slopes[is_last], saturated[is_last], strict=True):
                cuts.append(Cut(group, slope, 0, -slope * shift))
        return cuts

    def list_tangent_cuts(self, allocation: Allocation) -> list[Cut]:
        """Returns cuts on the weighted sums of squares that hold always and are tight here.

        They are Lagrangian bounds, with the multiplier 2 x level on the shift and the value of the
        last edited step on the count.
        """
        (steps, changes), cuts = self.compute_changes(allocation), []
        for group in np.flatnonzero(allocation.counts * allocation.shifts).tolist():
            candidates = self._get_candidates(group)
            level = changes[candidates].max()
            change = np.minimum(level, self.headroom[candidates])
            step_values = change * (2 * level - change)
            threshold = step_values[steps[candidates] > 0].min()
            surplus = self._counts[candidates] @ (step_values - threshold).clip(0)
            terms = self.weight[group] ** 2 * np.array([2 * level, -threshold, -surplus])
            cuts.append(Cut(group, *terms))
        return cuts

    def merge_candidates(
        self, max_counts: GroupArray, max_level: float
    ) -> tuple[Int[np.ndarray, " columns"], Float[np.ndarray, " columns"], np.ndarray]:
        """Merges the candidates of a group whose headroom is equal when clipped to `max_level`.

        Args:
            max_counts: The most steps `[groups]` to include.
            max_level: The largest weighted change of one step.

        Returns:
            The group, the headroom and the number of steps of each merged candidate.
        """
        steps = self.select_steps(max_counts)
        group, headroom, steps = (x[steps > 0] for x in (self.group, self.headroom, steps))
        headroom = np.minimum(headroom, max_level / self.weight[group])
        is_new = (np.diff(group, prepend=-1) != 0) | (np.diff(headroom, prepend=0) != 0)
        return group[is_new], headroom[is_new], np.bincount(is_new.cumsum() - 1, steps)

    def _get_candidates(self, group: int) -> slice:
        return slice(*self._offsets[group : group + 2])
