"""Solves the policy evaluation systems of one model with SciPy.

No method here swaps rows, which would mix the rounding error of a large value into states that
never reach it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.exact.array_types import StateArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Transitions = Float[np.ndarray, "states states"] | csr_array
type SolveFunction = Callable[[StateArray, bool], StateArray]
"""Maps a right-hand side, and whether the system is transposed, to the solution."""

_MAX_REFINEMENTS = 3
_FIRST_KRYLOV_ITERATIONS = 5
_MAX_KRYLOV_ITERATIONS = 1000
_MAX_DIRECT_STATES = 1000
"""Up to this size, a factorisation is tried before iteration."""
_MAX_LU_OPERATIONS = 1e11
_MAX_ALWAYS_FACTORISED_STATES = 10_000


class LinearSolver:
    """A solver that adapts its choice of method to the fill-in of the model's LU factors.

    The factors of a rapidly mixing chain are dense, but Krylov methods converge quickly on it.
    """

    def __init__(self) -> None:
        self._max_krylov_iterations = _FIRST_KRYLOV_ITERATIONS

    def solve_system(
        self, transitions: Transitions, rhs: StateArray, transpose: bool = False
    ) -> StateArray:
        """Solves (I - transitions) x = rhs.

        Args:
            transitions: Discounted transition matrix `[states, states]`, dense or sparse.
            rhs: The right-hand side `[states]`.
            transpose: Whether to solve the transposed system.

        Returns:
            The solution x `[states]`. It is not finite if the system is singular.

        Raises:
            InputError: If the system is too large to factorise, and iteration does not converge.
        """
        if not rhs.any():
            return np.zeros(len(rhs))
        return self.make_solve_function(transitions)(rhs, transpose)

    def make_solve_function(self, transitions: Transitions) -> SolveFunction:
        """Prepares `solve_system` for many right-hand sides, with at most one factorisation.

        Args:
            transitions: Discounted transition matrix `[states, states]`, dense or sparse.

        Returns:
            A function of `rhs` and `transpose`.
        """
        from scipy.linalg.lapack import dgetrf, dgetrs
        from scipy.sparse import eye_array, linalg

        state_count = transitions.shape[0]
        if isinstance(transitions, np.ndarray):
            lu, pivots, _ = dgetrf((np.eye(state_count) - transitions).T, overwrite_a=True)
            return lambda rhs, transpose: dgetrs(lu, pivots, rhs, trans=int(not transpose))[0]
        matrix, factors = eye_array(state_count, format="csr") - transitions, None

        def solve(rhs: StateArray, transpose: bool) -> StateArray:
            nonlocal factors
            if factors is None:
                solution = self._solve_unfactorised(matrix.T if transpose else matrix, rhs)
                if solution is not None:
                    return solution
                try:
                    factors = linalg.splu(matrix.tocsc(), diag_pivot_thresh=0)
                except RuntimeError:  # At discount 1, rounding can make the matrix singular.
                    return np.full(state_count, np.nan)
                self._max_krylov_iterations = 40 if factors.nnz > 200 * state_count else 0
            return factors.solve(rhs, trans="T" if transpose else "N")

        return solve

    def _solve_unfactorised(self, matrix: csr_array, rhs: StateArray) -> StateArray | None:
        """Solves by a Krylov method. Returns None if an LU factorisation should be used."""
        is_first = self._max_krylov_iterations == _FIRST_KRYLOV_ITERATIONS
        if not self._max_krylov_iterations or (is_first and len(rhs) <= _MAX_DIRECT_STATES):
            return None
        solution = _solve_by_krylov(matrix, rhs, self._max_krylov_iterations)
        if solution is not None or _is_factorisable(matrix):
            return solution
        if self._max_krylov_iterations == _MAX_KRYLOV_ITERATIONS:
            raise InputError(
                f"a policy's linear system on {len(rhs):,} states is too dense to factorise, and "
                "iteration does not converge; use a smaller model or a smaller discount"
            )
        self._max_krylov_iterations = _MAX_KRYLOV_ITERATIONS
        return self._solve_unfactorised(matrix, rhs)


def _is_factorisable(matrix: csr_array) -> bool:
    """Estimates from the envelope of a banded ordering whether LU takes at most about a minute."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    if (state_count := matrix.shape[0]) <= _MAX_ALWAYS_FACTORISED_STATES:
        return True
    graph = (abs(matrix) + abs(matrix.T)).tocsr()
    # A state with many neighbours, such as a reset state, is eliminated last and adds little fill.
    is_sparse = np.diff(graph.indptr) < 10 * state_count**0.5
    graph = graph[is_sparse][:, is_sparse]
    position = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, columns = (position[index] for index in graph.nonzero())
    widths = np.zeros(len(position))
    np.maximum.at(widths, rows, (rows - columns).astype(float))
    return bool(((widths + (~is_sparse).sum()) ** 2).sum() <= _MAX_LU_OPERATIONS)


def _solve_by_krylov(matrix: csr_array, rhs: StateArray, max_iterations: int) -> StateArray | None:
    """Refines until each row's relative residual is small. Returns None on non-convergence."""
    solution, residual = np.zeros(len(rhs)), rhs
    for _ in range(_MAX_REFINEMENTS):
        if not (scale := np.abs(residual).max()):
            break
        if (correction := _run_krylov(matrix, residual / scale, max_iterations)) is None:
            return None
        solution += scale * correction
        residual = rhs - matrix @ solution
        residual[np.abs(residual) <= 1e-13 * (abs(matrix) @ np.abs(solution))] = 0
    return solution


def _run_krylov(matrix: csr_array, rhs: StateArray, max_iterations: int) -> StateArray | None:
    """Tries BiCGSTAB, whose steps are cheap, and then GCROT, which does not break down."""
    from scipy.sparse.linalg import bicgstab, gcrotmk

    for method, options in (
        (bicgstab, {"maxiter": 15 * max_iterations}),
        (gcrotmk, {"maxiter": max_iterations, "m": 20, "k": 10}),
    ):
        with np.errstate(all="ignore"):
            solution = method(matrix, rhs, rtol=2e-14, **options)[0]
            if abs(matrix @ solution - rhs).max() <= 1e-13 * abs(solution).max() < np.inf:
                return solution
    return None
