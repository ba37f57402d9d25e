"""Converts SIGTERM into an exception, so that work is saved before the process ends."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


class Terminated(SystemExit):
    """The exception that SIGTERM raises in the main thread, inside `stop_on_sigterm`."""


@contextmanager
def stop_on_sigterm() -> Iterator[None]:
    """Unwinds the block on SIGTERM as on Ctrl-C, then ends the process by that signal.

    Does nothing outside the main thread, when nested, or if the application handles or ignores
    SIGTERM. Also usable as a decorator.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    received = False

    def raise_terminated(signal_number: int, frame: FrameType | None) -> None:
        nonlocal received
        received = True
        # Launchers repeat the signal, which must not interrupt the cleanup of the first.
        if not isinstance(sys.exception(), Terminated):
            raise Terminated(128 + signal_number)

    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            # A normal exit would wait for the other processes of a cluster. Process 1 of a
            # container ignores the signal, and exits through `Terminated` instead.
            signal.raise_signal(signal.SIGTERM)
