"""Reads a model from an .npz archive, after checking the sizes in its headers."""

import lzma
import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.construction.arrays import convert_arrays
from jaxrl_poison.tabular.construction.labels import normalise_label
from jaxrl_poison.tabular.construction.limits import MAX_BYTES
from jaxrl_poison.tabular.io.headings import Columns, check_columns
from jaxrl_poison.tabular.io.sources import ParsedModel

_MODEL_ARRAYS = ("p", "layout", "cost", "reward", "available", "states", "actions")
_SETTINGS = ("discount", "start", "terminal")
_ARRAY_NAMES = _MODEL_ARRAYS + _SETTINGS
# The exceptions that zipfile, its codecs and NumPy's header parser raise for corrupt data.
_FORMAT_ERRORS = (
    *(ValueError, TypeError, EOFError, OSError, RuntimeError, SyntaxError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)


def read_npz(path: Path, columns: Columns | None = None) -> ParsedModel:
    """Reads an archive whose arrays are named after the arguments of `MDP.from_arrays`.

    Args:
        path: The .npz file.
        columns: Maps argument names to array names, where they differ.

    Returns:
        The outcomes, and whichever of `discount`, `start` and `terminal` the archive has.

    Raises:
        InputError: If the archive is corrupt or too large, or an array is missing or unknown.
    """
    array_names = check_columns(columns, _ARRAY_NAMES)
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = _select_members(archive.namelist(), array_names)
                _check_headers(archive, members)
                arrays = {name: _read_member(archive, member) for name, member in members.items()}
        except InputError:
            raise
        except _FORMAT_ERRORS:
            raise InputError(
                "the file is corrupt, or is not an .npz of plain arrays; write it with numpy.savez"
            ) from None
    if np.ndim(arrays["layout"]):
        raise InputError(f"layout must be one string, got shape {np.shape(arrays['layout'])}")
    arrays["layout"] = normalise_label(arrays["layout"])
    settings = {name: arrays.pop(name) for name in _SETTINGS if name in arrays}
    return ParsedModel(convert_arrays(**arrays), **settings)


def _select_members(members: list[str], array_names: Columns) -> dict[str, str]:
    """Maps each of `_ARRAY_NAMES` that the archive defines to the file name of its member."""
    members_by_name = {member.removesuffix(".npy"): member for member in members}
    if missing_names := [
        name for name in array_names.values() if name and name not in members_by_name
    ]:
        raise InputError(
            f"--columns names the missing array {format_items(missing_names)}; choose from "
            f"{format_items([*members_by_name])}"
        )
    if unknown_names := [
        name for name in members_by_name if name not in (*_ARRAY_NAMES, *array_names.values())
    ]:
        raise InputError(
            f"unknown array {format_items(unknown_names)}; the names are "
            f"{', '.join(_ARRAY_NAMES)}. Rename it, or pass --columns NAME=ARRAY"
        )
    sources = {name: name for name in _ARRAY_NAMES if name not in array_names.values()} | {
        **array_names
    }
    selected_members = {
        name: members_by_name[source]
        for name, source in sources.items()
        if source in members_by_name
    }
    if "p" not in selected_members or "layout" not in selected_members:
        raise InputError("the arrays p and layout ('sas' or 'ass') are required; add them")
    return selected_members


def _check_headers(archive: zipfile.ZipFile, members: dict[str, str]) -> None:
    byte_count = 0
    for name, member in members.items():
        with archive.open(member) as file:
            if np.lib.format.read_magic(file) != (1, 0):
                # Later versions are for structured dtypes, and may declare a 4 GB header.
                raise ValueError("unsupported .npy version")
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        # Narrow types are converted to float64.
        byte_count += abs(math.prod(shape)) * max(dtype.itemsize, 1 if name == "available" else 8)
        if byte_count > MAX_BYTES:
            raise InputError(
                f"with {name} of shape {shape}, the arrays expand to {byte_count / 1e9:,.1f} GB, "
                f"and the limit is {MAX_BYTES / 1e9:g} GB; list the non-zero outcomes in a CSV"
            )


def _read_member(archive: zipfile.ZipFile, member: str) -> Any:
    """Returns an array or a NumPy scalar, of whichever shape and dtype the file declares."""
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)[()]
