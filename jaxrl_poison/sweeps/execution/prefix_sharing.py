"""Schedules `ResumableExperiment` runs so that a prefix that they share is computed once."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from jaxrl_poison._runtime.devices import get_current_devices
from jaxrl_poison._runtime.resources import get_available_memory, get_core_count
from jaxrl_poison.sweeps.execution.batching import OutputShapes, replace_batch_axes
from jaxrl_poison.sweeps.execution.checkpointing import CheckpointWriter, delete_checkpoints
from jaxrl_poison.sweeps.execution.chunking import MemoryBudget
from jaxrl_poison.sweeps.execution.compilation import SweepOptions
from jaxrl_poison.sweeps.execution.resumable import JobContext, RunBatch, RunState
from jaxrl_poison.sweeps.execution.run_sets import Indices, RunSet, Schedule, list_schedules
from jaxrl_poison.sweeps.execution.worker_pool import Job, WorkerPool
from jaxrl_poison.sweeps.grid import CompilationGroup, Grid, group_by_keys


@dataclass(eq=False)
class PrefixChunk:
    """Shared prefixes, such as training before an attack, that are computed as one batch.

    Attributes:
        prefixes: The set that they belong to.
        rows: Those of its rows that a pending run starts from, in increasing order.
        reference_count: Number of pending jobs that start from them.
        carry: The batch's carry at their end, on the devices. None if not computed, or released.
        lock: Held while `carry` or `reference_count` changes.
    """

    prefixes: RunSet
    rows: Indices
    reference_count: int = 0
    carry: PyTree = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class RunChunk(NamedTuple):
    """The runs of one job.

    Attributes:
        schedule: The schedule that they belong to.
        indices: Their indices in its arrays.
        prefix: The prefixes that they start from, if any.
    """

    schedule: Schedule
    indices: Indices
    prefix: PrefixChunk | None


class PrefixScheduler:
    """The `Scheduler` of all groups of a resumable sweep, with one job for each chunk of runs."""

    def __init__(
        self, grid: Grid, groups: Sequence[CompilationGroup], options: SweepOptions
    ) -> None:
        """Compiles the first chunk of each group."""
        self._outputs, self._compiler = options.outputs, options.compiler
        self._chunk_size, self.worker_count = plan_parallelism(groups, options)
        self._schedules = list_schedules(grid, groups)
        chunks = self._make_chunks(np.ones(grid.run_count, bool))
        first_chunks = {chunk.schedule.group_index: chunk for chunk in reversed(chunks)}
        shapes = [self._compile_chunk(first_chunks[index]) for index in range(len(groups))]
        self._carry_shapes = [carry_shapes for carry_shapes, _ in shapes]
        self.output_shapes = [output_shapes for _, output_shapes in shapes]

    def make_jobs(self, is_pending: Bool[np.ndarray, " grid_runs"]) -> list[Job]:
        """Returns a job for each chunk of the pending runs."""
        return [functools.partial(self._run_job, chunk) for chunk in self._make_chunks(is_pending)]

    def _make_chunks(self, is_pending: Bool[np.ndarray, " grid_runs"]) -> list[RunChunk]:
        return partition_schedules(self._schedules, is_pending, self._chunk_size, self.worker_count)

    def _make_batch(self, chunk: RunChunk | PrefixChunk) -> RunBatch:
        if isinstance(chunk, PrefixChunk):
            return RunBatch(chunk.prefixes, chunk.rows, self._compiler)
        runs = chunk.schedule.runs
        return RunBatch(runs, runs.rows[chunk.indices], self._compiler)

    def _compile_chunk(self, chunk: RunChunk) -> tuple[PyTree, OutputShapes]:
        """Compiles all stages, and returns the shapes of one run's carry and outputs."""
        batch, initial_batch = self._make_batch(chunk), self._make_batch(chunk.prefix or chunk)
        carry = initial_carry = initial_batch.compile_stage("init_state").out_info
        with ThreadPoolExecutor(get_core_count()) as executor:
            futures = []
            if chunk.prefix:
                futures.append(
                    executor.submit(initial_batch.compile_stage, "run_steps", initial_carry)
                )
                prefix_carry = replace_batch_axes(initial_carry, 1, batch.row_count)
                carry = batch.compile_stage("fork_state", prefix_carry).out_info
            futures += [
                executor.submit(batch.compile_stage, "run_steps", carry),
                executor.submit(batch.compile_stage, "compute_outputs", carry, self._outputs),
            ]
            *_, output_program = (future.result() for future in futures)
        return replace_batch_axes((carry, output_program.out_info), 1)

    def _run_job(self, chunk: RunChunk, pool: WorkerPool) -> None:
        (group_index, runs, _, _), batch = chunk.schedule, self._make_batch(chunk)

        def report(tick_count: int, status: str) -> None:
            pool.report_progress(tick_count / max(runs.num_ticks, 1), status)

        with CheckpointWriter(pool.store) as writer:
            context = JobContext(pool, writer, report)
            states, missing = batch.load_states(pool.store, self._carry_shapes[group_index])
            report(_count_ticks(states), "")
            if len(missing):
                initial_chunk = chunk._replace(indices=chunk.indices[missing])
                tick, carry = self._compute_initial_carry(initial_chunk, context)
                states.append(RunState(tick, missing, carry))
            carry = batch.advance_states(states, runs.num_ticks, context)
            outputs = batch.call_stage("compute_outputs", carry, outputs=self._outputs)
        outputs = {name: rows[: batch.run_count] for name, rows in jax.device_get(outputs).items()}
        pool.store_results(group_index, runs.run_indices[chunk.indices], outputs)
        pool.store.commit()  # Before the checkpoints are deleted.
        delete_checkpoints(pool.store, batch.iter_checkpoint_names())
        if prefix := chunk.prefix:
            with prefix.lock:
                prefix.reference_count -= 1
                if not prefix.reference_count:
                    prefix.carry = None
                    delete_checkpoints(pool.store, self._make_batch(prefix).iter_checkpoint_names())

    def _compute_initial_carry(self, chunk: RunChunk, context: JobContext) -> tuple[int, PyTree]:
        """Returns the tick and the carry from which runs without a checkpoint start."""
        batch, prefix = self._make_batch(chunk), chunk.prefix
        if prefix is None:
            return 0, batch.call_stage("init_state")
        tick = prefix.prefixes.num_ticks
        with prefix.lock:
            reported_ticks = (
                0 if prefix.carry is not None else self._compute_prefix(prefix, context)
            )
        context.report(tick * batch.run_count - reported_ticks, "")
        rows = np.searchsorted(prefix.rows, chunk.schedule.prefix_rows[chunk.indices])
        return tick, batch.call_stage("fork_state", batch.gather_carry([prefix.carry], rows))

    def _compute_prefix(self, prefix: PrefixChunk, context: JobContext) -> int:
        """Sets `prefix.carry`, and returns the number of ticks that this computed."""
        batch, stop_tick = self._make_batch(prefix), prefix.prefixes.num_ticks
        carry_shapes = replace_batch_axes(batch.compile_stage("init_state").out_info, 1)
        states, missing = batch.load_states(context.pool.store, carry_shapes)
        if len(missing):
            carry = batch.select_runs(missing).call_stage("init_state")
            states.append(RunState(0, missing, carry))
        prefix.carry = batch.advance_states(states, stop_tick, context)
        if computed_ticks := stop_tick * batch.run_count - _count_ticks(states):
            context.writer.start_save(batch.iter_checkpoint_names(), stop_tick, prefix.carry)
        return computed_ticks


