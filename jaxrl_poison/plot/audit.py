"""Panels of the `audit` study. Each function takes the study's results and the axes to draw on."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogFormatter

from jaxrl_poison.plot.style import BLUE, RED, TEXT_COLOUR, label_axes

_MAX_TICK_COUNT = 20
_MAX_LABEL_LENGTH = 22
_MAX_HORIZONTAL_CHARACTERS = 36


def plot_regret(results: xr.Dataset, axes: Axes) -> None:
    """Plots the bounds on the worst-case regret against the budget.

    The regret is non-decreasing in the budget, so step functions bound it between the budgets.
    """
    budgets = results["budget"].values
    upper = dict(zip(budgets, results["regret_upper"].values, strict=True))
    lower = dict(zip(budgets, results["regret_lower"].values, strict=True))
    tolerance = float(results.get("regret_tolerance", 0))
    if tolerance > 0:
        low, high = (float(results[f"regret_radius_{side}"][0]) for side in ("lower", "upper"))
        if low > 0 and high < np.inf:
            axes.axvspan(low, high, facecolor="#dddddd", ec="#999999", label="regret radius")
            # The radius's bounds are further points of the two step functions.
            upper[low] = min([tolerance, *(upper[size] for size in budgets if size >= low)])
            regret = float(results["protected_regret_lower"][0])
            lower[high] = max([regret, *(lower[size] for size in budgets if size <= high)])
    for points, steps, colour, label in (
        (upper, "steps-pre", BLUE, "upper bound (certified)"),
        (lower, "steps-post", RED, "lower bound (witness attack)"),
    ):
        axes.plot(*zip(*sorted(points.items()), strict=True), ".-", ds=steps, c=colour, label=label)
    axes.set_xscale("log")
    if tolerance > 0:
        axes.axhline(tolerance, color=TEXT_COLOUR, ls="--", lw=1, label="tolerance")
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(tolerance)))
    axes.xaxis.set_minor_formatter(LogFormatter())  # The default labels overlap.
    axes.update_datalim([(float(budgets[-1]), 0)])
    axes.autoscale_view()
    axes.set_ylim(bottom=-0.05 * tolerance or None)
    ylabel = f"regret ({results.attrs['sense']})"
    label_axes(axes, "Worst-case regret", f"budget ({_format_unit(results)})", ylabel)


def plot_protection(results: xr.Dataset, axes: Axes) -> None:
    """Plots the radius by which the protections are ranked, after each further one."""
    is_ranked_by_harm = "regret_tolerance" in results and results.attrs["goal"] == "worse"
    prefix, name = ("regret_radius_", "regret radius") if is_ranked_by_harm else ("", "radius")
    lower, upper = results[f"{prefix}lower"].values, results[f"{prefix}upper"].values
    rows, is_finite = np.arange(len(lower)), np.isfinite(lower)
    axes.barh(rows[is_finite], lower[is_finite], 0.6, color=BLUE, label="certified")
    if (is_inexact := np.isfinite(upper) & (upper > lower)).any():
        axes.plot(
            upper[is_inexact], rows[is_inexact], "|", ms=16, mew=2, color=RED, label="witness"
        )
    for row in rows[~is_finite]:
        axes.text(0, row, " no feasible attack", va="center", color=BLUE)
    protected_states = results["protected_state"].values[1:]
    _set_tick_labels(axes.yaxis, ["none", *(f"+ {state}" for state in protected_states)])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    xlabel = f"{name} ({_format_unit(results)})"
    label_axes(axes, f"{name.capitalize()} under protection", xlabel, "protected states")
    axes.set_xlim(0, 1.35 * axes.get_xlim()[1])  # Leaves room for the legend.
    axes.locator_params("x", nbins=5)


def plot_witness(results: xr.Dataset, axes: Axes) -> None:
    """Plots the largest rows and columns of the witness attack, and outlines the weakest pair."""
    unprotected = results.sel(protected=0)
    delta = unprotected["witness"].where(results["gap"].notnull())
    corner = {}
    for dim, other_dim in (("state", "action"), ("action", "state")):
        is_weakest = delta[dim].values == unprotected[f"weakest_{dim}"].item()
        order = np.lexsort((-abs(delta).sum(other_dim).values, ~is_weakest))
        indices = np.sort(order[:_MAX_TICK_COUNT])
        delta, corner[dim] = delta.isel({dim: indices}), is_weakest[indices].argmax() - 0.5
    limit = float(abs(delta).max())
    image = axes.imshow(delta, "RdBu_r", aspect="auto", vmin=-limit, vmax=limit)
    axes.set_facecolor("#cccccc")
    axes.add_patch(
        Rectangle((corner["action"], corner["state"]), 1, 1, fill=False, ec="#F0E442", lw=2.5)
    )
    axes.figure.colorbar(image, label=f"{results.attrs['sense']} perturbation")
    actions = delta["action"].values.tolist()
    _set_tick_labels(axes.xaxis, actions)
    _set_tick_labels(axes.yaxis, delta["state"].values.tolist())
    if sum(map(len, actions)) > _MAX_HORIZONTAL_CHARACTERS:
        axes.tick_params("x", labelrotation=90)
    xlabel, ylabel = (
        f"{dim} ({delta.sizes[dim]} most perturbed of {results.sizes[dim]:,})"
        if delta.sizes[dim] < results.sizes[dim]
        else dim
        for dim in ("action", "state")
    )
    title = "Witness of the radius (weakest pair outlined)"
    label_axes(axes, title, f"{xlabel}; grey: unavailable", ylabel)
    axes.grid(False)


def _format_unit(results: xr.Dataset) -> str:
    return f"{results.attrs['sense']}, {results.attrs['norm_name']}"


def _set_tick_labels(axis: Axis, labels: list[str]) -> None:
    truncated_labels = [
        label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
        for label in labels
    ]
    axis.set_ticks(range(len(labels)), truncated_labels, parse_math=False, fontsize=9)
