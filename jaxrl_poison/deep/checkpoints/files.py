"""The files of a checkpoint directory: which ones this package wrote, and how to read weights."""

import hashlib
import io
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxrl_poison.spec import Array

SETTINGS_FILE = "policy.json"
LOCK_FILE = ".checkpoint.lock"
WEIGHTS_DIRECTORY = "weights"
_WEIGHTS_FILE = re.compile(r"weights/[0-9a-f]{64}\.npz")
_TEMPORARY_FILE = re.compile(r"(\.policy\.json|weights/\.[0-9a-f]{64}\.npz)\.[0-9a-f]{32}\.part")
_FORMAT_1_FILE = re.compile(
    r"weights/(_CHECKPOINT_METADATA|_METADATA|commit_success\.txt"
    r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32}))"
)


def encode_weights(parameters: Mapping[str, Float[Array, " *dims"]]) -> tuple[str, bytes]:
    """Returns the relative path and the content of the weights file, named by its SHA-256."""
    buffer = io.BytesIO()
    arrays = {name: np.asarray(array, "<f4") for name, array in parameters.items()}
    np.savez(buffer, allow_pickle=False, **arrays)
    return _get_weights_path(buffer.getvalue()), buffer.getvalue()


def _get_weights_path(content: bytes) -> str:
    return f"{WEIGHTS_DIRECTORY}/{hashlib.sha256(content).hexdigest()}.npz"


def read_weights(directory: Path, relative_path: str) -> dict[str, Float[np.ndarray, " *dims"]]:
    """Reads the arrays of format 2 or 3 by name. Raises ValueError if the file is damaged."""
    if not _WEIGHTS_FILE.fullmatch(relative_path):
        raise ValueError(f"{relative_path!r} is not the name of a weights file")
    content = (directory / relative_path).read_bytes()
    if _get_weights_path(content) != relative_path:
        raise ValueError(f"the SHA-256 of {relative_path} differs from its name")
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def read_format_1_weights(directory: Path) -> dict[str, Float[np.ndarray, " *dims"]]:
    """Reads the arrays of format 1 by name. Raises ValueError if the store is damaged.

    Orbax's own reader waits for every process of a cluster. Its merged index is also empty if the
    path had glob characters when it was written, while the store of process 0 is complete.
    """
    import tensorstore

    path = f"{directory / WEIGHTS_DIRECTORY / 'ocdbt.process_0'}/"
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": path}}
    keys = [key.decode() for key in tensorstore.KvStore.open(store).result().list().result()]
    names = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
    specs = {name: {"driver": "zarr", "kvstore": {**store, "path": name}} for name in names}
    return {name: tensorstore.open(spec).result().read().result() for name, spec in specs.items()}


def _iter_entries(directory: Path) -> Iterator[str]:
    """Yields the relative paths at the top of `directory`, and those of all files in weights/."""
    for entry in directory.iterdir():
        is_weights_directory = entry.name == WEIGHTS_DIRECTORY and entry.is_dir()
        paths = filter(Path.is_file, entry.rglob("*")) if is_weights_directory else [entry]
        yield from (path.relative_to(directory).as_posix() for path in paths)


def _is_save_output(relative_path: str) -> bool:
    return any(pattern.fullmatch(relative_path) for pattern in (_WEIGHTS_FILE, _TEMPORARY_FILE))


def has_foreign_files(directory: Path) -> bool:
    """Returns whether `directory` holds anything but the files of `save`."""
    return any(
        name not in (LOCK_FILE, SETTINGS_FILE) and not _is_save_output(name)
        for name in _iter_entries(directory)
    )


def has_weights(directory: Path) -> bool:
    """Returns whether `directory` holds a weights file of either format."""
    patterns = (_WEIGHTS_FILE, _FORMAT_1_FILE)
    return any(pattern.fullmatch(name) for name in _iter_entries(directory) for pattern in patterns)


def remove_obsolete_files(directory: Path, current_weights: str | None) -> None:
    """Removes replaced weights and the temporary files of killed saves. Requires the lock."""
    for name in list(_iter_entries(directory)):
        if name != current_weights and _is_save_output(name):
            (directory / name).unlink()
    # A save of format 1 was staged in a sibling directory.
    staging_name = re.compile(rf"\.{re.escape(directory.name)}\.[0-9a-f]{{32}}\.part")
    for sibling in directory.parent.glob(".*.part"):
        if staging_name.fullmatch(sibling.name):
            shutil.rmtree(sibling, ignore_errors=True)


def remove_format_1_weights(directory: Path) -> None:
    """Removes Orbax's files from weights/, and the directories that this leaves empty."""
    for name in filter(_FORMAT_1_FILE.fullmatch, list(_iter_entries(directory))):
        (directory / name).unlink()
        for parent in (directory / name).parents:
            if any(parent.iterdir()):
                break
            parent.rmdir()
