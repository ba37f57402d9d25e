"""Runs every study that the docs report, prints its results, and regenerates docs/figures.

Usage: `python benchmarks/figures.py [NAME ...]`, from the repository root. It takes about 80
minutes on two cores, stores its results under results/docs, and resumes after an interruption.
"""

import shutil
import sys
from pathlib import Path

from jaxrl_poison.cli import main

# Each job's command, and those of its figures that the docs show.
JOBS = {
    "simulate": ("simulate reservoir", ["bounds"]),
    "random-walk": ("study random-walk", []),
    "theorems": ("study theorems", []),
    "reservoir": ("study reservoir", []),
    "tabular": ("study arena --half tabular", ["arena"]),
    "breakout": ("study resilience", ["training", "tests"]),
    "acrobot": ("study resilience --env Acrobot-v1", ["training", "tests"]),
    "breakout-defences": ("study arena --half deep", ["arena"]),
    "acrobot-defences": ("study arena --env Acrobot-v1", []),
    "plain": ("train Breakout-MinAtar", []),
    "plain-test": ("evaluate results/docs/plain", ["observation"]),
    "radial": ("train Breakout-MinAtar --defence radial", []),
    "radial-test": ("evaluate results/docs/radial", []),
}
HELD_OUT_SEEDS = [*range(300, 310), *range(400, 410)]


def print_scores():
    """Prints the clean returns of the preset agents on held-out seeds."""
    import jaxrl_poison as jp
    from jaxrl_poison import deep

    cases = [("CartPole-v1", "noisy", 20), ("CartPole-v1", "epsilon", 20)]
    cases += [("Acrobot-v1", "epsilon", 10), ("Freeway-MinAtar", "epsilon", 2)]
    for env, exploration, seed_count in cases:
        grid = {"agent.exploration": [exploration]}
        seeds = HELD_OUT_SEEDS[:seed_count]
        results = jp.sweep(deep.Trial(env=env), grid, seeds, outputs="clean_return")
        print(env, exploration, results["clean_return"].values.round(1).ravel(), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*JOBS, "scores"]:
        if name == "scores":
            print_scores()
            continue
        command, figures = JOBS[name]
        print(f"\n$ jaxrl-poison {command}", flush=True)
        if exit_code := main([*command.split(), "--out", f"results/docs/{name}"]):
            sys.exit(exit_code)
        for figure in figures:
            figure_path = Path("results/docs", name, f"{figure}.png")
            shutil.copy(figure_path, f"docs/figures/{name}-{figure}.png")
