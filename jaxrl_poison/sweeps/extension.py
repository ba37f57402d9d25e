"""Finds the runs of a finished sweep in a larger grid, so that only the new runs are computed.

The match of values is a heuristic. It is accepted only if the selected part of the grid has the
stored settings and fingerprint.
"""

import json
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Int

from jaxrl_poison.sweeps.axes import SweepAxis
from jaxrl_poison.sweeps.grid import Grid
from jaxrl_poison.sweeps.storage.settings import serialise_settings

type Selection = list[Int[np.ndarray, " values"]]
"""For each dimension of a grid, the indices of some of its values."""


def match_stored_values(grid: Grid, stored: xr.Dataset) -> Selection | None:
    """Returns the index in `grid` of each value of a stored sweep, or None if one is missing."""
    settings = json.loads(stored.attrs.get("settings", "{}"))
    stored_dims = next((variable.dims for variable in stored.data_vars.values()), ())
    if not len(settings.get("axes", ())) == len(grid.dimensions) <= len(stored_dims):
        return None
    selection = []
    for axes, keys, dim in zip(grid.dimensions, settings["axes"], stored_dims, strict=False):
        indices = _match_axis(axes[0], stored[dim].values.tolist(), settings["grid"][keys[0]])
        if indices is None:
            return None
        selection.append(np.array(indices))
    return selection


def get_run_indices(grid: Grid, selection: Selection) -> Int[np.ndarray, " runs"]:
    """Returns the flat indices in `grid` of the selected runs, in the C order of `selection`."""
    return np.ravel_multi_index(np.ix_(*selection), grid.shape).ravel()


def _match_axis(
    axis: SweepAxis, stored_labels: Sequence[Hashable], stored_values: object
) -> Sequence[int] | None:
    if axis.labels is not None:
        return _match_in_order(stored_labels, axis.labels.tolist())
    if isinstance(stored_values, list):
        texts = [json.dumps(serialise_settings(value)) for value in axis.values]
        return _match_in_order([json.dumps(value) for value in stored_values], texts)
    # Only a digest of these values is stored, so new ones must have been appended.
    return range(len(stored_labels)) if len(stored_labels) <= len(axis.values) else None


def _match_in_order(items: Sequence[Hashable], candidates: Sequence[Hashable]) -> list[int] | None:
    """Returns a distinct index in `candidates` for each item, or None if there is none."""
    unused_indices: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for index, candidate in enumerate(candidates):
        unused_indices[candidate].append(index)
    try:
        return [unused_indices[item].popleft() for item in items]
    except IndexError:
        return None
