"""Partitions a compilation group into equally shaped chunks that fit in memory and use all cores.

A chunk is the batch of one compiled call, with the shape `[rows, lanes]`. The lanes of a row are
runs that have the same seed and differ only in `Plan.shared_fields`, so they can share work.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxrl_poison._runtime.devices import get_current_devices, is_on_cpu
from jaxrl_poison._runtime.resources import get_available_memory, get_core_count
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Plan, has_path_prefix
from jaxrl_poison.sweeps.grid import CompilationGroup, sort_by_keys

TARGET_CHUNK_SECONDS = 0.25
"""Long enough to amortise dispatch, and short enough for progress updates and a prompt Ctrl-C."""
MAX_CPU_CHUNK_BYTES = 2**28
PADDING = -1


@dataclass
class Partition:
    """The assignment of a compilation group's runs to chunks.

    Attributes:
        slots: Index of each slot's run in the group, or `PADDING`.
        lane_leaf_indices: Indices of the swept leaves that differ within a row.
        vmap_size: Number of rows that are vmapped at a time.
    """

    slots: Int[np.ndarray, "chunks rows lanes"]
    lane_leaf_indices: frozenset[int]
    vmap_size: int


class MemoryBudget:
    """The parallelism that the available memory allows for one `Plan`.

    Attributes:
        worker_count: Threads that may run chunks concurrently. On a CPU, one for each core if
            memory allows; on an accelerator, 1.
    """

    def __init__(self, plan: Plan) -> None:
        """Measures the available memory, and raises InputError if one run does not fit."""
        self._run_bytes, self._available_bytes = plan.run_bytes, _get_available_device_bytes()
        if self._run_bytes > self._available_bytes:
            raise InputError(
                f"one run needs about {self._run_bytes / 1e9:.1f} GB and "
                f"{self._available_bytes / 1e9:.1f} GB is free; make the trial smaller"
            )
        self.worker_count = 1
        if is_on_cpu():
            max_concurrent = min(get_core_count(), self._available_bytes // (2 * self._run_bytes))
            self.worker_count = max(1, max_concurrent // len(get_current_devices()))

    def compute_max_batch_size(self, vectorised: bool, concurrent_batches: int) -> int:
        """Returns the runs per device at which `concurrent_batches` fill half of the memory."""
        batch_bytes = self._available_bytes // (2 * concurrent_batches)
        if not vectorised:
            batch_bytes = min(batch_bytes, MAX_CPU_CHUNK_BYTES)
        return max(1, batch_bytes // self._run_bytes)


def partition_runs(
    group: CompilationGroup,
    plan: Plan,
    budget: MemoryBudget,
    vectorised: bool,
    chunk_size: int | None,
) -> Partition:
    """Assigns each run of `group` to a chunk, a row and a lane.

    Args:
        group: The runs.
        plan: The trial's batching hints.
        budget: The memory budget for `plan`.
        vectorised: Whether to vmap whole chunks, instead of `plan.vmap_size` rows at a time.
        chunk_size: Maximum number of runs in a chunk, or None for no limit.

    Returns:
        The partition. A chunk consists of one equally sized shard for each device.
    """
    run_count, device_count = len(group.run_indices), len(get_current_devices())
    concurrent_shards = budget.worker_count * device_count
    max_shard_runs = min(
        budget.compute_max_batch_size(vectorised, concurrent_shards if is_on_cpu() else 1),
        _divide_up(chunk_size or run_count, device_count),
    )

    # Sort the runs into segments. Any runs of one segment may share a row.
    lane_leaf_indices = frozenset(
        index
        for index, leaf in group.swept_leaves.items()
        if has_path_prefix({leaf.path}, *plan.shared_fields)
    )
    row_keys = [
        leaf.rows for index, leaf in group.swept_leaves.items() if index not in lane_leaf_indices
    ]
    order, segment_starts = sort_by_keys([group.seeds, *row_keys])
    segment_sizes = np.diff(segment_starts, append=run_count)

    # Choose the lane count that splits a segment of the mean size into equal rows.
    max_lanes = max_shard_runs if vectorised else min(plan.max_shared_runs, max_shard_runs)
    mean_segment_size = _divide_up(run_count, len(segment_starts))
    rows_per_segment = _divide_up(mean_segment_size, max_lanes if lane_leaf_indices else 1)
    if rows_per_segment > 1 and len(segment_starts) % concurrent_shards:
        rows_per_segment = _round_up(rows_per_segment, concurrent_shards)
    lane_count = _divide_up(mean_segment_size, rows_per_segment)
    segment_row_counts = -(-segment_sizes // lane_count)
    row_count = int(segment_row_counts.sum())

    # Choose the shard size that gives every worker the same number of shards.
    max_shard_rows = max_shard_runs // lane_count
    if not vectorised:
        target_rows = max(plan.vmap_size, int(TARGET_CHUNK_SECONDS / plan.group_seconds))
        max_shard_rows = min(max_shard_rows, target_rows)
    shard_count = _round_up(_divide_up(row_count, max_shard_rows), concurrent_shards)
    vmap_size = shard_rows = _divide_up(row_count, shard_count)
    if not vectorised:
        vmap_size = _divide_up(shard_rows, _divide_up(shard_rows, plan.vmap_size))
    chunk_rows = _round_up(shard_rows, vmap_size) * device_count

    slots = np.full(_round_up(row_count, chunk_rows) * lane_count, PADDING)
    first_slots = (np.cumsum(segment_row_counts) - segment_row_counts) * lane_count
    slots[np.repeat(first_slots - segment_starts, segment_sizes) + np.arange(run_count)] = order
    return Partition(
        slots=slots.reshape(-1, chunk_rows, lane_count),
        lane_leaf_indices=lane_leaf_indices if lane_count > 1 else frozenset(),
        vmap_size=vmap_size,
    )


def partition_runs_padded(group: CompilationGroup, plan: Plan, budget: MemoryBudget) -> Partition:
    """Assigns the runs in order to chunks with one lane, whose size ignores the run count."""
    run_count, device_count = len(group.run_indices), len(get_current_devices())
    max_shard_runs = budget.compute_max_batch_size(False, budget.worker_count * device_count)
    vmap_size = min(plan.vmap_size, max_shard_runs)
    slots = np.arange(_round_up(run_count, vmap_size * device_count))
    slots[run_count:] = PADDING
    return Partition(slots.reshape(-1, vmap_size * device_count, 1), frozenset(), vmap_size)


def _get_available_device_bytes() -> int:
    """Returns the bytes that every local device can still allocate."""
    statistics = [device.memory_stats() or {} for device in get_current_devices()]
    if all("bytes_limit" in each for each in statistics):
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in statistics)
    return get_available_memory()


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _divide_up(number, multiple) * multiple
