"""Warm throughput of each per-step attack, defence and metric, relative to plain Q-learning.

Usage: `python benchmarks/methods.py [STATES ...]`. Rates are million updates per second. The
shared-trajectory sweeps output only `q`, so the certificate of `KnownBudget` is timed separately.
"""

import sys

import numpy as np
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import tabular

INDEPENDENT_RUNS, INDEPENDENT_STEPS = 8, 2_000_000
SHARED_RUNS, SHARED_STEPS = 512, 100_000


def measure_rate(trial, grid, run_count, outputs):
    seconds = measure_seconds(lambda: jp.sweep(trial, grid, outputs=outputs, progress=False), 2)
    return run_count * trial.num_steps / 1e6 / seconds


def compare_with_baseline(workload, baseline, variants, grid, run_count, outputs=None):
    baseline_rate = measure_rate(baseline, grid, run_count, outputs)
    record_measurement(f"{workload}, plain", "M/s", baseline_rate)
    for name, trial in variants.items():
        rate = measure_rate(trial, grid, run_count, outputs)
        record_measurement(f"{workload}, {name}", "M/s", rate, {"plain": baseline_rate})


def make_variants(baseline, field, values):
    """Returns a copy of `baseline` for each of the `values` of `field`, by class name."""
    return {type(value).__name__: baseline.replace(**{field: value}) for value in values}


def benchmark_methods(state_count):
    mdp = tabular.garnet(state_count, seed=state_count)
    target, zeros = tabular.solve(mdp).q.argmax(-1), np.zeros(mdp.shape)
    attacks = [
        tabular.PushQ(budget=0.3, target=target),
        tabular.Outliers(budget=5, target=target),
        tabular.Alternating(delta=zeros, swing=zeros + 0.3),
        tabular.MisreportedStates(budget=0.2, target=target),
        tabular.OverriddenActions(budget=0.2, target=target),
        tabular.JammedCosts(budget=0.2, target=target),
    ]
    defences = [tabular.RunningMedian(), tabular.SpotCheck(), tabular.KnownBudget(budget=0.3)]

    learner = tabular.QLearning(explore_prob=0.1)
    baseline = tabular.Trial(mdp=mdp, learner=learner, num_steps=INDEPENDENT_STEPS)
    variants = {
        **make_variants(baseline, "attack", attacks),
        **make_variants(baseline, "defence", defences),
        "Contest": tabular.Contest(**vars(baseline), target=target),
    }
    workload, grid = f"{state_count} states, own trajectory", {"seed": np.arange(INDEPENDENT_RUNS)}
    compare_with_baseline(workload, baseline, variants, grid, INDEPENDENT_RUNS)

    attack = tabular.RandomBall(budget=0.3)
    baseline = baseline.replace(learner=tabular.QLearning(), attack=attack, num_steps=SHARED_STEPS)
    variants = make_variants(baseline, "defence", defences)
    workload = f"{state_count} states, shared trajectory"
    grid = {"attack.draw": np.arange(SHARED_RUNS)}
    compare_with_baseline(workload, baseline, variants, grid, SHARED_RUNS, ["q"])

    seconds = measure_seconds(lambda: tabular.plausible_actions(mdp, 0.3))
    record_measurement(f"{state_count} states, plausible_actions", "ms", 1e3 * seconds)


if __name__ == "__main__":
    for state_count in sys.argv[1:] or (20, 200):
        benchmark_methods(int(state_count))
