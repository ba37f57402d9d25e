"""Reads files and zip archives up to a size limit, and reports corrupt data as `InputError`."""

import io
import lzma
import pickle
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxrl_poison.errors import InputError

MAX_BYTES = 2**29
"""The limit on a file, on a decompressed member of an archive, and on all tensors of a file."""

ZIP_MAGIC = b"PK\x03\x04"

# What the parsers raise for corrupt bytes, and indexing for a structure other than the format's.
_FORMAT_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, OSError),
    *(RuntimeError, SyntaxError, pickle.UnpicklingError, struct.error, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


@contextmanager
def reject_corrupt_data(format_name: str) -> Iterator[None]:
    """Converts a parser's exception to an `InputError` that names the expected format."""
    try:
        yield
    except InputError:
        raise
    except _FORMAT_ERRORS as error:
        raise InputError(
            f"the file is truncated or corrupt, or is not {format_name}; copy or save it again"
        ) from error


def check_size(name: str, byte_count: int) -> None:
    """Raises an `InputError` if `byte_count`, the size of `name`, exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{name} has {byte_count / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20} MiB; "
            "save the policy alone"
        )


def read_file(path: Path) -> bytes:
    """Returns the content of a regular file, or raises an `InputError`."""
    if not path.is_file():
        raise InputError("is not a file" if path.exists() else "no such file")
    check_size("the file", path.stat().st_size)
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None


def open_archive(content: bytes) -> zipfile.ZipFile:
    """Opens a zip archive in memory, after checking the sum of its members' declared sizes."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    check_size("the decompressed archive", sum(member.file_size for member in archive.infolist()))
    return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Returns a member's content. It decompresses no more than the member's declared size."""
    member = archive.getinfo(name)
    # zipfile bounds the output of these two methods only, and neither Torch nor SB3 uses another.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"member {name!r} has an unsupported compression; zip it with deflate")
    with archive.open(member) as file:
        return file.read(member.file_size)
