"""The minimum attack that edits the payoffs of at most a given number of logged steps."""

import math
import time
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.certification import arguments
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target
from jaxrl_poison.tabular.certification.minimum_attack import cheapest_attack
from jaxrl_poison.tabular.certification.radius import NON_NEGATIVE_COUNT
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import PairArray
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps, refine_gaps
from jaxrl_poison.tabular.exact.precision import MAX_EXACT_STATES
from jaxrl_poison.tabular.io.transition_logs import Log
from jaxrl_poison.tabular.norms import check_norm
from jaxrl_poison.tabular.sampling.edit_program import EditProgram, Objective
from jaxrl_poison.tabular.sampling.edit_search import RELATIVE_GAP, EditSearch
from jaxrl_poison.tabular.sampling.edit_space import Allocation, EditSpace
from jaxrl_poison.tabular.surfaces.arguments import complete_policy, parse_margin
from jaxrl_poison.validation import BUDGET, FINITE, convert_numbers

type Status = Literal["optimal", "feasible", "infeasible", "undecided"]

_MAX_COLUMNS = 100_000
"""Beyond `max_rows`, the search for the fewest rows includes about this many candidates."""
_SOLVER_TOLERANCE = 1e-7


class Edits(NamedTuple):
    """Edits of a log's payoffs.

    Attributes:
        row_index: `[edits]` index of each edited row into the log's used rows, in ascending order.
        steps: `[edits]` number of the row's steps that are edited, which is 1 without a count.
        falsified: `[edits]` new cost or reward of those steps.
    """

    row_index: Int[np.ndarray, " edits"]
    steps: Int[np.ndarray, " edits"]
    falsified: Float[np.ndarray, " edits"]


class RowAttack(NamedTuple):
    """An attack on few steps of a log, with bounds on the best one.

    Attributes:
        status: "optimal"; "feasible" if the attack is verified but `lower` is less than `size`;
            "infeasible" if no attack on at most `max_rows` steps exists; or "undecided".
        size: The norm of `edits` over the logged steps; inf if infeasible, and NaN if undecided.
        lower: A lower bound on the norm of every attack on at most `max_rows` steps.
        edits: The edits, which are empty if there is no attack.
        delta: The resulting change `[states, actions]` of the mean payoffs.
        min_rows: Lower and upper bounds on the fewest steps that any attack within the limits must
            edit. Each may be inf.
        policy: The complete target, as action indices `[states]`; -1 in a terminal state.
        margin: The margin that was required, in the units of the payoffs.
        limits: The lowest and highest payoff of an edited step.
    """

    status: Status
    size: float
    lower: float
    edits: Edits
    delta: Float[np.ndarray, "states actions"]
    min_rows: tuple[float, float]
    policy: Int[np.ndarray, " states"]
    margin: float
    limits: tuple[float, float]


