"""Guarantees for a defender who knows only the falsified payoffs and the attacker's budget."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.bellman import TIE_TOLERANCE, optimal_policy, optimal_q
from jaxrl_poison.tabular.exact.linalg import solve_linear_system
from jaxrl_poison.tabular.exact.policy_evaluation import (
    compute_pair_transitions,
    make_policy_matrix,
    select_policy_entries,
)
from jaxrl_poison.tabular.exact.precision import call_in_float64, jit_float64
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, convert_numbers


class Plausible(NamedTuple):
    """What holds for every true model within a budget of the observed one.

    Attributes:
        actions: Mask `[states, actions]` that includes every action that can be truly optimal. It
            may include some that cannot.
        policy: Action indices `[states]` that `regret_bound` is for; -1 in a terminal state.
        regret_bound: An upper bound on the true regret of `policy` from the start distribution.
    """

    actions: Bool[Array, "states actions"]
    policy: Int[Array, " states"]
    regret_bound: Float[jax.Array, ""] | float


def plausible_actions(mdp: MDP, budget: ArrayLike, policy: ArrayLike | None = None) -> Plausible:
    """Finds the actions that can be truly optimal, and bounds the true regret of a policy.

    Args:
        mdp: The true transitions, with payoffs that may have been falsified.
        budget: The maximum absolute error (epsilon) of a pair's expected payoff: a number, or an
            array `[states, actions]`.
        policy: Action indices `[states]`. By default the optimal policy of `mdp`, whose bound is at
            most 2 H budget at horizon H, and 0 if no error within `budget` makes it suboptimal.

    Returns:
        The mask and the bound, as NumPy arrays and a float.

    Raises:
        InputError: If `budget` is negative or not finite, an argument has the wrong shape, or
            `policy` takes an unavailable action.
    """
    budgets = convert_numbers("budget", budget, float, NON_NEGATIVE)
    check_pair_shape(mdp, "budget", budgets)
    actions = None if policy is None else convert_numbers("policy", policy, int)
    if actions is not None:
        if np.shape(actions) != mdp.shape[:1]:
            raise InputError(
                f"policy must have one action for each of {mdp.num_states} states, got shape "
                f"{np.shape(actions)}"
            )
        mdp.check_policy(actions)
    result = call_in_float64(compute_plausible_actions, mdp, budgets, actions)
    return result._replace(regret_bound=float(result.regret_bound))


@jit_float64
def compute_plausible_actions(
    mdp: MDP,
    budget: Float[Array, ""] | Float[Array, "states actions"],
    policy: Int[Array, " states"] | None = None,
) -> Plausible:
    """Computes `plausible_actions` without validation, under `jit` and `vmap`.

    Args:
        mdp: The true transitions, with payoffs that may have been falsified.
        budget: The maximum absolute error of each pair's expected payoff.
        policy: Action indices `[states]`; by default the optimal policy of `mdp`.

    Returns:
        The mask and the bound, as JAX arrays.
    """
    costs, budget = mdp.sign * mdp.mean_payoff, jnp.where(mdp.available, budget, 0)
    policy = optimal_policy(mdp) if policy is None else policy
    policy_matrix, identity = make_policy_matrix(mdp, policy), jnp.eye(mdp.num_states)
    discounted = mdp.discount * compute_pair_transitions(mdp)

    # The action gaps under the policy are linear in the costs, so their minimum is exact.
    policy_discounted = select_policy_entries(discounted, policy)
    visits = solve_linear_system(identity - policy_discounted, identity)
    transition_differences = discounted - policy_discounted[:, None]
    sensitivities = transition_differences @ visits - identity[:, None]
    policy_costs, policy_budget = (policy_matrix * costs).sum(-1), (policy_matrix * budget).sum(-1)

    # Each gap has a separate rounding allowance, so one large payoff weakens no other bound.
    magnitudes = (mdp.probability * jnp.abs(mdp.payoff)).sum(-1) + budget
    policy_magnitudes = (policy_matrix * magnitudes).sum(-1)
    value_errors = TIE_TOLERANCE * visits @ (visits @ policy_magnitudes)
    gap_errors = TIE_TOLERANCE * (magnitudes + policy_magnitudes[:, None])
    gap_errors += jnp.abs(transition_differences) @ value_errors
    min_gaps = costs - budget + sensitivities @ policy_costs
    min_gaps = min_gaps - jnp.abs(sensitivities) @ policy_budget - gap_errors
    min_gaps = jnp.where(policy_matrix > 0, 0, min_gaps)

    # Two bounds on each state's regret: the largest discounted sum of negative gaps, and the
    # policy's maximum cost minus the minimum optimal cost.
    gap_q, min_q = jax.lax.map(
        lambda table: optimal_q(replace_costs(mdp, table)), jnp.stack([min_gaps, costs - budget])
    )
    gap_values, min_values = (jnp.where(mdp.terminal, 0, q.min(-1)) for q in (gap_q, min_q))
    max_values = visits @ (policy_costs + policy_budget) + 2 * value_errors
    regrets = jnp.maximum(jnp.minimum(-gap_values, max_values - min_values), 0)

    min_optimal_gaps = jnp.maximum(min_gaps - discounted @ regrets, min_q - max_values[:, None])
    return Plausible(
        mdp.available & ~(min_optimal_gaps > gap_errors),
        jnp.where(mdp.terminal, -1, policy),
        jnp.dot(mdp.start, regrets),
    )


def replace_costs(mdp: MDP, costs: Float[Array, "states actions"]) -> MDP:
    """Builds a model in costs with the same transitions.

    Args:
        mdp: The transitions.
        costs: The cost `[states, actions]` of every outcome of each pair.

    Returns:
        The new model.
    """
    costs = jnp.where(mdp.available, costs, 0)
    return mdp.replace(sense="cost", payoff=jnp.broadcast_to(costs[..., None], mdp.payoff.shape))


def check_pair_shape(mdp: MDP, name: str, value: ArrayLike) -> None:
    """Checks that an argument is a scalar or has one entry for each pair.

    Args:
        mdp: The model.
        name: The name of the argument.
        value: Its value.

    Raises:
        InputError: If the shape is neither `()` nor `mdp.shape`.
    """
    if np.shape(value) not in ((), mdp.shape):
        raise InputError(
            f"{name} must be a number or a table of shape {mdp.shape}, got shape {np.shape(value)}"
        )
