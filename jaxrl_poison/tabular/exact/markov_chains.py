"""Recurrence and the stationary distribution of the Markov chain that a policy induces.

After a termination the chain restarts from the start distribution.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.policy_evaluation import (
    AnyPolicy,
    make_policy_matrix,
    policy_transitions,
)
from jaxrl_poison.tabular.exact.precision import jit_float64
from jaxrl_poison.tabular.mdp import MDP

type _ArrayPair = tuple[jax.Array, jax.Array]
type _ArrayTriple = tuple[jax.Array, jax.Array, jax.Array]


class Recurrence(NamedTuple):
    """One recurrent class of a Markov chain.

    Attributes:
        recurrent: Mask `[states]` of a recurrent class that is reachable from the start.
        unconnected_states: Mask `[states]` of reachable states with no path to that class.
    """

    recurrent: Bool[Array, " states"]
    unconnected_states: Bool[Array, " states"]

    @property
    def unique(self) -> Bool[Array, ""] | np.bool:
        """Whether `recurrent` is the only recurrent class that is reachable from the start."""
        return ~self.unconnected_states.any()


def _compute_search_depths(
    sources: jax.Array, find_neighbours: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Returns breadth-first depths `[states]`: 1 in the mask `sources`, 0 where unreachable."""

    def expand_frontier(carry: _ArrayTriple) -> _ArrayTriple:
        depths, frontier, depth = carry
        depths = jnp.where(frontier, depth, depths)
        return depths, find_neighbours(frontier) & (depths == 0), depth + 1

    carry = (jnp.zeros(len(sources), int), sources, jnp.asarray(1))
    return jax.lax.while_loop(lambda carry: carry[1].any(), expand_frontier, carry)[0]


@jit_float64
def recurrence(mdp: MDP, policy: AnyPolicy) -> Recurrence:
    """Finds a recurrent class by graph search, which involves no numerical tolerance.

    Args:
        mdp: The model. A termination restarts the chain from `mdp.start`.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        The class, and whether it is unique.
    """
    is_possible = (make_policy_matrix(mdp, policy)[..., None] > 0) & (mdp.probability > 0)
    is_edge = is_possible & ~mdp.terminates
    can_terminate = (is_possible & mdp.terminates).any((1, 2))
    is_start = jnp.asarray(mdp.start > 0)

    def find_successors(mask: jax.Array) -> jax.Array:
        successors = jnp.zeros_like(mask).at[mdp.successor].max(is_edge & mask[:, None, None])
        return successors | (is_start & (mask & can_terminate).any())

    def find_predecessors(mask: jax.Array) -> jax.Array:
        predecessors = (is_edge & mask[mdp.successor]).any((1, 2))
        return predecessors | (can_terminate & (mask & is_start).any())

    def try_next_root(carry: _ArrayTriple) -> _ArrayTriple:
        # A root is recurrent if all of its descendants are also ancestors. Otherwise the next
        # candidate is the deepest descendant that is not.
        root = jnp.arange(mdp.num_states) == carry[0].argmax()
        depths = _compute_search_depths(root, find_successors)
        is_ancestor = _compute_search_depths(root, find_predecessors) > 0
        return jnp.where(is_ancestor, 0, depths), depths > 0, is_ancestor

    start_depths = _compute_search_depths(is_start, find_successors)
    _, recurrent, is_ancestor = jax.lax.while_loop(
        lambda carry: carry[0].any(), try_next_root, (start_depths, is_start, is_start)
    )
    return Recurrence(recurrent, (start_depths > 0) & ~is_ancestor)


@jit_float64
def stationary_distribution(mdp: MDP, policy: AnyPolicy) -> Float[jax.Array, " states"]:
    """Computes the long-run fraction of visits to each state, the chapter's D.

    Uses the elimination of Grassmann, Taksar and Heyman. It has no subtraction, so even the
    smallest probability has a small relative error, which `td_gain` relies on.

    Args:
        mdp: The model. A termination restarts the chain from `mdp.start`.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        Probabilities `[states]`; exactly 0 outside the class that `recurrence` finds.
    """
    recurrent = recurrence(mdp, policy).recurrent
    outcome_probability = make_policy_matrix(mdp, policy)[..., None] * mdp.probability
    termination_probability = (outcome_probability * mdp.terminates).sum((1, 2))
    chain = policy_transitions(mdp, policy) + termination_probability[:, None] * mdp.start[None]
    # Redirect the other states to a recurrent root, and give that root the index 0.
    states, root = jnp.arange(mdp.num_states), recurrent.argmax()
    chain = jnp.where(recurrent[:, None], chain, (states == root)[None])
    permutation = states.at[root].set(0).at[0].set(root)
    chain = chain[permutation][:, permutation]

    def get_column_and_row(chain: jax.Array, state: jax.Array) -> _ArrayPair:
        remains = states < state
        return jnp.where(remains, chain[:, state], 0), jnp.where(remains, chain[state], 0)

    def eliminate_state(carry: _ArrayTriple, state: jax.Array) -> tuple[_ArrayTriple, _ArrayPair]:
        chain, column, row = carry
        outflow = jnp.maximum(row.sum(), jnp.finfo(float).tiny)
        chain = chain + column[:, None] * (row / outflow)[None]
        return (chain, *get_column_and_row(chain, state - 1)), (column, outflow)

    def restore_state(distribution: jax.Array, inputs: _ArrayTriple) -> tuple[jax.Array, None]:
        state, column, outflow = inputs
        inflow = distribution @ column
        return jnp.where(states == state, inflow, distribution * outflow) / (inflow + outflow), None

    carry = (chain, *get_column_and_row(chain, states[-1]))
    _, flows = jax.lax.scan(eliminate_state, carry, states[1:], reverse=True)
    distribution, _ = jax.lax.scan(restore_state, (states == 0).astype(float), (states[1:], *flows))
    return distribution[permutation]


def weighted_norm(
    weights: Float[Array, " states"], vector: Float[Array, " states"]
) -> Float[jax.Array, ""]:
    """Computes sqrt(sum(weights * vector**2)), the chapter's D-norm.

    Args:
        weights: Non-negative weights `[states]`, usually the stationary distribution.
        vector: Array `[states]`. Entries of weight 0 are ignored, even if they are not finite.

    Returns:
        The norm, a scalar.
    """
    return jnp.sqrt((weights * jnp.where(weights > 0, vector, 0) ** 2).sum())
