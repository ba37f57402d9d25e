"""Converts a study's `Config` to and from a table of settings, as in a TOML file.

A part, such as an agent, is a nested table whose key `type` names a built-in class. The study's
inputs, which are models and trained policies, are not settings. No file can make code run.
"""

import dataclasses
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.spec import Spec

type Table = dict[str, Any]
"""TOML data: strings, numbers, Booleans, lists and nested tables."""

MAX_ARRAY_SIZE = 10_000
NONE = "none"
"""Stands for None, which TOML lacks."""
_INPUT_TYPES = ("MDP", "Policy")
# Fields that a constructor derives, and that must not be set by hand.
_DERIVED_FIELDS = ("preset_fields", "shape", "num_actions", "binary", "unbounded_features")


def export_settings(part: Any) -> Table:
    """Returns every setting of a `Spec` or another dataclass that TOML can represent."""
    table: Table = {"type": type(part).__name__} if isinstance(part, Spec) else {}
    for name, value in _get_fields(part).items():
        if dataclasses.is_dataclass(value):
            table[name] = export_settings(value)
        else:
            with suppress(TypeError):
                table[name] = _convert_to_toml(value)
    return table


def parse_assignment(text: str) -> Table:
    """Parses `PATH=VALUE` into nested tables. A value that is not valid TOML is a string."""
    path, separator, value_text = (item.strip() for item in text.partition("="))
    if not (path and separator):
        raise InputError("expected PATH=VALUE, such as agent.step_size=1e-3")
    try:
        table = tomllib.loads(f"value = {value_text}")["value"]
    except tomllib.TOMLDecodeError:
        table = {"true": True, "false": False}.get(value_text.lower(), value_text)
    for name in reversed(path.split(".")):
        table = {name: table}
    return table


def merge_tables(base: Table, changes: Table) -> Table:
    """Returns `base` updated by `changes`. A table of another `type` replaces the old one."""
    merged = dict(base)
    for name, value in changes.items():
        old = base.get(name)
        if isinstance(old, dict) and isinstance(value, dict):
            type_names = {str(table["type"]) for table in (old, value) if "type" in table}
            value = merge_tables(old, value) if len(type_names) < 2 else value
        merged[name] = value
    return merged


def list_differences(current: Table, requested: Table, prefix: str = "") -> Iterator[str]:
    """Yields the dotted path of each value in `requested` that differs from `current`."""
    for name, value in requested.items():
        if isinstance(value, dict) and isinstance(current.get(name), dict):
            yield from list_differences(current[name], value, f"{prefix}{name}.")
        elif value != current.get(name):
            yield f"{prefix}{name}"


def apply_settings[Part](part: Part, table: Mapping[str, Any]) -> Part:
    """Returns a validated copy of a `Spec` or another dataclass, with the settings in `table`.

    Raises:
        InputError: If a name is unknown or a value is invalid. The message lists the valid names.
    """
    return _apply_table(part, dict(table), "")


def _apply_table(part: Any, table: Table, prefix: str) -> Any:
    type_name = table.pop("type", type(part).__name__)
    if type_name != type(part).__name__:
        return _construct_part(_find_class(part, type_name, prefix), table, prefix)
    if "game" in table and table["game"] != getattr(part, "game", table["game"]):
        from jaxrl_poison import deep

        part = deep.environment(table["game"])
    fields, current = _get_fields(part), export_settings(part)
    _check_names(table, list(fields), prefix)
    changes = {
        name: _convert_value(type(part), name, value, fields[name], prefix)
        for name, value in table.items()
        if any(list_differences(current, {name: value}))
    }
    if not changes:
        return part
    with prefix_errors(prefix.removesuffix(".") or "settings"):
        if isinstance(part, Spec):
            return part.replace(**changes)
        return dataclasses.replace(part, **changes)


