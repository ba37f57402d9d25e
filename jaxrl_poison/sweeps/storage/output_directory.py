"""Manages an output directory: reuses or resumes the same computation, and rejects any other."""

import contextvars
import io
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import xarray as xr

from jaxrl_poison._runtime.atomic_write import remove_temporary_files, write_atomically
from jaxrl_poison.errors import InputError
from jaxrl_poison.sweeps import hosts
from jaxrl_poison.sweeps.storage.artifacts import check_replaceable, remove_artifacts
from jaxrl_poison.sweeps.storage.checksums import CHECKSUMS_ATTRIBUTE
from jaxrl_poison.sweeps.storage.metadata import compute_digest, find_mismatch, get_untraceable
from jaxrl_poison.sweeps.storage.netcdf import (
    MAX_IN_MEMORY_BYTES,
    OVERWRITE_REMEDY,
    check_same_experiment,
    load,
    open_results,
    save,
)
from jaxrl_poison.sweeps.storage.result_store import (
    STORE_FILE_PATTERN,
    CheckpointStore,
    DiskStore,
    MemoryStore,
)

_WORKSPACE: contextvars.ContextVar[Path | None] = contextvars.ContextVar("workspace", default=None)
_LOCK_NAME = ".jaxrl-poison.lock"


def is_workspace_active() -> bool:
    """Returns whether a sweep that starts now saves partial results in an `OutputDirectory`."""
    return _WORKSPACE.get() is not None


def create_store(attrs: Mapping[str, Any], run_count: int) -> MemoryStore:
    """Returns the store of a sweep: on disk inside `load_or_compute`, else in memory."""
    if (workspace := _WORKSPACE.get()) is None:
        return MemoryStore(run_count)
    name = compute_digest(uuid.uuid4().hex if get_untraceable(attrs) else attrs["fingerprint"])
    store_type = DiskStore if hosts.is_primary_process() else CheckpointStore
    return store_type(run_count, workspace / name)


