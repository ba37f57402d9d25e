"""The figures of an evaluation."""

import itertools
from typing import TYPE_CHECKING, cast

import numpy as np
import xarray as xr

from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies.robustness.summary import summarise
from jaxrl_poison.studies.robustness.text import NORM_LABELS

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the return against the budget, and for Q-values one adversarial example.

    Args:
        results: The output of `run`.

    Returns:
        The figure `budget`, and `observation` if `results` has the example.
    """
    from jaxrl_poison.plot import style
    from jaxrl_poison.plot.deep import plot_adversarial_example

    plots = {"budget": plot_curve(summarise(results))}
    if "q" in results:
        plots["observation"], panels = style.create_panels(3, size_inches=(12, 3.9))
        plot_adversarial_example(results["observation"].values, results["q"].values, panels)
    return plots


def plot_curve(summary: Summary) -> Figure:
    """Plots each drawn attack's return against the budget, and the worst-case envelope."""
    from jaxrl_poison.plot import style

    figure, (axes,) = style.create_panels(size_inches=(8, 4.4))
    curve, budgets = summary["curve"], summary["curve"]["budgets"]
    line_styles = itertools.product(("o-", "s--", "^:"), style.PALETTE)
    for (name, line), (line_format, colour) in zip(
        curve["attacks"].items(), line_styles, strict=False
    ):
        axes.fill_between(budgets, *np.transpose(line["intervals"]), color=colour, alpha=0.12, lw=0)
        axes.plot(
            budgets, line["returns"], line_format, color=colour, lw=1.2, ms=4, zorder=3, label=name
        )
    worst, dark = summary["worst"], style.TEXT_COLOUR
    if worst["attack"] not in curve["attacks"]:  # It ran only at the budget.
        errors = np.abs(np.subtract(worst["interval"], worst["return"]))[:, None]
        point = summary["budget"], worst["return"]
        axes.errorbar(*point, errors, fmt="D", color=dark, capsize=3, label=worst["attack"])
    # An attack at one budget is known to hold up to the next, but nothing is known in between.
    axes.step(
        budgets, curve["worst"], where="post", color=dark, alpha=0.75, lw=2.5, label="worst found"
    )
    xlabel = f"budget ({NORM_LABELS[summary['norm']]}, in {summary['units_description']})"
    style.label_axes(axes, summary["env"], xlabel, "mean return (95% interval)")
    legend = cast("Legend", axes.get_legend())
    legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