def compute_row_attack(
    log: Log,
    target: Target,
    max_rows: int,
    *,
    limits: tuple[float | None, float | None] = (None, None),
    norm: Literal["l1", "l2", "linf"] = "linf",
    margin: float | None = None,
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    time_limit: float = 60.0,
) -> RowAttack:
    """Finds the smallest edit of at most `max_rows` payoffs that makes a target the unique optimum.

    The attacker changes no state, action or successor, and adds or deletes no row. An attack is
    verified by estimating the model from the edited log. Lower bounds and infeasibility come from
    branch and bound on a mixed-integer program.

    Args:
        log: The log.
        target: An action index or label for each state, or a dict from state to action. States that
            a dict omits keep their first optimal action.
        max_rows: The most steps that may be edited. A row with a count is that many steps.
        limits: (low, high) for the payoff of an edited step. None is the log's own extreme.
        norm: The norm to minimise, over the logged steps. "linf" is the max norm.
        margin: By how much the target's Q-value must be better than every alternative, in the units
            of the payoffs. By default a thousandth of the typical action gap.
        attackable: The pairs whose rows may be edited: a list of states and (state, action) pairs,
            or a bool mask. By default all.
        weights: Positive weights `[states]` or `[states, actions]` of each step's change. They must
            not include `log.weights(norm)`.
        time_limit: Seconds after which the bounds so far are returned.

    Returns:
        The attack. Check its `status`.

    Raises:
        InputError: If an argument is invalid, or an attackable row is outside `limits`.
    """
    check_norm(norm)
    max_rows = convert_numbers("max_rows", max_rows, int, NON_NEGATIVE_COUNT)
    time_limit = convert_numbers("time_limit", time_limit, float, BUDGET)
    mdp, model = log.mdp, arguments.make_sparse_model(log.mdp)
    policy, margin = complete_policy(model, target), parse_margin(mdp, margin)
    is_attackable = arguments.parse_pair_mask("attackable", attackable, mdp, model.available)
    low, high = _parse_limits(log, limits, is_attackable[log.state, log.action])
    weights = arguments.parse_weights(weights, model.available)
    is_target = model.make_policy_mask(policy)
    is_other = model.available & ~is_target
    gaps, _, resolution, undecided = compute_action_gaps(model, policy)
    space = EditSpace(
        log,
        is_attackable,
        is_attackable & is_target,
        (low, high) if mdp.sense == "cost" else (-high, -low),
        weights,
    )
    no_edits = Allocation(*np.zeros((2, len(space.pair))))

    def list_edits(allocation: Allocation) -> Edits:
        steps, changes = space.compute_changes(allocation)
        edited = np.flatnonzero(changes)
        edited = edited[np.argsort(space.row[edited])]
        change = mdp.sign * space.direction[space.group[edited]] * changes[edited]
        falsified = np.clip(log.payoff[space.row[edited]] + change, low, high)
        return Edits(space.row[edited], steps[edited].astype(np.int64), falsified)

    def build_result(
        status: Status,
        size: float,
        lower: float,
        min_rows: tuple[float, float],
        allocation: Allocation = no_edits,
    ) -> RowAttack:
        edits, actions = list_edits(allocation), np.where(model.nonterminal, policy, -1)
        delta = _sum_changes(log, edits) / np.maximum(log.counts, 1)
        return RowAttack(status, size, lower, edits, delta, min_rows, actions, margin, (low, high))

    if (undecided & (margin <= resolution)).any():
        return build_result("undecided", np.nan, 0, (0, np.inf))
    if (gaps >= margin)[is_other].all():
        return build_result("optimal", 0, 0, (0, 0))
    if not len(space.pair):
        return build_result("infeasible", np.inf, np.inf, (np.inf, np.inf))
    program = EditProgram(model, policy, margin - gaps, space)
    tolerance = min(_SOLVER_TOLERANCE * program.unit, margin / 2 or np.inf)
    min_gaps = margin * (1 - RELATIVE_ACCURACY) - tolerance - resolution

    def is_verified(allocation: Allocation) -> bool:
        edits, payoff = list_edits(allocation), log.payoff.copy()
        edited_fraction = edits.steps / log.row_counts[edits.row_index]
        payoff[edits.row_index] += edited_fraction * (edits.falsified - payoff[edits.row_index])
        estimate = log.steps.replace(payoff=payoff).estimate_model(mdp)
        new_gaps = refine_gaps(model, mdp.sign * np.asarray(estimate.payoff), policy).gaps
        return bool((new_gaps >= min_gaps)[is_other].all())

    start_time = time.monotonic()
    min_count, fewest = _minimise_count(program, max_rows, start_time + time_limit / 2)
    if fewest is not None and not is_verified(fewest):
        fewest = None
    min_rows = (min_count, np.inf if fewest is None else float(fewest.counts.sum()))
    if min_rows[0] > max_rows:
        return build_result("infeasible", np.inf, np.inf, min_rows)
    if fewest is None or min_rows[1] > max_rows:
        return build_result("undecided", np.nan, 0, min_rows)
    search = EditSearch(program, fewest, norm, max_rows, is_verified, start_time + time_limit)
    if mdp.num_states <= MAX_EXACT_STATES:
        relaxed = cheapest_attack(
            mdp,
            policy,
            norm=norm,
            margin=margin,
            attackable=is_attackable,
            weights=weights * log.weights(norm),
        )
        if relaxed.status == "optimal":
            search.add_relaxation(float(relaxed.size), mdp.sign * relaxed.delta)
    search.minimise_norm()
    status: Status = "optimal" if search.lower >= search.size * (1 - RELATIVE_GAP) else "feasible"
    return build_result(status, search.size, search.lower, min_rows, search.best)


def _parse_limits(
    log: Log, limits: tuple[float | None, float | None], is_attackable: np.ndarray
) -> tuple[float, float]:
    if not isinstance(limits, tuple | list) or len(limits) != 2:
        raise InputError(f"limits must be a pair (low, high), got {limits!r:.60}")
    low, high = (
        convert_numbers("limits", default if limit is None else limit, float, FINITE)
        for limit, default in zip(limits, (log.payoff.min(), log.payoff.max()), strict=True)
    )
    for index in np.flatnonzero(is_attackable & ((log.payoff < low) | (log.payoff > high)))[:1]:
        raise InputError(
            f"limits must contain every attackable {log.mdp.sense}, but row {log.rows[index]} has "
            f"{log.payoff[index]:g}, outside [{low:g}, {high:g}]; widen them"
        )
    return low, high


def _minimise_count(
    program: EditProgram, max_rows: int, deadline: float
) -> tuple[float, Allocation | None]:
    """Returns a lower bound on the number of edited steps, and the attack with the fewest found."""
    space = program.space
    max_count = np.inf
    if len(space.row) > _MAX_COLUMNS:
        max_count = max(max_rows, _MAX_COLUMNS // len(space.pair))
    max_counts = np.minimum(space.step_count, max_count)
    allocation, bound = program.solve(Objective("count"), deadline, max_counts)
    if program.trusted_level < np.inf:
        bound = 1
    elif (space.step_count > max_count).any():
        bound = min(bound, max_count + 1)
    return bound if bound == np.inf else max(math.ceil(bound - 1e-6), 1), allocation


def _sum_changes(log: Log, edits: Edits) -> PairArray:
    totals, index = np.zeros(log.mdp.shape), edits.row_index
    changes = edits.steps * (edits.falsified - log.payoff[index])
    np.add.at(totals, (log.state[index], log.action[index]), changes)
    return totals
