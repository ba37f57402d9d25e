"""The sampling error of a log's policy and attack radius, by the Bayesian bootstrap (Rubin 1981).

Each resample gives every episode or step an exponentially distributed weight, where the classical
bootstrap gives it an integer one. No transition then disappears, so every resample is a model with
the same states and actions, and one that terminates if the log's model does.
"""

import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.sweeps.execution.progress import show_progress
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target, make_sparse_model
from jaxrl_poison.tabular.certification.radius import attack_radius
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.solution import solve
from jaxrl_poison.tabular.io.logged_steps import LoggedSteps
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import BUDGET, SEED, Range, convert_numbers

type RadiusFunction = Callable[[MDP], tuple[float, float]]
"""Computes lower and upper bounds on a radius of a model."""

CONFIDENCE = 0.95
MIN_RESAMPLES = 39
"""The fewest resamples whose range is a 95% interval."""
RESAMPLE_COUNT = Range(MIN_RESAMPLES, 10**6, f"an integer from {MIN_RESAMPLES} to 1,000,000")
MIN_EPISODES = 10
"""With fewer episodes their variance is a poor estimate, and steps are resampled instead."""


class SamplingError(NamedTuple):
    """The results of each resample of a log, with no attacker.

    Attributes:
        unit: What was resampled: "episodes" or "steps".
        unit_count: How many of them the log has.
        radius_lower: Lower bounds `[resamples]` on the radius. Under the default goal the bound is
            0 if the policy changes, since the resample itself then meets the goal.
        radius_upper: Upper bounds `[resamples]` on each resample's own radius.
        changed_states: The number `[resamples]` of states whose action changes to one that is
            suboptimal in the log's model.
        regret: The loss `[resamples]` of each resample's policy in the log's model, from the start.
        start_value: Each resample's optimal value `[resamples]` under the log's start distribution.
        change_probability: The fraction `[states]` of resamples in which each action changes.
    """

    unit: Literal["episodes", "steps"]
    unit_count: int
    radius_lower: Float[np.ndarray, " resamples"]
    radius_upper: Float[np.ndarray, " resamples"]
    changed_states: Int[np.ndarray, " resamples"]
    regret: Float[np.ndarray, " resamples"]
    start_value: Float[np.ndarray, " resamples"]
    change_probability: Float[np.ndarray, " states"]

    @property
    def radius_interval(self) -> tuple[float, float]:
        """The 95% percentile interval of the radius; NaN with fewer than 39 resamples."""
        return compute_interval(self.radius_lower)[0], compute_interval(self.radius_upper)[1]


def compute_interval(samples: ArrayLike) -> tuple[float, float]:
    """Returns the order statistics that enclose a further sample with `CONFIDENCE`, or NaNs."""
    ordered = np.sort(samples)
    rank = math.floor((len(ordered) + 1) * (1 - CONFIDENCE) / 2)
    return (float(ordered[rank - 1]), float(ordered[-rank])) if rank else (np.nan, np.nan)


def estimate_sampling_error(
    mdp: MDP,
    steps: LoggedSteps,
    *,
    target: Target | None = None,
    unsafe: PairSelection | None = None,
    norm: str = "linf",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    num_resamples: int = 200,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = False,
) -> SamplingError:
    """Resamples a log, and measures how its optimal policy and its attack radius vary.

    Whole episodes are resampled if the log has at least 10, and otherwise single steps. No resample
    has a transition or a payoff that was never logged, so rare pairs look more certain than they
    are.

    Args:
        mdp: `log.mdp`.
        steps: `log.steps`.
        target: As in `attack_radius`.
        unsafe: As in `attack_radius`.
        norm: As in `attack_radius`.
        attackable: As in `attack_radius`.
        weights: As in `attack_radius`. They are the same in every resample.
        num_resamples: The number of resamples, at least 39.
        seed: The seed of the resampling.
        time_limit: Seconds after which no further resample starts. By default none.
        progress: Whether to show a progress bar. None shows it only in a terminal or a notebook.

    Returns:
        The results of the resamples that were completed, which are at least one.

    Raises:
        InputError: If an argument is invalid, or `attack_radius` rejects the model.
    """

    def compute_radius(resample: MDP) -> tuple[float, float]:
        # One node solves a complete target exactly. Other bounds that differ widen the interval.
        radius = attack_radius(
            resample,
            target=target,
            unsafe=unsafe,
            norm=norm,
            attackable=attackable,
            weights=weights,
            effort=1,
            time_limit=time_limit,
        )
        return radius.lower, radius.upper

    is_default_goal = target is None and unsafe is None
    return run_bootstrap(
        mdp, steps, compute_radius, is_default_goal, num_resamples, seed, time_limit, progress
    )


def run_bootstrap(
    mdp: MDP,
    steps: LoggedSteps,
    compute_radius: RadiusFunction,
    is_change_a_success: bool,
    num_resamples: int,
    seed: int,
    time_limit: float | None,
    progress: bool | None,
) -> SamplingError:
    """Computes `estimate_sampling_error` for any radius.

    `is_change_a_success` says whether a resample whose policy changes meets the attacker's goal.
    """
    num_resamples = convert_numbers("num_resamples", num_resamples, int, RESAMPLE_COUNT)
    rng = np.random.default_rng(convert_numbers("seed", seed, int, SEED))
    seconds = math.inf if time_limit is None else time_limit
    deadline = time.monotonic() + convert_numbers("time_limit", seconds, float, BUDGET)
    model = make_sparse_model(mdp)
    gaps = compute_action_gaps(model).gaps.clip(0)
    episode_count = 0 if steps.episode is None else int(steps.episode.max()) + 1
    has_episodes = episode_count >= MIN_EPISODES

    def draw_weights() -> Float[np.ndarray, " rows"]:
        if has_episodes:
            return rng.exponential(size=episode_count)[steps.episode] * steps.count
        return rng.gamma(steps.count)  # The sum of an exponential weight for each step.

    results, change_counts = [], np.zeros(mdp.num_states)
    with show_progress("bootstrap", num_resamples, progress) as report_progress:
        for _ in range(num_resamples):
            resample = steps.estimate_model(mdp, draw_weights())
            solution, (lower, upper) = solve(resample), compute_radius(resample)
            policy = solution.policy.clip(0)
            is_changed = gaps[model.states, policy] > 0
            change_counts += is_changed
            lower = 0.0 if is_change_a_success and is_changed.any() else lower
            regret = mdp.start @ model.evaluate_policy(gaps, policy)
            results.append((lower, upper, is_changed.sum(), regret, solution.start_value))
            report_progress(1, "")
            if time.monotonic() >= deadline:
                break
    lowers, uppers, changed_states, regrets, start_values = map(
        np.array, zip(*results, strict=True)
    )
    return SamplingError(
        unit="episodes" if has_episodes else "steps",
        unit_count=episode_count if has_episodes else int(steps.count.sum()),
        radius_lower=lowers,
        radius_upper=uppers,
        changed_states=changed_states,
        regret=regrets,
        start_value=start_values,
        change_probability=change_counts / len(results),
    )
