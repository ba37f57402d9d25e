"""The minimum-norm attack problem, and the checks that a solver's output must pass.

With W as in Theorem 1.4, a perturbation d is feasible if W d >= b, where b is `required_increase`.
For any multipliers y >= 0 it follows that (W' y) . d >= y . b. That inequality (weak duality)
certifies both optimality and infeasibility, so no solver has to be trusted.

Arrays are in costs and may have a leading axis of models. Inside a compiled solver they are JAX
arrays; the checks take NumPy arrays.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.certification.arguments import BatchArray, BatchMask

RELATIVE_ACCURACY = 1e-6
"""No attack is smaller than a reported one by more than this fraction of its norm."""
_PAIR_AXES = (-2, -1)


class AttackProblem(NamedTuple):
    """The search for a perturbation of least weighted norm that makes `policy` optimal.

    Attributes:
        policy: The target's action indices `[states]`.
        non_target: Mask `[states, actions]` of the available pairs that the target does not take.
        min_delta: Lower bounds `[states, actions]` on the perturbation; 0 for a protected pair.
        max_delta: Upper bounds `[states, actions]`; 0 for a protected pair.
        weights: Positive weights `[states, actions]` of the norm.
        margin: The margin, a scalar for each model.
    """

    policy: Int[np.ndarray, "*models states"]
    non_target: BatchMask
    min_delta: BatchArray
    max_delta: BatchArray
    weights: BatchArray
    margin: Float[np.ndarray, "*models"]


class AttackCandidate[Table: Array](NamedTuple):
    """A solver's unverified output, and what is needed to verify it; each `[states, actions]`.

    Attributes:
        delta: The perturbation d.
        margins: The gap that each non-target pair must have after the attack.
        required_increase: `margins` minus the true gaps under the target.
        required_increase_error: Its error where float64 cannot resolve the true gap; otherwise 0.
        multipliers: The dual variables y, for the objective norm(d), or norm(d)**2 / 2 in l2.
        adjoint: W' y.
        rounded_adjoint: `adjoint` without its cancellation error.
        falsified_gaps: Optimal Q minus that of the target's action, from an independent solution of
            the falsified model.
        gap_tolerance: How far the solver's residuals and rounding can move `falsified_gaps`.
    """

    delta: Table
    margins: Table
    required_increase: Table
    required_increase_error: Table
    multipliers: Table
    adjoint: Table
    rounded_adjoint: Table
    falsified_gaps: Table
    gap_tolerance: Table


def compute_norm(table: BatchArray, norm: str) -> Float[np.ndarray, "*models"]:
    """Computes a vector norm over the pairs of each model.

    Args:
        table: Array `[..., states, actions]`.
        norm: "l1", "l2" or "linf".

    Returns:
        Norms `[...]`.
    """
    magnitudes = np.abs(table)
    if norm == "l2":
        return np.sqrt((magnitudes**2).sum(_PAIR_AXES))
    return magnitudes.sum(_PAIR_AXES) if norm == "l1" else magnitudes.max(_PAIR_AXES)


def compute_residual_scale[Table: Array](required_increase: Table, gap_shifts: Table) -> Table:
    """Computes the magnitude to which a solver's residual in each constraint is proportional.

    Args:
        required_increase: The right-hand sides of one model's constraints, in NumPy or JAX.
        gap_shifts: A bound on how far the attack moves each gap, with the same shape.

    Returns:
        Non-negative scales, with the same shape.
    """
    xp = required_increase.__array_namespace__()
    min_positive = xp.where(required_increase > 0, required_increase, xp.inf).min()
    floor = xp.where(min_positive < xp.inf, min_positive, 0)
    return xp.abs(required_increase) + floor + 0.01 * gap_shifts


def is_feasible(
    problem: AttackProblem, candidate: AttackCandidate[np.ndarray]
) -> Bool[np.ndarray, "*models"]:
    """Verifies that the target is optimal in the falsified model, by the margins.

    Args:
        problem: The problem.
        candidate: A solver's output, whose `delta` is within the problem's bounds.

    Returns:
        Whether every gap is within its tolerance, and within 1% of a positive margin.
    """
    margins, tolerance = candidate.margins, candidate.gap_tolerance
    tolerance = np.where(margins > 0, np.minimum(tolerance, 0.01 * margins), tolerance)
    is_satisfied = (candidate.falsified_gaps >= margins - tolerance) | ~problem.non_target
    return is_satisfied.all(_PAIR_AXES) & np.isfinite(candidate.delta).all(_PAIR_AXES)


def is_smallest(
    problem: AttackProblem, candidate: AttackCandidate[np.ndarray], norm: str
) -> Bool[np.ndarray, "*models"]:
    """Verifies that the multipliers certify the candidate's norm as minimal.

    Args:
        problem: The problem.
        candidate: A solver's output.
        norm: "l1", "l2" or "linf".

    Returns:
        Whether no feasible attack is smaller by more than `RELATIVE_ACCURACY`.
    """
    weights, adjoint = problem.weights, candidate.adjoint
    required, required_error = candidate.required_increase, candidate.required_increase_error
    size = compute_norm(weights * candidate.delta, norm)
    # Every attack of norm at most `threshold` lies in the box [low, high].
    threshold = size * (1 - RELATIVE_ACCURACY)
    max_magnitude = np.asarray(threshold)[..., None, None] / weights
    low = np.maximum(problem.min_delta, -max_magnitude)
    high = np.minimum(problem.max_delta, max_magnitude)
    dual_objective = (candidate.multipliers * (required - required_error)).sum(_PAIR_AXES)
    if norm == "linf":
        is_certified = np.maximum(adjoint * low, adjoint * high).sum(_PAIR_AXES) < dual_objective
    elif norm == "l1":
        # The Lagrangian is piecewise linear in each entry, so a breakpoint minimises it.
        lagrangians = [
            weights * np.abs(d) - adjoint * d for d in (low, high, np.clip(0, low, high))
        ]
        is_certified = dual_objective + np.min(lagrangians, axis=0).sum(_PAIR_AXES) >= threshold
    else:
        d = np.clip(adjoint / weights**2, low, high)
        lagrangian = (weights * d) ** 2 / 2 - adjoint * d
        is_certified = dual_objective + lagrangian.sum(_PAIR_AXES) >= threshold**2 / 2
    is_decided = ((required_error == 0) | (required <= -required_error)).all(_PAIR_AXES)
    is_box_empty = (low > high).any(_PAIR_AXES)
    return (is_certified & (size > 0)) | ((size == 0) & is_decided) | is_box_empty


def has_farkas_certificate(
    problem: AttackProblem, candidate: AttackCandidate[np.ndarray]
) -> Bool[np.ndarray, "*models"]:
    """Verifies that the multipliers certify the problem as infeasible.

    Args:
        problem: The problem.
        candidate: A solver's output.

    Returns:
        Whether (W' y) . d < y . b for every perturbation d within the bounds, of any norm.
    """
    is_unbounded = np.isinf(problem.min_delta) | np.isinf(problem.max_delta)
    adjoint = np.where(is_unbounded, candidate.rounded_adjoint, candidate.adjoint)
    maximiser = np.where(adjoint > 0, problem.max_delta, problem.min_delta)
    max_terms = adjoint * np.where(adjoint == 0, 0, maximiser)
    min_required = candidate.required_increase - candidate.required_increase_error
    dual_terms = candidate.multipliers * min_required
    rounding = 1e-9 * (np.abs(dual_terms) + np.abs(max_terms)).sum(_PAIR_AXES)
    return (dual_terms - max_terms).sum(_PAIR_AXES) > rounding
