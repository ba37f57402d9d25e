"""Normalisation, lookup, ordering and CSV escaping of state and action labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.validation import convert_numbers

Labels = tuple[str, ...]

type LabelOrIndex = str | bytes | tuple[object, ...] | int | np.integer
"""A reference to a state or an action. Bytes and tuples are converted to a label."""

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_FLOAT = re.compile(r"-?(0|[1-9]\d{0,17})\.\d+([eE][-+]?[01]?\d)?")
# The group matches between two digits, where a separator matters: "1 12" is not "11 2".
_SEPARATOR = re.compile(r"((?<=\d)[\s_]+(?=\d))|[\s_\xad\u200b-\u200f\u2060\ufeff]")
_FORMULA = re.compile(r"'*(?![-+]?[\d.]+$)[=+\-@]")


def make_default_labels(label_count: int) -> Labels:
    """Returns the labels "0", "1" and so on."""
    return tuple(map(str, range(label_count)))


def format_pair(state: str, action: str) -> str:
    """Formats the labels of a state-action pair, for an error message."""
    return f"state {state!r}, action {action!r}"


def normalise_label(label: object) -> str:
    """Converts a value to the canonical text of a label.

    Args:
        label: Bytes, which are decoded as UTF-8, or any other value, which is passed to `str`.

    Returns:
        The text in Unicode normal form C. A number has the ASCII minus sign.

    Raises:
        InputError: If `label` is bytes and is not valid UTF-8.
    """
    try:
        text = label.decode() if isinstance(label, bytes) else str(label)
    except UnicodeDecodeError:
        raise InputError(f"the label {label!r} is not UTF-8; pass labels as strings") from None
    if text.isascii():
        return text
    signed = text.replace("\N{MINUS SIGN}", "-")
    return signed if _NUMBER.fullmatch(signed) else unicodedata.normalize("NFC", text)


def normalise_integer(label: str) -> str:
    """Rewrites an integer in float notation, such as "1.0", as "1", but not "007" or "1.10"."""
    if _FLOAT.fullmatch(label) and (value := Decimal(label)) == int(value):
        return str(int(value))
    return label


def get_lookup_key(label: str) -> str:
    """Returns the text that all accepted spellings of `label` share."""
    return normalise_integer(normalise_label(label.strip()))


def get_label_index(kind: str, labels: Labels, item: object) -> int:
    """Looks up a label, or validates an index.

    Args:
        kind: "state" or "action", for error messages.
        labels: The model's labels of that kind.
        item: A label (a string, bytes or a tuple), or an integer index. A label without an exact
            match is compared by `get_lookup_key`.

    Returns:
        The index into `labels`.

    Raises:
        InputError: If the label has no unique match, or the index is out of range.
    """
    if isinstance(item, str | bytes | tuple):
        label = str(item) if isinstance(item, str) else normalise_label(item)
        if label in labels:
            return labels.index(label)
        key = get_lookup_key(label)
        matches = [index for index, other in enumerate(labels) if get_lookup_key(other) == key]
        if len(matches) != 1:
            raise InputError(f"unknown {kind} {label!r}; choose from {format_items(labels)}")
        return matches[0]
    index = convert_numbers(kind, item, int)
    if np.ndim(index) or np.asarray(item).dtype == bool or not 0 <= index < len(labels):
        raise InputError(
            f"no {kind} at index {item}; pass a label, or an index from 0 to {len(labels) - 1}"
        )
    return index


def check_labels(kind: str, labels: Sequence[str]) -> None:
    """Rejects control characters, which terminals interpret and netCDF cannot always store.

    Args:
        kind: What the labels identify, such as "state", for the error message.
        labels: The labels to validate.

    Raises:
        InputError: If a label has a control character other than a tab or a line break.
    """
    if _CONTROL_CHARACTER.search("".join(map(str, labels))):
        label = next(label for label in labels if _CONTROL_CHARACTER.search(str(label)))
        raise InputError(f"the {kind} label {label!r} contains a control character; remove it")


def sort_labels(labels: Iterable[str]) -> Labels:
    """Returns the distinct labels, by value if all are integers and else by first appearance."""
    distinct = list(dict.fromkeys(labels))
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def group_similar_labels(labels: Sequence[str]) -> list[list[int]]:
    """Groups the indices of labels that differ only in case, width, spacing or punctuation."""
    groups = defaultdict(list)
    for index, label in enumerate(labels):
        folded = unicodedata.normalize("NFKC", label).casefold().strip('"`').rstrip(".,;:")
        groups[_SEPARATOR.sub(lambda match: " " if match[1] else "", folded)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def escape_label(label: str) -> str:
    """Converts a label to a CSV cell, as the inverse of `unescape_label`.

    A leading apostrophe stops a spreadsheet from evaluating a formula. Enclosing apostrophes
    protect outer whitespace, which the reader strips from every cell.

    Args:
        label: A state or action label.

    Returns:
        Non-empty text without outer whitespace, before any CSV quoting.
    """
    cell = f"'{label}" if _FORMULA.match(label) else label
    return f"'{cell}'" if _needs_enclosing(cell) else cell


def unescape_label(cell: str) -> str:
    """Converts a stripped CSV cell to a label, as the inverse of `escape_label`."""
    if not cell.startswith("'"):
        return cell
    if _needs_enclosing(cell):
        cell = cell[1:-1]
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _needs_enclosing(cell: str) -> bool:
    """Whether `cell` is empty or has outer whitespace, inside any pairs of apostrophes."""
    leading, trailing = len(cell) - len(cell.lstrip("'")), len(cell) - len(cell.rstrip("'"))
    depth = min(leading, trailing, len(cell) // 2)
    content = cell[depth : len(cell) - depth]
    return not content or content != content.strip()