def _construct_part(cls: type[Spec], table: Table, prefix: str) -> Spec:
    _check_names(
        table, [name for name in cls.field_metadata if name not in _DERIVED_FIELDS], prefix
    )
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    required = [name for name, default in defaults.items() if default is dataclasses.MISSING]
    if missing := [f"{prefix}{name}" for name in required if name not in table]:
        raise InputError(f"{cls.__name__} has no default for {format_items(missing)}; set it too")
    arguments = {
        name: _convert_value(cls, name, value, defaults[name], prefix)
        for name, value in table.items()
    }
    with prefix_errors(prefix.removesuffix(".")):
        return cls(**arguments)


def _convert_value(owner: type, name: str, value: object, current: object, prefix: str) -> object:
    path, metadata = f"{prefix}{name}", getattr(owner, "field_metadata", {}).get(name, {})
    if str(value).lower() == NONE and metadata.get("is_optional") and not metadata["choices"]:
        return None
    if isinstance(value, dict):
        if not (dataclasses.is_dataclass(current) or "type" in value):
            raise InputError(f"{path} has no nested settings; set {path} itself, or {path}.type")
        return _apply_table(current, dict(value), f"{path}.")
    if dataclasses.is_dataclass(current) and not metadata.get("dtype"):
        names = format_items([f"{path}.{name}" for name in export_settings(current)], 40)
        raise InputError(f"{path} is a table of settings; set one of {names}")
    if metadata.get("dtype") or metadata.get("choices") or current in (None, dataclasses.MISSING):
        return value  # The owner's constructor checks it.
    return _convert_like(path, value, current)


def _convert_like(path: str, value: Any, current: object) -> object:
    """Checks a value for a field without a declared type against the kind of its current value."""
    if isinstance(current, tuple) and isinstance(value, list):
        return value
    with suppress(TypeError, ValueError):
        old, new = np.asarray(current), np.asarray(value)
        is_text_consistent = (old.dtype.kind == "U") == (new.dtype.kind == "U")
        is_castable = old.dtype != object and np.can_cast(new.dtype, old.dtype, "same_kind")
        if old.shape == new.shape and is_text_consistent and is_castable:
            return type(current)(value) if isinstance(current, int | float | str) else new
    raise InputError(f"{path} must be of the same kind as {current!r:.60}, got {value!r:.60}")


def _find_class(part: object, name: object, prefix: str) -> type[Spec]:
    """Returns the built-in class `name` among those that can replace `part`."""
    family = next((cls for cls in type(part).__mro__ if Spec in cls.__bases__), None)
    classes = {
        cls.__name__: cls
        for cls in _list_subclasses(family or Spec)
        if cls.__module__.startswith("jaxrl_poison.") and cls.__name__[0] != "_"
    }
    if not prefix or name not in list(classes):
        names = sorted(classes) if prefix else [type(part).__name__]
        raise InputError(f"{prefix}type must be one of {format_items(names, 40)}, got {name!r}")
    return classes[str(name)]


def _list_subclasses(cls: type[Spec]) -> Iterator[type[Spec]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _list_subclasses(subclass)


def _check_names(table: Table, valid_names: list[str], prefix: str) -> None:
    for name in table.keys() - valid_names:
        paths = format_items([f"{prefix}{valid_name}" for valid_name in valid_names], 40)
        raise InputError(f"there is no setting {prefix + name!r}; the valid names are {paths}")


def _get_fields(part: Any) -> dict[str, object]:
    values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return {
        name: value
        for name, value in values.items()
        if name not in _DERIVED_FIELDS and type(value).__name__ not in _INPUT_TYPES
    }


def _convert_to_toml(value: object) -> object:
    if value is None:
        return NONE
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.size <= MAX_ARRAY_SIZE:
        return _convert_to_toml(value.tolist())
    if isinstance(value, list | tuple):
        return [_convert_to_toml(item) for item in value]
    if isinstance(value, str | int | float):
        return value
    raise TypeError(f"TOML cannot represent {type(value).__name__}")
