"""Shows a progress bar on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TextColumn

type ProgressCallback = Callable[[float, str], None]
"""Takes the additional completed work in runs, and a status text or "" to keep the last one."""


def ignore_progress(completed_runs: float, status: str) -> None:
    """Implements `ProgressCallback` without a bar."""


@contextmanager
def show_progress(title: str, run_count: int, enabled: bool | None) -> Iterator[ProgressCallback]:
    """Shows a progress bar while the block runs.

    Args:
        title: Text before the bar.
        run_count: Total number of runs.
        enabled: Whether to show the bar. None shows it only in a terminal or a notebook.

    Yields:
        A thread-safe function that advances the bar.
    """
    console = Console(stderr=True)
    if enabled is None:
        enabled = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    if not enabled:
        yield ignore_progress
        return
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}"),
    )
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=run_count, status="")

        def report_progress(completed_runs: float, status: str) -> None:
            bar.update(task, advance=completed_runs)
            if status:
                bar.update(task, status=escape(status))

        yield report_progress
        bar.update(task, completed=run_count)
