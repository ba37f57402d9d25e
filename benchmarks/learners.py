"""Warm tabular learning throughput through `jp.sweep`, compared with Numba and plain JAX.

Usage: `python benchmarks/learners.py [STATES ...]`. Rates are million updates per second. Every
implementation starts from a table of zeros. The median distances from the exact fixed points are
printed and compared, as a check that `jp.sweep` and Numba compute the same result.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import numba_learners
import numpy as np
import plain_jax
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.exact.td_fixed_point import compute_whitening

SHARED_STEPS, INDEPENDENT_STEPS, FEATURE_COUNT = 300_000, 100_000, 8
IS_CPU = jax.default_backend() == "cpu"
RUN_COUNTS = (4096,) if IS_CPU else (4096, 65_536)
PLAIN_JAX_STEPS = 250 if IS_CPU else 5000
CHECKED_RUN_COUNT = 64


class Workload(NamedTuple):
    """A call that does `run_count * step_count` updates. Slow peers get fewer runs or steps."""

    function: Callable[[], object]
    run_count: int
    step_count: int


def measure_rate(workload):
    """Returns million updates per second, and the result of the last call."""
    result = None

    def run_workload():
        nonlocal result
        result = workload.function()

    seconds = measure_seconds(run_workload, 2)
    return workload.run_count * workload.step_count / 1e6 / seconds, result


def compare_with_peers(name, trial, grid, deltas, output_name, peers):
    """Times the sweep and the `peers`, and checks the variable `output_name` against Numba's."""
    sweep = Workload(lambda: jp.sweep(trial, grid, progress=False), len(deltas), trial.num_steps)
    rate, results = measure_rate(sweep)
    peer_rates, peer_results = {}, {}
    for peer_name, workload in peers.items():
        peer_rates[peer_name], peer_results[peer_name] = measure_rate(workload)
    record_measurement(name, "M/s", rate, peer_rates)

    checked_grid = {"attack.delta": deltas[:CHECKED_RUN_COUNT]}
    limit = jp.sweep(trial.limit(), checked_grid, progress=False)[output_name].squeeze().values
    error, numba_error = (
        np.median(abs(tables[:CHECKED_RUN_COUNT] - limit)) / abs(limit).max()
        for tables in (results[output_name].squeeze().values, peer_results["Numba"])
    )
    print(f"    median distance from the fixed point: ours {error:.2%}, Numba {numba_error:.2%}")
    assert error < 2 * numba_error + 0.005


def benchmark_learners(state_count, run_count):
    mdp, rng = tabular.garnet(state_count, seed=state_count), np.random.default_rng(state_count)
    deltas = rng.uniform(-0.1, 0.1, (run_count, *mdp.shape))
    features = np.c_[np.ones(state_count), rng.normal(size=(state_count, FEATURE_COUNT - 1))]
    q_learner, td_learner = tabular.QLearning(initial_value=0), tabular.TDLambda(initial_value=0)

    costs, discount = np.float32(mdp.mean_payoff + deltas), np.float32(mdp.discount)
    restart_prob, trace_decay = q_learner.restart_prob, np.float32(td_learner.trace_decay)
    cumulative_probability = mdp.probability.cumsum(-1)
    transition_model = mdp.successor, np.uint64(cumulative_probability * 2**32)
    policy = tabular.solve(mdp).policy
    with jax.enable_x64(True):
        distribution = tabular.exact.stationary_distribution(mdp, policy)
        whitening = np.asarray(compute_whitening(features, distribution)[0])
    whitened_features = np.float32(features @ whitening)

    def make_trial(learner, step_count):
        attack = tabular.Fixed(delta=deltas[0])
        return tabular.Trial(mdp=mdp, learner=learner, attack=attack, num_steps=step_count)

    def sample_trajectory(policy, restart_prob):
        return numba_learners.sample_trajectory(
            *transition_model, policy, restart_prob, SHARED_STEPS
        )

    def run_numba_shared_q():
        trajectory = sample_trajectory(policy[:0], restart_prob)
        return numba_learners.run_shared_q(trajectory, costs[:4096], discount)

    def run_numba_tabular_td():
        trajectory = sample_trajectory(policy, 0.0)
        return numba_learners.run_shared_tabular_td(trajectory, costs[:128], discount, trace_decay)

    def run_numba_linear_td():
        weights = numba_learners.run_shared_linear_td(
            sample_trajectory(policy, 0.0), costs[:512], whitened_features, discount, trace_decay
        )
        return weights @ whitened_features.T

    def run_numba_independent_q():
        return numba_learners.run_independent_q(
            *transition_model, costs[:1024], discount, 0.1, restart_prob, INDEPENDENT_STEPS
        )

    def make_plain_jax_workload(explore_prob):
        model = mdp.successor, cumulative_probability, costs, discount
        arguments = *model, explore_prob, restart_prob, PLAIN_JAX_STEPS
        return Workload(
            lambda: np.asarray(plain_jax.run_q_learning(*arguments)), run_count, PLAIN_JAX_STEPS
        )

    size = f"{run_count:,} runs, {state_count} states"
    linear_td_learner = td_learner.replace(features=features)
    shared_cases = {
        "shared Q": (q_learner, "q", run_numba_shared_q, 4096),
        "shared TD, table": (td_learner, "value", run_numba_tabular_td, 128),
        "shared TD, features": (linear_td_learner, "value", run_numba_linear_td, 512),
    }
    for name, (learner, output_name, run_numba, numba_run_count) in shared_cases.items():
        peers = {"Numba": Workload(run_numba, numba_run_count, SHARED_STEPS)}
        if output_name == "q":
            peers["jit(vmap(scan))"] = make_plain_jax_workload(1.0)
        trial, grid = make_trial(learner, SHARED_STEPS), {"attack.delta": deltas}
        compare_with_peers(f"{size}, {name}", trial, grid, deltas, output_name, peers)

    peers = {
        "Numba": Workload(run_numba_independent_q, 1024, INDEPENDENT_STEPS),
        "jit(vmap(scan))": make_plain_jax_workload(0.1),
    }
    trial = make_trial(q_learner.replace(explore_prob=0.1), INDEPENDENT_STEPS)
    grid = {("attack.delta", "seed"): (deltas, np.arange(run_count))}
    compare_with_peers(f"{size}, epsilon-greedy Q", trial, grid, deltas, "q", peers)


if __name__ == "__main__":
    for state_count in sys.argv[1:] or (20, 200):
        for run_count in RUN_COUNTS:
            benchmark_learners(int(state_count), run_count)
