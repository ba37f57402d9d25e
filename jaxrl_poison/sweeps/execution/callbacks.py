"""Passes the metrics of running training loops to the user's callback."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import ResumableExperiment
from jaxrl_poison.sweeps.grid import Grid


class TrainingEvent(NamedTuple):
    """The latest metrics of one training run.

    Attributes:
        labels: The run's label along each swept field and `"seed"`, by path. A value without a
            label is represented by its index.
        step: Number of completed steps. After a resumption, steps since the checkpoint repeat.
        metrics: The result of the experiment's `get_progress_metrics`, such as `"return"`.
    """

    labels: dict[str, str | float]
    step: int
    metrics: dict[str, float]


type TrainingCallback = Callable[[TrainingEvent], object]
type MetricsReporter = Callable[[Sequence[int], int, Mapping[str, float]], None]
"""Takes the flat indices of runs that have the same state, their step and their metrics."""


def make_metrics_reporter(grid: Grid, callback: TrainingCallback | None) -> MetricsReporter | None:
    """Returns a thread-safe function that labels metrics and calls `callback`, if there is one."""
    if callback is None:
        return None
    if not callable(callback):
        raise InputError(f"callback must be a function of one event, got {callback!r:.60}")
    if not isinstance(grid.trial, ResumableExperiment):
        raise InputError(
            f"callback needs a trial that runs in segments, such as deep.Trial, but "
            f"{type(grid.trial).__name__} runs in one call; remove it"
        )
    lock = threading.Lock()

    def report_metrics(run_indices: Sequence[int], step: int, metrics: Mapping[str, float]) -> None:
        for run_index in run_indices:
            labels = {}
            for path, axis in grid.axes.items():
                index = grid.value_indices[path][run_index]
                labels[path] = (index if axis.labels is None else axis.labels[index]).item()
            with lock:
                callback(TrainingEvent(labels, step, dict(metrics)))

    return report_metrics
