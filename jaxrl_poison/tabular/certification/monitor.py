"""The time limit and the progress display of a certification."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl_poison.sweeps.execution.progress import ProgressCallback, ignore_progress, show_progress
from jaxrl_poison.validation import Range, convert_numbers

TIME_LIMIT = Range(0, math.inf, "a number of seconds, at least 0")


class Monitor:
    """A deadline that the searches poll between their steps, and a progress callback.

    Attributes:
        timed_out: Whether some step was skipped because the deadline had passed.
    """

    def __init__(
        self, time_limit: float = math.inf, report_progress: ProgressCallback = ignore_progress
    ) -> None:
        self.timed_out = False
        self._deadline, self._report_progress = time.monotonic() + time_limit, report_progress

    def get_remaining_seconds(self) -> float:
        """Returns the time until the deadline, which is 0 after it and inf without one."""
        return max(self._deadline - time.monotonic(), 0)

    def should_stop(self) -> bool:
        """Returns whether the deadline has passed, and records that the caller skips a step."""
        self.timed_out |= not self.get_remaining_seconds()
        return self.timed_out

    def start_stage(self, description: str) -> None:
        """Counts the previous stage as complete, and shows the description of the next."""
        self._report_progress(1, description)


@contextmanager
def start_monitor(
    time_limit: float | None, stage_count: int = 0, progress: bool | None = False
) -> Iterator[Monitor]:
    """Starts the clock, and shows a progress bar while the block runs.

    Args:
        time_limit: The caller's argument: seconds, or None for no limit.
        stage_count: The maximum number of calls of `Monitor.start_stage`.
        progress: Whether to show the bar. None shows it only in a terminal or a notebook.

    Yields:
        The monitor.

    Raises:
        InputError: If `time_limit` is negative or not a number.
    """
    seconds = math.inf if time_limit is None else time_limit
    seconds = convert_numbers("time_limit", seconds, float, TIME_LIMIT)
    with show_progress("audit", stage_count + 1, progress) as report_progress:
        report_progress(0, "solving the model")
        yield Monitor(seconds, report_progress)
