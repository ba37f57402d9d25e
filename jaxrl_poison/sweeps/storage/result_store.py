"""Stores the outputs and checkpoints of a running sweep: in memory, or crash-safely on disk."""

import math
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

from jaxrl_poison._runtime.atomic_write import atomic_output_path, sync_file, write_atomically
from jaxrl_poison._runtime.resources import get_available_memory
from jaxrl_poison.errors import InputError

RUN_CHECKPOINT_NAME = "run-{}"
PREFIX_CHECKPOINT_NAME = "trunk-{}"
STORE_FILE_PATTERN = r"done|output-\d+|(run|trunk)s?-[0-9a-f]+\.npz"
"""Matches the name of every file that a store of this or an earlier release writes."""

_BLOCK_BYTES = 2**24
_RECORD_HEADER = struct.Struct("<II")
"""The run count and CRC-32 of a journal record. The uint32 run indices follow it."""


class OutputLayout(NamedTuple):
    """The array of one output for all runs.

    Attributes:
        shape: `(run_count, *output_shape)`.
        dtype: The element type.
        has_missing_values: Whether some entries are written by no run, and so must be NaN.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    has_missing_values: bool

    @property
    def byte_count(self) -> int:
        """The size of the array."""
        return math.prod(self.shape) * self.dtype.itemsize


class MemoryStore:
    """A store that holds outputs in memory and discards checkpoints.

    Attributes:
        supports_checkpoints: Whether `save_checkpoint` has an effect.
        is_done: Whether each run's outputs are written, bool `[run_count]`.
    """

    supports_checkpoints = False

    def __init__(self, run_count: int) -> None:
        self.is_done = np.zeros(run_count, bool)

    def allocate(self, layouts: Mapping[str, OutputLayout]) -> None:
        """Creates the array of each output, or raises InputError if they exceed the memory."""
        byte_count = sum(layout.byte_count for layout in layouts.values())
        if byte_count > _BLOCK_BYTES and byte_count > (available := get_available_memory()):
            raise InputError(
                f"the results need {byte_count / 1e9:.1f} GB and {available / 1e9:.1f} GB is free; "
                "stream them to disk with out=, or select fewer with outputs="
            )
        self._arrays = {
            name: np.full(shape, np.nan, dtype) if has_missing_values else np.empty(shape, dtype)
            for name, (shape, dtype, has_missing_values) in layouts.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        """Returns the writable array of an output."""
        return self._arrays[name]

    def commit(self) -> None:
        """Makes the outputs of the runs in `is_done` durable, if the store is persistent."""

    def save_checkpoint(self, name: str, tick: int, leaves: Sequence[np.ndarray]) -> None:
        """Saves the leaves of a run's carry after `tick` ticks."""

    def load_checkpoint(self, name: str) -> tuple[int, list[np.ndarray]] | None:
        """Returns the tick and leaves of a checkpoint, or None if it is missing or damaged."""
        return None

    def delete_checkpoint(self, name: str) -> None:
        """Deletes a checkpoint if it exists."""


class CheckpointStore(MemoryStore):
    """A store with outputs in memory and checkpoints on disk, for a non-primary process."""

    supports_checkpoints = True

    def __init__(self, run_count: int, directory: Path) -> None:
        super().__init__(run_count)
        self._directory = directory

    def save_checkpoint(self, name: str, tick: int, leaves: Sequence[np.ndarray]) -> None:
        """Writes one .npz file atomically."""
        with atomic_output_path(self._get_checkpoint_path(name)) as path, path.open("wb") as file:
            np.savez(file, tick, *leaves)

    def load_checkpoint(self, name: str) -> tuple[int, list[np.ndarray]] | None:
        """Reads one .npz file, whose CRC-32 detects damage."""
        try:
            with self._get_checkpoint_path(name).open("rb") as file, np.load(file) as archive:
                tick, *leaves = archive.values()
        except OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile:
            return None
        return int(tick), leaves

    def delete_checkpoint(self, name: str) -> None:
        """Deletes one .npz file."""
        self._get_checkpoint_path(name).unlink(missing_ok=True)

    def _get_checkpoint_path(self, name: str) -> Path:
        return self._directory / f"{name}.npz"


