"""The fixed point of TD(lambda), and its worst-case sensitivity to a perturbation of the payoffs.

Vectors are scaled by the square root of the stationary distribution D. In those coordinates the
D-norm is Euclidean, and the systems are well conditioned even for rare states and skewed features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.linalg import compute_thin_svd, solve_linear_system
from jaxrl_poison.tabular.exact.markov_chains import recurrence, stationary_distribution
from jaxrl_poison.tabular.exact.policy_evaluation import (
    AnyPolicy,
    compute_policy_payoff,
    make_policy_matrix,
    policy_transitions,
    policy_values,
)
from jaxrl_poison.tabular.exact.precision import jit_float64
from jaxrl_poison.tabular.mdp import MDP

DEPENDENCE_TOLERANCE = 1e-10
"""Unit-length features are dependent if their smallest singular value is below this."""


class TDLimit(NamedTuple):
    """The fixed point of TD(lambda).

    Attributes:
        weights: Weights `[features]` in the caller's basis. Without features, equal to `values`.
        values: Values `[states]`. Without features, 0 in each state that is not `learned`.
        learned: Mask `[states]` of the recurrent states, which the policy visits infinitely often.
        well_posed: Whether there is one recurrent class, on which the features are independent.
    """

    weights: Float[Array, " features"]
    values: Float[Array, " states"]
    learned: Bool[Array, " states"]
    well_posed: Bool[Array, ""] | np.bool


class TDGain(NamedTuple):
    """The worst-case perturbation of TD(lambda).

    Attributes:
        gain: The largest D-norm shift of the limit for a perturbation of D-norm 1.
        direction: A perturbation `[states]` of D-norm 1 that attains `gain`, with the sign that
            makes the policy appear worse. It is a constant under differentiation.
    """

    gain: Float[jax.Array, ""]
    direction: Float[jax.Array, " states"]


@jit_float64
def td_limit(
    mdp: MDP,
    policy: AnyPolicy,
    features: Float[Array, "states features"] | None = None,
    trace_decay: Float[Array, ""] | float = 0.0,
) -> TDLimit:
    """Computes the limit of TD(lambda), the root of A r + b = 0 (Huang and Zhu, Lemma 1.1).

    Args:
        mdp: The model that the learner observes.
        policy: The evaluated policy: action indices `[states]`, or probabilities
            `[states, actions]`.
        features: Features `[states, features]`, or None for one value a state.
        trace_decay: The parameter lambda, in [0, 1].

    Returns:
        The limit. It is finite even if it is not `well_posed`.
    """
    classes = recurrence(mdp, policy)
    if features is None:
        values = jnp.where(classes.recurrent, policy_values(mdp, policy), 0)
        return TDLimit(values, values, classes.recurrent, classes.unique)
    distribution = stationary_distribution(mdp, policy)
    basis, is_independent = compute_whitening(features, distribution)
    operator = _compute_limit_operator(mdp, policy, distribution, features @ basis, trace_decay)
    scaled_payoff = _compute_safe_sqrt(distribution) * compute_policy_payoff(mdp, policy)
    weights = basis @ (operator @ scaled_payoff)
    values = jnp.matmul(features, weights)
    return TDLimit(weights, values, classes.recurrent, classes.unique & is_independent)


@jit_float64
def td_gain(
    mdp: MDP,
    policy: AnyPolicy,
    features: Float[Array, "states features"] | None = None,
    trace_decay: Float[Array, ""] | float = 0.0,
    attackable: Bool[Array, " states"] | None = None,
) -> TDGain:
    """Computes the operator norm of the map from a perturbation to the shift of `td_limit`.

    Theorem 1.1 bounds this gain by 1 / (1 - discount). It can exceed the horizon H.

    Args:
        mdp: The model. Its payoffs have no effect.
        policy: The evaluated policy: action indices `[states]`, or probabilities
            `[states, actions]`.
        features: Features `[states, features]`, or None for one value a state.
        trace_decay: The parameter lambda, in [0, 1].
        attackable: Mask `[states]` of the states whose payoff can be perturbed; by default all.

    Returns:
        The gain in the D-norm, and a perturbation that attains it.
    """
    distribution = stationary_distribution(mdp, policy)
    whitened = None if features is None else features @ compute_whitening(features, distribution)[0]
    mask = distribution > 0 if attackable is None else (distribution > 0) & attackable
    operator = _compute_limit_operator(mdp, policy, distribution, whitened, trace_decay)
    operator *= mask[None]
    right_vector = _compute_top_singular_vector(operator)
    gain = jnp.linalg.norm(right_vector)
    # Below a probability of 1e-24, the division would amplify rounding error beyond any real entry.
    is_resolved = (distribution > 1e-24) & (gain > 0)
    direction = jnp.where(is_resolved, right_vector / jnp.sqrt(distribution), 0)
    direction *= jnp.where(distribution @ direction < 0, -1, 1) * mdp.sign
    return TDGain(gain, jax.lax.stop_gradient(direction / jnp.where(gain > 0, gain, 1)))


def compute_td_constants(
    mdp: MDP,
    policy: AnyPolicy,
    features: Float[Array, "states features"] | None,
    trace_decay: Float[Array, ""] | float,
) -> tuple[Float[jax.Array, ""], Float[jax.Array, ""]]:
    """Computes the two constants of Theorem 1.1 in a form that also holds at discount 1.

    Args:
        mdp: The model. Its payoffs have no effect.
        policy: The evaluated policy.
        features: Features `[states, features]`, or None for one value a state.
        trace_decay: The parameter lambda, in [0, 1].

    Returns:
        The gain of `td_gain`, and a bound on the ratio of the clean limit's error to the projection
        error. If the chain terminates, that is the norm of the oblique projection from the true
        values to the limit, and otherwise `compute_chapter_factor`.
    """
    distribution = stationary_distribution(mdp, policy)
    is_taken = (distribution[:, None] > 0) & (make_policy_matrix(mdp, policy) > 0)
    can_terminate = (is_taken[..., None] & (mdp.probability > 0) & mdp.terminates).any()
    continuing_discount = jnp.where(can_terminate, 0, mdp.discount)
    if features is None:
        gain = jax.lax.cond(
            can_terminate,
            lambda: td_gain(mdp, policy).gain,
            lambda: 1 / (1 - continuing_discount),
        )
        return gain, jnp.ones(())
    whitened = features @ compute_whitening(features, distribution)[0]
    operator = _compute_limit_operator(mdp, policy, distribution, whitened, trace_decay)
    oblique = operator - mdp.discount * operator @ _scale_transitions(mdp, policy, distribution)
    gain, exact_factor = (
        jnp.linalg.norm(_compute_top_singular_vector(matrix)) for matrix in (operator, oblique)
    )
    chapter_factor = compute_chapter_factor(continuing_discount, trace_decay)
    return gain, jnp.where(can_terminate, exact_factor, chapter_factor)


def compute_chapter_factor[Scalar: (float, Array)](
    discount: Scalar, trace_decay: Scalar | float
) -> Scalar:
    """Computes the factor on the projection error in equation (1.11).

    Args:
        discount: Discount factor, below 1.
        trace_decay: The parameter lambda, in [0, 1].

    Returns:
        A number that is at least 1.
    """
    decay = discount * trace_decay
    return (1 - decay) / ((1 - discount) * (1 + discount - 2 * decay)) ** 0.5


@jit_float64
def projection(
    features: Float[Array, "states features"] | None,
    distribution: Float[Array, " states"],
    values: Float[Array, " states"],
) -> Float[jax.Array, " states"]:
    """Projects values onto the span of the features, orthogonally in the D-norm.

    Args:
        features: Features `[states, features]`, or None for one value a state.
        distribution: The weights D `[states]` of the norm.
        values: The values `[states]` to project.

    Returns:
        The projection `[states]`. Without features, it is 0 where `distribution` is 0.
    """
    if features is None:
        return jnp.where(distribution > 0, values, 0)
    whitened = features @ compute_whitening(features, distribution)[0]
    return whitened @ (whitened.T @ (distribution * values))


@jit_float64
def compute_whitening(
    features: Float[Array, "states features"], distribution: Float[Array, " states"]
) -> tuple[Float[jax.Array, "features features"], Bool[jax.Array, ""]]:
    """Computes a matrix B such that `features @ B` is orthonormal in the D-norm.

    Args:
        features: Features `[states, features]`.
        distribution: The weights D `[states]` of the norm.

    Returns:
        B, with a zero column for each dependent direction, and whether the features are
        independent.
    """
    scaled = _compute_safe_sqrt(distribution)[:, None] * features
    constant = jax.lax.stop_gradient(scaled)
    lengths = jnp.linalg.norm(constant, axis=0)
    lengths = jnp.where(lengths > 0, lengths, 1)
    _, singular_values, rotation = compute_thin_svd(constant / lengths[None])
    is_nonzero = singular_values > DEPENDENCE_TOLERANCE
    basis = rotation.T * jnp.where(is_nonzero, 1 / singular_values, 0)[None] / lengths[:, None]
    # An SVD has no derivative at equal singular values. This term is zero, and its derivative
    # keeps the basis orthonormal to first order, which is all that the callers depend on.
    gram = (scaled @ basis).T @ (scaled @ basis)
    basis -= basis @ (gram - jax.lax.stop_gradient(gram)) / 2
    return basis, is_nonzero.sum() == features.shape[1]


def _compute_safe_sqrt(distribution: Array) -> jax.Array:
    """Computes the square root, with a finite derivative in states that are never visited."""
    return jnp.where(distribution > 0, jnp.sqrt(jnp.where(distribution > 0, distribution, 1)), 0)


def _compute_top_singular_vector(operator: jax.Array) -> jax.Array:
    """Computes the first right singular vector times its singular value."""
    left_vectors = compute_thin_svd(jax.lax.stop_gradient(operator))[0]
    # Deriving the right singular vector from the left one keeps it zero in a column of zeros.
    return operator.T @ left_vectors[:, 0]


def _scale_transitions(mdp: MDP, policy: AnyPolicy, distribution: Array) -> jax.Array:
    sqrt_d = _compute_safe_sqrt(distribution)
    divisor = jnp.where(sqrt_d > 0, sqrt_d, jnp.inf)
    return sqrt_d[:, None] * policy_transitions(mdp, policy) / divisor[None]


def _compute_limit_operator(
    mdp: MDP,
    policy: AnyPolicy,
    distribution: Float[Array, " states"],
    whitened: Float[Array, "states features"] | None,
    trace_decay: Float[Array, ""] | float,
) -> Float[jax.Array, "features states"]:
    """Computes the linear map from scaled payoffs to the orthonormal coordinates of the limit."""
    sqrt_d, identity = _compute_safe_sqrt(distribution), jnp.eye(mdp.num_states)
    chain = _scale_transitions(mdp, policy, distribution)
    if whitened is None:
        return solve_linear_system(identity - mdp.discount * chain, identity)
    basis = sqrt_d[:, None] * whitened
    traces = solve_linear_system((identity - mdp.discount * trace_decay * chain).T, basis).T
    matrix = traces @ (basis - mdp.discount * chain @ basis)
    # Dependent directions are zero in `basis`. A unit diagonal entry keeps their solution finite.
    return solve_linear_system(matrix + jnp.diag(~basis.any(0)), traces)
