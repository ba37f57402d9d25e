"""Convergence criteria and remedies for the learners of `simulate`."""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxrl_poison import tabular
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.statistics import count_failed_runs
from jaxrl_poison.tabular.exact.policy_evaluation import make_policy_matrix
from jaxrl_poison.tabular.exact.precision import call_in_float64
from jaxrl_poison.validation import COUNT

type QTable = Float[np.ndarray, "states actions"]
type StateVector = Float[np.ndarray, " states"]

MAX_ERROR = 0.05
"""The largest median relative error that counts as converged."""
CLEAR_GAP = 0.25
"""An action is clearly suboptimal if its gap is at least this fraction of the payoff scale."""
MIN_STEPS = 100_000
MAX_AUTOMATIC_STEPS = 100_000_000
_PENALTY_RATIO = 100
"""A Q-value this many times `payoff_scale * horizon` from the best one is a penalty."""


class Advice(NamedTuple):
    """The remedy for a learner that has not converged.

    Attributes:
        text: What to change, with the cause if it is not the number of steps.
        more_steps_help: Whether more steps alone can lead to convergence.
    """

    text: str
    more_steps_help: bool


def _compute_scale_floor(
    mdp: tabular.MDP, payoff_scale: float, horizon: float, magnitude: float
) -> float:
    """Returns the minimum error scale: `payoff_scale` times the horizon.

    The horizon is capped at `1 / MAX_ERROR`, where the tolerance equals `payoff_scale`. In an
    episodic model the result is also capped at `magnitude`, the norm of the values.
    """
    floor = payoff_scale * min(horizon, 1 / MAX_ERROR)
    return min(floor, magnitude) if mdp.terminates.any() and magnitude > 0 else floor


def compute_q_scale(mdp: tabular.MDP, q: QTable, payoff_scale: float, horizon: float) -> QTable:
    """Returns the scale of errors in the optimal `q`, NaN where unavailable.

    It is the range of the Q-values that are not penalties. A penalty's scale is its distance
    from the best Q-value.
    """
    excess = mdp.sign * q - np.nanmin(mdp.sign * q)
    is_regular = excess <= _PENALTY_RATIO * payoff_scale * horizon
    floor = _compute_scale_floor(mdp, payoff_scale, horizon, np.abs(q[is_regular]).max())
    return np.maximum(excess, max(excess[is_regular].max(), floor))


def compute_d_norm(
    values: Float[np.ndarray, "*batch states"], distribution: StateVector
) -> Float[np.ndarray, " *batch"]:
    """Returns the D-norm along the last axis, without overflow or underflow in the squares."""
    is_visited = distribution > 0
    return np.hypot.reduce(
        np.sqrt(distribution[is_visited]) * values[..., is_visited], axis=-1, initial=0
    )


def compute_td_scale(
    mdp: tabular.MDP,
    values: StateVector,
    distribution: StateVector,
    payoff_scale: float,
    horizon: float,
) -> float:
    """Returns the scale of errors in TD's limit `values`: their standard deviation under D."""
    deviation = float(compute_d_norm(values - distribution @ values, distribution))
    magnitude = float(compute_d_norm(values, distribution))
    return max(deviation, _compute_scale_floor(mdp, payoff_scale, horizon, magnitude))


def needs_float64(values: QTable | StateVector, tolerance: QTable | float, horizon: float) -> bool:
    """Returns whether float32 learning can stall further than `tolerance` from `values`."""
    # The error is value * horizon / visits, and updates vanish below eps * value * visits.
    return bool((np.abs(values) * math.sqrt(2.0**-24 * horizon) > tolerance).any())


def count_learner_failures(results: xr.Dataset, name: str) -> int:
    """Counts the failed runs and controls of the learner `name`, "q" or "td"."""
    return count_failed_runs(results[f"{name}_status"], results[f"{name}_control_status"])


