"""Predicts from the exact solution how many steps the default learners of `simulate` need.

After n visits at the default learning rate, the error of a table entry is approximately normal,
with variance H / (2 n) times that of its update's target. For TD, its gain takes the place of H.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from jaxrl_poison import tabular
from jaxrl_poison.studies.simulate.convergence import (
    MAX_AUTOMATIC_STEPS,
    MAX_ERROR,
    MIN_STEPS,
    QTable,
    StateVector,
)
from jaxrl_poison.tabular.exact.array_types import PairMask
from jaxrl_poison.tabular.exact.policy_chain import build_restart_chain, make_policy_weights

_MAX_EXPECTED_FAILURES = 0.3
"""With this many failing pairs in the mean, three in four trajectories have none."""
_MAX_UPDATES = 2**38
"""Limit on the vectorised table updates of one sweep whose steps are chosen automatically."""
_SCALAR_STEP_UPDATES = 32
"""A step on an unshared trajectory takes as long as this many vectorised updates."""
_TRACE_ENTRIES_PER_UPDATE = 4
"""TD updates this many entries in the time of one Q-learning update, which also takes a minimum."""
_RESTART_PROB = 0.5
_STEP_GROWTH = 1.1
_MAX_DOUBLED_STEPS = 64 * MIN_STEPS
"""Up to here steps are `MIN_STEPS` times a power of two, so that models share programs."""


def compute_target_variances(mdp: tabular.MDP, values: StateVector, scale: QTable) -> QTable:
    """Returns the variance of each pair's payoff plus next value, in units of `scale`."""
    pairs, variances = np.nonzero(mdp.available), np.zeros(mdp.shape)
    probability: np.ndarray = np.asarray(mdp.probability)[pairs]
    # mypy takes minutes on one long expression of NumPy operators, so each step is typed.
    next_values: np.ndarray = float(mdp.discount) * values[np.asarray(mdp.successor)[pairs]]
    payoffs: np.ndarray = np.asarray(mdp.payoff)[pairs]
    targets: np.ndarray = payoffs + np.where(mdp.terminates[pairs], 0, next_values)
    deviations: np.ndarray = targets - (probability * targets).sum(-1, keepdims=True)
    deviations = np.where(probability > 0, deviations, 0) / scale[pairs][:, None]
    variances[pairs] = (probability * deviations**2).sum(-1)
    return variances


def compute_q_noise(mdp: tabular.MDP, variances: QTable, horizon: float) -> QTable:
    """Returns the standard deviation of each learned Q-value times the root of the steps."""
    weights = make_policy_weights(mdp, 1.0 * mdp.available)
    chain = build_restart_chain(mdp, weights).T
    distribution = restart = ~mdp.terminal / (~mdp.terminal).sum()
    for _ in range(20):
        arrivals: np.ndarray = chain @ np.append(distribution, 0)
        successors: np.ndarray = arrivals[:-1] + arrivals[-1] * np.asarray(mdp.start)
        distribution = _RESTART_PROB * restart + (1 - _RESTART_PROB) * successors
    frequencies = np.where(mdp.available, distribution[:, None] * weights, 1)
    return np.sqrt(variances * horizon / (2 * frequencies))


def estimate_policy_steps(gaps: QTable, is_clearly_suboptimal: PairMask, noise: QTable) -> float:
    """Estimates the steps after which most trajectories take no clearly suboptimal action.

    Args:
        gaps: True action gaps; inf for an unavailable pair.
        is_clearly_suboptimal: Mask of the pairs to avoid.
        noise: The result of `compute_q_noise`, in the units of `gaps`.
    """
    gap_noise = np.hypot(noise, np.take_along_axis(noise, gaps.argmin(-1)[:, None], -1))
    mask = is_clearly_suboptimal & np.isfinite(gaps) & (gap_noise > 0)
    ratios = gaps[mask] / gap_noise[mask]
    return _find_steps(lambda steps: ndtr(-ratios * math.sqrt(steps)).sum())


def estimate_q_steps(mdp: tabular.MDP, noise: QTable, horizon: float, policy_steps: float) -> int:
    """Estimates the steps of Q-learning's first attempt.

    Args:
        mdp: The true model.
        noise: The result of `compute_q_noise`, in units of the error scale.
        horizon: The model's horizon H.
        policy_steps: The result of `estimate_policy_steps`.
    """
    ratios = MAX_ERROR / noise[noise > 0]
    steps = _find_steps(lambda steps: 2 * ndtr(-ratios * math.sqrt(steps)).sum())
    steps = max(steps, (2 * noise.max() / MAX_ERROR) ** 2)  # Two deviations of the noisiest pair.
    # The initial error decays as H / visits. Half of the steps follow a uniform restart.
    steps += 5 * horizon * int(mdp.available.sum()) / _RESTART_PROB
    return _round_steps(max(steps, policy_steps) if policy_steps <= MAX_AUTOMATIC_STEPS else steps)


def estimate_td_steps(variances: StateVector, gain: float) -> int:
    """Estimates the steps of a TD value table from its recurrent states' target variances."""
    # A state's weight in the D-norm cancels its number of visits.
    return _round_steps(float(variances.sum()) * gain / (2 * MAX_ERROR**2))


def compute_max_steps(trial: tabular.Trial, run_count: int, trajectory_count: int) -> int:
    """Returns the cap on automatically chosen steps, which bounds the time of one sweep."""
    workload = trial.estimate_workload()
    if workload.shares_trajectory and workload.is_linear:
        run_count = min(run_count, trajectory_count * (trial.mdp.num_states + 1))
    rollout_count = trajectory_count if workload.shares_trajectory else run_count
    step_work = workload.step_work
    if isinstance(trial.learner, tabular.TDLambda):
        step_work = math.ceil(step_work / _TRACE_ENTRIES_PER_UPDATE)
    updates = run_count * step_work + _SCALAR_STEP_UPDATES * rollout_count
    steps = MIN_STEPS * (_MAX_UPDATES // (updates * MIN_STEPS))
    return int(np.clip(steps, MIN_STEPS, MAX_AUTOMATIC_STEPS))


def _find_steps(count_failures: Callable[[float], float]) -> float:
    """Returns approximately the fewest steps at which few pairs are expected to fail."""
    steps = 1000.0
    while count_failures(steps) > _MAX_EXPECTED_FAILURES and steps < 1e30:
        steps *= _STEP_GROWTH
    return steps


def _round_steps(steps: float) -> int:
    multiple = max(1, math.ceil(min(steps, MAX_AUTOMATIC_STEPS) / MIN_STEPS))
    return MIN_STEPS * (
        multiple if steps > _MAX_DOUBLED_STEPS else 1 << (multiple - 1).bit_length()
    )
