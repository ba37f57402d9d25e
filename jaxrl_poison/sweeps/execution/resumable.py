"""Advances batches of `ResumableExperiment` runs in short segments, with periodic checkpoints.

A batch has one run for each device on a CPU, and many on an accelerator. Its carry stays on the
devices, and visits the host only as a checkpoint.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl_poison._runtime.devices import get_devices, use_precision
from jaxrl_poison.sweeps.execution.checkpointing import CheckpointWriter, load_checkpoints
from jaxrl_poison.sweeps.execution.compilation import RUN_AXIS, Compiler, make_sharding
from jaxrl_poison.sweeps.execution.run_sets import Indices, RunSet
from jaxrl_poison.sweeps.execution.stages import Stage, StageKey, run_stage
from jaxrl_poison.sweeps.execution.worker_pool import JobCancelledError, WorkerPool
from jaxrl_poison.sweeps.storage.result_store import MemoryStore

TARGET_SEGMENT_SECONDS = 0.5
_FIRST_SEGMENT_TICKS = 8
_MAX_SEGMENT_GROWTH = 16


class JobContext(NamedTuple):
    """What the batches of one job share.

    Attributes:
        pool: Provides the store, the stop request and the metrics' receiver.
        writer: Saves the checkpoints.
        report: Takes the additional computed ticks, summed over the runs, and a status text.
    """

    pool: WorkerPool
    writer: CheckpointWriter
    report: Callable[[int, str], None]


class RunState(NamedTuple):
    """The state of the runs of a batch that are at one tick.

    Attributes:
        tick: Number of completed ticks.
        indices: The runs' indices in the batch, in increasing order.
        carry: The carry of `batch.select_runs(indices)` on the devices, which may be donated.
    """

    tick: int
    indices: Indices
    carry: PyTree


class RunBatch:
    """Rows of a `RunSet` that advance in lockstep, and are checkpointed separately.

    Attributes:
        run_count: Number of runs.
        row_count: `run_count` rounded up to a multiple of the device count, by repeating runs.
    """

    def __init__(self, run_set: RunSet, rows: Indices, compiler: Compiler) -> None:
        group = run_set.group
        self._run_set, self._rows, self._compiler = run_set, rows, compiler
        self._float64, self._structure = group.trial.float64, jax.tree.structure(group.trial)
        self.run_count = len(rows)
        self.row_count = self.run_count + -self.run_count % len(get_devices(self._float64))
        padded_rows = np.resize(rows, self.row_count)
        self._seeds = group.seeds[padded_rows]
        self._constant_leaves, self._row_leaves = group.get_constant_leaves(), {}
        for index, leaf in group.swept_leaves.items():
            values = leaf.values[leaf.rows[padded_rows]]
            if (values == values[0]).all():
                self._constant_leaves[index] = np.asarray(values[0])
            else:
                self._row_leaves[index] = values

    def select_runs(self, indices: Indices) -> RunBatch:
        """Returns the batch of the runs at `indices`."""
        return RunBatch(self._run_set, self._rows[indices], self._compiler)

    def iter_checkpoint_names(self) -> Iterator[str]:
        """Returns the name of each run's checkpoint, which is unique within the sweep."""
        return map(
            self._run_set.checkpoint_name.format, self._run_set.group.run_indices[self._rows]
        )

    def compile_stage(
        self, stage: Stage, carry: PyTree = None, outputs: tuple[str, ...] | None = None
    ) -> jax.stages.Compiled:
        """Returns the executable of a stage, given the batch's carry or its shapes."""
        with use_precision(self._float64):
            return self._compiler.compile(
                run_stage,
                StageKey(stage, self._structure, outputs),
                *self._get_arguments(carry, (0, 0)),
                donate_last=stage == "run_steps",
            )

    def call_stage(
        self,
        stage: Stage,
        carry: PyTree = None,
        tick_range: tuple[int, int] = (0, 0),
        outputs: tuple[str, ...] | None = None,
    ) -> PyTree:
        """Returns the results of `run_stage`. The stage `run_steps` donates `carry`."""
        executable = self.compile_stage(stage, carry, outputs)
        with use_precision(self._float64):
            return executable(*self._get_arguments(carry, tick_range))

    def gather_carry(self, carries: Sequence[PyTree], rows: Indices) -> PyTree:
        """Returns this batch's carry from `rows` of the concatenated `carries`, on the devices."""
        rows = np.resize(rows, self.row_count)
        row_counts = {len(leaf) for leaf in jax.tree.leaves(carries[0])}
        if row_counts == {len(rows)} and (rows == np.arange(len(rows))).all():
            return carries[0]
        with use_precision(self._float64):
            return jax.jit(_gather_rows, out_shardings=make_sharding(RUN_AXIS))(carries, rows)

    def load_states(self, store: MemoryStore, shapes: PyTree) -> tuple[list[RunState], Indices]:
        """Loads the checkpoints whose carry has `shapes`. Also returns the runs without one."""
        states, is_missing = [], np.ones(self.run_count, bool)
        checkpoints = load_checkpoints(store, self.iter_checkpoint_names(), shapes)
        for tick, (indices, carries) in checkpoints.items():
            rows = np.arange(self.select_runs(indices).row_count) % len(indices)
            carry = jax.tree.map(lambda *leaves: np.stack(leaves), *(carries[row] for row in rows))
            states.append(RunState(tick, indices, self._copy_to_devices(carry)))
            is_missing[indices] = False
        return states, np.flatnonzero(is_missing)

    def advance_states(
        self, states: Sequence[RunState], stop_tick: int, context: JobContext
    ) -> PyTree:
        """Advances `states`, which together hold every run, and returns the carry at `stop_tick`.

        The runs with the lowest tick advance until they reach the next ones, which then join them.
        """
        (tick, indices, carry), *later_states = sorted(states, key=lambda state: state.tick)
        batch = self.select_runs(indices)
        for state in later_states:
            carry = batch.run_segments(carry, tick, state.tick, context)
            rows = np.r_[: len(indices), batch.row_count + np.arange(len(state.indices))]
            order = np.argsort(indices := np.r_[indices, state.indices])
            tick, indices = state.tick, indices[order]
            batch = self.select_runs(indices)
            carry = batch.gather_carry([carry, state.carry], rows[order])
        return batch.run_segments(carry, tick, stop_tick, context)

    def run_segments(self, carry: PyTree, tick: int, stop_tick: int, context: JobContext) -> PyTree:
        """Advances the batch in compiled calls of about `TARGET_SEGMENT_SECONDS` each.

        Args:
            carry: The batch's carry after `tick` ticks, which is donated.
            tick: Number of completed ticks.
            stop_tick: Number of ticks to reach.
            context: Receives the progress and the checkpoints.

        Returns:
            The carry after `stop_tick` ticks.

        Raises:
            JobCancelledError: If a stop is requested. The checkpoints are saved first.
        """
        (pool, writer, report), segment_ticks = context, _FIRST_SEGMENT_TICKS
        while tick < stop_tick:
            start_time, segment_ticks = time.monotonic(), min(segment_ticks, stop_tick - tick)
            carry, metrics = jax.block_until_ready(
                self.call_stage("run_steps", carry, (tick, tick + segment_ticks))
            )
            tick, duration = tick + segment_ticks, time.monotonic() - start_time
            metrics = jax.device_get(metrics)
            report(segment_ticks * self.run_count, _format_metrics(metrics))
            self._report_metrics(pool, tick, metrics)
            growth = TARGET_SEGMENT_SECONDS / max(duration, 1e-6)
            segment_ticks = max(1, int(segment_ticks * min(growth, _MAX_SEGMENT_GROWTH)))

            if pool.stop_requested.is_set():
                writer.start_save(self.iter_checkpoint_names(), tick, carry)
                writer.wait_for_save()  # A job that waits for the same prefix loads it next.
                raise JobCancelledError
            if writer.is_save_due():
                # The next segment donates `carry`, so the writer gets a copy on the devices.
                writer.start_save(self.iter_checkpoint_names(), tick, self._copy_to_devices(carry))
        return carry

    def _report_metrics(self, pool: WorkerPool, tick: int, metrics: dict[str, np.ndarray]) -> None:
        if pool.report_metrics is None:
            return
        run_set = self._run_set
        for index, row in enumerate(self._rows):
            run_indices = run_set.run_indices[run_set.rows == row].tolist()
            run_metrics = {name: float(values[index]) for name, values in metrics.items()}
            pool.report_metrics(run_indices, tick * run_set.steps_per_tick, run_metrics)

    def _copy_to_devices(self, carry: PyTree) -> PyTree:
        with use_precision(self._float64):
            return jax.device_put(carry, make_sharding(RUN_AXIS), may_alias=False)

    def _get_arguments(self, carry: PyTree, tick_range: tuple[int, int]) -> tuple[PyTree, ...]:
        shared = self._constant_leaves, np.array(tick_range, np.int32)
        return shared, self._row_leaves, self._seeds, carry


def _gather_rows(carries: Sequence[PyTree], rows: jax.Array) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[rows], *carries)


def _format_metrics(metrics: dict[str, np.ndarray]) -> str:
    return " ".join(f"{name} {np.mean(values):.1f}" for name, values in metrics.items())
