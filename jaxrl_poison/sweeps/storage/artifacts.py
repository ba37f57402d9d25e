"""Writes figures, reports and settings with a checksum that marks them as safe to replace.

The checksum covers the file's name and content, so a file that the user has edited or renamed is
protected. It needs no manifest, which could be lost or disagree with the files after a kill.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from jaxrl_poison._runtime.atomic_write import write_atomically
from jaxrl_poison.errors import InputError

_XML_COMMENT = b"<!-- %b -->\n"
_COMMENT_FORMATS = {
    ".html": _XML_COMMENT,
    ".svg": _XML_COMMENT,
    ".pdf": b"%% %b\n",
    ".toml": b"# %b\n",
}
_SUFFIXES = (".png", *_COMMENT_FORMATS)
_PNG_END_BYTES = 12
"""The length of the IEND chunk, which must stay last."""


def write_artifact(path: Path, content: bytes) -> None:
    """Writes a file atomically, with its checksum in a PNG text chunk or a final comment."""
    write_atomically(path, _embed_checksum(path, content))


def check_replaceable(path: Path) -> None:
    """Raises InputError if `path` exists and is not an unmodified result of `write_artifact`."""
    if path.exists() and not _is_artifact(path):
        raise InputError(
            f"{path} was not written by jaxrl-poison, or has been edited; move it, choose another "
            "--out, or pass --overwrite"
        )


def remove_artifacts(paths: Iterable[Path]) -> None:
    """Deletes those of `paths` that are unmodified results of `write_artifact`."""
    for path in paths:
        if path.suffix in _SUFFIXES and not path.is_symlink() and _is_artifact(path):
            path.unlink()


def _embed_checksum(path: Path, content: bytes) -> bytes:
    index = _get_marker_end(path, content)
    return content[:index] + _make_marker(path, content) + content[index:]


def _make_marker(path: Path, content: bytes) -> bytes:
    checksum = hashlib.sha256(bytes(Path(path.name)) + b"\0" + content).hexdigest().encode()
    if path.suffix != ".png":
        return _COMMENT_FORMATS[path.suffix] % (b"jaxrl_poison sha256 " + checksum)
    chunk = b"tEXt" + b"jaxrl_poison sha256\0" + checksum
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


def _get_marker_end(path: Path, content: bytes) -> int:
    return len(content) - (_PNG_END_BYTES if path.suffix == ".png" else 0)


def _is_artifact(path: Path) -> bool:
    try:
        stored = path.read_bytes() if path.is_file() else b""
    except PermissionError:
        return False
    end = _get_marker_end(path, stored)
    start = end - len(_make_marker(path, b""))
    return start >= 0 and stored[start:end] == _make_marker(path, stored[:start] + stored[end:])
