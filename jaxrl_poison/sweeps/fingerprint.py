"""Identifies a sweep: by its settings, and by what its user code computes when it is traced."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from jaxrl_poison._runtime.devices import highest_matmul_precision, use_precision
from jaxrl_poison.experiment import Experiment, ResumableExperiment, has_path_prefix
from jaxrl_poison.sweeps.axes import SweepAxis
from jaxrl_poison.sweeps.execution.compilation import SweepOptions, get_abstract_values
from jaxrl_poison.sweeps.execution.run_sets import list_schedules
from jaxrl_poison.sweeps.execution.single_call import ChunkKey, run_chunk
from jaxrl_poison.sweeps.execution.stages import Stage, StageKey, run_stage
from jaxrl_poison.sweeps.grid import CompilationGroup, Grid
from jaxrl_poison.sweeps.identity.program_digest import (
    ProgramDigest,
    compute_program_digest,
    hash_arrays,
)
from jaxrl_poison.sweeps.storage.metadata import Attributes, compute_digest, extend_fingerprint
from jaxrl_poison.sweeps.storage.settings import MAX_LISTED_VALUES, get_stored_path


def get_sweep_settings(grid: Grid, outputs: tuple[str, ...] | None) -> dict[str, object]:
    """Returns the content of the attribute `settings` of a sweep, before serialisation."""
    first_values = {path: axis.values[0] for path, axis in grid.axes.items()}
    keys = {path: get_stored_path(grid.trial, path, first_values) for path in grid.axes}
    settings: dict[str, object] = {
        "trial": grid.trial,
        "grid": {keys[path]: _summarise_values(axis) for path, axis in grid.axes.items()},
        "axes": [[keys[axis.path] for axis in axes] for axes in grid.dimensions],
        "labels": {
            keys[path]: axis.labels for path, axis in grid.axes.items() if axis.has_explicit_labels
        },
    }
    return settings if outputs is None else settings | {"outputs": outputs}


def fingerprint_user_code(
    attrs: Attributes, groups: Sequence[CompilationGroup], programs: Sequence[ProgramDigest]
) -> Attributes:
    """Returns `attrs` with the programs, their arguments and their labels in the fingerprint."""
    components: list[object] = [program.value for program in programs]
    for group in groups:
        trial = group.trial
        components += [
            hash_arrays(_list_arguments(group)),
            sorted((name, tuple(dims)) for name, dims in trial.dims().items()),
            sorted((name, list(map(str, labels))) for name, labels in trial.coords().items()),
            sorted(trial.attrs().items()),
        ]
    return extend_fingerprint(
        attrs,
        user_code=compute_digest(repr(components)),
        untraceable=max(program.untraceable for program in programs),
    )


def trace_canonical_programs(
    grid: Grid, groups: Sequence[CompilationGroup], options: SweepOptions
) -> list[ProgramDigest]:
    """Traces the sweep's programs at batch sizes that do not depend on the machine.

    The shapes of the executed programs depend on free memory, cores and devices, so a sweep that
    was identified by them could not resume. A batched program is traced as well as a single run,
    because a batching rule can execute other code.
    """
    if isinstance(grid.trial, ResumableExperiment):
        with use_precision(grid.trial.float64):
            return list(_trace_resumable_runs(grid, groups, options))
    return [digest for group in groups for digest in _trace_group(group, options)]


def _list_arguments(group: CompilationGroup) -> list[np.ndarray]:
    arguments = [*jax.tree.leaves(group.trial), group.run_indices]
    for leaf in group.swept_leaves.values():
        arguments += [leaf.values, leaf.rows]
    return arguments


def _summarise_values(axis: SweepAxis) -> object:
    """Replaces a long list of pytrees by its stacked leaves, which are stored as digests."""
    is_long_list = isinstance(axis.values, list) and len(axis.values) > MAX_LISTED_VALUES
    if not (is_long_list and all(axis.stacked_leaves)):
        return axis.values
    return {
        "examples": axis.get_representatives(),
        "kind": axis.class_indices,
        "leaves": axis.stacked_leaves,
    }


def _trace_group(group: CompilationGroup, options: SweepOptions) -> list[ProgramDigest]:
    trial, run_count = group.trial, len(group.run_indices)
    plan = trial.plan(group.swept_paths, options.vectorised)
    shared = group.get_constant_leaves(), jax.tree.map(np.asarray, plan.constants)
    batch_shapes = [(1, 1)]
    if run_count > 1:
        max_lanes = run_count if options.vectorised else min(plan.max_shared_runs, run_count)
        batch_shapes.append((2, max_lanes))
    digests = []
    for row_count, lane_count in batch_shapes:
        row_leaves, lane_leaves = {}, {}
        for index, leaf in group.swept_leaves.items():
            shape, dtype = leaf.values.shape[1:], leaf.values.dtype
            if lane_count > 1 and has_path_prefix({leaf.path}, *plan.shared_fields):
                lane_leaves[index] = jax.ShapeDtypeStruct((row_count, lane_count, *shape), dtype)
            else:
                row_leaves[index] = jax.ShapeDtypeStruct((row_count, *shape), dtype)
        key = ChunkKey(jax.tree.structure(trial), plan.options, options.outputs, row_count)
        seeds = np.zeros(row_count, np.uint32)
        with use_precision(trial.float64):
            digest, _ = _trace_program(run_chunk, key, shared, row_leaves, lane_leaves, seeds)
        digests.append(digest)
    return digests


def _trace_resumable_runs(
    grid: Grid, groups: Sequence[CompilationGroup], options: SweepOptions
) -> Iterator[ProgramDigest]:
    """Yields the digests of the stages, then one of the values that are computed on the host."""
    signature_indices: dict[Hashable, int] = {}
    host_values = []
    for group_index, runs, prefixes, prefix_rows in list_schedules(grid, groups):
        trial, initial_group = runs.group.trial, (prefixes or runs).group
        stages: list[tuple[Stage, Experiment]] = [("init_state", initial_group.trial)]
        if prefixes:
            stages += [("run_steps", initial_group.trial), ("fork_state", trial)]
        stages += [("run_steps", trial), ("compute_outputs", trial)]
        signature = group_index, prefixes and jax.tree.structure(initial_group.trial)
        if signature not in signature_indices:
            signature_indices[signature] = len(signature_indices)
            for row_count in (1, 2) if options.vectorised and grid.run_count > 1 else (1,):
                yield from _trace_stages(stages, row_count, options)
        arrays = hash_arrays([runs.run_indices, prefix_rows, *_list_arguments(initial_group)])
        prefix_ticks = prefixes.num_ticks if prefixes else 0
        host_values.append((arrays, runs.num_ticks, prefix_ticks, signature_indices[signature]))
    yield ProgramDigest(compute_digest(repr(host_values)))


def _trace_stages(
    stages: Sequence[tuple[Stage, Experiment]], row_count: int, options: SweepOptions
) -> Iterator[ProgramDigest]:
    carry = None
    tick_range, seeds = np.zeros(2, np.int32), np.zeros(row_count, np.uint32)
    for stage, trial in stages:
        leaves, structure = jax.tree.flatten(trial)
        shared = dict(enumerate(map(np.asarray, leaves))), tick_range
        key = StageKey(stage, structure, options.outputs)
        digest, output_shapes = _trace_program(run_stage, key, shared, {}, seeds, carry)
        if stage in ("init_state", "fork_state"):
            carry = output_shapes
        yield digest


def _trace_program(
    function: Callable[..., PyTree], static_key: Hashable, *arguments: PyTree
) -> tuple[ProgramDigest, PyTree]:
    """Returns the digest of `function(static_key, *arguments)`, and the shapes of its outputs."""
    with highest_matmul_precision():
        jitted = jax.jit(functools.partial(function, static_key), keep_unused=True)
        traced = jitted.trace(*get_abstract_values(arguments))
        return compute_program_digest(traced, traced.lower()), traced.out_info
