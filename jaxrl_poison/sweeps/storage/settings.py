"""Serialises trials and study configurations as the JSON of the attribute `settings`."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping

import jax
import numpy as np

from jaxrl_poison.spec import Stack
from jaxrl_poison.sweeps.storage.settings_schema import get_stored_type

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None

MAX_LISTED_VALUES = 64
"""An array with more entries is stored as its shape, dtype and digest."""


def serialise_settings(value: object) -> Json:
    """Converts `value` to JSON data, which identifies data and built-in parts but not user code.

    Built-in parts get their tags and keys from `settings_schema`. Other objects are stored under
    their Python names.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Stack):
        return {"stack": serialise_settings(value.tree)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _serialise_object(type(value), fields)
    if isinstance(value, Mapping):
        return {str(key): serialise_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [serialise_settings(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _serialise_array(np.asarray(value))
    if isinstance(value, functools.partial):
        return serialise_settings([value.func, value.args, value.keywords])
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return {"name": name}
    attributes = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not name.startswith("_") and isinstance(item, str | int | float | np.ndarray | jax.Array)
    }
    return _serialise_object(type(value), attributes)


def get_stored_path(root: object, path: str, overrides: Mapping[str, object]) -> str:
    """Translates a dotted field path to stored keys.

    Args:
        root: The object at which the path starts.
        path: Field names joined by dots.
        overrides: Values that replace those of `root`, by dotted path.

    Returns:
        The stored key of each field, joined by dots.
    """
    owner, names, keys = root, path.split("."), []
    for depth, name in enumerate(names, start=1):
        keys.append(get_stored_type(type(owner)).get_key(name))
        owner = overrides.get(".".join(names[:depth]), getattr(owner, name, None))
    return ".".join(keys)


def find_differences(left: Json, right: Json, path: str = "") -> list[str]:
    """Returns the dotted paths at which two JSON values differ. An array's digest is one value."""
    if not (isinstance(left, dict) and isinstance(right, dict)) or "sha256" in left:
        return [] if left == right else [path]
    paths = []
    for key in left | right:
        paths += find_differences(left.get(key), right.get(key), f"{path}.{key}".lstrip("."))
    return paths


def _serialise_object(cls: type, fields: Mapping[str, object]) -> Json:
    stored_type = get_stored_type(cls)
    items = {stored_type.get_key(name): serialise_settings(item) for name, item in fields.items()}
    return {"type": stored_type.tag, **items}


def _serialise_array(array: np.ndarray) -> Json:
    if array.size <= MAX_LISTED_VALUES and _is_json_compatible(array):
        return array.tolist()
    if array.size <= MAX_LISTED_VALUES or array.dtype == object:
        return serialise_settings(array.tolist())
    digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
    return {"shape": list(array.shape), "dtype": str(array.dtype), "sha256": digest}


def _is_json_compatible(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
