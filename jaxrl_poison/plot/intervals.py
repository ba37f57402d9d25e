"""Line plots of means with confidence bands."""

import itertools

import xarray as xr
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import PALETTE

_MAX_MARKED_POINTS = 9


def plot_intervals(
    intervals: xr.Dataset, x_dim: str, line_dim: str, axes: Axes, label_format: str = "{}"
) -> None:
    """Plots one line and one confidence band for each label of `line_dim`.

    Args:
        intervals: The variables `mean`, `low` and `high`, by `x_dim` and `line_dim`.
        x_dim: Dimension whose coordinate is on the x axis.
        line_dim: Dimension that distinguishes the lines.
        axes: Axes to draw on.
        label_format: Format string that converts a label of `line_dim` to a legend entry.
    """
    x = intervals[x_dim]
    marker = "o" if x.size <= _MAX_MARKED_POINTS else None
    for label, colour in zip(intervals[line_dim].values, itertools.cycle(PALETTE)):
        line = intervals.sel({line_dim: label})
        axes.fill_between(x, line["low"], line["high"], color=colour, alpha=0.15, lw=0)
        axes.plot(x, line["mean"], color=colour, marker=marker, label=label_format.format(label))