def plan_parallelism(groups: Sequence[CompilationGroup], options: SweepOptions) -> tuple[int, int]:
    """Returns the most runs in a chunk, and the number of chunks that may run concurrently."""
    plans = [group.trial.plan(set(), options.vectorised) for group in groups]
    plan = max(plans, key=lambda plan: plan.run_bytes)
    budget = MemoryBudget(plan)
    chunk_size = len(get_current_devices())
    if options.vectorised:
        chunk_size *= budget.compute_max_batch_size(True, budget.worker_count)
    max_host_runs = max(1, get_available_memory() // plan.run_bytes)  # Checkpoints pass through it.
    return min(chunk_size, max_host_runs, options.chunk_size or chunk_size), budget.worker_count


def partition_schedules(
    schedules: Sequence[Schedule],
    is_pending: Bool[np.ndarray, " grid_runs"],
    chunk_size: int,
    worker_count: int,
) -> list[RunChunk]:
    """Cuts the pending runs into chunks of at most `chunk_size`, in the order of execution.

    The chunks of `worker_count` prefix chunks alternate. This bounds the carries in memory, and
    concurrent jobs seldom wait for the same prefix.
    """
    prefix_chunks: dict[tuple[RunSet, int], PrefixChunk] = {}
    queues: dict[Hashable, list[RunChunk]] = defaultdict(list)
    for schedule in schedules:
        if not len(pending := np.flatnonzero(is_pending[schedule.runs.run_indices])):
            continue
        for part in group_by_keys([schedule.prefix_rows[pending] // chunk_size]):
            indices, prefix = pending[part], None
            if prefixes := schedule.prefixes:
                rows = schedule.prefix_rows[indices]
                key = prefixes, rows[0] // chunk_size
                prefix = prefix_chunks.setdefault(key, PrefixChunk(prefixes, rows))
                prefix.rows = np.union1d(prefix.rows, rows)
                prefix.reference_count += -(-len(indices) // chunk_size)
            queues[prefix] += [
                RunChunk(schedule, indices[start : start + chunk_size], prefix)
                for start in range(0, len(indices), chunk_size)
            ]
    return [
        chunk
        for window in itertools.batched(queues.values(), worker_count, strict=False)
        for chunk in itertools.chain(*itertools.zip_longest(*window))
        if chunk is not None
    ]


def _count_ticks(states: Sequence[RunState]) -> int:
    return sum(state.tick * len(state.indices) for state in states)
