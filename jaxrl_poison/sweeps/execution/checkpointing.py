"""Saves the carries of a batch in a background thread, and loads them. Each run has one file."""

import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jaxrl_poison.sweeps.storage.result_store import MemoryStore

MIN_CHECKPOINT_INTERVAL_SECONDS = 3.0
MAX_CHECKPOINT_INTERVAL_SECONDS = 55.0
"""The age of the latest complete checkpoint at which its successor should be complete."""
_INTERVAL_PER_SAVE_TIME = 50
"""Within those bounds, the interval is set so that the thread writes for 2% of the time."""


class CheckpointWriter:
    """The writer of one job's checkpoints, with at most one save in progress.

    Leaving its `with` block waits for that save, so that no file appears after its deletion.
    """

    def __init__(self, store: MemoryStore) -> None:
        self._store, self._executor = store, ThreadPoolExecutor(1)
        self._next_due_time: Future[float] = Future()
        self._next_due_time.set_result(time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self.wait_for_save()

    def wait_for_save(self) -> None:
        """Returns once the latest save is on disk, or raises its error."""
        self._next_due_time.result()

    def is_save_due(self) -> bool:
        """Returns whether to save now, or raises the error of a save that failed."""
        is_idle = self._store.supports_checkpoints and self._next_due_time.done()
        return is_idle and time.monotonic() > self._next_due_time.result()

    def start_save(self, names: Iterable[str], tick: int, carry: PyTree) -> None:
        """Saves the first rows of `carry` under `names`. Its arrays must never be donated."""
        if self._store.supports_checkpoints:
            self.wait_for_save()
            self._next_due_time = self._executor.submit(self._write_rows, names, tick, carry)

    def _write_rows(self, names: Iterable[str], tick: int, carry: PyTree) -> float:
        """Copies `carry` to the host and writes it. Returns the time of the next save."""
        start_time, leaves = time.monotonic(), jax.device_get(jax.tree.leaves(carry))
        for row, name in enumerate(names):
            self._store.save_checkpoint(name, tick, [leaf[row] for leaf in leaves])
        duration = time.monotonic() - start_time
        interval = min(
            _INTERVAL_PER_SAVE_TIME * duration, MAX_CHECKPOINT_INTERVAL_SECONDS - duration
        )
        return start_time + max(interval, MIN_CHECKPOINT_INTERVAL_SECONDS)


def load_checkpoints(
    store: MemoryStore, names: Iterable[str], carry_shapes: PyTree
) -> dict[int, tuple[Int[np.ndarray, " runs"], list[PyTree]]]:
    """Loads the checkpoints that are intact and match `carry_shapes`, which are those of one run.

    Returns:
        For each tick, the indices in `names` of the checkpoints at that tick, and their carries.
    """
    expected_leaves, structure = jax.tree.flatten(carry_shapes)
    expected_types = [(leaf.shape, leaf.dtype) for leaf in expected_leaves]
    carries: dict[int, dict[int, PyTree]] = defaultdict(dict)
    for index, name in enumerate(names if store.supports_checkpoints else ()):
        if (checkpoint := store.load_checkpoint(name)) is not None:
            tick, leaves = checkpoint
            if [(leaf.shape, leaf.dtype) for leaf in leaves] == expected_types:
                carries[tick][index] = jax.tree.unflatten(structure, leaves)
    return {tick: (np.array(list(rows)), list(rows.values())) for tick, rows in carries.items()}


def delete_checkpoints(store: MemoryStore, names: Iterable[str]) -> None:
    """Deletes the checkpoints `names`, where they exist."""
    for name in names if store.supports_checkpoints else ():
        store.delete_checkpoint(name)
