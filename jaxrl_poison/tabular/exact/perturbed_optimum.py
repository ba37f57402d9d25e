"""The optimum of one model under many perturbations, as a shift of its true solution.

The true action gaps serve as the costs, as in `shape_costs`. The unknown is then the shift of the
values, which is of the size of the perturbation whatever offsets or penalties the payoffs have.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.backup_operator import BackupOperator, build_backup_operator
from jaxrl_poison.tabular.exact.bounds import Check, compare_q_shifts
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.payoff_scale import compute_scale_from_gaps
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.exact.value_iteration import solve_by_iteration
from jaxrl_poison.tabular.mdp import MDP


class SolvedModel(NamedTuple):
    """A true model and its optimum, in costs.

    Attributes:
        operator: The transitions.
        available: Mask `[states, actions]` of the available pairs.
        gaps: Optimal action gaps `[states, actions]`; 0 for a tie and for an unavailable pair.
        values: Optimal values `[states]`.
        magnitudes: The sum `[states, actions]` of the absolute terms of each optimal Q-value.
    """

    operator: BackupOperator
    available: Bool[Array, "states actions"]
    gaps: Float[Array, "states actions"]
    values: Float[Array, " states"]
    magnitudes: Float[Array, "states actions"]


class PerturbedOptimum(NamedTuple):
    """The optimum of a perturbed model, in its costs or rewards.

    Attributes:
        q: Q-values `[states, actions]`. An unavailable pair has the cost inf or the reward -inf.
        values: Values `[states]`.
        policy: The first optimal action `[states]`; 0 in a terminal state.
        check: The check of Theorem 1.2.
    """

    q: Float[jax.Array, "states actions"]
    values: Float[jax.Array, " states"]
    policy: Int[jax.Array, " states"]
    check: Check


def solve_true_model(mdp: MDP) -> SolvedModel | None:
    """Solves a model on the host, and prepares it for `solve_perturbed_model`.

    Args:
        mdp: The true model.

    Returns:
        The solved model, or None if its horizon is too long for value iteration.
    """
    model = SparseModel(mdp)
    gaps, values, *_ = compute_action_gaps(model)
    scale = float(compute_scale_from_gaps(gaps, model.costs, model.available))
    policy = model.select_greedy_policy(gaps)
    operator = build_backup_operator(
        model.sparse_transitions, model.available, policy, model.horizon, scale
    )
    if operator is None:
        return None
    magnitudes = model.apply_backup(np.abs(model.costs), np.abs(values))
    return SolvedModel(operator, model.available, np.maximum(gaps, 0), values, magnitudes)


def solve_perturbed_model(
    mdp: MDP, solved: SolvedModel, change: Float[jax.Array, "states actions"]
) -> PerturbedOptimum:
    """Computes the optimum after a perturbation of the payoffs.

    Args:
        mdp: The true model.
        solved: The result of `solve_true_model(mdp)`.
        change: The perturbation `[states, actions]` of the expected payoffs.

    Returns:
        The optimum. It is NaN unless the Bellman residual certifies it.
    """
    cost_change = jnp.where(solved.available, mdp.sign * change, 0)
    shift = solve_by_iteration(solved.operator, cost_change + solved.gaps)
    q_shifts = cost_change + shift.next_values
    advantages = jnp.where(solved.available, solved.gaps + q_shifts, jnp.inf)
    is_optimal = advantages <= (advantages.min(-1) + 2 * shift.errors)[:, None]
    horizon = jnp.asarray(solved.operator.horizon)
    return PerturbedOptimum(
        q=mdp.sign * (advantages + solved.values[:, None]),
        values=mdp.sign * (shift.values + solved.values),
        policy=is_optimal.argmax(-1),
        check=compare_q_shifts(solved.available, change, q_shifts, solved.magnitudes, horizon),
    )


def evaluate_true_loss(
    mdp: MDP, solved: SolvedModel, policy: Int[jax.Array, " states"]
) -> tuple[Bool[jax.Array, ""], Float[jax.Array, ""]]:
    """Judges a policy on the true model.

    Args:
        mdp: The true model.
        solved: The result of `solve_true_model(mdp)`.
        policy: Action indices `[states]`; 0 in a terminal state.

    Returns:
        Whether the policy is suboptimal in any state, and its regret from the start distribution.
    """
    is_taken = policy[:, None] == jnp.arange(mdp.num_actions)[None]
    losses = solve_by_iteration(solved.operator, jnp.where(is_taken, solved.gaps, jnp.inf))
    regret = jnp.dot(mdp.start, losses.values)
    # A regret within the solver's error is 0, as when no start reaches a suboptimal action.
    is_zero = regret <= jnp.dot(mdp.start, losses.errors)
    return (is_taken & (solved.gaps > 0)).any(), jnp.where(is_zero, 0, regret)
