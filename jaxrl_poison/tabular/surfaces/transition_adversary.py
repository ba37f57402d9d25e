"""An attacker who changes every transition row within an L1 ball: the robust Bellman equation.

At discount 1 the attacker may be able to prevent termination. Policy iteration starts from a
strategy that terminates, and handles the three kinds of cycle:

- A cycle without a negative cost guarantees the attacker 0. The iteration starts from that value.
- A cycle with a positive mean cost appears as an improvement that never terminates. Its cost, and
  that of every state from which the attacker can reach it, is unbounded.
- A cycle whose costs cancel has no defined total, and is refused.
"""

import numpy as np
from jaxtyping import Bool

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy, StateArray
from jaxrl_poison.tabular.exact.host_solver import LinearSolver
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.surfaces.iteration import Evaluation, ImprovementTest
from jaxrl_poison.tabular.surfaces.termination import StateMask, find_ancestors, find_closed_set
from jaxrl_poison.tabular.surfaces.transition_rows import Move, RowArray, Support, TransitionRows

type RowMask = Bool[np.ndarray, " rows"]

_TIE_TOLERANCE = 1e-10


class TransitionAdversary:
    """An attacker who may change each attackable row by `budget` in the L1 norm.

    Args:
        model: The true model.
        is_attackable: Mask of the rows that may change.
        support: Where probability may go.

    Raises:
        InputError: If `support` is unknown.
    """

    def __init__(self, model: SparseModel, is_attackable: PairMask, support: Support) -> None:
        self.model, self._is_attackable, self._solver = model, is_attackable, LinearSolver()
        self._rows = TransitionRows.from_mdp(model.mdp, support)
        self._is_undiscounted = model.mdp.discount == 1

    def evaluate_policy(self, policy: Policy, budget: float) -> Evaluation:
        """Computes the worst case of `policy`. Raises InputError if its total is undefined."""
        model, test = self.model, ImprovementTest(self.model)
        rows = self._rows.select(model.make_policy_mask(policy))
        max_mass, move = self._get_max_mass(rows, budget), rows.make_null_move()
        is_idle = is_unbounded = np.zeros(len(rows.state), bool)
        if self._is_undiscounted:
            can_idle, idle_move = find_closed_set(rows, max_mass, rows.cost >= 0)
            is_idle = can_idle[rows.state]
            move = move.merge(idle_move, is_idle)
        while True:
            if self._is_undiscounted:
                move, is_unbounded = _extend_unbounded(rows, max_mass, move, is_idle, is_unbounded)
            attacked = rows.apply_move(move)
            values = self._solve_values(attacked, ~is_idle & ~is_unbounded)
            candidate = rows.find_worst_move(values, max_mass)
            q, magnitudes = rows.apply_move(candidate).compute_q(values)
            advantages = np.where(is_unbounded, 0, q - values[rows.state])
            is_improved = test.find_improvements(values, advantages, magnitudes)
            # An unchanged row has an advantage only through the error of the linear solver.
            is_improved &= (
                is_idle
                | (candidate.removed != move.removed).any(-1)
                | (candidate.destination != move.destination)
            )
            if not is_improved.any():
                break
            move, is_idle = move.merge(candidate, is_improved), is_idle & ~is_improved
        nonterminating = np.zeros(model.num_states, bool)
        if self._is_undiscounted:
            _check_total_defined(rows, max_mass, values, ~is_unbounded)
            graph = attacked.build_matrix()[:, :-1]
            nonterminating = find_ancestors(graph, _find_endless_states(attacked, False))
        values[rows.state[is_unbounded]] = np.inf
        residual = float(abs(advantages).max())
        return Evaluation(values, rows.make_attack(move), residual, nonterminating)

    def compute_q(self, values: StateArray, budget: float) -> tuple[PairArray, PairArray]:
        """Returns the worst-case Q `[states, actions]` under `values`, and its terms' magnitude."""
        rows, (q, magnitudes) = self._rows, np.zeros((2, *self.model.mdp.shape))
        attacked = rows.apply_move(rows.find_worst_move(values, self._get_max_mass(rows, budget)))
        q[rows.state, rows.action], magnitudes[rows.state, rows.action] = attacked.compute_q(values)
        return q, magnitudes

    def is_fixed_point_optimal(self, values: StateArray, budget: float) -> bool:
        """Returns whether no policy has a better worst case than the robust fixed point `values`.

        Against the attacker's greedy strategy, t steps of any policy cost at least V(start) minus
        the expected V(state at t). That term vanishes or helps under each of the conditions here.
        """
        rows = self._rows
        is_continuing = (rows.probability > 0) & (rows.successor < self.model.num_states)
        return bool(
            not self._is_undiscounted
            or (values <= 0).all()
            or (rows.cost[is_continuing | (rows.support == "full")] > 0).all()
            or not find_closed_set(rows, self._get_max_mass(rows, budget))[0].any()
        )

    def _get_max_mass(self, rows: TransitionRows, budget: float) -> RowArray:
        return budget / 2 * self._is_attackable[rows.state, rows.action]

    def _solve_values(self, rows: TransitionRows, is_used: RowMask) -> StateArray:
        """Evaluates one row for each state. A row that is not used has the value 0."""
        costs = np.zeros(self.model.num_states)
        costs[rows.state] = np.vecdot(rows.probability, rows.cost) * is_used
        matrix = self.model.mdp.discount * rows.build_matrix(is_used)[:, :-1]
        return self._solver.solve_system(matrix.toarray() if self.model.is_small else matrix, costs)


