"""The package's exceptions and warnings, and helpers that format their messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class InputError(ValueError):
    """An invalid argument, setting or file. The message is one line, with the cause and remedy."""


class HostLostError(ConnectionError):
    """A failure to exchange data with another process of a distributed sweep."""


class FailedRunsWarning(UserWarning):
    """A warning that some runs of a sweep ended with a status other than `Status.OK`."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefixes the message of any `InputError` that the block raises.

    Args:
        source: Origin of the input, such as a file path. Non-printable characters are escaped.

    Raises:
        InputError: With the message `"SOURCE: MESSAGE"`.
    """
    try:
        yield
    except InputError as error:
        prefix = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(source))
        raise InputError(f"{prefix}: {error}") from None


def format_items(items: Sequence[object] | np.ndarray, max_count: int = 8) -> str:
    """Formats items for an error message.

    Args:
        items: Sequence, or array with one axis.
        max_count: Maximum number of items to list.

    Returns:
        The quoted items and the number omitted, such as `"'a', 'b' and 3 more"`.
    """
    text = ", ".join(repr(str(item)) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"
