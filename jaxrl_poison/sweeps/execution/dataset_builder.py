"""Collects the outputs of a sweep's runs into one labelled dataset."""

import datetime
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int, Shaped

from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, Status
from jaxrl_poison.sweeps.axes import convert_labels
from jaxrl_poison.sweeps.execution.batching import OutputShapes
from jaxrl_poison.sweeps.grid import CompilationGroup, Grid
from jaxrl_poison.sweeps.hosts import ResultBatch
from jaxrl_poison.sweeps.storage.result_store import MemoryStore, OutputLayout

_MAX_BATCH_BYTES = 2**26


class DatasetBuilder:
    """The output arrays of the whole grid, aligned by label across compilation groups.

    Each output dimension has the union of the groups' labels. An entry for which a group has no
    output or no label is NaN.

    Attributes:
        store: The store of the arrays, each of which has the shape `[grid.run_count, ...]`.
        byte_count: Total size of the arrays.
    """

    def __init__(
        self,
        grid: Grid,
        groups: Sequence[CompilationGroup],
        output_shapes: Sequence[OutputShapes],
        store: MemoryStore,
    ) -> None:
        """Allocates the arrays in `store`, given the output shapes of one run of each group."""
        self.store, self._grid, self._groups = store, grid, groups
        self._output_dims: dict[str, tuple[str, ...]] = {}
        self._label_indices: dict[str, dict[Hashable, int]] = {}
        self._output_indices = [
            self._register_outputs(group.trial, shapes)
            for group, shapes in zip(groups, output_shapes, strict=True)
        ]
        self._output_coords = {
            dim: _convert_coords(list(labels)) for dim, labels in self._label_indices.items()
        }
        layouts = {name: self._compute_layout(name, output_shapes) for name in self._output_dims}
        self.byte_count = sum(layout.byte_count for layout in layouts.values())
        store.allocate(layouts)

    def write_outputs(
        self,
        group_index: int,
        run_indices: Int[np.ndarray, " runs"],
        outputs: Mapping[str, Shaped[np.ndarray, "runs ..."]],
    ) -> None:
        """Writes the outputs of runs of one group, and marks the runs as done."""
        for name, values in outputs.items():
            self.store[name][self._make_index(group_index, run_indices, name)] = values
        self.store.is_done[run_indices] = True

    def copy_runs(self, results: xr.Dataset, run_indices: Int[np.ndarray, " runs"]) -> None:
        """Copies all runs of a smaller sweep to `run_indices`, and marks them as done."""
        rank = len(self._grid.shape)
        for name, array in results.data_vars.items():
            output_indices = [
                self._find_label_indices(str(dim), results[dim].values) for dim in array.dims[rank:]
            ]
            targets = run_indices.reshape(array.shape[:rank])
            # A lazily opened array may exceed the memory, so it is read in blocks.
            axis = int(np.argmax(targets.shape))
            block_length = max(1, _MAX_BATCH_BYTES * targets.shape[axis] // max(array.nbytes, 1))
            for start in range(0, targets.shape[axis], block_length):
                block = (*[slice(None)] * axis, slice(start, start + block_length))
                rows = targets[block].ravel()
                values = array.variable[block].values.reshape(len(rows), *array.shape[rank:])
                self.store[str(name)][np.ix_(rows, *output_indices)] = values
        self.store.is_done[run_indices] = True

    def iter_stored_batches(self) -> Iterator[ResultBatch]:
        """Yields the outputs of the runs that are done, in batches of bounded size."""
        batch_size = max(1, _MAX_BATCH_BYTES * self._grid.run_count // max(self.byte_count, 1))
        for group_index, group in enumerate(self._groups):
            done_indices = group.run_indices[self.store.is_done[group.run_indices]]
            for start in range(0, len(done_indices), batch_size):
                run_indices = done_indices[start : start + batch_size]
                outputs = {
                    name: self.store[name][self._make_index(group_index, run_indices, name)]
                    for name in self._output_indices[group_index]
                }
                yield ResultBatch(group_index, run_indices, outputs)

    def get_arrays(self) -> dict[str, Shaped[np.ndarray, "grid_runs ..."]]:
        """Returns the array of each output."""
        return {name: self.store[name] for name in self._output_dims}

    def build(self, keep_mapped: bool) -> xr.Dataset:
        """Returns the dataset. Memory-mapped arrays are copied unless `keep_mapped`."""
        coord_names = self._choose_coord_names()
        grid_dims = tuple(coord_names[axes[0].path] for axes in self._grid.dimensions)
        coords: dict[str, object] = dict(self._output_coords)
        for dim, axes in zip(grid_dims, self._grid.dimensions, strict=True):
            coords[dim] = np.arange(len(axes[0].values))
            for axis in axes:
                if axis.labels is not None:
                    coords[coord_names[axis.path]] = (dim, axis.labels)
        variables = {}
        for name, array in self.get_arrays().items():
            if isinstance(array, np.memmap) and not keep_mapped:
                array = np.array(array)
            dims = grid_dims + self._output_dims[name]
            variables[name] = dims, array.reshape(self._grid.shape + array.shape[1:])
        dataset = xr.Dataset(variables, coords)
        if "status" in dataset:
            dataset.variables["status"].attrs.update(
                flag_values=np.array(list(Status), np.int8),
                flag_meanings=" ".join(status.name.lower() for status in Status),
            )
        if len(self._groups) == 1:
            return dataset
        numeric_dims = [dim for dim in self._label_indices if dataset[dim].dtype.kind in "iuf"]
        return dataset.sortby(numeric_dims) if numeric_dims else dataset

    def _register_outputs(
        self, trial: Experiment, shapes: OutputShapes
    ) -> dict[str, list[np.ndarray]]:
        """Adds a group's labels, and returns their indices along each dimension of each output."""
        declared_dims, coords, trial_name = trial.dims(), trial.coords(), type(trial).__name__
        output_indices: dict[str, list[np.ndarray]] = {}
        for name, output in shapes.items():
            default_dims = tuple(f"{name}_dim{axis}" for axis in range(output.ndim))
            dims = declared_dims.get(name, default_dims)
            if self._output_dims.setdefault(name, dims) != dims or len(dims) != output.ndim:
                raise InputError(
                    f"{trial_name}.dims gives {dims} for the output {name!r} of shape "
                    f"{output.shape}; give one name for each axis, the same in all runs"
                )
            output_indices[name] = []
            for dim, length in zip(dims, output.shape, strict=True):
                labels = coords.get(dim, range(length))
                if len(labels) != length:
                    raise InputError(
                        f"{trial_name}.coords has {len(labels)} labels for {dim!r}, but the output "
                        f"{name!r} has length {length} there; give one label for each entry"
                    )
                indices = self._label_indices.setdefault(dim, {})
                output_indices[name].append(
                    np.array([indices.setdefault(label, len(indices)) for label in labels])
                )
        return output_indices

    def _find_label_indices(self, dim: str, labels: np.ndarray) -> Int[np.ndarray, " labels"]:
        """Returns the index of each stored label along an output dimension."""
        # A text label of one group turns the numeric labels of the others into text.
        coords = pd.Index(self._output_coords[dim])
        indices = coords.get_indexer(labels.astype(str) if coords.dtype == "str" else labels)
        if (indices < 0).any():
            raise InputError(
                f"the new grid values change the stored labels of {dim!r}; choose another path"
            )
        return indices

    def _compute_layout(self, name: str, output_shapes: Sequence[OutputShapes]) -> OutputLayout:
        shape = tuple(len(self._label_indices[dim]) for dim in self._output_dims[name])
        outputs = [shapes[name] for shapes in output_shapes if name in shapes]
        has_missing_values = len(outputs) < len(output_shapes) or any(
            output.shape != shape for output in outputs
        )
        dtypes = {output.dtype for output in outputs}
        if has_missing_values:
            dtypes.add(np.dtype(np.float32))  # The result must be able to hold NaN.
        return OutputLayout(
            (self._grid.run_count, *shape), np.result_type(*dtypes), has_missing_values
        )

    def _make_index(
        self, group_index: int, run_indices: Int[np.ndarray, " runs"], name: str
    ) -> tuple[np.ndarray, ...]:
        if len(self._groups) == 1:  # The labels are in the order of the first group.
            return (run_indices,)
        return np.ix_(run_indices, *self._output_indices[group_index][name])

    def _choose_coord_names(self) -> dict[str, str]:
        """Names each swept field by the last component of its path, unless that name collides."""
        names = {path: path.rpartition(".")[2] for path in self._grid.axes}
        name_counts = Counter([*names.values(), *self._label_indices, *self._output_dims])
        for path, name in names.items():
            if name_counts[name] > 1 and path != "seed":
                names[path] = path.replace(".", "_") if "." in path else f"trial_{path}"
        return names


def _convert_coords(labels: list[Hashable]) -> list[Hashable] | np.ndarray:
    """Applies `convert_labels`, except to dates, which xarray encodes."""
    is_date = all(isinstance(label, np.datetime64 | datetime.datetime) for label in labels)
    return labels if is_date else convert_labels(labels)
