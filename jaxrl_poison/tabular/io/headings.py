"""Maps the headings of a table to the column names that a reader expects."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jaxrl_poison.errors import InputError, format_items

Columns = Mapping[str, str | None]
"""Maps a column name to its heading in the table, or to None if the table has no such column."""

# Headings in `normalise_heading` form. A short or plural heading, in the second string, is used
# only if the table has none from the first, so `r` is an unused column if `reward` exists.
_ALIASES = {
    "state": ("state idstatefrom", "s st states obs observation observations from fromstate "
              "statefrom currentstate"),
    "action": ("action idaction", "a at act actions"),
    "shown_state": ("shownstate", "shown observedstate observed reportedstate falsestate"),
    "executed_action": ("executedaction actioncarriedout", "executed carriedout forcedaction"),
    "next_state": ("nextstate idstateto", "sp sprime s2 ns snext nexts st1 stp1 nextstates "
                   "newstate stateprime statenext nextobs obsnext nextobservation "
                   "nextobservations to tostate stateto successor"),
    "probability": ("probability", "p prob probs probabilities"),
    "cost": ("cost", "c costs"),
    "reward": ("reward", "r rt rew rewards"),
    "terminal": ("terminal terminated isterminal terminals terminations", "terminateds term"),
    "done": ("done isdone dones", ""),
    "truncated": ("truncated istruncated truncations timelimittruncated",
                  "truncateds truncation trunc timeout timeouts"),
    "count": ("count", "counts occurrences"),
    "episode": ("episode episodeid", "episodes ep epid epsid episodeindex trajectory "
                "trajectoryid traj trajid"),
    "step": ("step timestep", "t steps timesteps stepid stepindex"),
    "time": ("time timestamp", "times timestamps datetime date"),
    "model": ("idoutcome", ""),
    "weight": ("weight", "w weights"),
}  # fmt: skip
ORDER_COLUMNS = ("episode", "step", "time")
"""The columns that order the rows of a log. One with `next_state` does not need them."""
_OTHER_SENSE = {"cost": "reward", "reward": "cost"}


@dataclass(frozen=True)
class Schema:
    """The columns that a reader takes.

    Attributes:
        required: Names of the columns that identify the header row.
        optional: Names of the other columns.
        overrides: The user's `columns` argument, which overrides the default headings. None if the
            reader has no such argument.
        reads_all_columns: Whether every other column is read too, under its heading. Short and
            plural aliases are then not recognised.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    overrides: Columns | None = None
    reads_all_columns: bool = False

    def override_headings(self, columns: Columns | None) -> Schema:
        """Returns a copy that uses the headings in a `columns` argument, which it validates."""
        return replace(self, overrides=check_columns(columns, self.required + self.optional))

    def score_header(self, header: Sequence[str]) -> tuple[int, int]:
        """Counts the required columns, and all columns, that a candidate header row has."""
        names = [name for name, indices in self._match_headings(header).items() if indices]
        return len(set(names) & set(self.required)), len(names)

    def resolve_header(self, header: Sequence[str]) -> dict[str, int]:
        """Finds the columns to read.

        Args:
            header: The table's headings.

        Returns:
            The index into `header` by column name, in the order of `header`.

        Raises:
            InputError: If a required or mapped column is missing, or two headings match one name.
        """
        matches = self._match_headings(header)
        headings = format_items([heading for heading in header if heading], 20)
        if not headings:
            raise InputError(
                f"no column {format_items(self.required)}; the header is empty, so add one"
            )
        for name, heading in (self.overrides or {}).items():
            if heading and not matches[name]:
                raise InputError(
                    f"--columns {name}={heading!r} matches no heading; the headings are {headings}"
                )
        if missing_names := [name for name in self.required if not matches[name]]:
            raise InputError(
                f"no column {format_items(missing_names)}; the headings are {headings}. Rename one"
                + self._format_remedy(missing_names[0])
            )
        if self.reads_all_columns:
            for index, heading in enumerate(header):
                if heading and index not in matches["state"]:
                    matches.setdefault(heading, []).append(index)
        names_by_index: dict[int, str] = {}
        for name, indices in matches.items():
            if len(indices) > 1:
                duplicates = format_items([header[index] for index in indices])
                raise InputError(
                    f"two headings match the column {name}: {duplicates}; remove one"
                    + self._format_remedy(name)
                )
            if indices and names_by_index.setdefault(indices[0], name) != name:
                raise InputError(
                    f"--columns maps both {names_by_index[indices[0]]} and {name} to "
                    f"{header[indices[0]]!r}; map them to different headings"
                )
        return {name: index for index, name in sorted(names_by_index.items())}

    def _format_remedy(self, name: str) -> str:
        return "" if self.overrides is None else format_remedy(name)

    def _match_headings(self, header: Sequence[str]) -> dict[str, list[int]]:
        keys = [normalise_heading(heading) for heading in header]
        matches: dict[str, list[int]] = {name: [] for name in self.required + self.optional}
        columns = self.overrides or {}
        for name, heading in columns.items():
            if heading:
                exact_matches = [index for index, cell in enumerate(header) if cell == heading]
                key = normalise_heading(heading)
                matches[name] = exact_matches or [
                    index for index, other in enumerate(keys) if key and other == key
                ]
        mapped_indices = {index for indices in matches.values() for index in indices}
        for tier in range(1 if self.reads_all_columns else 2):
            resolved_names = {name for name, indices in matches.items() if indices}
            for name in matches.keys() - resolved_names - columns.keys():
                if _OTHER_SENSE.get(name) not in resolved_names:
                    aliases = _ALIASES[name][tier].split()
                    matches[name] = [
                        index
                        for index, key in enumerate(keys)
                        if key in aliases and index not in mapped_indices
                    ]
        if matches.get("next_state"):
            for name in matches.keys() & set(ORDER_COLUMNS) - columns.keys():
                if name == "time" or len(matches[name]) > 1:
                    matches[name] = []
        return matches


def check_columns(columns: Columns | None, names: Sequence[str]) -> Columns:
    """Validates a `columns` argument.

    Args:
        columns: Maps column names to headings, or to None for a column that is absent.
        names: The column names that the reader accepts.

    Returns:
        The mapping, with each heading converted to a string. It is empty if `columns` is None.

    Raises:
        InputError: If `columns` is not a mapping, or has a key that is not in `names`.
    """
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise InputError(f"columns must be a dict such as {{'state': 's'}}, got {columns!r}")
    if unknown_names := [name for name in columns if name not in names]:
        raise InputError(
            f"--columns takes NAME=HEADING, and {format_items(unknown_names)} is not a NAME for "
            f"this input; choose from {', '.join(names)}"
        )
    return {name: None if heading is None else str(heading) for name, heading in columns.items()}


def format_remedy(name: str) -> str:
    """Formats the end of an error message that suggests overriding the heading of `name`."""
    return f", or pass --columns {name}=HEADING (columns= in Python)"


def normalise_heading(heading: str) -> str:
    """Removes case, spaces and punctuation. The heading s' becomes "sprime"."""
    folded = unicodedata.normalize("NFKC", heading).casefold()
    return re.sub(r"[\W_]", "", re.sub(r"^(s|state)['\u2019\u2032]$", r"\1prime", folded))
