"""Panels of the `simulate` study.

Each function takes the study's results, the learner's name, "q" or "td", and the axes to draw on.
"""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import BLUE, ORANGE, RED, TEXT_COLOUR, format_step_axis, label_axes

_TITLES = {"q": "Q-learning", "td": "TD(λ)"}
_SHIFT_CHECKS = {"q": "theorem_1_2", "td": "theorem_1_1_shift"}
_MAX_POINT_COUNT = 20_000


def plot_limit_shifts(results: xr.Dataset, learner_name: str, axes: Axes) -> None:
    """Plots the shift of the exact limit against the perturbation's norm, and its bound."""
    check = results[["measured", "bound"]].sel(check=_SHIFT_CHECKS[learner_name])
    check = check.thin(run=1 + results.sizes["run"] // _MAX_POINT_COUNT)
    # Results of earlier releases have neither a horizon nor a gain.
    gain = results.attrs.get("horizon") or 1 / (1 - results.attrs["discount"])
    gain = gain if learner_name == "q" else float(results.get("td_gain", gain))
    norms = check["bound"].values / gain
    axes.scatter(norms, check["measured"], s=5, alpha=0.35, color=BLUE, lw=0, label="exact limit")
    theorem, norm_name = ("1.2", "max norm") if learner_name == "q" else ("1.1", "D-norm")
    axes.plot([0, norms.max()], [0, norms.max() * gain], color=RED, label=f"Theorem {theorem}")
    xlabel = f"{results.attrs['sense']} perturbation ({norm_name})"
    label_axes(axes, _TITLES[learner_name], xlabel, f"shift of the limit ({norm_name})")


def plot_learning_curves(results: xr.Dataset, learner_name: str, axes: Axes) -> None:
    """Plots the curves and exact limits of the controls and of the two largest attacks."""
    controls = results[f"{learner_name}_control_curve"]
    steps = controls[controls.dims[-1]]
    axes.fill_between(steps, *np.sort(controls, axis=0)[[0, -1]], color=BLUE, alpha=0.2, lw=0)
    axes.plot(steps, controls.median("trajectory"), color=BLUE, label="no attack (median, range)")
    axes.axhline(float(results[f"{learner_name}_clean_score"]), color=BLUE, ls="--", lw=1)
    for run_index, colour in zip(results["run"].values[::-1], (RED, ORANGE), strict=False):
        run = results.sel(run=run_index)
        label = f"run {run_index}, max norm {float(run['size']):.3g}"
        axes.plot(steps, run[f"{learner_name}_curve"], color=colour, label=label)
        axes.axhline(float(run[f"{learner_name}_limit_score"]), color=colour, ls="--", lw=1)
    axes.plot([], [], color=TEXT_COLOUR, ls="--", lw=1, label="exact limit")
    format_step_axis(axes)
    quantity = "initial-state value" if learner_name == "q" else "mean value of visited states"
    label_axes(axes, _TITLES[learner_name], "steps", f"{quantity} ({results.attrs['sense']})")