def compute_median_error(results: xr.Dataset, prefix: str) -> float:
    """Returns the median of `{prefix}_relative_error`, in which a failed run is infinite."""
    errors = results[f"{prefix}_relative_error"].where(results[f"{prefix}_status"] == Status.OK)
    return float(np.median(errors.fillna(np.inf)))


def compute_clearly_suboptimal_fraction(results: xr.Dataset, prefix: str) -> float:
    """Returns the fraction of runs ("q") or controls ("q_control") that are clearly suboptimal."""
    # Results of format 1 have only the stricter variable.
    is_suboptimal = results.get(f"{prefix}_clearly_suboptimal", results[f"{prefix}_suboptimal"])
    return float(is_suboptimal.mean())


def is_policy_resolved(results: xr.Dataset) -> bool:
    """Returns whether most controls of Q-learning take no clearly suboptimal action."""
    return compute_clearly_suboptimal_fraction(results, "q_control") < 0.5


def is_policy_resolvable(results: xr.Dataset) -> bool:
    """Returns whether sampling noise lets `MAX_AUTOMATIC_STEPS` resolve the policy."""
    return float(results.get("q_policy_steps", 0)) <= MAX_AUTOMATIC_STEPS


def list_unmet_conditions(results: xr.Dataset, name: str) -> list[str]:
    """Describes each condition for convergence that the learner `name` does not meet."""
    unmet = []
    errors = (compute_median_error(results, prefix) for prefix in (name, f"{name}_control"))
    if count := count_learner_failures(results, name):
        unmet.append(f"{count:,} runs and controls failed")
    elif max(errors) > MAX_ERROR:
        unmet.append(f"its median distance from its limit is above {MAX_ERROR:.0%}")
    if name == "q":
        if (results["q_unvisited"] > 0).any() or (results["q_control_unvisited"] > 0).any():
            unmet.append("it never visited some state-action pairs")
        if is_policy_resolvable(results) and not is_policy_resolved(results):
            unmet.append("half or more of the controls learned a clearly suboptimal policy")
    return unmet


def _is_every_pair_recurrent(mdp: tabular.MDP, learner: tabular.QLearning) -> bool:
    if learner.restart_prob > 0:
        return True
    classes = call_in_float64(tabular.exact.recurrence, mdp, mdp.available.astype(float))
    return bool(classes.unique and (classes.recurrent | mdp.terminal).all())


def select_advice(trial: tabular.Trial, has_failures: bool, horizon: float) -> Advice:
    """Selects the remedy for a trial that has not converged.

    Args:
        trial: The last attempt.
        has_failures: Whether any of its runs diverged or overflowed.
        horizon: The model's horizon H.

    Returns:
        The remedy for the first cause that more steps cannot remove, or else advice to add steps.
    """
    mdp, learner = trial.mdp, trial.learner
    if has_failures:
        remedy = f"lower step_size if it diverges, or rescale the {mdp.sense}s if they overflow"
        return Advice(remedy, False)
    if not callable(learner.step_size):
        return Advice("a constant step_size leaves noise in the table; use Decaying()", False)
    remedies = [f"raise --steps above {trial.num_steps:,}"]
    if isinstance(learner, tabular.QLearning):
        if learner.explore_prob == 0:
            return Advice("it only takes greedy actions; raise --explore-prob above 0", False)
        if learner.behaviour is not None:
            weights = call_in_float64(make_policy_matrix, mdp, learner.behaviour)
            if (mdp.available & (weights == 0)).any():
                return Advice("behaviour omits some actions; give each a probability", False)
        if not _is_every_pair_recurrent(mdp, learner):
            return Advice("it does not return to some states; raise --restart-prob above 0", False)
        if learner.explore_prob < 1:
            remedies.append("raise --explore-prob")
        if learner.restart_prob < 0.5:
            remedies.append("raise --restart-prob")
    # The initial error decays as horizon / visits.
    if not mdp.terminates.any() and horizon / MAX_ERROR > COUNT.high:
        return Advice("no permitted number of steps spans its horizon; lower --discount", False)
    return Advice(", or ".join(remedies), True)
