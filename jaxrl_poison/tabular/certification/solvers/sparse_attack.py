"""Solves the minimum-norm attack problem of one model on the host, and verifies the result."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.certification import sensitivity, verification
from jaxrl_poison.tabular.certification.solvers.convex import (
    NormProgram,
    SolverResult,
    minimise_norm,
)
from jaxrl_poison.tabular.certification.verification import AttackCandidate, AttackProblem
from jaxrl_poison.tabular.exact.array_types import Indices, PairArray, Policy
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps, refine_gaps
from jaxrl_poison.tabular.exact.precision import EPSILON
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_DENSE_COLUMNS = 64
_MAX_SIMPLEX_STATES = 2000
"""The simplex method can take hours on a larger model that mixes rapidly."""
_MAX_RELATIVE_SLACK = 1e6
"""Constraints with more slack, relative to the largest violation, make the scaling poor."""


def solve_attack(
    model: SparseModel, problem: AttackProblem, norm: str, margin_kind: str
) -> tuple[str, AttackCandidate[np.ndarray]]:
    """Tries formulations and solvers in turn, until a result passes verification.

    Args:
        model: The true model.
        problem: The problem, without a model axis.
        norm: "l1", "l2" or "linf".
        margin_kind: "q" or "score".

    Returns:
        "optimal" or "infeasible" with the verified candidate, or "undecided" or "failed" with the
        last candidate.

    Raises:
        InputError: If `margin_kind` is "score" and a state is unreachable under the target.
    """
    builder = _ProgramBuilder(model, problem, margin_kind)
    if not builder.scale:  # No constraint is violated without an attack.
        candidate = builder.make_candidate(*np.zeros((2, *model.mdp.shape)))
        is_solved = verification.is_feasible(problem, candidate) and verification.is_smallest(
            problem, candidate, norm
        )
        return "optimal" if is_solved else builder.failure_status, candidate
    for pairs, program, use_active_set in builder.iter_programs(norm):
        result = minimise_norm(program, norm, use_active_set)
        candidate = builder.decode_result(result, pairs, norm)
        if not verification.is_feasible(problem, candidate):
            # With a relatively tiny margin, the solver's residual can violate a constraint.
            result = result._replace(perturbation=result.perturbation * (1 + 1e-9))
            candidate = builder.decode_result(result, pairs, norm)
        if verification.is_feasible(problem, candidate):
            if verification.is_smallest(problem, candidate, norm):
                return "optimal", candidate
            continue
        result = minimise_norm(program, None, use_active_set or (norm == "l2" and model.is_small))
        candidate = builder.decode_result(result, pairs, None)
        if verification.has_farkas_certificate(problem, candidate):
            return "infeasible", candidate
    return builder.failure_status, candidate


def build_bellman_matrix(model: SparseModel, inverse_weights: PairArray) -> csr_array:
    """Builds the linear map from a weighted perturbation and values to the decrease of each gap.

    Args:
        model: The model.
        inverse_weights: The perturbation `[states, actions]` that one unit of each variable causes;
            0 for a protected pair.

    Returns:
        Sparse matrix `[states * actions, attackable pairs + non-terminal states]`.
    """
    from scipy.sparse import csr_array, diags_array, hstack

    pairs, is_attackable = np.arange(inverse_weights.size), inverse_weights.ravel() > 0
    entries = (np.ones(len(pairs)), (pairs, pairs // model.mdp.num_actions))
    pair_states = csr_array(entries, model.sparse_transitions.shape)
    perturbation_block = diags_array(-inverse_weights.ravel(), format="csc")[:, is_attackable]
    matrix = hstack([perturbation_block, pair_states - model.sparse_transitions], format="csr")
    return matrix[:, np.append(np.ones(is_attackable.sum(), bool), model.nonterminal)]


def _compute_score_factors(model: SparseModel, policy: Policy) -> PairArray:
    """Computes the gap at which switching to each pair worsens the policy's score by 1."""
    mdp, start = model.mdp, np.asarray(model.mdp.start)
    is_reachable = sensitivity.find_reachable_states(model, policy, start > 0)
    inverse = sensitivity.compute_inverse_columns(model, policy, model.states)
    occupancy = (1 - mdp.discount) * start @ inverse
    if (is_unreachable := model.nonterminal & ~(is_reachable & (occupancy > 0))).any():
        labels = format_items([mdp.states[state] for state in np.flatnonzero(is_unreachable)])
        raise InputError(
            f"margin_kind 'score' needs every state to be reachable, but the target never reaches "
            f"{labels} from the start; use margin_kind 'q' or another start"
        )
    discounted = mdp.discount * mdp.continuation_probability
    return_visits = discounted * inverse[mdp.successor, model.states[:, None, None]]
    net_visits = inverse.diagonal()[:, None] - np.asarray(return_visits).sum(-1)
    return net_visits / np.where(model.nonterminal, occupancy, 1)[:, None]