def _find_endless_states(rows: TransitionRows, is_stopped: RowMask | bool) -> StateMask:
    """Returns the states that reach neither termination nor a row of `is_stopped`."""
    matrix = rows.build_matrix()
    is_exit = np.ones(rows.mdp.num_states, bool)
    is_exit[rows.state] = is_stopped | (matrix[:, -1].toarray()[rows.state] > 0)
    return ~find_ancestors(matrix[:, :-1], is_exit)


def _extend_unbounded(
    rows: TransitionRows, max_mass: RowArray, move: Move, is_idle: RowMask, is_unbounded: RowMask
) -> tuple[Move, RowMask]:
    """Marks the rows that `move` traps, and steers every row that can reach them to them."""
    is_trapped = _find_endless_states(rows.apply_move(move), is_idle | is_unbounded)
    if not is_trapped.any():
        return move, is_unbounded
    is_fixed, is_target = is_trapped[rows.state] | is_unbounded, is_trapped.copy()
    steering = rows.make_null_move()
    if rows.support == "full":
        steering = rows.find_worst_move(1.0 * is_trapped, max_mass)
        is_target[rows.state] |= max_mass > 0
    can_reach = find_ancestors(rows.build_matrix()[:, :-1], is_target)[rows.state]
    return move.merge(steering, can_reach & ~is_fixed), is_unbounded | can_reach


def _check_total_defined(
    rows: TransitionRows, max_mass: RowArray, values: StateArray, is_bounded: RowMask
) -> None:
    """Rejects a cycle with costs of both signs that the attacker can follow at no disadvantage."""
    is_inside = find_closed_set(rows, max_mass, is_bounded[:, None])[0]
    while True:
        stays = np.append(is_inside, False)[rows.successor] & (rows.probability > 0)
        costs = rows.cost[is_inside[rows.state][:, None] & (stays | (rows.support == "full"))]
        if not ((costs > 0).any() and (costs < 0).any() and (values[is_inside] < 0).any()):
            return
        # With this bonus, the worst move first removes the outcomes that leave the set.
        bonus = 4 * (abs(values[is_inside]).max() + abs(rows.cost[is_inside[rows.state]]).max())
        move = rows.find_worst_move(np.where(is_inside, values + bonus, -bonus), max_mass)
        q, magnitudes = rows.apply_move(move).compute_q(values)
        is_tied = is_inside[rows.state] & (q >= values[rows.state] - _TIE_TOLERANCE * magnitudes)
        remaining = find_closed_set(rows, max_mass, is_tied[:, None])[0]
        if (remaining == is_inside).all():
            states = format_items([rows.mdp.states[state] for state in np.flatnonzero(is_inside)])
            raise InputError(
                f"at discount 1 the attacker can keep the agent in {states} forever, where the "
                f"{rows.mdp.sense}s cancel and their total is undefined; use a discount below 1"
            )
        is_inside = remaining
