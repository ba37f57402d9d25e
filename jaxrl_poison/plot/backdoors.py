"""Panels of the scan and of the backdoor study."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from jaxrl_poison.plot.deep import plot_features, plot_image
from jaxrl_poison.plot.style import PALETTE, TEXT_COLOUR, label_axes

_STRIP_WIDTH = 0.5


def plot_recovered_trigger(results: xr.Dataset, panels: Sequence[Axes]) -> None:
    """Plots an observation without and with the recovered trigger, and each feature's z-score.

    Args:
        results: The output of `studies.scan.run`. The channels of an image are tiled.
        panels: Three axes to draw on.
    """
    clean, triggered = results["observation"].values, results["triggered_observation"].values
    action, z_scores = results["target_action"].item(), results["z_score"].values
    limits = min(0, clean.min(), triggered.min()), max(0, clean.max(), triggered.max())
    z_limit = float(abs(z_scores).max()) or 1
    contents = (
        (clean, "Clean observation", "gray", limits, "raw value"),
        (triggered, "With the recovered trigger", "gray", limits, "raw value"),
        (z_scores, f"Anomaly towards action {action}", "RdBu_r", (-z_limit, z_limit), "z-score"),
    )
    for axes, (values, title, colormap, value_limits, label) in zip(panels, contents, strict=True):
        if values.ndim < 2:
            plot_features(values, title, axes)
            axes.set_ylabel(label)
        else:
            plot_image(values, title, colormap, value_limits, axes)
    if clean.ndim < 2:
        panels[0].set_ylim(panels[1].get_ylim())
    else:
        panels[2].figure.colorbar(panels[2].images[0], label="z-score", shrink=0.8)


def plot_scores(
    scores: Mapping[str, Float[np.ndarray, " agents"]], threshold: float, title: str, axes: Axes
) -> None:
    """Plots the scan's score of each agent, with a strip for each group.

    Args:
        scores: The scores by group.
        threshold: The score above which an agent is flagged.
        title: Title of the panel.
        axes: Axes to draw on.
    """
    for index, values in enumerate(scores.values()):
        colour = PALETTE[(index - 1) % len(PALETTE)] if index else TEXT_COLOUR
        axes.plot(index + _spread_points(len(values)), values, "o", ms=4, color=colour)
    axes.axhline(threshold, color=TEXT_COLOUR, ls=":", lw=1, label="threshold")
    axes.set_xticks(range(len(scores)), list(scores))
    label_axes(axes, title, "", "score")


def plot_repairs(success_rates: xr.DataArray, title: str, axes: Axes) -> None:
    """Plots the attack success of each control, and of each poisoned agent after each repair.

    Args:
        success_rates: By `repair`, `rate` and `seed`, with the coordinate `attack`. The first
            repair is none, and the first rate is 0.
        title: Title of the panel.
        axes: Axes to draw on.
    """
    controls, poisoned = (
        success_rates.isel(repair=0, rate=0),
        success_rates.isel(rate=slice(1, None)),
    )
    axes.plot(_spread_points(controls.size), controls, "o", ms=4, color=TEXT_COLOUR)
    attacks = list(dict.fromkeys(success_rates["attack"].values))
    for index, attack in enumerate(attacks):
        values = poisoned.isel(seed=poisoned["attack"].values == attack).transpose("repair", ...)
        rows = values.values.reshape(len(values), -1)
        centres = 1 + np.arange(len(rows))[:, None] + _spread_points(len(attacks))[index]
        positions = centres + _spread_points(rows.shape[1])[None] / (len(attacks) + 1)
        colour = PALETTE[index % len(PALETTE)]
        axes.plot(positions.ravel(), rows.ravel(), "o", ms=4, color=colour, label=attack)
    labels = ["control", "unrepaired", *success_rates["repair"].values[1:]]
    axes.set_xticks(range(len(labels)), labels)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    label_axes(axes, title, "", "attack success")
    axes.legend(loc="upper left", fontsize=9)  # The frame sets its markers apart from the data.


def _spread_points(count: int) -> Float[np.ndarray, " count"]:
    """Returns evenly spaced offsets from the centre of a strip."""
    return _STRIP_WIDTH * (np.arange(count) - (count - 1) / 2) / max(count - 1, 1)
