"""Runs jobs in worker threads, while the main thread commits results and exchanges them."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxrl_poison.sweeps import hosts
from jaxrl_poison.sweeps.execution.batching import OutputShapes
from jaxrl_poison.sweeps.execution.callbacks import MetricsReporter
from jaxrl_poison.sweeps.execution.dataset_builder import DatasetBuilder
from jaxrl_poison.sweeps.execution.progress import ProgressCallback

SYNC_INTERVAL_SECONDS = 1.0
"""Interval at which completed runs are committed to disk and sent to the other processes."""

type Job = Callable[[WorkerPool], None]


class JobCancelledError(Exception):
    """A job stopped early on request, after saving its checkpoints."""


class Scheduler(Protocol):
    """The compiled programs of one or more compilation groups, and their division into jobs.

    Attributes:
        worker_count: Number of jobs that may run concurrently.
        output_shapes: The output shapes of one run, for each of the groups in order.
    """

    worker_count: int
    output_shapes: list[OutputShapes]

    def make_jobs(self, is_pending: Bool[np.ndarray, " grid_runs"]) -> list[Job]:
        """Returns jobs that compute at least the scheduler's runs in the mask `is_pending`."""
        ...


class WorkerPool:
    """The executor of a sweep's jobs, and the state that the jobs share.

    Attributes:
        store: The store of outputs and checkpoints.
        report_progress: Advances the progress bar.
        report_metrics: Receives the metrics of training runs, if the sweep has a callback.
        stop_requested: Set after an exception. A long job then saves its checkpoints and raises
            `JobCancelledError`.
    """

    def __init__(
        self,
        builder: DatasetBuilder,
        report_progress: ProgressCallback,
        is_distributed: bool,
        report_metrics: MetricsReporter | None = None,
    ) -> None:
        """Receives the primary process's stored runs, if `is_distributed`."""
        self.store, self.report_progress = builder.store, report_progress
        self.report_metrics, self.stop_requested = report_metrics, threading.Event()
        self._builder = builder
        self._outgoing_queue: queue.SimpleQueue[hosts.ResultBatch] | None = None
        if is_distributed:
            self._outgoing_queue = queue.SimpleQueue()
            for batch in hosts.broadcast_results(builder.iter_stored_batches()):
                builder.write_outputs(*batch)

    def store_results(
        self,
        group_index: int,
        run_indices: Int[np.ndarray, " runs"],
        outputs: Mapping[str, Shaped[np.ndarray, "runs ..."]],
    ) -> None:
        """Stores the outputs of completed runs, and queues them for the other processes."""
        self._builder.write_outputs(group_index, run_indices, outputs)
        if self._outgoing_queue is not None:
            self._outgoing_queue.put(hosts.ResultBatch(group_index, run_indices, outputs))

    def run_jobs(self, jobs: Sequence[Job], worker_count: int) -> None:
        """Runs `jobs` in order on `worker_count` threads, and reraises the first exception."""
        pending_jobs = iter(jobs)

        def run_worker() -> None:
            while not self.stop_requested.is_set() and (job := next(pending_jobs, None)):
                job(self)

        executor = ThreadPoolExecutor(worker_count)
        try:
            running = {executor.submit(run_worker) for _ in range(min(worker_count, len(jobs)))}
            while running:
                completed, running = wait(running, SYNC_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in completed:
                    future.result()
                if running:
                    self._synchronise(is_busy=True)
        except BaseException:
            self.stop_requested.set()
            raise
        finally:
            executor.shutdown()
            self.store.commit()

    def wait_for_other_processes(self) -> None:
        """Receives results until every process has completed its jobs."""
        while self._synchronise(is_busy=False):
            pass

    def _synchronise(self, is_busy: bool) -> bool:
        """Exchanges and commits the completed runs, and returns whether any process is busy."""
        if self._outgoing_queue is not None:
            outgoing = [self._outgoing_queue.get() for _ in range(self._outgoing_queue.qsize())]
            incoming, is_busy = hosts.exchange_results(outgoing, is_busy)
            for group_index, run_indices, outputs in incoming:
                self._builder.write_outputs(group_index, run_indices, outputs)
                self.report_progress(len(run_indices), "")
        self.store.commit()
        return is_busy
