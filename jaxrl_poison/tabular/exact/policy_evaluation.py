"""Exact evaluation of a fixed policy.

A policy is an array of action indices `[states]`, or of probabilities `[states, actions]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, Shaped

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.linalg import solve_linear_system
from jaxrl_poison.tabular.exact.precision import check_dense_size, jit_float64
from jaxrl_poison.tabular.mdp import MDP

type AnyPolicy = Int[Array, " states"] | Float[Array, "states actions"]

_MAX_ONE_HOT_STATES = 64
_MAX_ONE_HOT_OUTCOMES = 16
_MAX_ALWAYS_DENSE_STATES = 200


@jit_float64
def make_policy_matrix(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, "states actions"]:
    """Converts a policy to probabilities over the available actions.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or weights `[states, actions]`.

    Returns:
        Probabilities `[states, actions]`. A row sums to 1, or to 0 in a terminal state.
    """
    if policy.ndim == 1:
        policy = policy[:, None] == jnp.arange(mdp.num_actions)[None]
    weights = jnp.where(mdp.available, policy, 0.0)
    return weights / jnp.where(mdp.terminal, 1, weights.sum(-1))[:, None]


def scatter_to_states(
    successor: Int[Array, "rows outcomes"], weights: Float[Array, "rows outcomes"], num_states: int
) -> Float[jax.Array, "rows states"]:
    """Sums the weights of outcomes by their next state.

    Args:
        successor: The next state of each outcome.
        weights: The weight of each outcome.
        num_states: The number of columns of the result.

    Returns:
        A dense matrix `[rows, states]`.

    Raises:
        InputError: If `num_states` exceeds 10,000.
    """
    check_dense_size(num_states)
    row_count, outcome_count = successor.shape
    if num_states <= _MAX_ONE_HOT_STATES and outcome_count <= _MAX_ONE_HOT_OUTCOMES:
        # A comparison vectorises, while a scatter writes one entry at a time.
        one_hot = successor[:, :, None] == jnp.arange(num_states, dtype=successor.dtype)[None, None]
        terms = (jnp.where(one_hot[:, k], weights[:, k, None], 0) for k in range(outcome_count))
        return jnp.asarray(sum(terms))
    rows = jnp.arange(row_count)[:, None]
    return jnp.zeros((row_count, num_states)).at[rows, successor].add(weights)


def compute_pair_transitions(mdp: MDP) -> Float[jax.Array, "states actions states"]:
    """Computes the dense, undiscounted transition probabilities of every pair.

    Args:
        mdp: The model.

    Returns:
        Probabilities `[states, actions, states]`, without the outcomes that terminate.
    """
    flat_shape = (mdp.num_states * mdp.num_actions, -1)
    successor = mdp.successor.reshape(flat_shape)
    probability = mdp.continuation_probability.reshape(flat_shape)
    return scatter_to_states(successor, probability, mdp.num_states).reshape(*mdp.shape, -1)


def select_policy_entries(
    table: Shaped[Array, "states actions *rest"], policy: Int[Array, " states"]
) -> Shaped[jax.Array, " states *rest"]:
    """Indexes each state's row of a table by the action of a deterministic policy.

    Args:
        table: Array `[states, actions, ...]`.
        policy: Action indices `[states]`.

    Returns:
        Array `[states, ...]`.
    """
    return jnp.asarray(table)[jnp.arange(len(table)), policy.astype(int)]


def gather_next_values(
    mdp: MDP, values: Float[Array, " states"]
) -> Float[jax.Array, "states actions outcomes"]:
    """Looks up the value of each outcome's next state.

    Args:
        mdp: The model.
        values: State values `[states]`.

    Returns:
        Array `[states, actions, outcomes]`. Outcomes that terminate are not masked.
    """
    indexed = jnp.asarray(values).at[mdp.successor]
    return indexed.get(mode="promise_in_bounds", wrap_negative_indices=False)


@jit_float64
def policy_transitions(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, "states states"]:
    """Computes the transition matrix P of a policy.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Probabilities `[states, states]`. A row sums to 1 minus its termination probability.
    """
    if policy.ndim == 1:
        return scatter_to_states(
            select_policy_entries(mdp.successor, policy),
            select_policy_entries(mdp.continuation_probability, policy),
            mdp.num_states,
        )
    weights = make_policy_matrix(mdp, policy)[..., None] * mdp.continuation_probability
    shape = (mdp.num_states, -1)
    return scatter_to_states(mdp.successor.reshape(shape), weights.reshape(shape), mdp.num_states)


@jit_float64
def compute_policy_payoff(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, " states"]:
    """Computes the expected one-step payoff of a policy.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Payoffs `[states]`.
    """
    return (make_policy_matrix(mdp, policy) * mdp.mean_payoff).sum(-1)


def solve_policy_values(
    mdp: MDP, policy: AnyPolicy, payoff: Float[jax.Array, " states"]
) -> Float[jax.Array, " states"]:
    """Solves V = payoff + discount P V for a policy's transition matrix P.

    A large model with a deterministic policy uses the Neumann series if that is cheaper than a
    dense factorisation.

    Args:
        mdp: The transitions and the discount.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.
        payoff: One-step payoffs `[states]`.

    Returns:
        Values `[states]`.
    """

    def solve_dense() -> jax.Array:
        matrix = jnp.eye(mdp.num_states) - mdp.discount * policy_transitions(mdp, policy)
        return solve_linear_system(matrix, payoff)

    if policy.ndim > 1 or mdp.num_states <= _MAX_ALWAYS_DENSE_STATES:
        return solve_dense()
    successor = select_policy_entries(mdp.successor, policy)
    discounted = mdp.discount * select_policy_entries(mdp.continuation_probability, policy)
    # After `term_count` terms the remainder of the series is below rounding error.
    decay_rate = jnp.maximum(-jnp.log(jax.lax.stop_gradient(mdp.discount)), 1e-16)
    term_count = (1 - jnp.log(2.0**-56) / decay_rate).astype(int) + 1
    max_term_count = mdp.num_states**2 // (50 * discounted.shape[1])

    def sum_series(matvec: Callable[[jax.Array], jax.Array], rhs: jax.Array) -> jax.Array:
        # Under vmap both branches of the cond run, so this loop is bounded even where it is unused.
        iteration_count = jnp.minimum(term_count, max_term_count)
        return jax.lax.fori_loop(0, iteration_count, lambda _, x: x + (rhs - matvec(x)), rhs)

    def solve_sparse() -> jax.Array:
        return jax.lax.custom_linear_solve(
            lambda x: x - (discounted * x[successor]).sum(-1), payoff, sum_series, sum_series
        )

    return jax.lax.cond(term_count < max_term_count, solve_sparse, solve_dense)


@jit_float64
def policy_values(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, " states"]:
    """Computes the expected discounted return of a policy from each state.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Values `[states]`; 0 in a terminal state.
    """
    return solve_policy_values(mdp, policy, compute_policy_payoff(mdp, policy))


@jit_float64
def apply_backup(mdp: MDP, values: Float[Array, " states"]) -> Float[jax.Array, "states actions"]:
    """Computes Q(s, a) = E[payoff + discount V(next state)].

    Args:
        mdp: The model.
        values: State values V `[states]`.

    Returns:
        Q-values `[states, actions]`. An unavailable pair has the cost inf or the reward -inf.
    """
    next_values = (mdp.continuation_probability * gather_next_values(mdp, values)).sum(-1)
    q = mdp.mean_payoff + mdp.discount * next_values
    return jnp.where(mdp.available, q, mdp.sign * jnp.inf)


@jit_float64
def policy_q(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, "states actions"]:
    """Computes the value of taking each action and then following a policy.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Q-values `[states, actions]`. An unavailable pair has the cost inf or the reward -inf.
    """
    return apply_backup(mdp, policy_values(mdp, policy))
