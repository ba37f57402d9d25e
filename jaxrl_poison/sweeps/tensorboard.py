"""A `sweep` callback that writes TensorBoard event files."""

from pathlib import Path
from typing import Self
from urllib.parse import quote

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison.errors import InputError
from jaxrl_poison.sweeps.execution.callbacks import TrainingEvent

MAX_OPEN_WRITERS = 128
"""Each writer holds a thread and three file descriptors."""


class TensorBoardWriter:
    """A callback for `sweep` that logs each run to a subdirectory, such as `budget=0.1/seed=0`.

    Use it in a `with` block, whose end writes the remaining events.

    Args:
        directory: The directory to pass to `tensorboard --logdir`.

    Raises:
        InputError: If the extra `tensorboard` is not installed.
    """

    def __init__(self, directory: PathLike) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError(
                "TensorBoardWriter needs tensorboardX; install jaxrl-poison[tensorboard]"
            ) from None
        self._directory, self._writer_type = Path(directory).absolute(), SummaryWriter
        self._writers: dict[Path, SummaryWriter] = {}
        self._opened_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_writers(0)

    def __call__(self, event: TrainingEvent) -> None:
        """Logs the metrics of one event.

        Args:
            event: The event that `sweep` passes.
        """
        names = (f"{path}={quote(str(label), safe=' ')}" for path, label in event.labels.items())
        run_directory = self._directory.joinpath(*names)
        if (writer := self._writers.pop(run_directory, None)) is None:
            self._close_writers(MAX_OPEN_WRITERS - 1)
            # File names have a resolution of one second, so a reopened run needs a suffix.
            self._opened_count += 1
            writer = self._writer_type(
                str(run_directory), flush_secs=5, filename_suffix=f".{self._opened_count:09}"
            )
        self._writers[run_directory] = writer
        for name, value in event.metrics.items():
            writer.add_scalar(name, value, event.step)

    def _close_writers(self, remaining_count: int) -> None:
        """Closes the least recently used writers."""
        while len(self._writers) > remaining_count:
            self._writers.pop(next(iter(self._writers))).close()