class DiskStore(CheckpointStore):
    """A store with one memory-mapped file for each output, and the journal file `done`.

    Each commit appends a record of the new runs and a checksum of their outputs. On resuming, the
    runs of a record that is truncated or fails its checksum are recomputed.
    """

    def allocate(self, layouts: Mapping[str, OutputLayout]) -> None:
        """Recovers the committed runs from existing files, or creates the files."""
        self._layouts, self._commit_lock = layouts, threading.Lock()
        self._journal_path = self._directory / "done"
        self._output_paths = {
            name: self._directory / f"output-{index}" for index, name in enumerate(sorted(layouts))
        }
        has_all_files = self._journal_path.exists() and all(
            path.exists() and path.stat().st_size == layouts[name].byte_count
            for name, path in self._output_paths.items()
        )
        if has_all_files:
            self._replay_journal()
        else:
            self._journal_path.unlink(missing_ok=True)
            for name, layout in layouts.items():
                _create_output_file(self._output_paths[name], layout)
        self._is_committed = self.is_done.copy()

    def __getitem__(self, name: str) -> np.ndarray:
        """Returns a new mapping, so that written pages do not accumulate in this process."""
        layout = self._layouts[name]
        if not layout.byte_count:
            return np.empty(layout.shape, layout.dtype)
        return np.memmap(self._output_paths[name], layout.dtype, "r+", shape=layout.shape)

    def commit(self) -> None:
        """Flushes the output files, then appends the newly completed runs to the journal."""
        with self._commit_lock:
            run_indices = np.flatnonzero(self.is_done & ~self._is_committed)
            if not len(run_indices):
                return
            for path in self._output_paths.values():
                sync_file(path)
            with self._journal_path.open("ab") as file:
                file.write(self._make_record(run_indices))
                file.flush()
                os.fsync(file.fileno())
            self._is_committed[run_indices] = True

    def _make_record(self, run_indices: Integer[np.ndarray, " runs"]) -> bytes:
        payload = run_indices.astype("<u4").tobytes()
        checksum = zlib.crc32(payload)
        for name in self._output_paths:
            for block in self._iter_blocks(name, run_indices):
                checksum = zlib.crc32(self[name][block].tobytes(), checksum)
        return _RECORD_HEADER.pack(len(run_indices), checksum) + payload

    def _iter_blocks(
        self, name: str, run_indices: Integer[np.ndarray, " runs"]
    ) -> Iterator[np.ndarray]:
        """Splits `run_indices` so that each block has about `_BLOCK_BYTES` of the output."""
        output_bytes = max(self._layouts[name].byte_count, 1)
        block_size = max(1, _BLOCK_BYTES * len(self.is_done) // output_bytes)
        for start in range(0, len(run_indices), block_size):
            yield run_indices[start : start + block_size]

    def _replay_journal(self) -> None:
        """Marks the runs of the intact records as done, and removes all other records."""
        journal, offset, intact_records = self._journal_path.read_bytes(), 0, []
        while (start := offset + _RECORD_HEADER.size) < len(journal):
            run_count, _ = _RECORD_HEADER.unpack_from(journal, offset)
            if not run_count or (end := start + 4 * run_count) > len(journal):
                break
            record, run_indices = journal[offset:end], np.frombuffer(journal[start:end], "<u4")
            if run_indices.max() < len(self.is_done) and self._make_record(run_indices) == record:
                self.is_done[run_indices] = True
                intact_records.append(record)
            offset = end
        write_atomically(self._journal_path, b"".join(intact_records))
        # Recomputing a run does not rewrite its missing values, which may be damaged too.
        for name, layout in self._layouts.items():
            if layout.has_missing_values:
                for block in self._iter_blocks(name, np.flatnonzero(~self.is_done)):
                    self[name][block] = np.nan


def _create_output_file(path: Path, layout: OutputLayout) -> None:
    """Writes every byte, so that a full disk raises OSError now and not SIGBUS in a mapping."""
    item_count = math.prod(layout.shape)
    block_size = min(item_count, _BLOCK_BYTES // layout.dtype.itemsize)
    block = np.full(block_size, np.nan if layout.has_missing_values else 0, layout.dtype)
    with atomic_output_path(path) as temporary_path, temporary_path.open("wb") as file:
        for start in range(0, item_count, max(block_size, 1)):
            file.write(block[: item_count - start].data)
