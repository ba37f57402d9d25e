"""Enumerates the runs of a sweep, and partitions them into groups that share a compiled program."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int, Shaped, UInt32

from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, has_path_prefix
from jaxrl_poison.spec import Spec, Stack
from jaxrl_poison.sweeps.axes import (
    SweepAxis,
    list_leaf_paths,
    make_axis,
    replace_paths,
    resolve_path,
    select_raw_values,
)
from jaxrl_poison.validation import Range, convert_numbers

type GridEntries = Mapping[Any, Any]
"""Maps a dotted field path to its values, or a tuple of paths to a tuple of zipped value lists."""

MAX_RUNS = 10**8
_SEED_COUNT_RANGE = Range(1, MAX_RUNS, f"at least 1 and at most {MAX_RUNS:,}")


@dataclass
class SweptLeaf:
    """A pytree leaf of the trial that differs between the runs of a `CompilationGroup`.

    Attributes:
        path: Dotted path of the leaf in the trial.
        values: The leaf's values, stacked.
        rows: For each run of the group, its row in `values`.
    """

    path: str
    values: Shaped[np.ndarray, "values ..."]
    rows: Int[np.ndarray, " runs"]


@dataclass
class CompilationGroup:
    """Runs with the same pytree structure, shapes and static fields, which share one program.

    Attributes:
        trial: The trial of the first run. The others differ from it only in `swept_leaves`.
        run_indices: Flat index of each run in the grid.
        seeds: Seed of each run.
        swept_leaves: The leaves that differ between the runs, by index in the flattened trial.
    """

    trial: Experiment
    run_indices: Int[np.ndarray, " runs"]
    seeds: UInt32[np.ndarray, " runs"]
    swept_leaves: dict[int, SweptLeaf]

    @property
    def swept_paths(self) -> set[str]:
        """The dotted paths of `swept_leaves`."""
        return {leaf.path for leaf in self.swept_leaves.values()}

    def get_constant_leaves(self) -> dict[int, np.ndarray]:
        """Returns the leaves that all runs share, by index in the flattened trial."""
        return {
            index: np.asarray(leaf)
            for index, leaf in enumerate(jax.tree.leaves(self.trial))
            if index not in self.swept_leaves
        }

    def select_runs(self, mask: Bool[np.ndarray, " grid_runs"]) -> CompilationGroup:
        """Returns the runs in `mask`, or the first run if none is, so that it still compiles."""
        is_selected = mask[self.run_indices]
        if is_selected.all():
            return self
        selected = np.flatnonzero(is_selected) if is_selected.any() else [0]
        swept_leaves = {
            index: SweptLeaf(leaf.path, leaf.values, leaf.rows[selected])
            for index, leaf in self.swept_leaves.items()
        }
        return CompilationGroup(
            self.trial, self.run_indices[selected], self.seeds[selected], swept_leaves
        )


class Grid:
    """The Cartesian product of the swept values and the seeds. Runs are numbered in C order.

    Attributes:
        trial: The trial whose fields are swept.
        axes: The swept fields and `"seed"` by path. A field precedes the fields nested in it.
        dimensions: For each dimension of the results, the axes that are zipped along it.
        shape: Length of each dimension.
        run_count: Product of `shape`.
        value_indices: For each path, the index of each run's value, `[run_count]`.
        seeds: Seed of each run, uint32 `[run_count]`.
    """

    def __init__(
        self, trial: Experiment, entries: GridEntries, seeds: int | Sequence[int] | None
    ) -> None:
        """Validates the arguments `trial`, `grid` and `seeds` of `sweep`."""
        self.trial = trial
        self._raw_dimensions = raw_dimensions = _parse_dimensions(entries, seeds)
        self.axes = _make_axes(
            trial, {path: values for each in raw_dimensions for path, values in each.items()}
        )
        self.dimensions = [[self.axes[path] for path in paths] for paths in raw_dimensions]
        for axes in self.dimensions:
            if len({len(axis.values) for axis in axes}) > 1:
                lengths = ", ".join(f"{axis.path} has {len(axis.values)}" for axis in axes)
                raise InputError(f"zipped grid fields need as many values each, but {lengths}")
        self.shape = tuple(len(axes[0].values) for axes in self.dimensions)
        self.run_count = math.prod(self.shape)
        if self.run_count > MAX_RUNS:
            raise InputError(
                f"grid has {self.run_count:,} runs; split it into sweeps of at most {MAX_RUNS:,}"
            )
        coordinates = np.unravel_index(np.arange(self.run_count), self.shape)
        self.value_indices = {
            axis.path: indices
            for axes, indices in zip(self.dimensions, coordinates, strict=True)
            for axis in axes
        }
        self.seeds = np.asarray(self.axes["seed"].values, np.uint32)[self.value_indices["seed"]]

    def select_values(self, selection: Sequence[Int[np.ndarray, " values"]]) -> Grid:
        """Returns the grid that has, along each dimension, the values at the given indices."""
        entries = {
            tuple(dimension): [select_raw_values(values, indices) for values in dimension.values()]
            for dimension, indices in zip(self._raw_dimensions, selection, strict=True)
        }
        return Grid(self.trial, entries, seeds=None)

    def build_trial(self, run_index: int) -> Experiment:
        """Returns the trial of one run, with every validation applied."""
        changes = {
            path: axis.values[int(self.value_indices[path][run_index])]
            for path, axis in self.axes.items()
            if path != "seed"
        }
        return replace_paths(self.trial, changes)

    def build_groups(self, batch_constants: bool = False) -> list[CompilationGroup]:
        """Partitions the runs into compilation groups, and validates each group's trials.

        Args:
            batch_constants: Whether a leaf of a swept field counts as swept even if all its values
                are equal. By default it stays unbatched, which some backends require.

        Returns:
            The groups.
        """
        keys = [axis.class_indices[self.value_indices[path]] for path, axis in self.axes.items()]
        return [self._build_group(runs, batch_constants) for runs in group_by_keys(keys)]

    def _build_group(
        self, run_indices: Int[np.ndarray, " runs"], batch_constants: bool
    ) -> CompilationGroup:
        trial = self.build_trial(run_indices[0])
        trial_paths = list_leaf_paths(trial)
        swept_leaves: dict[int, SweptLeaf] = {}
        # Outer fields come first, so a swept field overrides the leaf of a swept parent.
        for path, axis in self.axes.items():
            value_indices = self.value_indices[path][run_indices]
            stacked_leaves = axis.stacked_leaves[axis.class_indices[value_indices[0]]]
            if path == "seed" or not stacked_leaves:
                continue
            subpaths = list_leaf_paths(axis.values[value_indices[0]])
            for subpath, values in zip(subpaths, stacked_leaves, strict=True):
                if (leaf_path := f"{path}.{subpath}".rstrip(".")) in trial_paths:
                    leaf = SweptLeaf(leaf_path, values, axis.stack_rows[value_indices])
                    swept_leaves[trial_paths.index(leaf_path)] = leaf
        swept_leaves = {
            index: leaf
            for index, leaf in swept_leaves.items()
            if batch_constants or trial.batches_constants or _has_distinct_rows(leaf.values)
        }
        group = CompilationGroup(trial, run_indices, self.seeds[run_indices], swept_leaves)
        self._validate_group(group)
        return group

    def _validate_group(self, group: CompilationGroup) -> None:
        """Builds sample trials, to run `validate` and to verify the stacked leaves."""
        first_leaves = jax.tree.leaves(group.trial)
        expected_structure: object = jax.tree.structure(group.trial)
        for sample in self._select_validation_samples(group):
            trial = self.build_trial(group.run_indices[sample]) if sample else group.trial
            leaves, structure = jax.tree.flatten(trial)
            expected_leaves = list(first_leaves)
            for index, leaf in group.swept_leaves.items():
                expected_leaves[index] = leaf.values[leaf.rows[sample]]
            if expected_structure != structure or not all(
                map(_is_equal, leaves, expected_leaves, strict=True)
            ):
                raise InputError(
                    "a swept field changes another when its Spec is constructed; "
                    "compute derived values in a property, or sweep the whole Spec"
                )

    def _select_validation_samples(self, group: CompilationGroup) -> set[int]:
        """Selects the last run, the extremes of each scalar, and every value that a hook checks."""
        samples = {len(group.run_indices) - 1}
        for path in self.axes.keys() - {"seed"}:
            if self._has_validation_hook(group, path):
                # The hook also sees the other fields of a swept parent.
                paths = [other for other in self.axes if has_path_prefix({path}, other)]
                order, starts = sort_by_keys(
                    [self.value_indices[other][group.run_indices] for other in paths]
                )
                samples.update(order[starts])
        for leaf in group.swept_leaves.values():
            if leaf.values.ndim == 1:
                run_values = leaf.values[leaf.rows]
                samples.update((int(run_values.argmin()), int(run_values.argmax())))
        return samples

    def _has_validation_hook(self, group: CompilationGroup, path: str) -> bool:
        values = self.axes[path].values
        if isinstance(values, Stack) or isinstance(values[0], Spec):
            return False  # Validated on construction.
        owner_type = type(resolve_path(group.trial, path)[0])
        return has_path_prefix(group.swept_paths, path) and (
            owner_type.validate is not Spec.validate
            or owner_type.__post_init__ is not Spec.__post_init__
        )


def group_by_keys(keys: Sequence[Shaped[np.ndarray, " items"]]) -> list[np.ndarray]:
    """Returns one array of item indices for each distinct combination of `keys`."""
    order, starts = sort_by_keys(keys)
    return np.split(order, starts[1:])


def sort_by_keys(
    keys: Sequence[Shaped[np.ndarray, " items"]],
) -> tuple[Int[np.ndarray, " items"], Int[np.ndarray, " segments"]]:
    """Returns `np.lexsort(keys)`, and the offset in it of each segment of equal keys."""
    order = np.lexsort(keys)
    is_start = np.zeros(len(order), bool)
    is_start[0] = True
    for key in keys:
        is_start[1:] |= np.diff(key[order]) != 0
    return order, np.flatnonzero(is_start)


def _is_equal(left: ArrayLike, right: ArrayLike) -> bool:
    return left is right or np.array_equal(left, right, equal_nan=True)


def _has_distinct_rows(values: np.ndarray) -> bool:
    return not _is_equal(values[0], values[-1]) or bool((values != values[0]).any())


def _parse_dimensions(
    entries: GridEntries, seeds: int | Sequence[int] | None
) -> list[dict[str, object]]:
    """Returns, for each dimension, the unvalidated values of its fields by path."""
    if not isinstance(entries, Mapping):
        raise InputError(
            f"grid must be a dict from field paths to values, got {type(entries).__name__}; "
            "write it as {'attack.budget': [0, 1]}"
        )
    dimensions = [_parse_entry(key, values) for key, values in entries.items()]
    if not any("seed" in dimension for dimension in dimensions):
        dimensions.append({"seed": _expand_seeds(1 if seeds is None else seeds)})
    elif seeds is not None:
        raise InputError(f"grid has the key 'seed', and seeds={seeds!r:.60}; remove one")
    path_counts = Counter(path for dimension in dimensions for path in dimension)
    [(path, count)] = path_counts.most_common(1)
    if count > 1:
        raise InputError(f"grid sweeps {path!r} twice; remove one")
    return dimensions


def _parse_entry(key: object, values: Any) -> dict[str, object]:
    if isinstance(key, str):
        return {key: values}
    if not (isinstance(key, tuple) and key and all(isinstance(path, str) for path in key)):
        raise InputError(f"a grid key must be a field path or a tuple of them, got {key!r:.60}")
    if len(set(key)) < len(key):
        raise InputError(f"grid key {key} names a field twice; remove one")
    if isinstance(values, Mapping) or not hasattr(values, "__len__") or len(key) != len(values):
        raise InputError(f"grid key {key} needs {len(key)} lists of values, one for each field")
    return dict(zip(key, values, strict=True))


def _expand_seeds(seeds: int | Sequence[int]) -> object:
    if np.ndim(seeds):
        return seeds
    return np.arange(convert_numbers("seeds", seeds, int, _SEED_COUNT_RANGE))


def _make_axes(trial: Experiment, raw_values: Mapping[str, object]) -> dict[str, SweepAxis]:
    axes: dict[str, SweepAxis] = {}
    for path in sorted(raw_values, key=lambda path: path.count(".")):
        # If a parent is swept too, the field belongs to its values and not to the trial's.
        parents = {
            parent: axis.values[0]
            for parent, axis in axes.items()
            if has_path_prefix({path}, parent)
        }
        base_trial = replace_paths(trial, parents) if parents else trial
        axes[path] = make_axis(base_trial, path, raw_values[path])
    return axes
