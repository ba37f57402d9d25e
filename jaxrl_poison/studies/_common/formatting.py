"""Text that several studies print: certified fractions, and tables of attacks against defences."""

import numpy as np
import xarray as xr

from jaxrl_poison.reporting.text import format_table

_ARENA_DIMS = ("attack", "defence")


def format_certified_fraction(fraction: float) -> str:
    """Formats a fraction as a percentage, rounded down so that 100% means every step."""
    return "n/a" if np.isnan(fraction) else f"{np.floor(1000 * fraction) / 10:g}%"


def format_budget(budget: float) -> str:
    """Formats the budget of an observation attack with its norm and unit."""
    return f"budget {budget:.3g} (max norm, in multiples of env.unit)"


def format_arena_cells(intervals: xr.Dataset, number_format: str) -> xr.Dataset:
    """Formats each mean and its interval.

    Args:
        intervals: `mean`, `low` and `high`, by `attack` and `defence`.
        number_format: Format specification of the numbers, such as ".2f".

    Returns:
        `intervals`, transposed to (`attack`, `defence`), with `mean_text`, which is "n/a" for NaN,
        and `interval_text`, which is empty if a limit is NaN.
    """

    def format_mean(mean: float) -> str:
        return "n/a" if np.isnan(mean) else f"{mean:{number_format}}"

    def format_interval(low: float, high: float) -> str:
        if np.isnan(low) or np.isnan(high):
            return ""
        return f"[{low:{number_format}}, {high:{number_format}}]"

    cells = intervals.transpose(*_ARENA_DIMS)
    return cells.assign(
        mean_text=(_ARENA_DIMS, np.vectorize(format_mean)(cells["mean"])),
        interval_text=(_ARENA_DIMS, np.vectorize(format_interval)(cells["low"], cells["high"])),
    )


def format_arena_table(cells: xr.Dataset) -> str:
    """Formats the output of `format_arena_cells` as a Markdown table with a row for each attack."""
    header = ["attack \\ defence", *map(str, cells["defence"].values)]
    texts = np.strings.strip(cells["mean_text"].values + " " + cells["interval_text"].values)
    rows = [[str(attack), *row] for attack, row in zip(cells["attack"].values, texts, strict=True)]
    return format_table(header, rows, text_columns=len(header), markdown=True)
