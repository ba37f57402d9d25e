"""One model as NumPy and SciPy matrices, for work that is too large or irregular to compile."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.exact.array_types import Indices, PairArray, PairMask, Policy, StateArray
from jaxrl_poison.tabular.exact.host_solver import LinearSolver
from jaxrl_poison.tabular.exact.precision import EPSILON
from jaxrl_poison.tabular.mdp import MDP

_MAX_DENSE_STATES = 150
_BACKUPS_PER_TEST = 4
_MAX_VALUE = 1e290


class SparseSolution(NamedTuple):
    """The result of policy iteration, in costs.

    Attributes:
        q: Q-values `[states, actions]`, including those of the pairs that were not allowed.
        values: Values `[states]`.
        policy: Action indices `[states]`.
    """

    q: PairArray
    values: StateArray
    policy: Policy


class SparseModel:
    """A model in costs, with exact solvers that accept any other costs on the same transitions.

    A policy has an action index in every state. In a terminal state that action has no cost and no
    successor.

    Attributes:
        mdp: The original model.
        num_states: The number of states.
        states: `np.arange(num_states)`.
        available: Mask `[states, actions]` of available pairs.
        nonterminal: Mask `[states]` of states that have an available action.
        costs: Expected costs `[states, actions]`.
        is_small: Whether the model is small enough for dense methods.
        sparse_transitions: Discounted probabilities `[states * actions, states]`, in CSR format.
        transitions: The same matrix, dense if `is_small`.
    """

    def __init__(self, mdp: MDP) -> None:
        """Converts `mdp`. Raises InputError if its values or its horizon exceed float64."""
        from scipy import sparse

        self.mdp, self.num_states = mdp, mdp.num_states
        self.states = np.arange(self.num_states)
        self.available = np.asarray(mdp.available)
        self.nonterminal = self.available.any(-1)
        self.costs = mdp.sign * np.asarray(mdp.mean_payoff)
        self.is_small = self.num_states <= _MAX_DENSE_STATES
        discounted = np.asarray(mdp.discount * mdp.continuation_probability)
        outcomes = np.nonzero(discounted)
        indices = (outcomes[0] * mdp.num_actions + outcomes[1], np.asarray(mdp.successor)[outcomes])
        shape = self.costs.size, mdp.num_states
        matrix = sparse.csr_array((discounted[outcomes], indices), shape)
        self.sparse_transitions = matrix
        self.transitions = matrix.toarray() if self.is_small else matrix
        self._solver = LinearSolver()
        self.check_value_range(_MAX_VALUE)

    def check_value_range(self, max_value: float) -> None:
        """Checks that no value can overflow.

        Args:
            max_value: The largest admissible magnitude of a value.

        Raises:
            InputError: If max |payoff| times the horizon exceeds `max_value`.
        """
        mdp = self.mdp
        max_payoff = np.abs(mdp.payoff).max()
        if max_payoff >= max_value * (1 - mdp.discount) and max_payoff > max_value / self.horizon:
            raise InputError(
                f"the values overflow with a {mdp.sense} of magnitude {max_payoff:.3g}; use larger "
                "units, or an infinite cost or a reward of -inf for a forbidden action"
            )

    @functools.cached_property
    def horizon(self) -> float:
        """H, the longest expected discounted episode over all policies and first pairs.

        It is at most 1 / (1 - discount), and bounds the condition number of a solve.

        Raises:
            InputError: If the discount is 1 and episodes are too long to resolve in float64.
        """
        mdp = self.mdp
        max_horizon = 1 / (1 - float(mdp.discount)) if mdp.discount < 1 else math.inf
        if not (mdp.terminates & (mdp.probability > 0)).any():
            return max_horizon
        with np.errstate(all="ignore"):
            q, values, _ = self.solve_optimum(-1.0 * self.available)
            # Non-negative lengths with a Bellman residual r < 1 prove H <= max(lengths) / (1 - r).
            residual = np.where(self.available, values[:, None] - q, 0).max(initial=0)
        if (values <= 0).all() and residual - 16 * EPSILON * values.min() < 0.5:
            return min(float(-values.min() / (1 - residual)), max_horizon)
        if mdp.discount == 1:
            raise InputError(
                "at discount 1 some policy's expected episode length exceeds 1e14 steps, which "
                "float64 cannot resolve; use a discount below 1, such as --discount 0.99"
            )
        return max_horizon

    def get_pair_indices(self, policy: Policy) -> Indices:
        """Returns the flat indices `[states]` of the pairs that `policy` takes."""
        return self.states * self.mdp.num_actions + policy

    def make_policy_mask(self, policy: Policy) -> PairMask:
        """Returns the mask `[states, actions]` of the available pairs that `policy` takes."""
        return self.available & (policy[:, None] == np.arange(self.mdp.num_actions))

    def select_greedy_policy(self, gaps: PairArray) -> Policy:
        """Returns the first available action `[states]` with the smallest entry of `gaps`."""
        return np.where(self.available, gaps, np.inf).argmin(-1)

    def apply_backup(self, costs: PairArray, values: StateArray) -> PairArray:
        """Computes Q = costs + discount P values.

        Args:
            costs: One-step costs `[states, actions]`.
            values: Values `[states]` of the next state.

        Returns:
            Q-values `[states, actions]`.
        """
        return costs + (self.transitions @ values).reshape(costs.shape)

    def evaluate_policy(self, costs: PairArray, policy: Policy) -> StateArray:
        """Computes the expected discounted cost of a policy.

        Args:
            costs: One-step costs `[states, actions]`.
            policy: Action indices `[states]`.

        Returns:
            Values `[states]`.
        """
        policy_costs = np.where(self.nonterminal, costs[self.states, policy], 0)
        transitions = self.transitions[self.get_pair_indices(policy)]
        return self._solver.solve_system(transitions, policy_costs)

    def compute_state_visits(self, policy: Policy, start: StateArray) -> StateArray:
        """Computes the expected discounted number of visits to each state.

        Args:
            policy: Action indices `[states]`.
            start: Initial weights `[states]`, of any sign.

        Returns:
            Visits `[states]`, which are linear in `start`.
        """
        transitions = self.transitions[self.get_pair_indices(policy)]
        return self._solver.solve_system(transitions, start, transpose=True)

    def compute_pair_visits(self, policy: Policy, start: StateArray) -> PairArray:
        """Computes the occupancy measure of a policy.

        Args:
            policy: Action indices `[states]`.
            start: Initial weights `[states]`, of any sign.

        Returns:
            Expected discounted visits `[states, actions]`.
        """
        return self.make_policy_mask(policy) * self.compute_state_visits(policy, start)[:, None]

    def solve_optimum(self, costs: PairArray, allowed: PairMask | None = None) -> SparseSolution:
        """Minimises the expected discounted cost by policy iteration.

        Args:
            costs: One-step costs `[states, actions]`.
            allowed: Mask of the pairs that a policy may take, with at least one in each
                non-terminal state. By default all available pairs.

        Returns:
            The optimal Q-values, values and policy.
        """
        masked_costs = np.where(self.available if allowed is None else allowed, costs, np.inf)
        masked_costs[~self.nonterminal, 0] = 0
        q, min_values, tolerance = masked_costs, np.full(self.num_states, np.inf), 4 * EPSILON
        while True:
            policy = self._improve_policy(masked_costs, q)
            values = self.evaluate_policy(costs, policy)
            q = self.apply_backup(masked_costs, values)
            # Each comparison has a separate tolerance, so one large value affects no other.
            errors = tolerance * self.apply_backup(np.abs(costs), np.abs(values))
            if not (_minimise_over_actions(q + errors) < (q - errors)[self.states, policy]).any():
                return SparseSolution(self.apply_backup(costs, values), values, policy)
            # Rounding can make tied actions alternate indefinitely, so an iteration that lowers no
            # value increases the tolerance.
            tolerance *= 1 if (values + tolerance * np.abs(values) < min_values).any() else 4
            min_values = np.minimum(min_values, values)

    def _improve_policy(self, costs: PairArray, q: PairArray) -> Policy:
        """Selects the greedy policy after backups, which save solves where values spread slowly."""
        previous_policy = np.zeros(0, int)
        for index in range(1, 3 + int(self.num_states**0.5) // 2):
            q = self.apply_backup(costs, _minimise_over_actions(q))
            if index % _BACKUPS_PER_TEST == 0:
                if np.array_equal(policy := q.argmin(-1), previous_policy):
                    return policy
                previous_policy = policy
        return q.argmin(-1)

    def bound_gap_shift(self, policy: Policy, cost_errors: PairArray) -> PairArray:
        """Bounds how far each gap under `policy` moves if costs move by up to `cost_errors`.

        Args:
            policy: Action indices `[states]`.
            cost_errors: Non-negative array `[states, actions]`.

        Returns:
            Bounds `[states, actions]`.
        """
        policy_errors = cost_errors[self.states, policy][:, None]
        return cost_errors + policy_errors + self.propagate_errors(policy, cost_errors)

    def propagate_errors(self, policy: Policy, cost_errors: PairArray) -> PairArray:
        """Computes the part of `bound_gap_shift` that is due to the values of the next states.

        Args:
            policy: Action indices `[states]`.
            cost_errors: Non-negative array `[states, actions]`.

        Returns:
            Bounds `[states, actions]`.
        """
        policy_rows = np.repeat(self.get_pair_indices(policy), self.mdp.num_actions)
        differences = abs(self.transitions - self.transitions[policy_rows])
        return (differences @ self.evaluate_policy(cost_errors, policy)).reshape(cost_errors.shape)


def _minimise_over_actions(q: PairArray) -> StateArray:
    # NumPy is slow to reduce a short last axis.
    return np.ascontiguousarray(q.T).min(0)
