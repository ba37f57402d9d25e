"""Executes experiments that run from start to end in one compiled call, a chunk at a time."""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Bool, PyTree, Shaped, UInt32

from jaxrl_poison._runtime.devices import use_precision
from jaxrl_poison.sweeps.execution.batching import (
    Leaves,
    OutputShapes,
    add_leading_axis,
    make_run_key,
    map_rows,
    replace_batch_axes,
    select_outputs,
    unflatten_trial,
)
from jaxrl_poison.sweeps.execution.chunking import (
    PADDING,
    MemoryBudget,
    partition_runs,
    partition_runs_padded,
)
from jaxrl_poison.sweeps.execution.compilation import SweepOptions, make_sharding
from jaxrl_poison.sweeps.execution.worker_pool import Job, WorkerPool
from jaxrl_poison.sweeps.grid import CompilationGroup


class ChunkKey(NamedTuple):
    """Everything except array shapes that the compiled `run_chunk` depends on.

    Attributes:
        structure: Pytree structure of the trial, including its static fields.
        run_options: Static keyword arguments of `Experiment.run`, from `Plan.options`.
        outputs: Names of the outputs to return, or None for all.
        vmap_size: Number of rows that are vmapped at a time.
    """

    structure: PyTreeDef
    run_options: tuple[tuple[str, Hashable], ...]
    outputs: tuple[str, ...] | None
    vmap_size: int


def run_chunk(
    static_key: ChunkKey,
    shared: tuple[Leaves, PyTree],
    row_leaves: Leaves,
    lane_leaves: Leaves,
    seeds: UInt32[jax.Array, " rows"],
) -> dict[str, Shaped[jax.Array, "rows lanes ..."]]:
    """Calls `Experiment.run` for every run of a chunk.

    The PRNG key is not batched over the lanes, so whatever depends only on it and on the other
    leaves, such as a trajectory, is computed once for each row.

    Args:
        static_key: The static configuration.
        shared: The leaves that all runs share, and `Plan.constants`.
        row_leaves: The leaves that differ between rows, `[rows, ...]`.
        lane_leaves: The leaves that differ within a row, `[rows, lanes, ...]`. If there are none,
            `lanes` is 1.
        seeds: The seed of each row.

    Returns:
        The outputs by name.
    """
    constant_leaves, constants = shared
    options = dict(static_key.run_options) | ({} if constants is None else {"constants": constants})

    def run_row(row: tuple[Leaves, Leaves, jax.Array]) -> Mapping[str, jax.Array]:
        row_values, lane_values, seed = row
        key = make_run_key(seed)

        def run_lane(lane: Leaves) -> Mapping[str, jax.Array]:
            trial = unflatten_trial(static_key.structure, constant_leaves, row_values, lane)
            outputs = trial.run(key, **options)
            return select_outputs(outputs, static_key.outputs, f"{type(trial).__name__}.run")

        return jax.vmap(run_lane)(lane_values) if lane_values else add_leading_axis(run_lane({}))

    return map_rows(run_row, (row_leaves, lane_leaves, seeds), static_key.vmap_size)


class ChunkScheduler:
    """The `Scheduler` of one compilation group, with one job for each chunk."""

    def __init__(self, group_index: int, group: CompilationGroup, options: SweepOptions) -> None:
        """Partitions the group's runs and compiles its program."""
        self._group_index, self._group = group_index, group
        with options.compiler.use_trace_scope():
            plan = group.trial.plan(group.swept_paths, options.vectorised)
        with use_precision(group.trial.float64):
            budget = MemoryBudget(plan)
            if options.pad_chunks and not options.vectorised:
                self._partition = partition_runs_padded(group, plan, budget)
            else:
                self._partition = partition_runs(
                    group, plan, budget, options.vectorised, options.chunk_size
                )
            shared = group.get_constant_leaves(), jax.tree.map(np.asarray, plan.constants)
            self._shared = jax.device_put(shared, make_sharding())
            structure = jax.tree.structure(group.trial)
            key = ChunkKey(structure, plan.options, options.outputs, self._partition.vmap_size)
            self._executable = options.compiler.compile(run_chunk, key, *self._gather_arguments(0))
        self.worker_count = budget.worker_count
        self.output_shapes: list[OutputShapes] = [replace_batch_axes(self._executable.out_info, 2)]

    def make_jobs(self, is_pending: Bool[np.ndarray, " grid_runs"]) -> list[Job]:
        """Returns a job for each chunk that has a pending run."""
        slots = self._partition.slots
        is_slot_pending = is_pending[self._group.run_indices[slots]] & (slots != PADDING)
        chunk_indices = np.flatnonzero(is_slot_pending.any(axis=(1, 2))).tolist()
        return [functools.partial(self._run_job, index) for index in chunk_indices]

    def _gather_arguments(self, chunk_index: int) -> tuple[PyTree, Leaves, Leaves, np.ndarray]:
        """Returns the array arguments of `run_chunk`. Padding repeats the chunk's first run."""
        slots = self._partition.slots[chunk_index]
        slots = np.where(slots == PADDING, slots[0, 0], slots)
        row_leaves, lane_leaves = {}, {}
        for index, leaf in self._group.swept_leaves.items():
            if index in self._partition.lane_leaf_indices:
                lane_leaves[index] = leaf.values[leaf.rows[slots]]
            else:
                row_leaves[index] = leaf.values[leaf.rows[slots[:, 0]]]
        return self._shared, row_leaves, lane_leaves, self._group.seeds[slots[:, 0]]

    def _run_job(self, chunk_index: int, pool: WorkerPool) -> None:
        with use_precision(self._group.trial.float64):  # The scope is thread-local.
            outputs = jax.device_get(self._executable(*self._gather_arguments(chunk_index)))
        slots = self._partition.slots[chunk_index].ravel()
        is_run = slots != PADDING
        selection = slice(None) if is_run.all() else is_run  # A slice avoids a copy.
        outputs = {
            name: array.reshape(len(slots), *array.shape[2:])[selection]
            for name, array in outputs.items()
        }
        pool.store_results(self._group_index, self._group.run_indices[slots[selection]], outputs)
        pool.report_progress(int(is_run.sum()), "")
