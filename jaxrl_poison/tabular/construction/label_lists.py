"""Parsing of comma-separated labels and STATE=ACTION pairs whose labels may contain commas."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import get_lookup_key

_FIELD = re.compile(r'(?:[ \t]*"((?:[^"]|"")*)")?([^,\n]*)[,\n]')
_BRACKETED_ITEM = re.compile(r"(?:\([^()]*\)|\[[^\[\]]*\]|[^,\n])+")


@dataclass(frozen=True)
class StateList:
    """A list of states from a flag, which can only be split once the state labels are known.

    Attributes:
        text: The flag's value, such as "pit,exit".
    """

    text: str


class LabelParser:
    """A parser that splits text at the commas and newlines that are not part of a known label.

    Args:
        states: The model's state labels.
        actions: The model's action labels.
    """

    def __init__(self, states: Sequence[str], actions: Sequence[str] = ()) -> None:
        self._state_keys = set(map(get_lookup_key, states))
        self._action_keys = set(map(get_lookup_key, actions))
        self._max_field_count = 1 + sum(
            max((label.count(",") + label.count("\n") for label in labels), default=0)
            for labels in (states, actions)
        )

    def is_state(self, text: str) -> bool:
        """Returns whether `text` is a known state label."""
        return get_lookup_key(text) in self._state_keys

    def is_pair(self, text: str) -> bool:
        """Returns whether `text` is STATE=ACTION with known labels."""
        return "=" in text and self._is_known_pair(self.split_pair(text))

    def split_pair(self, text: str) -> tuple[str, str]:
        """Splits a state-action pair at the equals sign that gives known labels, or at the first.

        Args:
            text: A pair in the form STATE=ACTION.

        Returns:
            The state's text and the action's text.

        Raises:
            InputError: If `text` has no equals sign.
        """
        splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
        if not splits:
            raise InputError(f"{text!r} is not STATE=ACTION; write pairs such as S=A,S=A")
        return next(filter(self._is_known_pair, splits), splits[0])

    def split_items(self, text: str, is_item: Callable[[str], bool]) -> list[str]:
        """Splits a list into valid items, preferring a split at every separator.

        Args:
            text: Items separated by commas or newlines. An item in double quotes, as in a CSV, is
                never split.
            is_item: Returns whether a string is a valid item.

        Returns:
            The items. If there is no valid parse, they include an invalid item, which the caller's
            lookup reports.

        Raises:
            InputError: If there are several valid parses.
        """
        fields = list(_FIELD.finditer(text + ","))
        cells = [
            field[2].strip()
            if field[1] is None
            else field[1].replace('""', '"') + field[2].rstrip()
            for field in fields
        ]
        plain_items = [cell for cell in cells if cell]
        if all(map(is_item, plain_items)):
            return plain_items
        # parses[n] holds up to two parses of the first n fields, enough to detect ambiguity.
        parses: list[list[list[str]]] = [[[]]]
        for last, cell in enumerate(cells):
            candidates = [] if cell else list(parses[last])
            for first in range(max(0, last + 1 - self._max_field_count), last + 1):
                joined = text[fields[first].start() : fields[last].end() - 1].strip()
                item = cell if first == last else joined
                if item and is_item(item):
                    candidates += [[*prefix, item] for prefix in parses[first]]
            parses.append([list(parse) for parse in dict.fromkeys(map(tuple, candidates))][:2])
        match parses[-1]:
            case [items]:
                return items
            case [items, other_items]:
                raise InputError(
                    f"{text!r} can be read as {items} or as {other_items}; put each item in "
                    "double quotes, as in a CSV"
                )
        if '"' in text:
            return plain_items
        return [item.strip() for item in _BRACKETED_ITEM.findall(text) if item.strip()]

    def _is_known_pair(self, pair: tuple[str, str]) -> bool:
        return self.is_state(pair[0]) and get_lookup_key(pair[1]) in self._action_keys
