"""Saves and loads results as netCDF-4 files."""

import errno
import io
import os
import shutil
from collections.abc import Buffer, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import xarray as xr

from jaxrl_poison._runtime.atomic_write import PathLike, atomic_output_path
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.sweeps.storage.checksums import (
    CHECKSUMS_ATTRIBUTE,
    add_checksums,
    check_global_heap,
    find_damaged_items,
)
from jaxrl_poison.sweeps.storage.metadata import FORMAT_VERSION, find_mismatch

OVERWRITE_REMEDY = "choose another path, or pass overwrite=True (--overwrite)"
MAX_IN_MEMORY_BYTES = 2**28
"""Larger results are written directly to disk, and a sweep returns them lazily opened."""
_DAMAGE_REMEDY = "restore a copy, or compute it again with overwrite=True (--overwrite)"


def save(results: xr.Dataset, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes results to a netCDF-4 file, atomically and with checksums.

    Args:
        results: The dataset of a sweep or a study.
        path: The file to write. A symbolic link is followed.
        overwrite: Whether to replace a file that holds anything but the same computation.

    Raises:
        InputError: If `path` holds other settings, other code's results or more data than
            `results`, and `overwrite` is False.
        OSError: If writing fails. An existing file is then unchanged.
    """
    path = Path(path)
    results = results.assign_attrs(format_version=FORMAT_VERSION)
    results.attrs.pop(CHECKSUMS_ATTRIBUTE, None)
    if path.exists() and not overwrite:
        check_same_experiment(path, results.attrs)
        with open_results(path, verify=False) as stored:
            lost_names = [
                name
                for name, variable in stored.variables.items()
                if name not in results.variables or variable.sizes != results[name].sizes
            ]
        if lost_names:
            raise InputError(
                f"{path} holds more of {format_items(lost_names)} than results does; "
                f"{OVERWRITE_REMEDY}"
            )
    # HDF5 cannot recover from a full disk, so it writes to memory, or after a free-space check.
    with atomic_output_path(path) as temporary_path:
        if results.nbytes <= MAX_IN_MEMORY_BYTES:
            buffer = io.BytesIO(results.to_netcdf(engine="h5netcdf"))
            add_checksums(buffer)
            temporary_path.write_bytes(buffer.getbuffer())
        elif shutil.disk_usage(temporary_path.parent).free < 1.1 * results.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        else:
            results.to_netcdf(temporary_path, engine="h5netcdf")
            add_checksums(temporary_path)


def load(path: PathLike, *, lazy: bool = False) -> xr.Dataset:
    """Reads results and verifies their checksums.

    Args:
        path: A file that `save` wrote, or an output directory.
        lazy: Whether to keep arrays on disk until they are used. They are still read once, in
            blocks, for verification. They keep their values if the file is replaced later.

    Returns:
        The dataset, with the attributes that identify its computation.

    Raises:
        InputError: If the file is missing, damaged, not results, or of a newer format.
    """
    path = Path(path)
    path = path / "results.nc" if path.is_dir() else path
    results = open_results(path, verify=True)
    if lazy:
        return results
    with results, _report_damage(path):
        return results.load()


def check_same_experiment(path: Path, attrs: Mapping[str, Any]) -> None:
    """Raises InputError unless the file has the settings and the fingerprint in `attrs`."""
    try:
        with open_results(path, verify=False) as stored, _report_damage(path):
            is_comparable = "settings" in stored.attrs and "settings" in attrs
            mismatch = is_comparable and find_mismatch(stored.attrs, attrs)
    except InputError:
        is_comparable = False
    if not is_comparable:
        raise InputError(
            f"cannot verify that {path} holds the same experiment: it is damaged, or the "
            f"attribute 'settings' is missing; {OVERWRITE_REMEDY}"
        )
    if mismatch:
        raise InputError(f"{path} holds an experiment {mismatch}; {OVERWRITE_REMEDY}")


def open_results(path: Path, *, verify: bool) -> xr.Dataset:
    """Opens a results file lazily, after checking its format and, if `verify`, its checksums."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; give the path of a results.nc")
    file = _PinnedFile(path.absolute())
    with _report_damage(path):
        if verify and (damaged := find_damaged_items(file)):
            raise InputError(
                f"{path}: damaged, {format_items(damaged)} failed the checksum; {_DAMAGE_REMEDY}"
            )
        file.seek(0)
        results = xr.open_dataset(file, engine="h5netcdf", decode_timedelta=False)
        results.attrs.pop(CHECKSUMS_ATTRIBUTE, None)
        version = results.attrs.get("format_version")
        if version is None:
            raise InputError(
                f"{path}: not results of jaxrl_poison, since the attribute 'format_version' is "
                "missing; open it with xarray"
            )
        if version > FORMAT_VERSION:
            raise InputError(f"{path}: has the newer format {version}; upgrade jaxrl_poison")
    return results


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # h5py and h5netcdf raise almost any type on a damaged file.
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):
            raise
        raise InputError(f"{path}: damaged, or not netCDF; {_DAMAGE_REMEDY}") from error


class _PinnedFile(io.BufferedReader):
    """A file that returns the content it had when it was opened, or raises.

    Given a path, xarray reopens the file on demand and would read its replacement. HDF5 would also
    take a file lock, which fails while another process has the file open for writing.
    """

    def __init__(self, path: Path, version: tuple[int, ...] | None = None) -> None:
        super().__init__(io.FileIO(path))
        self._path, self._version = path, version or self._get_version()
        self._check_unchanged()

    def _get_version(self) -> tuple[int, ...]:
        status = os.fstat(self.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._get_version() != self._version:
            raise InputError(f"{self._path} changed after it was opened lazily; load it again")

    def readinto(self, buffer: Buffer, /) -> int:
        check_global_heap(self)
        byte_count = super().readinto(buffer)
        self._check_unchanged()
        return byte_count

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return type(self), (self._path, self._version)

    def __del__(self) -> None:
        if self.raw is not None:  # None if the file could not be opened.
            self.close()
