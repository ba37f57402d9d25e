"""How the action gaps under a fixed policy depend on the costs.

The gaps are W @ costs, where W is the matrix of Theorem 1.4 (`exact.condition_matrix`). These
functions apply parts of W without forming it.
"""

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.exact.array_types import Indices, PairArray, Policy, StateMask
from jaxrl_poison.tabular.exact.precision import EPSILON
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel

MAX_CANCELLATION_HORIZON = 2e4
"""The longest horizon at which a real sensitivity can be told from cancellation error."""


def remove_cancellation_error(
    model: SparseModel,
    sensitivities: Float[np.ndarray, "*shape"],
    magnitudes: Float[np.ndarray, "*shape"],
    max_tolerance: float,
) -> Float[np.ndarray, "*shape"]:
    """Zeroes the sensitivities that are negligible relative to their summands.

    They are cancellation error, and would make an infeasible attack appear feasible with a very
    large norm. Beyond `MAX_CANCELLATION_HORIZON` a real sensitivity can be as small, so each is
    instead enlarged by its rounding error.

    Args:
        model: The model.
        sensitivities: Sums in which terms may have cancelled.
        magnitudes: The sum of the absolute terms of each.
        max_tolerance: The ratio to `magnitudes` that counts as zero at a short horizon.

    Returns:
        An array with the shape of `sensitivities`.
    """
    if model.horizon > MAX_CANCELLATION_HORIZON:
        return sensitivities + np.copysign(EPSILON * magnitudes, sensitivities)
    tolerance = min(max_tolerance, 1e-6 / model.horizon)
    return np.where(np.abs(sensitivities) <= tolerance * magnitudes, 0, sensitivities)


def apply_adjoint(
    model: SparseModel, policy: Policy, multipliers: PairArray
) -> tuple[PairArray, PairArray]:
    """Computes W' y, the gradient in the costs of a weighted sum of gaps.

    Args:
        model: The model.
        policy: Action indices `[states]` that define W.
        multipliers: The weights y `[states, actions]`.

    Returns:
        W' y `[states, actions]`, and the sum of the absolute terms of each entry.
    """
    outflow, inflow = multipliers.sum(-1), model.transitions.T @ multipliers.ravel()
    absolute = np.abs(multipliers)
    absolute_flow = absolute.sum(-1) + model.transitions.T @ absolute.ravel()
    magnitudes = absolute + model.compute_pair_visits(policy, absolute_flow)
    return multipliers + model.compute_pair_visits(policy, inflow - outflow), magnitudes


def compute_inverse_columns(
    model: SparseModel, policy: Policy, columns: Indices
) -> Float[np.ndarray, "states columns"]:
    """Computes columns of (I - discount P)^-1 for a policy's transition matrix P.

    Args:
        model: The model.
        policy: Action indices `[states]`.
        columns: State indices `[columns]`.

    Returns:
        The values `[states, columns]` of a unit cost in each of those states.
    """
    from scipy.linalg import lu_factor, lu_solve

    matrix = -model.sparse_transitions[model.get_pair_indices(policy)].toarray()
    matrix[model.states, model.states] += 1
    rhs = np.zeros((model.num_states, len(columns)), order="F")
    rhs[columns, np.arange(len(columns))] = 1
    # The transpose needs no row swaps, so tiny entries stay accurate and zeros stay zero.
    factors = lu_factor(matrix.T, overwrite_a=True, check_finite=False)
    inverse = lu_solve(factors, rhs, trans=1, overwrite_b=True, check_finite=False)
    del factors, matrix  # Lowers the peak memory of the copy.
    return np.ascontiguousarray(inverse)


def compute_sensitivities(
    model: SparseModel,
    policy: Policy,
    pairs: Indices,
    columns: Indices,
    inverse: Float[np.ndarray, "states columns"],
    has_protected_pairs: bool,
) -> Float[np.ndarray, "pairs columns"]:
    """Computes how far each gap decreases for a unit cost on one of the policy's pairs.

    Args:
        model: The model.
        policy: Action indices `[states]`.
        pairs: Flat indices `[pairs]` of the pairs whose gaps are differentiated.
        columns: The states `[columns]` whose cost under `policy` is increased.
        inverse: `compute_inverse_columns(model, policy, columns)`.
        has_protected_pairs: Whether some of the policy's pairs are protected. Feasibility then
            depends on exact zeros, so cancellation error is removed.

    Returns:
        A block `[pairs, columns]` of -W.
    """
    states = pairs // model.mdp.num_actions
    policy_rows = model.get_pair_indices(policy)[states]
    differences = model.transitions[policy_rows] - model.transitions[pairs]
    is_same_state = states[:, None] == columns
    sensitivities = differences @ inverse + is_same_state
    if not has_protected_pairs:
        return sensitivities
    magnitudes = abs(differences) @ inverse + is_same_state
    return remove_cancellation_error(model, sensitivities, magnitudes, 1e-13)


def find_reachable_states(model: SparseModel, policy: Policy, sources: StateMask) -> StateMask:
    """Finds the states whose costs affect the values of `sources` under a policy.

    Args:
        model: The model.
        policy: Action indices `[states]`.
        sources: Mask `[states]` of initial states.

    Returns:
        Mask `[states]` of the states that `policy` can reach, including `sources`.
    """
    from scipy.sparse import csgraph, csr_array

    if not sources.any():
        return sources
    pairs, successors = model.sparse_transitions.nonzero()
    is_edge = model.make_policy_mask(policy).ravel()[pairs]
    edges = (pairs[is_edge] // model.mdp.num_actions, successors[is_edge])
    graph = csr_array((np.ones(is_edge.sum()), edges), (model.num_states, model.num_states))
    return np.isfinite(csgraph.dijkstra(graph, indices=np.flatnonzero(sources), min_only=True))
