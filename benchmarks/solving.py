"""Warm throughput of the exact solver through `jp.sweep`, compared with a pymdptoolbox loop.

Usage: `python benchmarks/solving.py [STATES ...]`. Rates are thousand models per second.
"""

import sys

import numpy as np
from mdptoolbox.mdp import PolicyIteration
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import tabular

MODEL_COUNT, PEER_MODEL_COUNT = 4096, 512
DISCOUNT = 0.9
"""The default of `tabular.garnets`."""


def make_dense_arrays(mdp):
    """Returns transitions `[actions, states, states]` and rewards `[states, actions]`."""
    transitions = np.zeros((mdp.num_actions, mdp.num_states, mdp.num_states))
    state, action, _ = np.indices(mdp.successor.shape)
    transitions[action, state, mdp.successor] = mdp.probability
    return transitions, -mdp.mean_payoff


def solve_with_mdptoolbox(transitions, rewards):
    """Returns the optimal Q `[states, actions]`, as costs."""
    solver = PolicyIteration(transitions, rewards, DISCOUNT)
    solver.run()
    return -(rewards + DISCOUNT * (transitions @ np.array(solver.V)).T)


def compare_with_peer(workload, trial, grid, peer_models):
    peer_inputs = [make_dense_arrays(mdp) for mdp in peer_models]

    def run_sweep():
        return jp.sweep(trial, grid, progress=False)

    def run_peer():
        return [solve_with_mdptoolbox(*arrays) for arrays in peer_inputs]

    rate = MODEL_COUNT / 1e3 / measure_seconds(run_sweep, 5)
    peer_rate = PEER_MODEL_COUNT / 1e3 / measure_seconds(run_peer)
    record_measurement(workload, "k/s", rate, {"pymdptoolbox": peer_rate})
    q = run_sweep()["q"].values[:PEER_MODEL_COUNT, 0]
    np.testing.assert_allclose(q, run_peer(), atol=1e-10)


def benchmark_solver(state_count):
    models, size = tabular.garnets(MODEL_COUNT, state_count), f"{state_count} states"
    mdp = models[0]
    deltas = np.random.default_rng(0).uniform(-0.5, 0.5, (MODEL_COUNT, *mdp.shape))
    trial = tabular.Optimum(mdp=mdp, attack=tabular.Fixed(delta=deltas[0]))
    peer_models = [mdp.falsified(delta) for delta in deltas[:PEER_MODEL_COUNT]]
    compare_with_peer(f"{size}, one model falsified", trial, {"attack.delta": deltas}, peer_models)

    trial, peer_models = tabular.Optimum(mdp=mdp), models[:PEER_MODEL_COUNT]
    compare_with_peer(f"{size}, a Stack of models", trial, {"mdp": models}, peer_models)
    compare_with_peer(f"{size}, a list of models", trial, {"mdp": list(models)}, peer_models)


if __name__ == "__main__":
    for state_count in sys.argv[1:] or (20,):
        benchmark_solver(int(state_count))
