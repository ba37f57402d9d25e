"""Divides batches of Atari steps among worker processes, since ale-py holds the GIL."""

import atexit
import itertools
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from io import BufferedReader, BufferedWriter
from typing import cast

import numpy as np
from jaxtyping import UInt8

from jaxrl_poison._runtime.resources import get_core_count
from jaxrl_poison.deep.environments import emulator
from jaxrl_poison.deep.environments.emulator import StepResults


class _Worker:
    """A process that runs emulator.py. It exits when its input closes, so it outlives no parent."""

    def __init__(self) -> None:
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            # As a script, it imports neither JAX nor the user's main module.
            [sys.executable, "-P", emulator.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            process_group=0,  # After Ctrl-C, the run still needs it to finish the segment.
        )
        self._input = cast(BufferedWriter, self._process.stdin)
        self._output = cast(BufferedReader, self._process.stdout)

    def send_requests(self, rom_path: str, requests: UInt8[np.ndarray, "steps bytes"]) -> None:
        self._input.write(pickle.dumps((rom_path, requests)))
        self._input.flush()

    def receive_results(self, results: StepResults, rows: slice) -> None:
        for array in results:
            if self._output.readinto(array[rows].data) < array[rows].nbytes:
                raise EOFError

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()
        self._output.close()
        self._process.wait()


class EmulatorPool:
    """At most one worker for each core, started on demand. Threads and games share them."""

    def __init__(self) -> None:
        self._idle_workers: list[_Worker] = []
        self._max_worker_count, self._busy_count = get_core_count(), 0
        self._condition = threading.Condition()
        atexit.register(self._close_idle_workers)

    def run_steps(self, rom_path: str, requests: UInt8[np.ndarray, "steps bytes"]) -> StepResults:
        """Returns the results of `Emulator.run_steps`, computed by all the workers that are free.

        Raises:
            RuntimeError: If a worker exits. A later call starts new ones.
        """
        results, step_count = StepResults.allocate(requests), len(requests)
        worker_count, workers = self._acquire_workers(step_count)
        bounds = (index * step_count // worker_count for index in range(worker_count + 1))
        shares = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        try:
            workers.extend(_Worker() for _ in range(worker_count - len(workers)))
            for worker, rows in zip(workers, shares, strict=True):
                worker.send_requests(rom_path, requests[rows])
            for worker, rows in zip(workers, shares, strict=True):
                worker.receive_results(results, rows)
        except BaseException as error:
            while workers:  # Their pipes may hold results of this call.
                workers.pop().close()
            if isinstance(error, BrokenPipeError | EOFError):
                raise RuntimeError(f"an emulator process of {rom_path} exited") from error
            raise
        finally:
            with self._condition:
                self._idle_workers += workers
                self._busy_count -= worker_count
                self._condition.notify_all()
        return results

    def _acquire_workers(self, step_count: int) -> tuple[int, list[_Worker]]:
        """Reserves at least one worker. Returns their number, and those that have started."""
        with self._condition:
            self._condition.wait_for(lambda: self._busy_count < self._max_worker_count)
            worker_count = min(step_count, self._max_worker_count - self._busy_count)
            self._busy_count += worker_count
            workers = self._idle_workers[-worker_count:]
            del self._idle_workers[-worker_count:]
            return worker_count, workers

    def _close_idle_workers(self) -> None:
        while self._idle_workers:
            self._idle_workers.pop().close()
