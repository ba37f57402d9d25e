"""Panels of the `reservoir` study."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_poison.plot.intervals import plot_intervals
from jaxrl_poison.plot.style import BLUE, RED, TEXT_COLOUR, label_axes


def plot_success_rates(intervals: xr.Dataset, control_rate: float, axes: Axes) -> None:
    """Plots the fraction of seeds in which Q-learning learns the target, against the margin.

    Args:
        intervals: `mean`, `low` and `high` of that fraction, by `steps` and `margin`.
        control_rate: The highest such fraction without an attack.
        axes: Axes to draw on.
    """
    plot_intervals(intervals, "margin", "steps", axes, "{:,} steps")
    axes.axhline(control_rate, color=TEXT_COLOUR, ls="--", lw=1, label="no attack")
    margins = intervals["margin"].values
    axes.set_xscale("symlog", linthresh=margins[margins > 0].min(initial=1))
    axes.set_xlim(left=0)
    ylabel = "fraction of seeds (95% interval)"
    label_axes(axes, "Attack success rate against Q-learning", "margin (cost)", ylabel)


def plot_minimum_norms(results: xr.Dataset, axes: Axes) -> None:
    """Plots the minimum attack's norm under each threat model, and the contraction radius."""
    norms = results["price"].values
    is_feasible = norms < np.inf
    bars = axes.barh(results["threat"].values, np.where(is_feasible, norms, 0), 0.6, color=BLUE)
    labels = [f"{norm:.2f}" if norm < np.inf else "infeasible" for norm in norms]
    axes.bar_label(bars, labels, padding=3)
    radius = float(results["contraction_radius"])
    axes.plot([radius] * 2, [-0.5, is_feasible.sum() - 0.5], color=RED, label="Theorem 1.3")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    label_axes(axes, "Minimum attack at margin 0", "norm of the cost perturbation", "")
