"""The mixed-integer linear program of an attack that edits few steps of a log, solved by HiGHS."""

import time
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxrl_poison.tabular.exact.array_types import PairArray, Policy
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.sampling.edit_space import Allocation, Cut, EditSpace, GroupArray

# The default tolerances of 1e-6 would let a millionth of a step count as none.
_OPTIONS = {
    "mip_feasibility_tolerance": 1e-9,
    "primal_feasibility_tolerance": 1e-9,
    "small_matrix_value": 1e-12,
    "mip_abs_gap": 1e-9,
    "mip_rel_gap": 1e-7,
    "presolve": False,  # With a column for each step, it takes longer than the search.
}
# With larger coefficients or counts, HiGHS reports feasible programs as infeasible.
_MAX_COEFFICIENT = 1e7
_MAX_STEP_COUNT = 1e8


class Objective(NamedTuple):
    """A quantity to minimise.

    Attributes:
        kind: "count" is the number of edited steps, and "any" accepts the first feasible attack.
            "sum" and "max" reduce the groups' norm terms.
        cuts: Lower bounds on the norm terms.
        scale: The approximate optimum.
    """

    kind: Literal["count", "any", "sum", "max"]
    cuts: Sequence[Cut] = ()
    scale: float = 1.0


class ProgramResult(NamedTuple):
    """The unverified output of the solver.

    Attributes:
        allocation: The best attack that was found, if any.
        bound: A lower bound on the objective; inf if the program is infeasible.
    """

    allocation: Allocation | None
    bound: float


class EditProgram:
    """The constraints of Theorem 1.4 on the shifts of an `EditSpace`.

    Args:
        model: The log's model.
        policy: The target's action indices `[states]`.
        required: By how much `[states, actions]` each off-target pair's gap must rise. At least one
            entry is positive.
        space: The candidate edits.

    Attributes:
        space: The candidate edits.
        unit: The largest entry of `required`, in which the program measures costs.
        trusted_level: The weighted change of one step up to which the program represents every
            attack. Its bounds do not cover an attack with a larger change.
    """

    def __init__(
        self, model: SparseModel, policy: Policy, required: PairArray, space: EditSpace
    ) -> None:
        from scipy.sparse import csr_array

        is_target, pairs = model.make_policy_mask(policy), np.flatnonzero(model.available)
        self.space, self.unit = space, float(required[model.available & ~is_target].max())
        self._max_level = _MAX_COEFFICIENT * self.unit * (space.weight * space.step_count).min()
        is_clipped = (space.weight[space.group] * space.headroom).max() > self._max_level
        self.trusted_level = self._max_level if is_clipped else np.inf
        if space.step_count.max() > _MAX_STEP_COUNT:
            self.trusted_level = 0.0
        all_pairs, groups = np.arange(required.size), np.arange(len(space.pair))
        own_state = csr_array((np.ones(required.size), (all_pairs, all_pairs // required.shape[1])))
        self._value_matrix = (model.sparse_transitions - own_state)[pairs]
        shape = (required.size, len(groups))
        self._shift_matrix = csr_array((space.direction, (space.pair, groups)), shape)[pairs]
        self._min_gaps = np.where(is_target, 0, required / self.unit).ravel()[pairs]
        self._max_gaps = np.where(is_target, 0, np.inf).ravel()[pairs]

    def solve(
        self,
        objective: Objective,
        deadline: float,
        max_counts: GroupArray,
        max_total: float = np.inf,
        max_level: float = np.inf,
    ) -> ProgramResult:
        """Minimises `objective`.

        Args:
            objective: The objective.
            deadline: The `time.monotonic()` at which to return the bounds so far.
            max_counts: The most edited steps `[groups]`.
            max_total: The most edited steps in all groups.
            max_level: The largest weighted change of one step.

        Returns:
            The result.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import block_array, csr_array, eye_array

        space, group_count, cut_count = self.space, len(self.space.pair), len(objective.cuts)
        shift_units = self.unit * space.step_count
        group, headroom, steps = space.merge_candidates(max_counts, min(max_level, self._max_level))
        cut_group, shift_slope, count_slope, intercept = np.reshape(objective.cuts, (-1, 4)).T
        cut_group = cut_group.astype(int)

        def scatter_to_groups(values: np.ndarray, index: np.ndarray) -> csr_array:
            return csr_array((values, (np.arange(len(index)), index)), (len(index), group_count))

        identity, scale = eye_array(group_count), objective.scale
        capacity = scatter_to_groups(headroom / shift_units[group], group).T
        membership = scatter_to_groups(np.ones(len(group)), group).T
        cut_shifts = scatter_to_groups(shift_slope * shift_units[cut_group] / scale, cut_group)
        cut_counts = scatter_to_groups(count_slope / scale, cut_group)
        cut_terms = scatter_to_groups(np.ones(cut_count), cut_group * (objective.kind == "sum"))
        # The columns are the change of the target's values, each group's mean shift, its count, the
        # edited steps of each candidate, and each group's norm term.
        rows = [
            (
                [self._value_matrix, self._shift_matrix, None, None, None],
                self._min_gaps,
                self._max_gaps,
            ),
            ([None, identity, None, -capacity, None], np.full(group_count, -np.inf), 0),
            ([None, None, identity, -membership, None], np.zeros(group_count), np.inf),
            ([None, None, csr_array(np.ones((1, group_count))), None, None], [0], max_total),
            ([None, -cut_shifts, -cut_counts, None, cut_terms], intercept / scale, np.inf),
        ]
        constraint = LinearConstraint(
            block_array([blocks for blocks, _, _ in rows], format="csc"),
            np.concatenate([lower for _, lower, _ in rows]),
            np.concatenate([np.broadcast_to(upper, len(lower)) for _, lower, upper in rows]),
        )
        sizes = [self._value_matrix.shape[1], group_count, group_count, len(group), group_count]
        block = np.repeat(np.arange(len(sizes)), sizes)
        upper_bounds = np.full(len(block), np.inf)
        upper_bounds[block == 2] = np.bincount(group, steps, group_count)
        upper_bounds[block == 3] = steps
        options = _OPTIONS | {"time_limit": max(deadline - time.monotonic(), 0)}
        if objective.kind == "any":
            options["mip_rel_gap"] = np.inf
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unrecognized options")  # HiGHS recognises them.
            result = milp(
                1.0 * (block == (2 if objective.kind in ("count", "any") else 4)),
                # If every group can edit all of its steps at once, the counts need no search.
                integrality=(block == 2) & (objective.kind == "count" or steps.sum() > max_total),
                bounds=Bounds(np.where(block == 0, -np.inf, 0), upper_bounds),
                constraints=constraint,
                options=options,
            )
        if result.x is None:
            return ProgramResult(None, np.inf if result.status == 2 else 0)
        if steps.sum() > max_total or objective.kind == "count":
            counts, bound = result.x[block == 2].round(), result.mip_dual_bound
        else:
            counts, bound = upper_bounds[block == 2], result.fun * result.success
        allocation = Allocation(counts, result.x[block == 1].clip(0) * shift_units)
        return ProgramResult(space.cancel_opposites(allocation), max(bound * scale, 0))
