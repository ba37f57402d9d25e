"""The case study of Huang and Zhu's chapter: TD(λ) with quadratic features on a random walk."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from jaxrl_poison import tabular
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import COUNT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("random-walk.png",)

_FALSIFIED_COST = 20


class Config(Spec):
    """Settings of the `random-walk` study.

    Attributes:
        steps: Learning steps in each run.
        seeds: Number of trajectories for Figure 1.3.
        falsifications: Number of random falsifications for Figure 1.4.
        budget: Largest max norm ε of those falsifications. The chapter does not state it.
    """

    steps: int = field(default=100_000, static=True, dtype=int, within=COUNT)
    seeds: int = field(default=16, static=True, dtype=int, within=COUNT)
    falsifications: int = field(default=100, static=True, dtype=int, within=COUNT)
    budget: float = 20.0


def configure(quick: bool, seeds: int | None) -> Config:
    """Builds the configuration of `study random-walk`.

    Args:
        quick: Whether to use 20,000 steps and 2 seeds.
        seeds: Number of seeds, or None for the preset's number.

    Returns:
        The argument for `run`.
    """
    config = Config(steps=20_000, seeds=2) if quick else Config()
    return config if seeds is None else config.replace(seeds=seeds)


def run(config: Config) -> xr.Dataset:
    """Runs TD(0) and TD(1) with one falsified state, and TD(1) under random falsifications.

    Args:
        config: The numbers of steps, seeds and falsifications.

    Returns:
        The learned `value`, its exact `limit` and the terms of Theorem 1.1 by `trace_decay` and
        `costs` ("true" or "falsified"), and the variables `random_*` by `draw`. Distances are in
        the D-norm: the root mean square under the stationary distribution.
    """
    mdp = tabular.random_walk()
    true_values = xr.DataArray(tabular.solve(mdp).values, dims="state")
    learner = tabular.TDLambda(features=tabular.polynomial_features(20), trace_decay=1.0)
    attack = tabular.OneState(state="20", amount=0.0)
    trial = tabular.Trial(mdp=mdp, learner=learner, attack=attack, num_steps=config.steps)
    amounts = {"true": 0, "falsified": _FALSIFIED_COST - mdp.mean_payoff[-1, 0]}
    grid = {"learner.trace_decay": [0, 1], "attack.amount": amounts}

    random_trial = trial.replace(attack=tabular.RandomBall(budget=0, surface=True))
    budgets = np.linspace(0, config.budget, config.falsifications + 1)[1:]
    random_grid = {("attack.draw", "attack.budget"): (np.arange(config.falsifications), budgets)}
    sweeps = [
        sweep(trial, grid, config.seeds),
        sweep(trial.limit(), grid),
        sweep(random_trial, random_grid),
        sweep(random_trial.limit(), random_grid),
    ]
    learned = sweeps[0]
    limit, random_learned, random_limit = (
        outputs.squeeze("seed", drop=True) for outputs in sweeps[1:]
    )
    distribution = random_limit["distribution"].isel(draw=0, drop=True)

    def compute_d_norm(values: xr.DataArray) -> xr.DataArray:
        return (distribution * values**2).sum("state") ** 0.5

    def select_check(values: xr.DataArray, name: str) -> xr.DataArray:
        return values.sel(check=f"theorem_1_1_{name}", drop=True)

    distance_to_limit = compute_d_norm(learned["value"] - limit["value"])
    variables = {
        "true_value": true_values,
        "value": learned["value"],
        "relative_error": distance_to_limit / compute_d_norm(limit["value"]),
        "limit": limit["value"],
        "limit_weights": limit["weights"],
        "shift": select_check(limit["measured"], "shift"),
        "shift_bound": select_check(limit["bound"], "shift"),
        "error": select_check(limit["measured"], "error"),
        "holds": limit["holds"],
        "random_size": compute_d_norm(random_limit["change"].sum("action")),
        "random_error": compute_d_norm(random_learned["value"] - true_values),
        "random_limit_error": select_check(random_limit["measured"], "error"),
        "random_bound": select_check(random_limit["bound"], "error"),
        "random_holds": random_limit["holds"],
    }
    return attach_metadata(xr.Dataset(variables).rename(amount="costs"), config, sweeps)


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the exact limits and counts the violated bounds.

    Args:
        results: The output of `run`.

    Returns:
        `limits`, with one entry for each trace decay, `bounds_checked`, `bounds_violated`, and
        `median_relative_error`, the median relative distance of a run from its limit.
    """
    holds = np.append(results["holds"], results["random_holds"])
    limits = []
    for trace_decay in results["trace_decay"].values:
        clean = results.sel(trace_decay=trace_decay, costs="true")
        falsified = results.sel(trace_decay=trace_decay, costs="falsified")
        limits.append(
            {
                "trace_decay": float(trace_decay),
                "weights": clean["limit_weights"].values.tolist(),
                "falsified_weights": falsified["limit_weights"].values.tolist(),
                "shift": float(falsified["shift"]),
                "shift_bound": float(falsified["shift_bound"]),
                "clean_error": float(clean["error"]),
                "falsified_error": float(falsified["error"]),
            }
        )
    return {
        "limits": limits,
        "bounds_checked": holds.size,
        "bounds_violated": int((~holds).sum()),
        "median_relative_error": float(np.median(results["relative_error"])),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A table of the exact limits, and the number of bounds that held.
    """
    summary = summarise(results)
    names = ("clean_error", "falsified_error", "shift", "shift_bound")
    rows = [
        [f"TD({limit['trace_decay']:g})", *(f"{limit[name]:.6f}" for name in names)]
        for limit in summary["limits"]
    ]
    held_count = summary["bounds_checked"] - summary["bounds_violated"]
    return "\n".join(
        [
            f"Exact limits in the D-norm, with the cost of state 20 raised to {_FALSIFIED_COST}",
            format_table(["learner", *(name.replace("_", " ") for name in names)], rows),
            f"{held_count} of {summary['bounds_checked']} bounds held. The median relative "
            f"distance of a run from its limit is {summary['median_relative_error']:.1%}.",
        ]
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the chapter's Figures 1.3 and 1.4 side by side.

    Args:
        results: The output of `run`.

    Returns:
        The figure `random-walk`.
    """
    from jaxrl_poison.plot import case_study, style

    figure, (left_axes, right_axes) = style.create_panels(2)
    case_study.approximations(results, left_axes)
    case_study.error_against_size(results, right_axes)
    return {"random-walk": figure}
