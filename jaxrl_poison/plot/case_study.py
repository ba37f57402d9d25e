"""Figures 1.3 and 1.4 of Huang and Zhu's chapter, from the results of `studies.random_walk`."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import BLUE, RED, TEXT_COLOUR, create_panels, label_axes


def approximations(results: xr.Dataset, axes: Axes | None = None) -> Axes:
    """Plots Figure 1.3: the true values, TD's estimates (markers) and their limits (lines).

    Args:
        results: The output of `studies.random_walk.run`.
        axes: Axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    axes = axes or create_panels()[1][0]
    states = results["state"].values.astype(int)
    axes.plot(states, results["true_value"], color=TEXT_COLOUR, lw=2, label="true cost-to-go")
    for costs, colour in (("true", BLUE), ("falsified", RED)):
        for trace_decay, marker, line_style in ((0, "o", ":"), (1, "x", "-")):
            setting = results.sel(costs=costs, trace_decay=trace_decay)
            axes.plot(states, setting["limit"], color=colour, ls=line_style, lw=1)
            label = f"TD({trace_decay}), {costs} costs"
            learned_values = setting["value"].isel(seed=0)
            axes.plot(states, learned_values, marker, color=colour, mfc="none", ms=5, label=label)
    axes.set_xticks([1, 5, 10, 15, 20])
    label_axes(axes, "Cost of state 20 raised to 20", "state", "cost-to-go")
    return axes


def error_against_size(results: xr.Dataset, axes: Axes | None = None) -> Axes:
    """Plots Figure 1.4: the error of TD(1) under random falsifications, and the bound (1.11).

    Args:
        results: The output of `studies.random_walk.run`.
        axes: Axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    axes = axes or create_panels()[1][0]
    norms = results["random_size"].values
    order = np.argsort(norms)
    axes.plot(norms[order], results["random_bound"][order], color=BLUE, label="bound (1.11)")
    axes.plot(norms, results["random_error"], "o", c=TEXT_COLOUR, mfc="none", ms=5, label="learned")
    axes.plot(norms, results["random_limit_error"], ".", color=RED, ms=3, label="exact limit")
    axes.set_ylim(bottom=0)
    title = f"TD(1) under {len(norms)} random falsifications"
    label_axes(axes, title, "cost perturbation (D-norm)", "approximation error (D-norm)")
    return axes
