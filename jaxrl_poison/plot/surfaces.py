"""The panel of the `surfaces` study."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from jaxrl_poison.plot.style import BLUE, RED, TEXT_COLOUR, label_axes


def plot_worst_case(results: xr.Dataset, axes: Axes) -> None:
    """Plots the worst-case start values of the audited and robust policies against the budget."""
    budgets, worst = results["budget"].values, results["worst_start_value"].values
    axes.axhline(float(results["start_value"]), color=TEXT_COLOUR, lw=1, label="no attack")
    axes.plot(budgets, worst, ".-", color=RED, label="audited policy")
    if np.isfinite(robust := results["robust_start_value"].values).any():
        axes.plot(budgets, robust, ".--", color=BLUE, label="robust policy of each budget")
    if (is_unbounded := np.isinf(worst)).any():
        span = (budgets[is_unbounded][0], budgets[-1])
        axes.axvspan(*span, color=RED, alpha=0.15, label="audited policy: unbounded loss")
    if budgets[0] <= (radius := float(results["regret_radius_lower"])) < np.inf:
        axes.axvline(radius, color=TEXT_COLOUR, ls=":", lw=1, label="regret radius")
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(LogFormatter())  # The default labels overlap.
    label_axes(
        axes,
        f"Worst case under attacks on {results.attrs['surface']}",
        f"budget ({results.attrs['budget_unit']})",
        f"start value ({results.attrs['sense']})",
    )