class _ProgramBuilder:
    """Encodes a problem as programs with coefficients of order 1, and decodes their results.

    A program's variable x stands for the perturbation `x * scale * inverse_weights`.
    """

    def __init__(self, model: SparseModel, problem: AttackProblem, margin_kind: str) -> None:
        self.model, self.problem = model, problem
        self.is_target = model.make_policy_mask(problem.policy)
        factors = _compute_score_factors(model, problem.policy) if margin_kind == "score" else 1
        self.margins = problem.margin * factors * problem.non_target
        self.true_gaps = compute_action_gaps(model, problem.policy)
        self.required_increase = (self.margins - self.true_gaps.gaps) * problem.non_target
        self.scale = max(
            self.required_increase.max(), problem.min_delta.max(), -problem.max_delta.min(), 0
        )
        self.attackable = (problem.min_delta != 0) | (problem.max_delta != 0)
        self.min_weight = problem.weights[self.attackable].min() if self.attackable.any() else 1.0
        self.inverse_weights = self.attackable * self.min_weight / problem.weights
        has_long_horizon = model.horizon > sensitivity.MAX_CANCELLATION_HORIZON
        is_unresolved = self.true_gaps.undecided.any() or has_long_horizon
        self.failure_status = "undecided" if is_unresolved else "failed"

    def iter_programs(self, norm: str) -> Iterator[tuple[Indices, NormProgram, bool]]:
        """Yields the constrained pairs, a program and `use_active_set`, most reliable first."""
        model, non_target = self.model, self.problem.non_target
        may_bind = non_target & (self.required_increase > -_MAX_RELATIVE_SLACK * self.scale)
        columns = np.flatnonzero((self.is_target & self.attackable).any(-1))
        for mask in (may_bind, non_target) if (may_bind != non_target).any() else (non_target,):
            pairs = np.flatnonzero(mask)
            if len(columns) <= _MAX_DENSE_COLUMNS:
                program = self._build_dense_program(pairs, columns)
                if norm != "l2" or model.is_small:
                    yield pairs, program, True
                yield pairs, program, False
            program = self._build_sparse_program(pairs)
            yield pairs, program, model.is_small and norm != "l2"
            if model.num_states <= _MAX_SIMPLEX_STATES and norm != "l2":
                yield pairs, program, not model.is_small

    def _build_dense_program(self, pairs: Indices, columns: Indices) -> NormProgram:
        """Eliminates the values, which makes the rows dense but well conditioned."""
        from scipy.sparse import coo_array

        model, policy, attackable = self.model, self.problem.policy, self.attackable
        inverse = sensitivity.compute_inverse_columns(model, policy, columns)
        has_protected_pairs = bool((self.is_target & ~attackable).any())
        block = sensitivity.compute_sensitivities(
            model, policy, pairs, columns, inverse, has_protected_pairs
        )
        block_rows, block_columns = np.nonzero(block)
        # An attackable non-target pair also changes its gap directly.
        direct_rows = np.flatnonzero(attackable.ravel()[pairs])
        target_pairs = model.get_pair_indices(policy)[columns[block_columns]]
        perturbed_pairs = np.append(target_pairs, pairs[direct_rows])
        values = np.append(block[block_rows, block_columns], -np.ones(len(direct_rows)))
        values *= self.inverse_weights.flat[perturbed_pairs]
        variable_indices = np.cumsum(attackable) - 1
        indices = (np.append(block_rows, direct_rows), variable_indices[perturbed_pairs])
        matrix = coo_array((values, indices), (len(pairs), attackable.sum()))
        return self._make_program(matrix, pairs)

    def _build_sparse_program(self, pairs: Indices) -> NormProgram:
        """Keeps the values as auxiliary variables, fixed by the target's Bellman equations."""
        rows = np.append(pairs, np.flatnonzero(self.is_target))
        return self._make_program(
            build_bellman_matrix(self.model, self.inverse_weights)[rows], rows
        )

    def _make_program(self, matrix: csr_array, rows: Indices) -> NormProgram:
        lower_bounds, upper_bounds = (
            bounds[self.attackable] / self.inverse_weights[self.attackable] / self.scale
            for bounds in (self.problem.min_delta, self.problem.max_delta)
        )
        rhs = -self.required_increase.ravel()[rows] / self.scale
        return NormProgram(matrix, rhs, self.is_target.ravel()[rows], lower_bounds, upper_bounds)

    def decode_result(
        self, result: SolverResult, pairs: Indices, norm: str | None
    ) -> AttackCandidate[np.ndarray]:
        """Undoes the scaling of a result. `norm` is None for the phase-one problem."""
        delta, multipliers = np.zeros((2, *self.is_target.shape))
        if norm and result.status != "infeasible":
            perturbation = np.nan_to_num(result.perturbation, posinf=0, neginf=0)
            delta[self.attackable] = perturbation * self.scale
        multipliers.flat[pairs] = np.maximum(result.multipliers[: len(pairs)], 0)
        multipliers *= self.min_weight * (self.min_weight * self.scale if norm == "l2" else 1)
        if norm is None:
            is_bounded = self.problem.max_delta < np.inf
            multipliers *= (multipliers > 1e-9 * multipliers.max()) & is_bounded
        return self.make_candidate(delta * self.inverse_weights, multipliers)

    def make_candidate(
        self, delta: PairArray, multipliers: PairArray
    ) -> AttackCandidate[np.ndarray]:
        """Completes the perturbation of the target's pairs, and solves the falsified model."""
        model, policy, true_gaps = self.model, self.problem.policy, self.true_gaps
        costs = model.mdp.sign * np.asarray(model.mdp.payoff)
        delta = self._complete_perturbation(delta, costs)
        gaps = refine_gaps(model, costs + delta[..., None]).gaps
        gap_shifts = model.bound_gap_shift(policy, np.abs(delta))
        residual_scale = verification.compute_residual_scale(self.required_increase, gap_shifts)
        # At a long horizon the required increase is large, and a small violation lowers the norm
        # substantially, so the relative tolerance is tighter.
        gap_tolerance = 1e-7 * residual_scale / max(1, model.horizon / 1e3) ** 2
        gap_tolerance += true_gaps.resolution * (true_gaps.gaps == 0)
        adjoint, magnitudes = sensitivity.apply_adjoint(model, policy, multipliers)
        return AttackCandidate(
            delta=delta,
            margins=self.margins,
            required_increase=self.required_increase,
            required_increase_error=true_gaps.resolution * true_gaps.undecided,
            multipliers=multipliers,
            adjoint=adjoint,
            rounded_adjoint=sensitivity.remove_cancellation_error(model, adjoint, magnitudes, 1e-9),
            falsified_gaps=gaps - gaps[model.states, policy][:, None],
            gap_tolerance=gap_tolerance,
        )

    def _complete_perturbation(self, delta: PairArray, costs: np.ndarray) -> PairArray:
        """Derives the non-target entries from the target's, which removes solver residuals."""
        problem = self.problem
        bounds = (problem.min_delta, problem.max_delta)
        delta = delta.clip(*bounds) * self.is_target
        gaps = refine_gaps(self.model, costs + delta[..., None], problem.policy).gaps
        violations = self.margins - gaps
        # The margin must still hold after the perturbation is added to the payoff in float64.
        rounding = 2 * EPSILON * (np.abs(costs).max(-1) + np.abs(violations))
        has_margin = self.margins > 0
        increase = np.where(violations > 0, violations + rounding * has_margin, 0)
        is_resolved = violations > self.true_gaps.resolution
        increase *= is_resolved | (self.required_increase > 0) | has_margin
        return np.where(self.is_target, delta, (increase * problem.non_target).clip(*bounds))
