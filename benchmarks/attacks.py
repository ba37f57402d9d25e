"""Minimum-norm attacks on 1,000 MDPs, compared with HiGHS and Clarabel, and on one large MDP.

Usage: `python benchmarks/attacks.py [linf l1 l2 | random | grid]`. Each peer gets prebuilt
matrices in the faster of two formulations, and only its solver call is timed.
"""

import sys
import time
from typing import NamedTuple

import clarabel
import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from timing import get_peak_gigabytes, measure_seconds, record_measurement

from jaxrl_poison import tabular

MODEL_COUNT, PEER_MODEL_COUNT, MARGIN = 1000, 100, 0.1


class Problem(NamedTuple):
    """Minimise `x @ hessian @ x / 2 + cost @ x` subject to `matrix @ x <= upper_bound`."""

    hessian: sparse.csc_array
    cost: np.ndarray
    matrix: sparse.csc_array
    upper_bound: np.ndarray


def build_problem(mdp, target, norm, uses_values):
    """Builds the attack's LP or QP.

    The first `num_states` variables are the perturbed state values if `uses_values`, and otherwise
    the perturbations of the target's pairs. The others bound the perturbations' magnitudes.
    """
    state_count, pair_count = mdp.num_states, mdp.num_states * mdp.num_actions
    transitions = np.zeros((*mdp.shape, state_count))
    np.put_along_axis(transitions, mdp.successor, mdp.probability, -1)
    is_target = (target[:, None] == np.arange(mdp.num_actions)).ravel()
    # Maps state values to the cost at which each pair's Q-value equals its state's value.
    bellman = (np.eye(state_count)[:, None] - mdp.discount * transitions).reshape(pair_count, -1)
    offset = MARGIN * ~is_target - mdp.mean_payoff.ravel()
    if not uses_values:
        bellman = bellman @ np.linalg.inv(bellman[is_target]).round(14)
        bellman[is_target], offset = np.eye(state_count), offset - bellman @ offset[is_target]
    epigraph = np.ones((pair_count, 1)) if norm == "linf" else np.eye(pair_count)
    # Lowering a non-target cost never helps, and only in l1 would it reduce the objective.
    has_lower_bound = is_target | (norm == "l1")
    blocks = [
        [bellman, -epigraph],
        [-(bellman * is_target[:, None])[has_lower_bound], -epigraph[has_lower_bound]],
    ]
    objective = np.append(np.zeros(state_count), np.ones(epigraph.shape[1]))
    is_quadratic = norm == "l2"
    return Problem(
        hessian=sparse.diags_array(objective * is_quadratic, format="csc"),
        cost=objective * (not is_quadratic),
        matrix=sparse.csc_array(np.block(blocks)),
        upper_bound=np.append(-offset, (offset * is_target)[has_lower_bound]),
    )


def solve_with_highs(problem):
    return linprog(problem.cost, problem.matrix, problem.upper_bound, bounds=(None, None)).fun


def solve_with_clarabel(problem):
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    cones = [clarabel.NonnegativeConeT(len(problem.upper_bound))]
    minimum = clarabel.DefaultSolver(*problem, cones, settings).solve().obj_val
    return minimum if problem.cost.any() else np.sqrt(2 * minimum)


def measure_peer(solver, problems, expected_norms):
    """Returns attacks per second, and the largest relative difference from `expected_norms`."""

    def solve_all():
        return [solver(problem) for problem in problems]

    difference = np.abs(np.array(solve_all()) / expected_norms - 1).max()
    return len(problems) / measure_seconds(solve_all, 2), difference


def benchmark_batch(norm):
    models = list(tabular.garnets(MODEL_COUNT))
    targets = np.random.default_rng(0).integers(4, size=(MODEL_COUNT, 20))

    def solve_attacks():
        return tabular.cheapest_attack(models, targets, norm=norm, margin=MARGIN)

    start_time = time.perf_counter()
    norms = solve_attacks().size[:PEER_MODEL_COUNT]
    first_call_seconds = time.perf_counter() - start_time
    rate = MODEL_COUNT / measure_seconds(solve_attacks, 5)

    peer_inputs = list(zip(models, targets, strict=True))[:PEER_MODEL_COUNT]
    formulations = [
        [build_problem(mdp, target, norm, uses_values) for mdp, target in peer_inputs]
        for uses_values in (True, False)
    ]
    solvers = {"Clarabel": solve_with_clarabel}
    if norm != "l2":
        solvers["HiGHS"] = solve_with_highs
    peer_rates, differences = {}, {}
    for name, solver in solvers.items():
        peer_rates[name], differences[name] = max(
            measure_peer(solver, problems, norms) for problems in formulations
        )
    record_measurement(norm, "attacks/s", rate, peer_rates)
    details = ", ".join(f"{name} {difference:.0e}" for name, difference in differences.items())
    print(f"  first call {first_call_seconds:.1f} s; largest relative difference: {details}")


def make_large_gridworld():
    rows = ["S" + "." * 70, *(("." * (3 + n % 7) + "H") * 20 for n in range(69)), "." * 70 + "G"]
    return tabular.gridworld([row[:71] for row in rows], discount=0.99)


def benchmark_large_model(mdp):
    def run_timed(name, function):
        start_time = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - start_time
        print(f"{mdp} {name}: {seconds:.1f} s, peak RSS {get_peak_gigabytes():.2f} GB", flush=True)
        return result

    policy = run_timed("solve", lambda: tabular.solve(mdp)).policy
    radius = run_timed("radius", lambda: tabular.attack_radius(mdp))
    print("  bounds", radius.lower, radius.upper)
    solution = run_timed("attack", lambda: tabular.cheapest_attack(mdp, {0: (policy[0] + 1) % 4}))
    print(" ", solution.status, solution.size)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("linf", "l1", "l2"):
        if name == "grid":
            benchmark_large_model(make_large_gridworld())
        elif name == "random":
            benchmark_large_model(tabular.garnet(5000))
        else:
            benchmark_batch(name)
