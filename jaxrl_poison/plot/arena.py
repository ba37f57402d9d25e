"""Heat map of attacks against defences."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import TEXT_COLOUR, label_axes


def plot_heat_map(
    cells: xr.Dataset, title: str, axes: Axes, *, higher_is_better: bool = False
) -> None:
    """Plots a table in which a darker cell is a worse outcome for the defender.

    Args:
        cells: `mean`, `mean_text` and `interval_text`, by `attack` and `defence` in that order.
        title: Title of the panel.
        axes: Axes to draw on.
        higher_is_better: Whether the defender prefers a high `mean`.
    """
    losses = cells["mean"].values * (-1.0 if higher_is_better else 1.0)
    finite_losses = losses[np.isfinite(losses)]
    offset, span = (finite_losses.min(), np.ptp(finite_losses)) if finite_losses.size else (0, 0)
    intensities = np.clip((losses - offset) / (span or 1), 0, 1)
    axes.imshow(intensities, cmap="Oranges", vmin=0, vmax=1, aspect="auto")
    for (row, column), intensity in np.ndenumerate(intensities):
        colour = "white" if intensity > 0.65 else TEXT_COLOUR
        mean = cells["mean_text"].values[row, column]
        interval = cells["interval_text"].values[row, column]
        axes.text(column, row + 0.03, mean, ha="center", va="bottom", color=colour, size=10)
        axes.text(column, row + 0.1, interval, ha="center", va="top", color=colour, size=7)
    for axis, dim in ((axes.xaxis, "defence"), (axes.yaxis, "attack")):
        labels = [str(label) for label in cells[dim].values]
        axis.set_ticks(range(len(labels)), labels, size=9, parse_math=False)
    label_axes(axes, title, "defence", "attack")
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
