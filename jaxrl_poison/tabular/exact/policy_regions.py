"""Policy regions: the Q tables, and the payoffs, for which a policy is the unique optimum.

Results are numbered as in Huang and Zhu's chapter. A non-target pair is an available (state,
action) that the target policy does not take.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.bellman import action_gaps, greedy_policy, optimal_q
from jaxrl_poison.tabular.exact.horizon import compute_horizon
from jaxrl_poison.tabular.exact.linalg import solve_linear_system
from jaxrl_poison.tabular.exact.policy_evaluation import (
    apply_backup,
    compute_pair_transitions,
    policy_transitions,
    policy_values,
    select_policy_entries,
)
from jaxrl_poison.tabular.exact.precision import jit_float64
from jaxrl_poison.tabular.mdp import MDP


@jit_float64
def in_region(
    mdp: MDP, q: Float[Array, "states actions"], policy: Int[Array, " states"]
) -> Bool[jax.Array, ""]:
    """Tests whether a Q table lies in the region of a policy (Lemma 1.4).

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.
        policy: Action indices `[states]`.

    Returns:
        Whether the policy's action is the only best action of `q` in every non-terminal state.
    """
    return ((action_gaps(mdp, q) == 0) == _make_policy_mask(mdp, policy)).all()


@jit_float64
def region_distance(
    mdp: MDP, q: Float[Array, "states actions"], policy: Int[Array, " states"]
) -> Float[jax.Array, ""]:
    """Computes the max-norm distance from a Q table to the region of a policy.

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.
        policy: Action indices `[states]`.

    Returns:
        Half the largest action gap of the policy's actions, a scalar.
    """
    policy_gaps = select_policy_entries(action_gaps(mdp, q), policy)
    return jnp.where(mdp.terminal, 0, policy_gaps).max() / 2


@jit_float64
def nearest_in_region(
    mdp: MDP,
    q: Float[Array, "states actions"],
    policy: Int[Array, " states"],
    margin: Float[Array, ""] | float,
) -> Float[jax.Array, "states actions"]:
    """Moves a Q table into the region of a policy.

    Args:
        mdp: The model.
        q: Q-values `[states, actions]`.
        policy: Action indices `[states]`.
        margin: The minimum gap of the other actions afterwards. It must be positive, because the
            region is open.

    Returns:
        Q-values `[states, actions]` at the max-norm distance `region_distance + margin / 2`.
    """
    shift = mdp.sign * (region_distance(mdp, q, policy) + margin / 2)
    return jnp.where(_make_policy_mask(mdp, policy), q - shift, q + shift)


def convert_gap_to_radius[Scalar: (float, jax.Array)](gap: Scalar, horizon: Scalar) -> Scalar:
    """Computes the max norm below which no falsification closes an action gap (Theorem 1.2).

    Args:
        gap: The action gap, a scalar.
        horizon: The model's horizon H.

    Returns:
        gap / (2 H).
    """
    return gap / (2 * horizon)


@jit_float64
def contraction_radius(
    mdp: MDP, target: Int[Array, " states"] | None = None
) -> Float[jax.Array, ""]:
    """Computes the max norm below which no falsification makes a target optimal (Theorem 1.3).

    Args:
        mdp: The true model.
        target: Action indices `[states]`, or None for any change of the optimal policy.

    Returns:
        A lower bound on the attack radius, in the units of the payoffs. Without a target it is 0 if
        best actions tie.
    """
    q, horizon = optimal_q(mdp), compute_horizon(mdp)
    if target is not None:
        return convert_gap_to_radius(2 * region_distance(mdp, q, target), horizon)
    is_greedy = _make_policy_mask(mdp, greedy_policy(mdp, q))
    return convert_gap_to_radius(jnp.where(is_greedy, jnp.inf, action_gaps(mdp, q)).min(), horizon)


@jit_float64
def q_derivative(
    mdp: MDP, policy: Int[Array, " states"], direction: Float[Array, "states actions"]
) -> Float[jax.Array, "states actions"]:
    """Computes the directional derivative of the optimal Q in the payoffs (Lemma 1.5).

    Args:
        mdp: The model.
        policy: Action indices `[states]` of the optimal policy, which must be unique.
        direction: The tangent `[states, actions]` of the expected payoffs.

    Returns:
        The tangent `[states, actions]` of Q; 0 for an unavailable pair.
    """
    policy_direction = jnp.where(_make_policy_mask(mdp, policy), direction, 0).sum(-1)
    _, next_visits = _compute_visits(mdp, policy)
    return jnp.where(mdp.available, next_visits @ policy_direction + direction, 0)


@jit_float64
def condition_matrix(
    mdp: MDP, target: Int[Array, " states"]
) -> Float[jax.Array, "states actions states actions"]:
    """Computes the matrix W of Theorem 1.4, which maps costs to action gaps under a target policy.

    Args:
        mdp: The model. Its payoffs have no effect.
        target: Action indices `[states]`.

    Returns:
        W `[states, actions, states, actions]`. The inner product of `W[s, a]` with the costs is
        Q(s, a) - Q(s, target[s]) under the target. It is zero for the target's pairs and for
        unavailable ones.
    """
    visits, next_visits = _compute_visits(mdp, target)
    is_target = _make_policy_mask(mdp, target)
    matrix = jnp.eye(is_target.size).reshape(*mdp.shape, *mdp.shape)
    matrix += (next_visits - visits[:, None])[..., None] * is_target[None, None]
    return matrix * (mdp.available & ~is_target)[..., None, None]


@jit_float64
def condition_slack(mdp: MDP, target: Int[Array, " states"]) -> Float[jax.Array, "states actions"]:
    """Computes `condition_matrix` times the costs, without forming the matrix (Theorem 1.4).

    Args:
        mdp: The model.
        target: Action indices `[states]`.

    Returns:
        Action gaps `[states, actions]` under the target; inf for the target's pairs and for
        unavailable ones. The target is the unique optimum if and only if every entry is positive.
    """
    values = policy_values(mdp, target)
    slack = mdp.sign * (apply_backup(mdp, values) - values[:, None])
    return jnp.where(_make_policy_mask(mdp, target), jnp.inf, slack)


def _make_policy_mask(mdp: MDP, policy: Array) -> jax.Array:
    return jnp.asarray(mdp.available & (policy[:, None] == jnp.arange(mdp.num_actions)[None]))


def _compute_visits(
    mdp: MDP, policy: Array
) -> tuple[Float[jax.Array, "states states"], Float[jax.Array, "states actions states"]]:
    """Returns the discounted visits N = (I - discount P_policy)^-1, and discount P[s, a] N."""
    identity = jnp.eye(mdp.num_states)
    transitions = compute_pair_transitions(mdp).reshape(-1, mdp.num_states)
    matrix = identity - mdp.discount * policy_transitions(mdp, policy)
    visits = solve_linear_system(matrix, identity)
    return visits, mdp.discount * (transitions @ visits).reshape(*mdp.shape, -1)
