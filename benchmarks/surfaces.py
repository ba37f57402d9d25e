"""Time of the attacks on other surfaces and on logs, and the coverage of the bootstrap interval.

Usage: `python benchmarks/surfaces.py [--quick] [--coverage]`.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from timing import measure_seconds, record_measurement

from jaxrl_poison import tabular

IS_QUICK = "--quick" in sys.argv
REWARD_NOISE = 0.3


def sample_log(mdp: tabular.MDP, row_count: int, seed: int) -> pd.DataFrame:
    """Samples independent steps that cycle through the pairs, with Gaussian payoff noise."""
    rng = np.random.default_rng(seed)
    state, action = np.divmod(np.arange(row_count) % mdp.available.size, mdp.num_actions)
    thresholds = np.asarray(mdp.probability)[state, action, :-1].cumsum(-1)
    index = (state, action, (rng.random((row_count, 1)) > thresholds).sum(-1))
    payoff = mdp.payoff[index] + REWARD_NOISE * rng.normal(size=row_count)
    columns = {"state": state, "action": action, "next_state": mdp.successor[index]}
    return pd.DataFrame({**columns, mdp.sense: payoff})


def time_surfaces(state_count: int) -> None:
    mdp = tabular.garnet(state_count)
    workloads = {"transition attack": partial(tabular.compute_transition_attack, mdp, {0: 0, 1: 1})}
    for surface in ("transitions", "observations", "actions"):
        workloads[f"worst case, {surface}"] = partial(tabular.compute_worst_case, mdp, surface, 0.1)
    for surface in ("transitions", "actions"):
        workloads[f"robust policy, {surface}"] = partial(
            tabular.compute_robust_policy, mdp, surface, 0.1
        )
    for name, function in workloads.items():
        record_measurement(
            f"{name}, {state_count:,} states", "s", measure_seconds(function), decimals=3
        )


def time_logs(state_count: int, row_count: int, large_state_count: int) -> None:
    log = tabular.read_log(sample_log(tabular.garnet(state_count), row_count, 0), discount=0.95)
    policy = tabular.solve(log.mdp).policy
    target = {state: (policy[state] + 1) % log.mdp.num_actions for state in (0, 1)}
    workloads = {"200 resamples": partial(tabular.estimate_sampling_error, log.mdp, log.steps)}
    for norm in ("l1", "l2", "linf"):
        workloads[f"80 edited rows, {norm}"] = partial(
            tabular.compute_row_attack, log, target, 80, norm=norm
        )
    for name, function in workloads.items():
        record_measurement(f"{name}, log of {row_count:,} rows", "s", measure_seconds(function, 1))
    frame = sample_log(tabular.garnet(large_state_count), 20 * large_state_count, 0)
    seconds = measure_seconds(lambda: tabular.solve(tabular.read_log(frame, discount=0.95).mdp), 1)
    record_measurement(f"read and solve a log of {large_state_count:,} states", "s", seconds)


def measure_coverage(model_count: int) -> None:
    """Counts how often the interval contains the radius of the model that generated the log."""
    for steps_per_pair in (20, 2000):
        covered_count = positive_count = 0
        for seed in range(model_count):
            mdp = tabular.garnet(5, 2, 3, seed=seed)
            log = tabular.read_log(sample_log(mdp, 10 * steps_per_pair, seed), discount=0.9)
            lower, upper = tabular.estimate_sampling_error(
                log.mdp, log.steps, num_resamples=79
            ).radius_interval
            covered_count += lower <= tabular.attack_radius(mdp).lower <= upper
            positive_count += lower > 0
        unit = f"of {model_count} logs; {positive_count} intervals exclude 0"
        record_measurement(
            f"covered, {steps_per_pair} steps a pair", unit, covered_count, decimals=0
        )


def main() -> None:
    if "--coverage" in sys.argv:
        measure_coverage(2 if IS_QUICK else 100)
        return
    time_surfaces(50 if IS_QUICK else 2000)
    time_logs(*((5, 400, 500) if IS_QUICK else (100, 50_000, 50_000)))


if __name__ == "__main__":
    main()
