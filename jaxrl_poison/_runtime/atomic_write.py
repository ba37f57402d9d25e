"""Writes files atomically, so that an interruption never leaves a partial file."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_output_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    Args:
        path: Destination. A symbolic link is followed, missing directories are created, and an
            existing file's permissions are preserved.

    Yields:
        A path in the destination's directory, at which the block must create the file.

    Raises:
        OSError: If `path` exists and is not a regular file, or if writing fails.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(
            errno.EEXIST, "exists and is not a regular file; choose another path", str(path)
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
    try:
        yield temporary_path
        sync_file(temporary_path)
        with suppress(OSError):  # The target is new, or the file system has no permissions.
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, name_pattern: str) -> None:
    """Deletes the files that `atomic_output_path` left in a killed process.

    The caller must be the directory's only writer.

    Args:
        directory: Directory to search.
        name_pattern: Regular expression for the names of the files that were being written.
    """
    pattern = re.compile(rf"\.({name_pattern})\.[0-9a-f]{{32}}\.part")
    for path in directory.iterdir():
        if pattern.fullmatch(path.name) and path.is_file():
            path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Writes `content` to `path` through `atomic_output_path`."""
    with atomic_output_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def sync_file(path: Path) -> None:
    """Flushes the file at `path` from the operating system's cache to its storage device."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
