"""How updates, exact limits, `solve` and the command `simulate` scale with the number of states.

Usage: `python benchmarks/large_models.py [--small] [PART ...] [MODEL.npz ...]`. The parts are
`simulate`, `updates`, `limits` and `solve`; by default all run. Each archive is a further model for
`simulate`, at discount 1. `solve` is compared with mdpsolver, whose tolerance is lowered until its
values are within 1e-9 of the optimum. `--small` checks the script in about a minute.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import benchmark_command
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import tabular

IS_SMALL = "--small" in sys.argv
STATE_COUNTS = (100,) if IS_SMALL else (200, 2000)
RUN_COUNT, STEP_COUNT = (256, 20_000) if IS_SMALL else (4096, 1_000_000)
SOLVED_STATE_COUNT = 20_000 if IS_SMALL else 200_000
REPEAT_COUNT = 1 if IS_SMALL else 2
LEARNERS = {"Q-learning": tabular.QLearning(), "TD": tabular.TDLambda()}
MAX_PEER_ERROR = 1e-9


def benchmark_simulate():
    """Times the default command in new processes, on Taxi, a Garnet model and each archive."""
    with tempfile.TemporaryDirectory() as directory:
        tabular.write_csv(tabular.garnet(STATE_COUNTS[-1]), Path(directory, "garnet.csv"))
        models = [("garnet.csv", "0.9")] + [("gymnasium:Taxi-v4", "0.9")] * (not IS_SMALL)
        models += [(str(Path(word).absolute()), "1") for word in sys.argv if word.endswith(".npz")]
        for model, discount in models:
            flags = ["--runs", "16", "--learner", "q"] if IS_SMALL else []
            benchmark_command(["simulate", model, "--discount", discount, *flags], directory)


def measure_sweep(experiment, output_name):
    """Returns the seconds of a warm sweep over `RUN_COUNT` falsifications on 4 trajectories."""

    def run_sweep():
        grid = {"attack.draw": np.arange(RUN_COUNT // 4)}
        results = jp.sweep(experiment, grid, seeds=4, outputs=output_name, progress=False)
        assert (results["status"] == jp.Status.OK).all()

    return measure_seconds(run_sweep, REPEAT_COUNT)


def iter_trials():
    for name, learner in LEARNERS.items():
        for state_count in STATE_COUNTS:
            mdp, attack = tabular.garnet(state_count), tabular.RandomBall(budget=0.1)
            trial = tabular.Trial(mdp=mdp, learner=learner, attack=attack, num_steps=STEP_COUNT)
            yield f"{name}, {state_count:,} states", trial, "q" if name == "Q-learning" else "value"


def benchmark_updates():
    for name, trial, output_name in iter_trials():
        rate = RUN_COUNT * STEP_COUNT / 1e6 / measure_sweep(trial, output_name)
        record_measurement(f"updates of {name}", "M/s", rate)


def benchmark_limits():
    for name, trial, _ in iter_trials():
        rate = RUN_COUNT / measure_sweep(trial.limit(), None)
        record_measurement(f"exact limits of {name}", "a second", rate)


def solve_with_mdpsolver(mdp, tolerance):
    """Returns the optimal costs, and the seconds without the conversion of the model to lists."""
    import mdpsolver

    solver = mdpsolver.model()
    solver.mdp(
        discount=mdp.discount,
        rewards=(-mdp.mean_payoff).tolist(),
        tranMatProbs=mdp.probability.tolist(),
        tranMatColumns=mdp.successor.tolist(),
    )
    start_time = time.perf_counter()
    solver.solve(tolerance=tolerance)
    seconds = time.perf_counter() - start_time
    return -np.array(solver.getValueVector()), seconds


def compute_error_bound(mdp, values):
    """Returns the Bellman residual over 1 - discount, which bounds the error of `values`."""
    q = (mdp.probability * (mdp.payoff + mdp.discount * values[mdp.successor])).sum(-1)
    return np.abs(q.min(-1) - values).max() / (1 - mdp.discount)


def benchmark_solve():
    mdp = tabular.garnet(SOLVED_STATE_COUNT, discount=0.99)
    start_time = time.perf_counter()
    values = tabular.solve(mdp).values
    seconds = time.perf_counter() - start_time
    assert compute_error_bound(mdp, values) <= MAX_PEER_ERROR
    for tolerance in (1e-9, 1e-10, 1e-11):
        peer_values, peer_seconds = solve_with_mdpsolver(mdp, tolerance)
        if (peer_error := np.abs(peer_values - values).max()) <= MAX_PEER_ERROR:
            break
    unit = f"s, error below {compute_error_bound(mdp, values):.0e}, mdpsolver's {peer_error:.0e}"
    workload = f"solve, {SOLVED_STATE_COUNT:,} states"
    record_measurement(workload, unit, seconds, {"mdpsolver": peer_seconds}, decimals=2)


PARTS = {
    "simulate": benchmark_simulate,
    "updates": benchmark_updates,
    "limits": benchmark_limits,
    "solve": benchmark_solve,
}

if __name__ == "__main__":
    for part in [name for name in PARTS if name in sys.argv] or PARTS:
        PARTS[part]()
