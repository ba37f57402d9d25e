"""Solves minimum-norm problems with linear constraints by HiGHS, Clarabel or SciPy's NNLS."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array

type SolverStatus = Literal["solved", "infeasible", "stopped"]
type _RawResult = tuple[SolverStatus, Float[np.ndarray, " columns"], Float[np.ndarray, " rows"]]
"""The status, the primal variables and the dual variables."""


class NormProgram(NamedTuple):
    """The minimisation of norm(x) subject to `matrix @ [x, z] <= rhs + norm_coefficients * norm`.

    x is the perturbation, and z are auxiliary variables without cost or bounds.

    Attributes:
        matrix: Sparse matrix `[rows, variables + auxiliaries]`.
        rhs: Right-hand sides `[rows]`.
        is_equality: Mask `[rows]` of the constraints that must hold with equality.
        lower_bounds: Bounds `[variables]` on x, which may be infinite.
        upper_bounds: Bounds `[variables]` on x, which may be infinite.
        norm_coefficients: Non-negative coefficients `[rows]`, or None for zeros.
    """

    matrix: coo_array | csr_array
    rhs: Float[np.ndarray, " rows"]
    is_equality: Bool[np.ndarray, " rows"]
    lower_bounds: Float[np.ndarray, " variables"]
    upper_bounds: Float[np.ndarray, " variables"]
    norm_coefficients: Float[np.ndarray, " rows"] | None = None


class SolverResult(NamedTuple):
    """The unverified output of a solver for a `NormProgram`.

    Attributes:
        status: "solved", "infeasible" or "stopped", as the solver reports it.
        perturbation: x `[variables]`.
        auxiliary: z `[auxiliaries]`.
        multipliers: The dual variables `[rows]`.
    """

    status: SolverStatus
    perturbation: Float[np.ndarray, " variables"]
    auxiliary: Float[np.ndarray, " auxiliaries"]
    multipliers: Float[np.ndarray, " rows"]


def minimise_norm(
    program: NormProgram, norm: str | None, use_active_set: bool, time_limit: float = np.inf
) -> SolverResult:
    """Solves a `NormProgram`.

    Args:
        program: The program.
        norm: "l1", "l2" or "linf". In l2 without `norm_coefficients`, the objective is half the
            squared norm. None instead minimises the largest violation of the inequalities: that
            phase-one problem is always feasible, and its multipliers certify infeasibility.
        use_active_set: Whether to use HiGHS's simplex method or, in l2, non-negative least squares,
            which supports neither equalities nor auxiliary variables. If false, uses Clarabel's
            interior-point method.
        time_limit: Seconds after which HiGHS or Clarabel stops.

    Returns:
        The solver's output. A failure is reported in its status, and raises no error.
    """
    row_count, column_count = program.matrix.shape
    variable_count = len(program.lower_bounds)
    matrix, rhs = _build_constraints(program, norm)
    is_equality = np.zeros(len(rhs), bool)
    is_equality[:row_count] = program.is_equality
    objective = np.eye(1, matrix.shape[1], column_count)[0]
    if use_active_set and norm == "l2":
        status, primal, dual = _solve_by_nnls(matrix[:, :variable_count].toarray(), rhs)
    elif use_active_set:
        status, primal, dual = _solve_by_highs(objective, matrix, rhs, is_equality, time_limit)
    else:
        squared_count = variable_count if norm == "l2" and program.norm_coefficients is None else 0
        cone_size = variable_count + 1 if norm == "l2" and not squared_count else 0
        status, primal, dual = _solve_by_clarabel(
            objective, matrix, rhs, is_equality, squared_count, cone_size, time_limit
        )
    return SolverResult(
        status, primal[:variable_count], primal[variable_count:column_count], dual[:row_count]
    )


def _build_constraints(program: NormProgram, norm: str | None) -> tuple[csr_array, np.ndarray]:
    """Builds the epigraph form, over the columns [x, z, norm] and, in l1, abs(x)."""
    from scipy.sparse import coo_array

    original, variables = program.matrix.tocoo(), np.arange(len(program.lower_bounds))
    norm_column = original.shape[1]
    absolute_columns = norm_column + 1 + variables
    entries: list[tuple[np.ndarray, ...]] = [(original.row, original.col, original.data)]
    rhs_blocks = [program.rhs]

    def append_rows(rhs: np.ndarray, *terms: tuple[ArrayLike, float]) -> None:
        rows = sum(map(len, rhs_blocks)) + np.arange(len(rhs))
        entries.extend(np.broadcast_arrays(rows, columns, value) for columns, value in terms)
        rhs_blocks.append(rhs)

    coefficients = 1.0 * ~program.is_equality if norm is None else program.norm_coefficients
    if coefficients is not None:
        nonzero = np.flatnonzero(coefficients)
        entries.append(np.broadcast_arrays(nonzero, norm_column, -coefficients[nonzero]))
    for sign, bounds in ((1.0, program.upper_bounds), (-1.0, program.lower_bounds)):
        is_finite = np.isfinite(bounds)
        append_rows(sign * bounds[is_finite], (variables[is_finite], sign))
        if norm in ("l1", "linf"):
            bounding_columns = norm_column if norm == "linf" else absolute_columns
            append_rows(0.0 * variables, (variables, sign), (bounding_columns, -1.0))
    if norm == "l1":
        append_rows(np.zeros(1), (absolute_columns, 1.0), (norm_column, -1.0))
    append_rows(np.zeros(1), (norm_column, -1.0))
    if norm == "l2" and program.norm_coefficients is not None:
        # These rows and the previous one form the second-order cone.
        append_rows(0.0 * variables, (variables, -1.0))
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    rhs = np.concatenate(rhs_blocks)
    shape = (len(rhs), norm_column + 1 + len(variables) * (norm == "l1"))
    return coo_array((values, (rows, columns)), shape).tocsr(), rhs


def _solve_by_highs(
    objective: np.ndarray,
    matrix: csr_array,
    rhs: np.ndarray,
    is_equality: np.ndarray,
    time_limit: float,
) -> _RawResult:
    from scipy.optimize import linprog

    options = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    options["time_limit"] = time_limit
    constraints = (matrix[~is_equality], rhs[~is_equality], matrix[is_equality], rhs[is_equality])
    result = linprog(objective, *constraints, bounds=(None, None), options=options)
    dual = np.zeros(len(rhs))
    if result.status:
        return "infeasible" if result.status == 2 else "stopped", 0 * objective, dual
    dual[~is_equality], dual[is_equality] = -result.ineqlin.marginals, -result.eqlin.marginals
    return "solved", result.x, dual


def _solve_by_nnls(matrix: np.ndarray, rhs: np.ndarray) -> _RawResult:
    """Uses Lawson and Hanson's least-distance reduction, which needs no strictly feasible point."""
    from scipy.optimize import nnls

    # The reduction is accurate only if the rows and the solution have norms near 1.
    row_norms = np.linalg.norm(matrix, axis=1)
    row_norms[row_norms == 0] = 1
    scale = max((-rhs / row_norms).max(), 0) or 1
    system = -np.vstack([matrix.T, rhs / scale]) / row_norms
    unit_vector = np.eye(1, len(system), len(system) - 1)[0]
    origin = np.zeros(matrix.shape[1])
    try:
        dual = nnls(system, unit_vector, maxiter=30 * len(rhs))[0]
    except RuntimeError:
        return "stopped", origin, 0 * rhs
    residual = system @ dual - unit_vector
    if residual[-1] > -1e-14:
        return "infeasible", origin, dual / row_norms
    factor = scale / -residual[-1]
    return "solved", residual[:-1] * factor, dual / row_norms * factor


