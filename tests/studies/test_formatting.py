import numpy as np
import xarray as xr

from jaxrl_poison.studies._common.formatting import (
    format_arena_cells,
    format_arena_table,
    format_certified_fraction,
)


def test_certified_fraction_is_rounded_down():
    percentages = [format_certified_fraction(fraction) for fraction in (0, 0.5, 0.99999, 1)]
    assert percentages == ["0%", "50%", "99.9%", "100%"]


def test_arena_table_uses_dimension_names_and_marks_missing_values():
    mean = xr.DataArray([[1, np.nan]], {"defence": ["x"], "attack": ["a", "b"]})
    intervals = xr.Dataset({"mean": mean, "low": mean - 1, "high": mean + 2})
    table = format_arena_table(format_arena_cells(intervals, ".0f"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.split("\n")]
    assert rows[2:] == [["a", "1 [0, 3]"], ["b", "n/a"]]
