"""Prints text and JSON to stdout."""

import json
import math
from collections.abc import Mapping

from jaxrl_poison.reporting.text import escape_control_codes


def print_text(text: str) -> None:
    """Prints lines that may contain labels from a user's file, with control codes escaped."""
    print(*map(escape_control_codes, text.split("\n")), sep="\n")


def print_json(summary: Mapping[str, object]) -> None:
    """Prints `summary` as one line of strict JSON, with null for NaN and infinity."""
    print(json.dumps(_convert_to_json(summary), allow_nan=False))


def _convert_to_json(value: object) -> object:
    """Converts NumPy values to Python values, and non-finite floats to None, recursively."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
