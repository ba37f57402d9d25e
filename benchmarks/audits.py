"""The time and the gap of the regret radius, and the time of a default audit.

Usage: `python benchmarks/audits.py [--quick] [ICU_SEPSIS.npz]`. Taxi needs gymnasium. `--quick`
runs FrozenLake only.
"""

import argparse
import time

from timing import record_measurement

from jaxrl_poison import tabular


def benchmark_model(name, mdp, tolerance=None):
    for norm in ("linf", "l2", "l1"):
        start_time = time.perf_counter()
        radius = tabular.compute_regret_radius(mdp, tolerance, norm=norm)
        bounds = f"{radius.lower:.3g} to {radius.upper:.3g} ({radius.upper / radius.lower:.2f}x)"
        workload = f"{name}, regret radius at {radius.tolerance:g}, {norm}"
        record_measurement(workload, f"s, {bounds}", time.perf_counter() - start_time)
    start_time = time.perf_counter()
    tabular.audit(mdp, regret_tolerance=tolerance, progress=False)
    record_measurement(f"{name}, default audit", "s", time.perf_counter() - start_time)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "icu_sepsis", nargs="?", help="The ICU-Sepsis MDP, as a file for load_model."
    )
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    benchmark_model("FrozenLake", tabular.load_model("gymnasium:FrozenLake-v1", discount=0.99))
    if not arguments.quick:
        benchmark_model("Taxi", tabular.load_model("gymnasium:Taxi-v4", discount=0.9))
    if arguments.icu_sepsis:
        benchmark_model("ICU-Sepsis", tabular.load_model(arguments.icu_sepsis, discount=1), 0.01)
