"""Panels of the `theorems` study."""

import itertools

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxrl_poison.plot.style import BLUE, PALETTE, RED, TEXT_COLOUR, label_axes

_NORM_LABEL = "cost perturbation (max norm)"


def plot_tightness(ratios: xr.DataArray, title: str, measure: str, axes: Axes) -> None:
    """Plots, for each discount, the empirical distribution function of a ratio bounded by 1.

    Args:
        ratios: Ratios by `discount` and `model`. NaNs are omitted.
        title: Title of the panel.
        measure: Definition of the ratio.
        axes: Axes to draw on.
    """
    for discount, colour in zip(ratios["discount"].values, itertools.cycle(PALETTE), strict=False):
        defined_ratios = ratios.sel(discount=discount).dropna("model")
        if defined_ratios.size:
            axes.ecdf(defined_ratios, color=colour, label=f"discount {discount:g}")
    axes.axvline(1, color=TEXT_COLOUR, ls="--", lw=1)
    axes.set_xscale("log")
    label_axes(axes, title, f"{measure} (1 is tight)", "cumulative fraction of models")


def plot_linearisation_error(results: xr.Dataset, axes: Axes) -> None:
    """Plots the error of Lemma 1.5's linear prediction of Q against the perturbation's norm."""
    _scatter_against_norm(results, np.maximum(results["linear_error"].values, 1e-17), axes)
    axes.set_yscale("log")
    label_axes(axes, "Lemma 1.5", _NORM_LABEL, "relative error of the linear prediction")


def plot_condition_slack(results: xr.Dataset, axes: Axes) -> None:
    """Plots the slack of Theorem 1.4's condition, which is positive if the policy is unchanged."""
    _scatter_against_norm(results, results["slack"].values, axes)
    axes.axhline(0, color=TEXT_COLOUR, ls="--", lw=1)
    axes.set_yscale("symlog", linthresh=1e-3)
    label_axes(axes, "Theorem 1.4", _NORM_LABEL, "min W g of the true optimal policy (cost)")


def _scatter_against_norm(
    results: xr.Dataset, values: Float[np.ndarray, "discounts models"], axes: Axes
) -> None:
    is_changed, norms = results["policy_changed"].values, results["size"].values
    groups = ((~is_changed, BLUE, "policy unchanged"), (is_changed, RED, "policy changed"))
    for mask, colour, label in groups:
        axes.scatter(norms[mask], values[mask], s=5, alpha=0.4, lw=0, color=colour, label=label)
    axes.set_xscale("log")
