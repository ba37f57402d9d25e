"""Optimal Q-values by policy iteration, and the action gaps and regret that follow from them.

In a Q table that is passed as an argument, the entry of an unavailable pair is ignored.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.policy_evaluation import (
    AnyPolicy,
    apply_backup,
    gather_next_values,
    make_policy_matrix,
    policy_q,
    policy_values,
    select_policy_entries,
    solve_policy_values,
)
from jaxrl_poison.tabular.exact.precision import EPSILON, jit_float64
from jaxrl_poison.tabular.mdp import MDP

TIE_TOLERANCE = 16 * EPSILON
"""Two Q-values tie if they differ by less than this fraction of the terms that they sum."""


@jit_float64
def best_values(mdp: MDP, q: Float[Array, "states actions"]) -> Float[jax.Array, " states"]:
    """Computes the value of the best available action in each state.

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.

    Returns:
        The minimum cost or maximum reward `[states]`; 0 in a terminal state.
    """
    return jnp.where(mdp.terminal, 0, mdp.sign * _mask_costs(mdp, q).min(-1))


@jit_float64
def action_gaps(mdp: MDP, q: Float[Array, "states actions"]) -> Float[jax.Array, "states actions"]:
    """Computes how much worse each action is than the best one in its state.

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.

    Returns:
        Non-negative gaps `[states, actions]`; inf for an unavailable pair. A gap within 16 machine
        epsilons of the terms that its two Q-values sum is a tie, and is exactly 0.
    """
    gaps, magnitudes = _compute_raw_gaps(mdp, q)
    return jnp.where((gaps <= TIE_TOLERANCE * magnitudes) & (gaps < jnp.inf), 0, gaps)


@jit_float64
def greedy_policy(mdp: MDP, q: Float[Array, "states actions"]) -> Int[jax.Array, " states"]:
    """Selects the best action in each state, breaking ties towards the lowest index.

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.

    Returns:
        Action indices `[states]`; 0 in a terminal state.
    """
    return action_gaps(mdp, q).argmin(-1)


@jit_float64
def optimal_q(mdp: MDP) -> Float[jax.Array, "states actions"]:
    """Computes the optimal Q-values by policy iteration.

    For a falsified model this is the limit of Q-learning (Huang and Zhu, Lemma 1.3). Derivatives
    are implicit, and valid wherever the optimal policy is unique.

    Args:
        mdp: The model.

    Returns:
        Q-values `[states, actions]`. An unavailable pair has the cost inf or the reward -inf.
    """
    return _solve_optimal_q(mdp)


@jit_float64
def optimal_policy(mdp: MDP) -> Int[jax.Array, " states"]:
    """Computes an optimal policy, breaking ties towards the lowest index.

    Args:
        mdp: The model.

    Returns:
        Action indices `[states]`; 0 in a terminal state.
    """
    return greedy_policy(mdp, optimal_q(mdp))


@jit_float64
def regret(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, ""]:
    """Computes how much worse than optimal a policy is, from the start distribution.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        A non-negative scalar in the units of the payoffs; exactly 0 for an optimal policy.
    """
    gaps = jnp.where(mdp.available, action_gaps(mdp, optimal_q(mdp)), 0)
    # Summing gaps avoids the rounding error of subtracting two values.
    gap_mdp = mdp.replace(payoff=jnp.broadcast_to(gaps[..., None], mdp.payoff.shape))
    return jnp.maximum(mdp.start @ policy_values(gap_mdp, policy), 0)


@jit_float64
def is_worse(mdp: MDP, policy: AnyPolicy) -> Bool[jax.Array, ""]:
    """Tests whether a policy is suboptimal.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Whether the policy can take an action with a positive gap, in any state.
    """
    return ((make_policy_matrix(mdp, policy) > 0) & (action_gaps(mdp, optimal_q(mdp)) > 0)).any()


def compute_q_magnitudes(
    mdp: MDP, values: Float[Array, " states"]
) -> Float[jax.Array, "states actions"]:
    """Sums the absolute terms of each Q-value, to which its rounding error is proportional.

    Args:
        mdp: The model.
        values: State values `[states]`.

    Returns:
        Magnitudes `[states, actions]`.
    """
    discounted = mdp.discount * mdp.continuation_probability
    next_magnitudes = discounted * gather_next_values(mdp, jnp.abs(values))
    return (mdp.probability * jnp.abs(mdp.payoff) + next_magnitudes).sum(-1)


def _mask_costs(mdp: MDP, q: Array) -> jax.Array:
    """Converts `q` to costs, with inf for each unavailable pair."""
    return jnp.where(mdp.available, mdp.sign * q, jnp.inf)


def _compute_raw_gaps(mdp: MDP, q: Array) -> tuple[jax.Array, jax.Array]:
    """Returns unrounded gaps `[states, actions]`, and the magnitude of the two Q-values in each."""
    values, costs = best_values(mdp, q), _mask_costs(mdp, q)
    gaps = costs - mdp.sign * values[:, None]
    magnitudes = compute_q_magnitudes(mdp, values)
    return gaps, magnitudes + jnp.where(gaps == 0, magnitudes, 0).max(-1, keepdims=True)


def _compute_residuals(mdp: MDP, policy: Array, values: jax.Array) -> jax.Array:
    """Computes Bellman residuals `[states]` from value differences, in which an offset cancels."""
    successor, probability, payoff, terminates = (
        select_policy_entries(table, policy)
        for table in (mdp.successor, mdp.probability, mdp.payoff, mdp.terminates)
    )
    differences = jnp.where(terminates, 0, values[successor]) - values[:, None]
    td_errors = payoff - (1 - mdp.discount) * values[:, None] + mdp.discount * differences
    return (probability * td_errors).sum(-1)


class _IterationState(NamedTuple):
    """The loop state of policy iteration.

    Attributes:
        q: The Q-values of `policy`.
        policy: The last policy that was evaluated.
        values: Its values.
        min_costs: The lowest value of each state so far, in costs.
        tolerance: The smallest relative gap that counts as an improvement.
        is_refining: Whether the next iteration refines `values` instead of changing `policy`.
        is_active: Whether another iteration is needed.
    """

    q: Float[jax.Array, "states actions"]
    policy: Int[jax.Array, " states"]
    values: Float[jax.Array, " states"]
    min_costs: Float[jax.Array, " states"]
    tolerance: Float[jax.Array, ""] | float
    is_refining: Bool[jax.Array, ""] | bool
    is_active: Bool[jax.Array, ""] | bool


def _run_policy_iteration(mdp: MDP) -> _IterationState:
    # A backup costs far less than a solve, and saves solves where values propagate slowly.
    backup_count = 1 + mdp.num_states // 10
    solve_error = TIE_TOLERANCE / jnp.maximum(1 - mdp.discount, EPSILON)

    def improve_policy(q: jax.Array) -> jax.Array:
        q = jax.lax.fori_loop(
            0, backup_count, lambda _, q: apply_backup(mdp, best_values(mdp, q)), q
        )
        return (mdp.sign * q).argmin(-1)

    def run_iteration(state: _IterationState) -> _IterationState:
        policy = jnp.where(state.is_refining, state.policy, improve_policy(state.q))
        values = jnp.where(state.is_refining, state.values, 0)
        values += solve_policy_values(mdp, policy, _compute_residuals(mdp, policy, values))
        q = apply_backup(mdp, values)
        gaps, magnitudes = _compute_raw_gaps(mdp, q)
        is_suboptimal = select_policy_entries(gaps > state.tolerance * magnitudes, policy)
        can_improve = (is_suboptimal & ~mdp.terminal).any()
        # A solve amplifies rounding by up to the horizon, so near ties get one refinement step.
        has_near_tie = ((gaps <= solve_error * magnitudes).sum(-1) > 1).any()
        is_refining = has_near_tie & ~can_improve & ~state.is_refining
        # Rounding can make tied actions alternate indefinitely, so an iteration that lowers no
        # value increases the tolerance.
        costs = mdp.sign * values
        has_progressed = (costs + state.tolerance * jnp.abs(costs) < state.min_costs).any()
        tolerance = jnp.where(has_progressed | state.is_refining, 1, 4) * state.tolerance
        min_costs = jnp.minimum(state.min_costs, costs)
        return _IterationState(
            q, policy, values, min_costs, tolerance, is_refining, can_improve | is_refining
        )

    zeros = jnp.zeros(mdp.num_states)
    initial_state = _IterationState(
        q=apply_backup(mdp, zeros),
        policy=zeros.astype(int),
        values=zeros,
        min_costs=zeros + jnp.inf,
        tolerance=4 * EPSILON,
        is_refining=False,
        is_active=True,
    )
    return jax.lax.while_loop(lambda state: state.is_active, run_iteration, initial_state)


@jax.custom_jvp
def _solve_optimal_q(mdp: MDP) -> jax.Array:
    return _run_policy_iteration(mdp).q


@_solve_optimal_q.defjvp
def _compute_optimal_q_jvp(
    primals: tuple[MDP], tangents: tuple[MDP]
) -> tuple[jax.Array, jax.Array]:
    """Differentiates the Q-values of the optimal policy, which is locally constant."""
    policy = _run_policy_iteration(jax.lax.stop_gradient(primals[0])).policy
    return jax.jvp(lambda mdp: policy_q(mdp, policy), primals, tangents)
