"""The TD(lambda) limit of one model under many perturbations.

The limit is linear in the payoffs, so everything except one linear map is computed once, on the
host. As in `td_fixed_point`, vectors are scaled by the square root of the stationary distribution.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.backup_operator import BackupOperator, build_backup_operator
from jaxrl_poison.tabular.exact.bounds import TDChecks, TDReference, compare_td_shifts
from jaxrl_poison.tabular.exact.host_solver import LinearSolver
from jaxrl_poison.tabular.exact.policy_chain import (
    PolicyChain,
    build_restart_chain,
    make_policy_weights,
)
from jaxrl_poison.tabular.exact.precision import call_in_float64
from jaxrl_poison.tabular.exact.td_fixed_point import (
    TDLimit,
    compute_chapter_factor,
    compute_whitening,
)
from jaxrl_poison.tabular.exact.value_iteration import solve_by_iteration
from jaxrl_poison.tabular.mdp import MDP

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class FeatureMap(NamedTuple):
    """The linear map from a perturbation to the shift of a limit with features.

    Attributes:
        to_weights: Maps the change of the recurrent states' payoffs to that of the weights.
        features: The features `[states, features]`.
    """

    to_weights: Float[Array, "features recurrent"]
    features: Float[Array, "states features"]


class SolvedChain(NamedTuple):
    """The true limit of TD(lambda), and how it depends on the payoffs.

    Attributes:
        limit: The limit without a perturbation.
        reference: The constants of the bounds.
        policy_weights: Action probabilities `[states, actions]`.
        recurrent_states: Indices of the recurrent states.
        shift_map: The transitions among those states for a value table, or else a matrix.
    """

    limit: TDLimit
    reference: TDReference
    policy_weights: Float[Array, "states actions"]
    recurrent_states: Int[Array, " recurrent"]
    shift_map: BackupOperator | FeatureMap


def solve_true_chain(
    mdp: MDP,
    chain: PolicyChain,
    features: Float[Array, "states features"] | None,
    trace_decay: float,
) -> SolvedChain | None:
    """Computes the true limit on the host, and prepares it for `solve_perturbed_chain`.

    Args:
        mdp: The true model.
        chain: The evaluated policy and its chain.
        features: Features `[states, features]`, or None for one value a state.
        trace_decay: The parameter lambda, in [0, 1].

    Returns:
        The solved chain, or None if the features are dependent, or the horizon of a value table is
        too long for value iteration.
    """
    weights, states = make_policy_weights(mdp, chain.policy), np.flatnonzero(chain.distribution)
    rows = build_restart_chain(mdp, weights)[states]
    discounted, can_terminate = mdp.discount * rows[:, states], rows[:, [-1]].nnz > 0
    payoffs = (weights * mdp.mean_payoff).sum(-1)[states]
    solve = LinearSolver().make_solve_function(discounted)
    true_values, horizon = solve(payoffs, False), float(solve(np.ones(len(states)), False).max())
    if not horizon > 0:  # At discount 1, rounding has made the system singular.
        return None
    sqrt_d = np.sqrt(chain.distribution[states])
    scaled = discounted.multiply(sqrt_d[:, None]).multiply(1 / sqrt_d).tocsr()
    values, errors = np.zeros((2, mdp.num_states))
    shift_map: BackupOperator | FeatureMap | None

    if features is None:
        scale, policy = float(np.median(np.abs(payoffs))) or 1.0, np.zeros(len(states), int)
        shift_map = build_backup_operator(discounted, policy[:, None] == 0, policy, horizon, scale)
        if shift_map is None:
            return None
        values[states], parameters, error_bound, cancellation = true_values, values, 0.0, 1.0
        gain = _compute_inverse_norm(scaled) if can_terminate else 1 / (1 - float(mdp.discount))
    else:
        whitening, is_independent = call_in_float64(compute_whitening, features, chain.distribution)
        if not is_independent:
            return None
        basis = sqrt_d[:, None] * (features[states] @ whitening)
        operator = _compute_limit_operator(scaled, basis, trace_decay)
        shift_map = FeatureMap(whitening @ operator * sqrt_d, features)
        parameters = shift_map.to_weights @ payoffs
        values, scaled_values = features @ parameters, sqrt_d * true_values
        errors[states], gain = values[states] - true_values, float(np.linalg.norm(operator, 2))
        if can_terminate:
            factor = np.linalg.norm(operator - operator @ scaled, 2)
        else:
            factor = compute_chapter_factor(mdp.discount, trace_decay)
        error_bound = factor * np.linalg.norm(basis @ (basis.T @ scaled_values) - scaled_values)
        terms = (np.abs(features[states]) @ np.abs(whitening)).max(-1)
        cancellation = max(1.0, float(np.linalg.norm(sqrt_d * terms)))

    reference = TDReference(
        distribution=chain.distribution,
        errors=errors,
        error_bound=error_bound,
        gain=gain,
        horizon=horizon,
        max_value=np.abs(true_values).max(),
        cancellation=cancellation,
        well_posed=np.True_,
    )
    limit = TDLimit(parameters, values, chain.classes.recurrent, np.True_)
    return SolvedChain(limit, reference, weights, states, shift_map)


def _compute_limit_operator(
    scaled: csr_array, basis: Float[np.ndarray, "recurrent features"], trace_decay: float
) -> Float[np.ndarray, "features recurrent"]:
    """Computes the map from scaled payoffs to the limit's coordinates in an orthonormal `basis`."""
    solve = LinearSolver().make_solve_function(trace_decay * scaled)
    traces = np.array([solve(column, True) for column in basis.T])
    return np.linalg.solve(traces @ (basis - scaled @ basis), traces)


def _compute_inverse_norm(scaled: csr_array) -> float:
    """Computes the spectral norm of the inverse of I - `scaled`, by the Lanczos method."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    solve, ones = LinearSolver().make_solve_function(scaled), np.ones(scaled.shape[0])
    if len(ones) == 1:
        return float(solve(ones, False)[0])
    gram = LinearOperator(scaled.shape, lambda x: solve(solve(x, False), True), dtype=float)
    # The inverse is non-negative, so its top singular vector is not orthogonal to `ones`.
    return float(np.sqrt(eigsh(gram, 1, v0=ones, return_eigenvectors=False, rng=0)[0]))


def solve_perturbed_chain(
    solved: SolvedChain, change: Float[jax.Array, "states actions"]
) -> tuple[TDLimit, TDChecks]:
    """Computes the limit after a perturbation of the payoffs, and checks its bounds.

    Args:
        solved: The result of `solve_true_chain`.
        change: The perturbation `[states, actions]` of the expected payoffs; 0 where unavailable.

    Returns:
        The limit, which is NaN unless its residual certifies it, and the checks.
    """
    limit, shift_map, states = solved.limit, solved.shift_map, solved.recurrent_states
    state_change = (solved.policy_weights * change).sum(-1)
    if isinstance(shift_map, FeatureMap):
        weight_shifts = jnp.matmul(shift_map.to_weights, state_change[states])
        shifts = jnp.matmul(shift_map.features, weight_shifts)
    else:
        solution = solve_by_iteration(shift_map, state_change[states, None])
        weight_shifts = shifts = jnp.zeros_like(state_change).at[states].set(solution.values)
    limit = limit._replace(weights=limit.weights + weight_shifts, values=limit.values + shifts)
    return limit, compare_td_shifts(solved.reference, change, state_change, shifts)
