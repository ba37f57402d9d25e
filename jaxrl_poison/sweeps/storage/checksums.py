"""Computes and verifies CRC-32 checksums of the variables and attributes of a netCDF-4 file."""

import json
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import h5py
import numpy as np

CHECKSUMS_ATTRIBUTE = "checksums"
_BLOCK_BYTES = 2**24
_REFERENCE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")
"""These hold file addresses. HDF5 fails on reading one that is invalid."""
_HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
_HEAP_HEADER = struct.Struct("<H6xQ")
"""The index and byte count of an object in a global heap. The heap header has the same size."""


def add_checksums(target: Path | IO[bytes]) -> None:
    """Stores the checksums in a global attribute, as JSON."""
    with h5py.File(target, "r+") as file:
        checksums = {name: _compute_checksum(file, name) for name in _list_items(file)}
        file.attrs[CHECKSUMS_ATTRIBUTE] = json.dumps(checksums)


def find_damaged_items(source: IO[bytes]) -> list[str]:
    """Returns the variables, and the global attributes as ":name", that fail their checksum."""
    with h5py.File(source, "r") as file:
        expected = json.loads(file.attrs.get(CHECKSUMS_ATTRIBUTE, "{}"))
        return [name for name in expected if _compute_checksum(file, name) != expected[name]]


def check_global_heap(file: IO[bytes]) -> None:
    """Raises ValueError if a damaged global heap, HDF5's store of strings, starts at the position.

    HDF5 loops forever on a heap object of size 0, which is what zeroed bytes parse as. This happens
    before any checksum can be read. The file's position is preserved.
    """
    position = file.tell()
    header = file.read(_HEAP_HEADER.size)
    if header.startswith(_HEAP_SIGNATURE):
        end = position + _HEAP_HEADER.unpack(header)[1]
        while (offset := file.tell()) + _HEAP_HEADER.size <= end:
            index, byte_count = _HEAP_HEADER.unpack(file.read(_HEAP_HEADER.size))
            # Object 0 is the free space, whose size includes its header. Others are padded to 8.
            stride = _HEAP_HEADER.size + byte_count + -byte_count % 8 if index else byte_count
            if not 0 < stride <= end - offset:
                raise ValueError(f"invalid global heap object at byte {offset}")
            file.seek(offset + stride)
    file.seek(position)


def _list_items(file: h5py.File) -> list[str]:
    attributes = [f":{name}" for name in file.attrs if not name.startswith("_")]
    return [*file, *attributes]


def _compute_checksum(file: h5py.File, name: str) -> int:
    if name not in file:
        return zlib.crc32(_get_bytes(file.attrs[name.removeprefix(":")]))
    variable = file[name]
    checksum = zlib.crc32(f"{variable.shape} {variable.dtype}".encode())
    for attribute in sorted(variable.attrs):
        if attribute not in _REFERENCE_ATTRIBUTES:
            checksum = zlib.crc32(_get_bytes(variable.attrs[attribute]), checksum)
    for block in _iter_blocks(variable, ()):
        checksum = zlib.crc32(_get_bytes(block), checksum)
    return checksum


def _iter_blocks(variable: h5py.Dataset, index: tuple[int, ...]) -> Iterator[object]:
    """Yields the values of `variable[index]` in C order, in blocks of bounded size."""
    shape = variable.shape[len(index) :]
    if (byte_count := math.prod(shape) * variable.dtype.itemsize) <= _BLOCK_BYTES:
        yield variable[index]
    elif row_count := _BLOCK_BYTES * shape[0] // byte_count:
        for start in range(0, shape[0], row_count):
            yield variable[*index, start : start + row_count]
    else:
        for row in range(shape[0]):
            yield from _iter_blocks(variable, (*index, row))


def _get_bytes(value: object) -> bytes:
    if isinstance(value, h5py.Empty):
        return b""
    array = np.asarray(value)
    return ascii(array.tolist()).encode() if array.dtype.kind in "OU" else array.tobytes()
