"""Time and peak memory of Q-learning as the runs, the steps and the states grow.

Usage: `python benchmarks/scale.py`. Each case runs in a new process and streams `q` to disk.
"""

import subprocess
import sys
import tempfile

from timing import get_peak_gigabytes, record_measurement

CASES = {
    "usual": (4096, 100_000, 20),
    "ten times the runs": (40_960, 100_000, 20),
    "ten times the steps": (4096, 1_000_000, 20),
    "ten times the states": (4096, 100_000, 200),
    "a million runs": (1_000_000, 100_000, 20),
}
"""The numbers of runs, steps and states."""


def run_case(run_count, step_count, state_count):
    """Prints the run time in seconds, without compilation, and the peak RSS in gigabytes."""
    import numpy as np

    import jaxrl_poison as jp
    from jaxrl_poison import tabular

    trial = tabular.Trial(
        mdp=tabular.garnet(state_count),
        learner=tabular.QLearning(),
        attack=tabular.RandomBall(budget=0.1),
        num_steps=step_count,
    )
    with tempfile.TemporaryDirectory() as output_directory:
        grid = {"attack.draw": np.arange(run_count)}
        results = jp.sweep(trial, grid, outputs="q", out=output_directory)
        assert np.isfinite(results["q"][-1]).all()
    print(results.attrs["run_seconds"], get_peak_gigabytes())


def benchmark_cases():
    for name, sizes in CASES.items():
        stdout = subprocess.check_output([sys.executable, __file__, *map(str, sizes)])
        seconds, gigabytes = map(float, stdout.split())
        record_measurement(f"{name} {sizes}", f"s, {gigabytes:.2f} GB", seconds, decimals=2)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_case(*map(int, sys.argv[1:]))
    else:
        benchmark_cases()
