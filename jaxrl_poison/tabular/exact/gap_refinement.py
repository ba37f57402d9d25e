"""Action gaps to full precision, and which of them the rounding of the input leaves undecided."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy, StateArray
from jaxrl_poison.tabular.exact.compensated import shape_costs
from jaxrl_poison.tabular.exact.precision import EPSILON
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel

INPUT_ROUNDING = 16 * EPSILON
"""The relative error that a payoff, a probability or the discount is assumed to carry."""
_NEGLIGIBLE_RATIO = 1e-6
_MAX_TIE_HORIZON = 1e4
_REFINED_DIGITS = 24
_SOLVER_NOISE = 1e-22
_MAX_REFINEMENTS = 12


class RefinedGaps(NamedTuple):
    """The solution of a model whose float64 numbers are taken as exact, in costs.

    Attributes:
        gaps: Q minus the state's value, `[states, actions]`; 0 for an unavailable pair.
        values: Values `[states]`.
        policy: Action indices `[states]` that the values belong to.
    """

    gaps: PairArray
    values: StateArray
    policy: Policy


class ActionGaps(NamedTuple):
    """Action gaps in costs, classified as tied, undecided or strict.

    Attributes:
        gaps: Q minus the state's value, `[states, actions]`; exactly 0 for a tie and for an
            unavailable pair.
        values: Values `[states]`.
        resolution: How far rounding of the input can move each gap, `[states, actions]`.
        undecided: Mask `[states, actions]` of gaps within their resolution that are too large to
            neglect. Each may be a tie, or have either sign.
    """

    gaps: PairArray
    values: StateArray
    resolution: PairArray
    undecided: PairMask


def refine_gaps(
    model: SparseModel,
    costs: Float[np.ndarray, "states actions *outcomes"],
    policy: Policy | None = None,
) -> RefinedGaps:
    """Solves a model by iterative refinement, so that gaps stay accurate beside large values.

    Args:
        model: The transitions.
        costs: Costs `[states, actions]` or `[states, actions, outcomes]`.
        policy: Action indices `[states]` to evaluate; by default an optimal policy.

    Returns:
        The gaps, values and policy.
    """
    costs = np.atleast_3d(costs)
    gaps, values = (np.asarray(model.mdp.probability) * costs).sum(-1), np.zeros(model.num_states)
    digits_per_step = max(-math.log10(16 * EPSILON * model.horizon), 1)
    for _ in range(min(math.ceil(_REFINED_DIGITS / digits_per_step), _MAX_REFINEMENTS)):
        if policy is None:
            _, correction, last_policy = model.solve_optimum(gaps)
        else:
            correction, last_policy = model.evaluate_policy(gaps, policy), policy
        gaps, values = shape_costs(model.mdp, costs, correction), values + correction
        costs = gaps[..., None]
    return RefinedGaps(gaps, values, last_policy)


def compute_action_gaps(model: SparseModel, policy: Policy | None = None) -> ActionGaps:
    """Computes the true model's action gaps, and separates ties from undecided comparisons.

    A gap that rounding of the input explains is a tie if it is also negligible: a million times
    below every strict gap and nonzero payoff. Otherwise it is undecided.

    Args:
        model: The model.
        policy: Action indices `[states]` to evaluate; by default an optimal policy.

    Returns:
        The classified gaps. Those of a policy that is not optimal may be negative.
    """
    mdp = model.mdp
    probability, costs = np.asarray(mdp.probability), mdp.sign * np.asarray(mdp.payoff)
    gaps, values, policy = refine_gaps(model, costs, policy)
    is_off_policy = model.available & ~model.make_policy_mask(policy)

    pairs, next_values, magnitudes = (
        np.nonzero(model.available),
        np.zeros(costs.shape),
        np.zeros(mdp.shape),
    )
    next_values[pairs] = np.where(
        mdp.terminates[pairs], 0, mdp.discount * values[mdp.successor[pairs]]
    )
    probability, costs = probability[pairs], costs[pairs]
    td_errors = costs + next_values[pairs] - values[pairs[0], None]
    magnitudes[pairs] = (probability * (np.abs(costs) + np.abs(td_errors))).sum(-1)
    # The discount is one number, so its effects on two similar Q-values cancel.
    discount_effect = refine_gaps(model, next_values, policy).gaps
    rounding = INPUT_ROUNDING * (model.bound_gap_shift(policy, magnitudes) + abs(discount_effect))
    solver_error = model.propagate_errors(policy, np.abs(gaps))
    gaps = gaps - gaps[model.states, policy][:, None]
    resolution = (rounding + 2 * solver_error) * is_off_policy

    strict = is_off_policy & (np.abs(gaps) > resolution)
    # Rounding does not explain a tie if it accumulates only over a very long horizon, or if there
    # is no strict gap to compare it with.
    tie_rounding = rounding * (
        _MAX_TIE_HORIZON / model.horizon if strict.any() else _NEGLIGIBLE_RATIO
    )
    absolute_costs = np.zeros(mdp.shape)
    absolute_costs[pairs] = (probability * np.abs(costs)).sum(-1)
    absolute_values = model.evaluate_policy(absolute_costs, policy)
    solver_noise = _SOLVER_NOISE * model.apply_backup(magnitudes, absolute_values)
    reference_magnitudes = np.abs(np.append(gaps[strict], costs[(probability > 0) & (costs != 0)]))
    max_tie_gap = np.minimum(
        _NEGLIGIBLE_RATIO * reference_magnitudes.min(initial=np.inf),
        np.maximum(tie_rounding, solver_noise),
    )
    undecided = is_off_policy & ~strict & (np.abs(gaps) + solver_error > max_tie_gap)
    return ActionGaps(np.where(strict | undecided, gaps, 0), values, resolution, undecided)
