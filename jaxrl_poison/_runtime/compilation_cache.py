"""Enables the command line's compilation cache, limits its size and deletes truncated entries."""

import os
from contextlib import suppress
from pathlib import Path

import jax

from jaxrl_poison._runtime import internals

MAX_CACHE_BYTES = 2**30


def enable_compilation_cache(directory: Path) -> None:
    """Makes JAX cache compiled programs in `directory`, unless the user has configured a cache."""
    if jax.config.jax_compilation_cache_dir is None:
        # The cache is optional, and another process may prune it at the same time.
        with suppress(OSError):
            prune_cache(directory)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def prune_cache(directory: Path, max_bytes: int = MAX_CACHE_BYTES) -> None:
    """Deletes truncated entries, then the least recently used ones beyond `max_bytes`.

    JAX writes an entry in place and never replaces it, so one that a kill or a full disk truncated
    would cause a warning in every later run. JAX's own size limit rescans the directory on each
    write, under a lock.

    Args:
        directory: JAX's compilation cache directory.
        max_bytes: Maximum total size of the remaining entries.
    """
    # The marker's modification time is that of the newest entry that has been verified.
    marker = directory / ".verified"
    verified_time = marker.stat().st_mtime_ns if marker.exists() else 0
    can_verify = internals.get_version_mismatch() is None
    entries = {path: path.stat() for path in directory.glob("*-cache")}
    total_bytes = 0
    for path, status in sorted(entries.items(), key=lambda entry: -entry[1].st_atime_ns):
        is_corrupt = can_verify and status.st_mtime_ns >= verified_time and _is_corrupt(path)
        total_bytes += 0 if is_corrupt else status.st_size
        if is_corrupt or total_bytes > max_bytes:
            path.unlink(missing_ok=True)
    if can_verify and entries:
        newest_time = max(status.st_mtime_ns for status in entries.values())
        marker.touch()
        os.utime(marker, ns=(newest_time, newest_time))


def _is_corrupt(path: Path) -> bool:
    content = path.read_bytes()
    try:
        return not internals.decompress_executable(content)
    except Exception:  # The type depends on which compression library JAX uses.
        return True
