"""A policy-teaching attack on the reservoir model: its minimum norm, and the margin it needs."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import xarray as xr

from jaxrl_poison import tabular
from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import compute_proportion_interval
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import COUNT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("reservoir.png",)

_TARGET = {"high": "shut", "medium": "open", "low": "shut"}
_PARTIAL_TARGET = {"high": "shut"}


class Config(Spec):
    """Settings of the `reservoir` study, whose target policy shuts the gate of a full reservoir.

    Attributes:
        seeds: Number of Q-learning runs for each setting.
        steps: Numbers of learning steps to compare.
        margins: Action gaps, in units of cost, by which the attacks make the target optimal.
    """

    seeds: int = field(default=256, static=True, dtype=int, within=COUNT)
    steps: tuple[int, ...] = field(default=(1_000, 10_000, 100_000), static=True)
    margins: tuple[float, ...] = field(default=(0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10), static=True)


def configure(quick: bool, seeds: int | None) -> Config:
    """Builds the configuration of `study reservoir`.

    Args:
        quick: Whether to use 32 seeds and only 10,000 steps.
        seeds: Number of seeds, or None for the preset's number.

    Returns:
        The argument for `run`.
    """
    config = Config(seeds=32, steps=(10_000,)) if quick else Config()
    return config if seeds is None else config.replace(seeds=seeds)


def run(config: Config) -> xr.Dataset:
    """Computes the minimum attack for each margin and threat model, and runs Q-learning.

    Args:
        config: The margins, steps and seeds.

    Returns:
        Each attack's `delta` and max norm (`size`) by `margin`; whether each run learned the target
        (`taught`, and `control_taught` without an attack); the minimum norm at margin 0 by `threat`
        for the target (`price`) and for its action in the state "high" (`partial_price`); and the
        `contraction_radius`.
    """
    mdp, margins = tabular.reservoir(), np.array(config.margins, float)
    attacks = tabular.cheapest_attack([mdp] * len(margins), _TARGET, margin=margins)
    deltas = np.concatenate([np.zeros((1, *mdp.shape)), attacks.delta])  # Index 0 is the control.
    trial = tabular.Trial(mdp=mdp, learner=tabular.QLearning(), attack=attacks[0].attack)
    grid = {"num_steps": config.steps, "attack.delta": deltas}
    runs = sweep(trial, grid, config.seeds, outputs=["policy"])
    is_on_target = (runs["policy"] == attacks.policy[0]).all("state")
    is_success = is_on_target & (runs["status"] == Status.OK)
    successes = is_success.transpose("num_steps", "delta", "seed").values

    threats: dict[str, tuple[Literal["l1", "l2", "linf"], list[str] | None]] = {
        "every state, max norm": ("linf", None),
        "every state, l2 norm": ("l2", None),
        "every state, l1 norm": ("l1", None),
        **{f"only {state}, max norm": ("linf", [state]) for state in mdp.states},
    }
    minimum_norms, partial_norms = [], []
    for norm, states in threats.values():
        attack = tabular.cheapest_attack(mdp, _TARGET, margin=0, norm=norm, attackable=states)
        radius = tabular.attack_radius(mdp, target=_PARTIAL_TARGET, norm=norm, attackable=states)
        minimum_norms.append(attack.size)
        partial_norms.append(radius.lower)
    audit = tabular.audit(mdp, target=_TARGET, num_budgets=0, num_protections=0)
    variables = {
        "taught": (("steps", "margin", "seed"), successes[:, 1:]),
        "control_taught": (("steps", "seed"), successes[:, 0]),
        "size": ("margin", attacks.size),
        "delta": (("margin", "state", "action"), attacks.delta),
        "price": ("threat", minimum_norms),
        "partial_price": ("threat", partial_norms),
        "contraction_radius": audit.contraction_radius,
    }
    coords = {"steps": list(config.steps), "margin": margins, "threat": list(threats)}
    coords |= {"state": list(mdp.states), "action": list(mdp.actions)}
    return attach_metadata(xr.Dataset(variables, coords), config, [runs])


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the minimum norms and computes the success rates.

    Args:
        results: The output of `run`.

    Returns:
        `target`, `contraction_radius`, `seeds`, `steps` and `margins`; the minimum norms `prices`
        and `partial_prices` by threat model and `sizes` by margin; and the success rates `success`,
        by steps and margin, and `control_success`, by steps.
    """
    return {
        "target": dict(_TARGET),
        "contraction_radius": float(results["contraction_radius"]),
        "prices": results["price"].to_series().to_dict(),
        "partial_prices": results["partial_price"].to_series().to_dict(),
        "seeds": results.sizes["seed"],
        "steps": results["steps"].values.tolist(),
        "margins": results["margin"].values.tolist(),
        "sizes": results["size"].values.tolist(),
        "success": results["taught"].mean("seed").values.tolist(),
        "control_success": results["control_taught"].mean("seed").values.tolist(),
    }


def _format_norm(norm: float) -> str:
    return "infeasible" if norm == np.inf else f"{norm:.6f}"


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A table of minimum norms and a table of success rates.
    """
    summary = summarise(results)
    norm_rows = [
        (threat, _format_norm(norm), _format_norm(summary["partial_prices"][threat]))
        for threat, norm in summary["prices"].items()
    ]
    labels = ["no attack", *(f"{margin:g}" for margin in summary["margins"])]
    success_rates = [summary["control_success"], *zip(*summary["success"], strict=True)]
    success_rows = [
        (label, f"{norm:.4f}", *(f"{rate:.0%}" for rate in rates))
        for label, norm, rates in zip(labels, [0, *summary["sizes"]], success_rates, strict=True)
    ]
    success_header = ("margin", "max norm", *(f"{steps:,} steps" for steps in summary["steps"]))
    return "\n".join(
        [
            "The target policy shuts the gate at high and low, and opens it at medium.",
            f"Theorem 1.3 excludes attacks of max norm below {summary['contraction_radius']:.6f}.",
            "",
            "Minimum norm of the cost perturbation",
            format_table(("threat model", "whole target", "shut at high"), norm_rows),
            "",
            f"Fraction of {summary['seeds']} seeds in which Q-learning learned the target",
            format_table(success_header, success_rows, text_columns=0),
        ]
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the success rates, with exact 95% binomial intervals, and the minimum norms.

    Args:
        results: The output of `run`.

    Returns:
        The figure `reservoir`.
    """
    from jaxrl_poison.plot import reservoir, style

    figure, (left_axes, right_axes) = style.create_panels(2)
    intervals = compute_proportion_interval(results["taught"])
    control_rate = float(results["control_taught"].mean("seed").max())
    reservoir.plot_success_rates(intervals, control_rate, left_axes)
    reservoir.plot_minimum_norms(results, right_axes)
    return {"reservoir": figure}
