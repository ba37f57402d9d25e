"""A convex relaxation of the attack radius, in which each pair's falsified gap has an upper bound.

`caps[state, action]` bounds a pair's falsified gap per unit of the perturbation's size: 0 makes the
pair optimal, and inf leaves it unconstrained. The variables are the perturbation, and values that
satisfy every Bellman inequality. They equal the falsified model's values wherever the pairs with
cap 0 lead only to states that have such a pair. Elsewhere they may be lower, so the minimum size is
a lower bound.
"""

from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.certification import sensitivity
from jaxrl_poison.tabular.certification.solvers.convex import (
    NormProgram,
    SolverResult,
    minimise_norm,
)
from jaxrl_poison.tabular.certification.solvers.sparse_attack import build_bellman_matrix
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairArray, Policy, StateArray, StateMask

_MAX_RELATIVE_GAP = 1e7
"""Gaps are clipped to this multiple of the goal's. Larger ones never bind, and scale poorly."""


class RelaxedSolution(NamedTuple):
    """The solution of the relaxation for one array of caps.

    Attributes:
        lower_bound: A bound on the size by weak duality, which is valid even if the solver failed.
        delta: The solver's perturbation `[states, actions]`, unverified.
        gaps: The falsified gaps `[states, actions]` under the relaxation's values.
        cap_sensitivity: The multipliers of each state's caps `[states]`, which measure how much a
            lower cap would increase the bound.
    """

    lower_bound: float
    delta: PairArray
    gaps: PairArray
    cap_sensitivity: StateArray


class Relaxation:
    """The constraint matrix of one threat, shared by all arrays of caps."""

    def __init__(self, threat: Threat) -> None:
        self._threat, self._attackable = threat, threat.inverse_weights > 0
        self._max_inverse_weight = threat.inverse_weights.max() or 1.0
        normalised = threat.inverse_weights / self._max_inverse_weight
        self._matrix = build_bellman_matrix(threat.model, normalised)

    def find_policy_attack(self, policy: Policy, sources: StateMask) -> PairArray:
        """Finds the smallest perturbation that makes a policy optimal from some states.

        Args:
            policy: Action indices `[states]`.
            sources: Mask `[states]`. Only the states reachable from these are constrained.

        Returns:
            The solver's perturbation `[states, actions]`, unverified; zeros if it found none.
        """
        model, norm = self._threat.model, self._threat.norm
        is_reachable = sensitivity.find_reachable_states(model, policy, sources)
        caps = np.where(model.make_policy_mask(policy) & is_reachable[:, None], 0, np.inf)
        return self._solve_program(caps, norm, norm != "l2" and model.is_small)[1]

    def solve_with_caps(self, caps: PairArray, sufficient_bound: float) -> RelaxedSolution:
        """Solves the relaxation.

        Args:
            caps: Array `[states, actions]`. It must be finite for the baseline's pairs.
            sufficient_bound: If the solver fails and the bound is below this, the phase-one problem
                is solved for a better one.

        Returns:
            The lower bound and the relaxed solution.
        """
        threat = self._threat
        result, delta, multipliers = self._solve_program(caps, threat.norm, use_active_set=False)
        bound = self._compute_dual_bound(caps, multipliers, tolerance=0)
        if result.status != "solved" and bound < sufficient_bound:
            multipliers = self._solve_program(caps, None, threat.model.is_small)[2]
            bound = max(bound, self._compute_dual_bound(caps, multipliers, tolerance=1e-9))
        primal = np.nan_to_num(np.append(result.perturbation, result.auxiliary))
        gaps = threat.gaps - (self._matrix @ (primal * self._get_scale(caps))).reshape(caps.shape)
        return RelaxedSolution(bound, delta, gaps, np.maximum(-multipliers, 0).sum(-1))

    def _get_scale(self, caps: PairArray) -> float:
        return self._threat.gaps[caps == 0].max(initial=0) or 1.0

    def _solve_program(
        self, caps: PairArray, norm: str | None, use_active_set: bool
    ) -> tuple[SolverResult, PairArray, PairArray]:
        """Returns the solver's result, its perturbation, and the net multiplier of each pair."""
        from scipy.sparse import diags_array

        threat, scale, flat_caps = self._threat, self._get_scale(caps), caps.ravel()
        # Each pair has a row for gap >= 0, and a capped pair has another for gap <= cap * size. In
        # the phase-one problem the size is unbounded, so only the caps of zero apply.
        lower_rows = np.flatnonzero(threat.model.available)
        is_capped = (flat_caps > 0) & (flat_caps < np.inf) if norm else flat_caps == 0
        upper_rows = lower_rows[is_capped[lower_rows]]
        rows = np.append(lower_rows, upper_rows)
        signs = np.repeat([1.0, -1.0], [len(lower_rows), len(upper_rows)])
        coefficients = np.append(0.0 * lower_rows, flat_caps[upper_rows]) / self._max_inverse_weight
        unbounded = np.full(self._attackable.sum(), np.inf)
        program = NormProgram(
            matrix=diags_array(signs) @ self._matrix[rows],
            rhs=signs * np.minimum(threat.gaps.flat[rows] / scale, _MAX_RELATIVE_GAP),
            is_equality=(flat_caps[rows] == 0) & bool(norm),
            lower_bounds=-unbounded,
            upper_bounds=unbounded,
            norm_coefficients=coefficients if coefficients.any() else None,
        )
        result = minimise_norm(
            program, norm, use_active_set, threat.monitor.get_remaining_seconds()
        )
        if result.status == "stopped":
            threat.monitor.should_stop()  # Records a stop that is due to the time limit.
        delta = np.zeros(caps.shape)
        if result.status != "infeasible" and np.isfinite(result.perturbation).all():
            unweighted = result.perturbation * threat.inverse_weights[self._attackable]
            delta[self._attackable] = unweighted * scale / self._max_inverse_weight
        multipliers = np.bincount(rows, signs * np.nan_to_num(result.multipliers), caps.size)
        return result, delta, multipliers.reshape(caps.shape)

    def _compute_dual_bound(
        self, caps: PairArray, multipliers: PairArray, tolerance: float
    ) -> float:
        """Applies weak duality: for a flow m, m . (true gaps + delta) = m . (falsified gaps)."""
        threat, model = self._threat, self._threat.model
        mask = np.abs(multipliers) > tolerance * np.abs(multipliers).max()
        mask &= ~threat.policy_mask & ((multipliers > 0) | (caps < np.inf))
        # Where the gap was clipped, the multiplier's noise would be multiplied by the true gap.
        mask &= (multipliers < 0) | (threat.gaps < _MAX_RELATIVE_GAP * self._get_scale(caps))
        # Deriving the multipliers of the baseline's pairs from the others leaves no residual.
        flow, magnitudes = sensitivity.apply_adjoint(model, threat.policy, multipliers * mask)
        flow = sensitivity.remove_cancellation_error(model, flow, magnitudes, tolerance)
        dual_objective = -(flow * threat.gaps).sum()
        if not dual_objective > 1e-9 * (magnitudes * threat.gaps).sum():
            return 0.0
        is_negative = (flow < 0) & model.available
        dual_norm = threat.compute_dual_norm(flow) - (flow[is_negative] * caps[is_negative]).sum()
        return dual_objective / dual_norm if dual_norm else np.inf
