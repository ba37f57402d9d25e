"""The error bounds of Huang and Zhu's chapter, checked on the exact limits of the learners."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.bellman import best_values, compute_q_magnitudes, optimal_q
from jaxrl_poison.tabular.exact.horizon import compute_horizon
from jaxrl_poison.tabular.exact.markov_chains import stationary_distribution, weighted_norm
from jaxrl_poison.tabular.exact.policy_evaluation import (
    AnyPolicy,
    compute_policy_payoff,
    policy_values,
    solve_policy_values,
)
from jaxrl_poison.tabular.exact.precision import jit_float64
from jaxrl_poison.tabular.exact.td_fixed_point import (
    compute_td_constants,
    compute_whitening,
    projection,
    td_limit,
)
from jaxrl_poison.tabular.mdp import MDP

type Perturbation = Float[Array, "states actions"] | Float[Array, "states actions states"]


class Check(NamedTuple):
    """A measured quantity and its theoretical upper bound, in the units of the payoffs.

    Attributes:
        measured: The left side of the inequality.
        bound: The right side.
        assumptions_hold: Whether the inputs satisfy the assumptions of the result.
        allowance: The rounding error that `measured` may carry.
    """

    measured: Float[jax.Array, ""]
    bound: Float[jax.Array, ""]
    assumptions_hold: Bool[jax.Array, ""]
    allowance: Float[jax.Array, ""]

    @property
    def holds(self) -> Bool[jax.Array, ""]:
        """Whether `measured <= bound + allowance`. False if any of them is NaN or infinite."""
        limit = self.bound + self.allowance
        return (self.measured <= limit) & (limit < jnp.inf)


class TDChecks(NamedTuple):
    """The bounds on TD(lambda), in the D-norm.

    The shift is the distance between the falsified and clean limits. The error is the distance
    between the falsified limit and the true values.

    Attributes:
        lemma_1_2: Error <= shift + the bound on the clean limit's error; equation (1.9).
        theorem_1_1_shift: Shift <= the perturbation's D-norm times `td_gain`, which is at
            most the chapter's 1 / (1 - discount).
        theorem_1_1_error: Error <= that bound + the bound on the clean limit's error; (1.11).
    """

    lemma_1_2: Check
    theorem_1_1_shift: Check
    theorem_1_1_error: Check


class TDReference(NamedTuple):
    """The quantities in the bounds on TD(lambda) that do not depend on the perturbation.

    Attributes:
        distribution: The stationary distribution D `[states]`.
        errors: The clean limit minus the true values, `[states]`.
        error_bound: The bound on the D-norm of `errors`.
        gain: The largest D-norm shift of the limit for a perturbation of D-norm 1.
        horizon: The policy's longest expected discounted episode from a recurrent state.
        max_value: The largest magnitude of a recurrent state's true value.
        cancellation: The factor by which nearly dependent features amplify rounding error.
        well_posed: Whether the limit is unique.
    """

    distribution: Float[Array, " states"]
    errors: Float[Array, " states"]
    error_bound: Float[ArrayLike, ""]
    gain: Float[ArrayLike, ""]
    horizon: Float[ArrayLike, ""]
    max_value: Float[ArrayLike, ""]
    cancellation: Float[ArrayLike, ""]
    well_posed: Bool[ArrayLike, ""]


@jit_float64
def check_q_bound(mdp: MDP, delta: Perturbation) -> Check:
    """Checks that the optimal Q moves by at most max |delta| times the horizon (Theorem 1.2).

    Args:
        mdp: The true model.
        delta: The perturbation of the payoffs, `[states, actions]` or `[states, actions, states]`.

    Returns:
        The check for the pair whose shift exceeds its rounding allowance by the largest amount.
    """
    return check_q_shift(mdp, delta, optimal_q(mdp.falsified(delta)))


@jit_float64
def check_q_shift(
    mdp: MDP, delta: Perturbation, falsified_q: Float[Array, "states actions"]
) -> Check:
    """Computes `check_q_bound` from a falsified model that is already solved.

    Args:
        mdp: The true model.
        delta: The perturbation of the payoffs.
        falsified_q: The optimal Q-values of `mdp.falsified(delta)`.

    Returns:
        The check for the pair whose shift exceeds its rounding allowance by the largest amount.
    """
    clean_q, change = optimal_q(mdp), _make_perturbation_mdp(mdp, delta).mean_payoff
    magnitudes = compute_q_magnitudes(mdp, best_values(mdp, clean_q))
    shifts = falsified_q - clean_q
    return compare_q_shifts(mdp.available, change, shifts, magnitudes, compute_horizon(mdp))


def compare_q_shifts(
    available: Bool[Array, "states actions"],
    change: Float[Array, "states actions"],
    shifts: Float[Array, "states actions"],
    magnitudes: Float[Array, "states actions"],
    horizon: Float[jax.Array, ""],
) -> Check:
    """Computes `check_q_bound` from the shifts of the optimal Q-values.

    Args:
        available: Mask of the available pairs.
        change: The perturbation of the expected payoffs.
        shifts: The falsified minus the true optimal Q-values.
        magnitudes: The sum of the absolute terms of each true Q-value.
        horizon: The model's horizon H.

    Returns:
        The check for the pair whose shift exceeds its rounding allowance by the largest amount.
    """
    delta_norm = _mask_magnitudes(available, change).max()
    bound = delta_norm * horizon
    # Each pair has a separate allowance, so a large Q-value hides no violation elsewhere.
    allowances = _compute_allowance(horizon, magnitudes + bound)
    shifts = _mask_magnitudes(available, shifts)
    index = jnp.where(available, shifts - allowances, -jnp.inf).argmax()
    return Check(shifts.ravel()[index], bound, jnp.isfinite(delta_norm), allowances.ravel()[index])


@jit_float64
def check_td_bounds(
    mdp: MDP,
    delta: Perturbation,
    policy: AnyPolicy,
    features: Float[Array, "states features"] | None = None,
    trace_decay: Float[Array, ""] | float = 0.0,
) -> TDChecks:
    """Checks Lemma 1.2 and both parts of Theorem 1.1 on the exact limit of TD(lambda).

    Args:
        mdp: The true model.
        delta: The perturbation of the payoffs, `[states, actions]` or `[states, actions, states]`.
        policy: The evaluated policy: action indices `[states]`, or probabilities
            `[states, actions]`.
        features: Features `[states, features]`, or None for one value a state.
        trace_decay: The parameter lambda, in [0, 1].

    Returns:
        The three checks. Their assumptions hold if `td_limit` is well posed and `delta` is finite.
    """
    reference = compute_td_reference(mdp, policy, features, trace_decay)
    return check_td_shift(mdp, delta, policy, features, trace_decay, reference)


def check_td_shift(
    mdp: MDP,
    delta: Perturbation,
    policy: AnyPolicy,
    features: Float[Array, "states features"] | None,
    trace_decay: Float[Array, ""] | float,
    reference: TDReference,
) -> TDChecks:
    """Computes `check_td_bounds`, with the same arguments, from `compute_td_reference`."""
    # The limit is linear in the payoffs, so the shift needs no difference of two large values.
    perturbation_mdp = _make_perturbation_mdp(mdp, delta)
    shifts = td_limit(perturbation_mdp, policy, features, trace_decay).values
    change = jnp.where(mdp.available, perturbation_mdp.mean_payoff, 0)
    state_change = compute_policy_payoff(perturbation_mdp, policy)
    return compare_td_shifts(reference, change, state_change, shifts)


def compare_td_shifts(
    reference: TDReference,
    change: Float[Array, "states actions"],
    state_change: Float[Array, " states"],
    shifts: Float[Array, " states"],
) -> TDChecks:
    """Computes `check_td_bounds` from the shift of the limit.

    Args:
        reference: What does not depend on the perturbation.
        change: The perturbation of the expected payoffs; 0 for an unavailable pair.
        state_change: Its mean in each state, under the policy.
        shifts: The falsified minus the clean limit's values.

    Returns:
        The three checks.
    """
    shift = weighted_norm(reference.distribution, shifts)
    error = weighted_norm(reference.distribution, reference.errors + shifts)
    shift_bound = weighted_norm(reference.distribution, state_change) * reference.gain
    horizon = jnp.maximum(reference.horizon, reference.gain)
    shift_scale = _mask_magnitudes(True, change).max() * horizon
    scales = reference.cancellation * jnp.stack([shift_scale, shift_scale + reference.max_value])
    shift_allowance, error_allowance = _compute_allowance(horizon, scales)
    assumptions_hold = jnp.isfinite(shift_scale) & reference.well_posed
    return TDChecks(
        Check(error, shift + reference.error_bound, assumptions_hold, error_allowance),
        Check(shift, shift_bound, assumptions_hold, shift_allowance),
        Check(error, shift_bound + reference.error_bound, assumptions_hold, error_allowance),
    )


def compute_td_reference(
    mdp: MDP, policy: AnyPolicy, features: Array | None, trace_decay: Array | float
) -> TDReference:
    """Computes what `check_td_bounds` needs besides the perturbation, by dense methods."""
    distribution, true_values = stationary_distribution(mdp, policy), policy_values(mdp, policy)
    clean = td_limit(mdp, policy, features, trace_decay)
    gain, factor = compute_td_constants(mdp, policy, features, trace_decay)
    projection_errors = projection(features, distribution, true_values) - true_values
    episode_lengths = solve_policy_values(mdp, policy, jnp.ones(mdp.num_states))
    cancellation = jnp.ones(())
    if features is not None:
        terms = jnp.abs(features) @ jnp.abs(compute_whitening(features, distribution)[0])
        cancellation = jnp.maximum(1, weighted_norm(distribution, terms.max(-1)))
    return TDReference(
        distribution=distribution,
        errors=clean.values - true_values,
        error_bound=factor * weighted_norm(distribution, projection_errors),
        gain=gain,
        horizon=jnp.where(clean.learned, episode_lengths, 0).max(),
        max_value=jnp.where(clean.learned, jnp.abs(true_values), 0).max(),
        cancellation=cancellation,
        well_posed=clean.well_posed,
    )


def _compute_allowance(horizon: jax.Array, scale: Array) -> jax.Array:
    """Bounds the rounding error of a linear solve whose solution has the magnitude `scale`."""
    return horizon * 256 * jnp.finfo(float).eps * scale


def _make_perturbation_mdp(mdp: MDP, delta: Perturbation) -> MDP:
    """Returns the model whose payoffs are `delta` alone."""
    return mdp.replace(payoff=jnp.zeros_like(mdp.payoff)).falsified(delta)


def _mask_magnitudes(available: Array | bool, table: Array) -> jax.Array:
    """Returns `abs(table)`, with 0 for an unavailable pair and inf for NaN."""
    magnitudes = jnp.where(available, jnp.abs(table), 0)
    # XLA's vectorised maximum may skip NaN.
    return jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes)
