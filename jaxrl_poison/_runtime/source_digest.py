"""The digest of this package's source, taken at import so that it describes the running code."""

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])

type _FileStatus = tuple[str, int, int, int]  # Path, size, modification time and change time.


def _iter_source_files(directory: str) -> Iterator[_FileStatus]:
    for entry in os.scandir(directory):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.is_dir():
            yield from _iter_source_files(entry.path)


@functools.lru_cache(maxsize=1)
def _hash_files(files: frozenset[_FileStatus]) -> str:
    digest = hashlib.sha256()
    for path, size, *_ in sorted(files):
        digest.update(f"{path.removeprefix(_PACKAGE_DIRECTORY)} {size}\n".encode())
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]


def _compute_source_digest() -> str:
    return _hash_files(frozenset(_iter_source_files(_PACKAGE_DIRECTORY)))


SOURCE_DIGEST = _compute_source_digest()


def is_source_modified() -> bool:
    """Returns whether a source file changed after import, so that either version may be loaded."""
    return _compute_source_digest() != SOURCE_DIGEST