class OutputDirectory(ExitStack):
    """A context manager for the directory of one computation.

    It locks the directory before the first write and holds the lock until the block ends. The
    operating system releases the lock if the process is killed.

    Attributes:
        was_reused: Whether `load_or_compute` returned stored results.
        extended_results: On the primary process, the stored results that the computation extends.
    """

    def __init__(
        self,
        path: Path,
        attrs: Mapping[str, Any],
        overwrite: bool,
        artifact_names: Sequence[str] = (),
        identify_part: Callable[[xr.Dataset], Mapping[str, Any] | None] = lambda stored: None,
    ) -> None:
        """Describes the computation, without accessing the disk.

        Args:
            path: The directory, which is created if needed.
            attrs: The computation's attributes, from `build_metadata`.
            overwrite: Whether to replace other results, and the user's files at `artifact_names`.
            artifact_names: Figures and reports that the caller may write inside the block.
            identify_part: Takes stored results with other settings, and returns the attributes of
                the part of the computation that corresponds to them, or None if no part does.
        """
        super().__init__()
        self.was_reused, self._identify_part = False, identify_part
        self.extended_results: xr.Dataset | None = None
        self._path, self._overwrite, self._artifact_names = path, overwrite, artifact_names
        self._identity = {name: attrs[name] for name in ("settings", "fingerprint")}
        self._results_path, self._workspace = path / "results.nc", path / ".unfinished"
        self._is_locked = False
        self._stored_results: xr.Dataset | None = None

    def load_or_compute(self, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """Loads the stored results, or computes them and saves them as results.nc.

        Args:
            compute: Computes the results. The sweeps that it runs save their partial results in
                the workspace `.unfinished`, and resume from there.

        Returns:
            The results, lazily opened if they exceed `MAX_IN_MEMORY_BYTES`.

        Raises:
            InputError: If another writer has the directory, or if it holds another computation,
                damaged results or a conflicting file and `overwrite` is False.
        """
        hosts.require_same_digest(compute_digest(self._identity["fingerprint"]))
        if content := hosts.run_on_primary(self._prepare_directory):
            self.was_reused = True
            if self._stored_results is not None:
                return self._stored_results
            results = xr.load_dataset(
                io.BytesIO(content), engine="h5netcdf", decode_timedelta=False
            )
            results.attrs.pop(CHECKSUMS_ATTRIBUTE, None)
            return results
        token = _WORKSPACE.set(self._workspace)
        try:
            results = compute()
        except InputError:
            if hosts.is_primary_process() and not any(self._workspace.glob("*/*")):
                self._remove_workspace()  # Otherwise the corrected command would be rejected.
            raise
        finally:
            _WORKSPACE.reset(token)
        results.attrs.update(self._identity)
        if hosts.is_primary_process():
            artifact_paths = [self._path / name for name in self._artifact_names]
            remove_artifacts(self._path.iterdir() if self._overwrite else artifact_paths)
            is_replacing = self._overwrite or self.extended_results is not None
            save(results, self._results_path, overwrite=is_replacing)
            if results.nbytes > MAX_IN_MEMORY_BYTES:
                results = open_results(self._results_path, verify=False)
            self._remove_workspace()
        return results

    def _prepare_directory(self) -> bytes:
        """Returns non-empty bytes if results are reused: the file, if other processes need it."""
        # Reading finished results needs no lock, so it works in a read-only directory.
        if self._artifact_names or self._workspace.exists() or not self._results_path.exists():
            self._acquire_lock()
        if self._results_path.exists() and not self._overwrite:
            if part := self._identify_stored_part():
                self._acquire_lock()
                self.extended_results = self._load_results(part)
                self.callback(self.extended_results.close)
            else:
                self._stored_results = self._load_results(self._identity)
        if not self._overwrite:
            for name in self._artifact_names:
                check_replaceable(self._path / name)
        if self._stored_results is None:
            self._acquire_lock()
            self._prepare_workspace()
            return b""
        if self._is_locked and not self._find_workspace_mismatch():
            self._remove_workspace()  # The writer was killed after it had saved the results.
        return self._results_path.read_bytes() if hosts.is_multiprocess() else b"reused"

    def _identify_stored_part(self) -> Mapping[str, Any] | None:
        # `_load_results` reports a damaged file.
        with suppress(InputError), open_results(self._results_path, verify=False) as stored:
            if stored.attrs.get("settings") != self._identity["settings"]:
                return self._identify_part(stored)
        return None

    def _load_results(self, identity: Mapping[str, Any]) -> xr.Dataset:
        path = self._results_path
        check_same_experiment(path, identity)
        if untraceable := get_untraceable(identity):
            raise InputError(
                f"{path} cannot be reused, because an edit to {untraceable} cannot be detected; "
                f"read it with jp.load, {OVERWRITE_REMEDY}"
            )
        results = load(path, lazy=path.stat().st_size > MAX_IN_MEMORY_BYTES)
        if results.attrs.get("fingerprint") != identity["fingerprint"]:
            raise InputError(f"{path} was replaced while it was read; {OVERWRITE_REMEDY}")
        return results

    def _acquire_lock(self) -> None:
        import filelock  # Slow to import, and a sweep without `out` does not need it.

        if self._is_locked:
            return
        self._path.resolve().mkdir(parents=True, exist_ok=True)
        lock_path = self._path.absolute() / _LOCK_NAME
        try:
            self.enter_context(filelock.FileLock(lock_path, blocking=False))
        except filelock.Timeout:
            raise InputError(
                f"{self._path} is in use by another writer; wait for it, or choose another path"
            ) from None
        self._is_locked = True
        # Deleted before the release. filelock rejects a lock on a file that has been deleted.
        self.callback(_remove_if_possible, lock_path.unlink)
        names = "|".join(map(re.escape, ["results.nc", *self._artifact_names]))
        remove_temporary_files(self._path, names)

    def _find_workspace_mismatch(self) -> str:
        path = self._workspace / "settings.json"
        if not path.exists():
            return ""
        try:
            stored = json.loads(path.read_bytes())
            return find_mismatch(stored, self._identity)
        except ValueError, KeyError, TypeError, AttributeError:
            return f"whose {path.name} is damaged"

    def _prepare_workspace(self) -> None:
        mismatch = self._find_workspace_mismatch()
        if mismatch and self.extended_results is not None:
            # Overwriting would discard the finished runs as well.
            raise InputError(
                f"{self._path} holds an unfinished extension {mismatch}; finish it with the same "
                f"settings, or delete {self._workspace}, which keeps the finished results"
            )
        if mismatch and not self._overwrite:
            raise InputError(
                f"{self._path} holds unfinished work {mismatch}; resume with the same settings "
                f"and code, {OVERWRITE_REMEDY}"
            )
        if mismatch or get_untraceable(self._identity):
            self._remove_workspace()
        write_atomically(self._workspace / "settings.json", json.dumps(self._identity).encode())
        for directory in self._list_store_directories():
            remove_temporary_files(directory, STORE_FILE_PATTERN)

    def _list_store_directories(self) -> list[Path]:
        return [path for path in self._workspace.glob("[0-9a-f]" * 16) if path.is_dir()]

    def _remove_workspace(self) -> None:
        """Deletes the files that sweeps wrote, and the directories that are then empty."""
        if not self._workspace.is_dir():
            return
        for directory in self._list_store_directories():
            remove_temporary_files(directory, STORE_FILE_PATTERN)
            for path in directory.iterdir():
                if re.fullmatch(STORE_FILE_PATTERN, path.name):
                    path.unlink(missing_ok=True)
            _remove_if_possible(directory.rmdir)
        remove_temporary_files(self._workspace, r"settings\.json")
        (self._workspace / "settings.json").unlink(missing_ok=True)
        _remove_if_possible(self._workspace.rmdir)


def _remove_if_possible(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