def _solve_by_clarabel(
    objective: np.ndarray,
    matrix: csr_array,
    rhs: np.ndarray,
    is_equality: np.ndarray,
    squared_count: int,
    cone_size: int,
    time_limit: float,
) -> _RawResult:
    """Adds half the squares of the first `squared_count` variables to the objective.

    The last `cone_size` rows form a second-order cone.
    """
    import clarabel
    from scipy.sparse import csc_array

    settings = clarabel.DefaultSettings()
    settings.verbose, settings.time_limit = False, time_limit
    settings.tol_gap_abs, settings.tol_gap_rel, settings.tol_feas = 1e-13, 1e-9, 1e-10
    order, equality_count = np.argsort(~is_equality, kind="stable"), int(is_equality.sum())
    cones = [
        clarabel.ZeroConeT(equality_count),
        clarabel.NonnegativeConeT(len(rhs) - equality_count - cone_size),
        *([clarabel.SecondOrderConeT(cone_size)] if cone_size else []),
    ]
    column_starts = np.minimum(np.arange(len(objective) + 1), squared_count)
    diagonal = (np.ones(squared_count), np.arange(squared_count), column_starts)
    hessian = csc_array(diagonal, (len(objective), len(objective)))
    problem = (hessian, objective, matrix[order].tocsc(), rhs[order], cones, settings)
    result = clarabel.DefaultSolver(*problem).solve()
    primal, dual, status = np.array(result.x), np.empty(len(rhs)), str(result.status)
    dual[order] = result.z
    if status == "Solved" or (status == "AlmostSolved" and result.r_dual < 1e-9):
        return "solved", primal, dual
    return "infeasible" if status == "PrimalInfeasible" else "stopped", primal, dual
