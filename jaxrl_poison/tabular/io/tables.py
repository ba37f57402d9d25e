"""The columns of a CSV file, Parquet file or DataFrame, parsed as labels, numbers or flags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int, Shaped

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.tabular.construction.labels import (
    Labels,
    check_labels,
    normalise_integer,
    normalise_label,
    unescape_label,
)
from jaxrl_poison.tabular.construction.limits import MAX_LABELS

BLANK = -1
"""The index of an empty cell in a `LabelColumn`."""

_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", ""), False),
}
_THOUSANDS_PATTERN = r"^[-+]?[1-9]\d{0,2},\d{3}$"


class LabelColumn(NamedTuple):
    """A dictionary-encoded column.

    Attributes:
        labels: The distinct labels, in order of first appearance.
        indices: Each row's int32 index into `labels`, or `BLANK`.
    """

    labels: Labels
    indices: Int[np.ndarray, " rows"]

    def rename_labels(self, rename: Callable[[str], str]) -> LabelColumn:
        """Applies `rename` to each label, and merges those that become equal."""
        renamed = tuple(map(rename, self.labels))
        distinct = tuple(dict.fromkeys(renamed))
        return LabelColumn(distinct, LabelColumn(renamed, self.indices).get_indices(distinct))

    def get_indices(self, labels: Labels) -> Int[np.ndarray, " rows"]:
        """Returns each row's index into `labels`, which must include this column's labels."""
        index_by_label = {label: index for index, label in enumerate(labels)}
        return np.array([*map(index_by_label.get, self.labels), BLANK], np.int32)[self.indices]


@dataclass
class Table:
    """The columns that a `Schema` selects.

    Attributes:
        columns: Arrow data by column name.
        headings: The source's heading for each of `columns`.
        unused_headings: The source's other headings.
        row_numbers: The line of a CSV on which each row ends, or else the row's 0-based index.
    """

    columns: dict[str, pa.ChunkedArray]
    headings: dict[str, str]
    unused_headings: list[str]
    row_numbers: Int[np.ndarray, " rows"]

    @classmethod
    def from_header(
        cls,
        header: list[str],
        indices: dict[str, int],
        columns: dict[str, pa.ChunkedArray],
        row_numbers: Int[np.ndarray, " rows"],
    ) -> Table:
        """Builds a table from the columns that a reader has loaded.

        Args:
            header: Every heading in the source.
            indices: The index into `header` of each of `columns`.
            columns: Arrow data by column name.
            row_numbers: The number by which error messages identify each row.

        Returns:
            The table.

        Raises:
            InputError: If there are no rows.
        """
        if not len(row_numbers):
            raise InputError("there are no rows under the header; add at least one")
        headings = {name: header[index] for name, index in indices.items()}
        unused_headings = [
            heading
            for index, heading in enumerate(header)
            if heading and index not in indices.values()
        ]
        return cls(columns, headings, unused_headings, row_numbers)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.row_numbers)

    def format_location(self, row: int | np.integer) -> str:
        """Formats the location of the row at index `row`, for an error message."""
        return f"row {self.row_numbers[row]}"

    def parse_labels(
        self, name: str, allow_blank: bool | Bool[np.ndarray, " rows"] = False
    ) -> LabelColumn:
        """Parses a column of labels.

        Args:
            name: The column.
            allow_blank: Whether a cell may be empty, for all rows or for each row.

        Returns:
            The unescaped, normalised labels.

        Raises:
            InputError: If a label is invalid or missing, or there are too many distinct labels.
        """
        cells, index = self._encode_cells(name)
        labels = tuple(normalise_label(unescape_label(cell)) for cell in cells if cell)
        check_labels(name, labels)
        is_filled = np.array([bool(cell) for cell in cells])
        index = np.where(is_filled, np.cumsum(is_filled) - 1, BLANK).astype(np.int32)[index]
        for row in np.flatnonzero((index == BLANK) & np.logical_not(allow_blank))[:1]:
            raise InputError(f"{self.format_location(row)}: the {name} is empty; give a label")
        return LabelColumn(labels, index).rename_labels(str)

    def parse_flags(self, name: str) -> Bool[np.ndarray, " rows"]:
        """Parses a column of flags, such as 1 and 0, true and false, or yes and no.

        Args:
            name: The column, which the table need not have.

        Returns:
            The flags. An empty cell is false, and so is every row of a missing column.

        Raises:
            InputError: If a cell is not a flag.
        """
        if name not in self.columns:
            return np.zeros(self.row_count, bool)
        cells, index = self._encode_cells(name)
        flags = [_FLAGS.get(normalise_integer(cell.lower().replace(",", "."))) for cell in cells]
        if None in flags:
            invalid_index = flags.index(None)
            location = self.format_location(int(np.argmax(index == invalid_index)))
            raise InputError(
                f"{location}: {name} is {cells[invalid_index]!r}; give 1 or 0, or pass --columns "
                f"{name}= if {self.headings[name]!r} is not that flag"
            )
        return np.array(flags)[index]

    def parse_numbers(
        self, name: str, allow_blank: bool | Bool[np.ndarray, " rows"] = False
    ) -> Float[np.ndarray, " rows"]:
        """Parses a column of numbers, which may have decimal commas.

        Args:
            name: The column.
            allow_blank: Whether a cell may be empty, for all rows or for each row.

        Returns:
            A float64 array, with NaN for an empty cell.

        Raises:
            InputError: If a number is malformed, ambiguous or missing.
        """
        column = self.columns[name]
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = self._normalise_numbers(name)
        is_blank = column.is_null().to_numpy()
        for row in np.flatnonzero(is_blank & np.logical_not(allow_blank))[:1]:
            raise InputError(
                f"{self.format_location(row)}: the {name} is missing; give a number such as 1234.5"
            )
        try:
            return column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            invalid_row = _find_cast_failure(column)
        raise InputError(
            f"{self.format_location(invalid_row)}: the {name} "
            f"{self.get_cell(name, invalid_row)!r} is not a plain number; give one such as 1234.5"
        )

    def parse_times(self, name: str) -> Shaped[np.ndarray, " rows"]:
        """Parses numbers, timestamps or ISO 8601 text into values that sort in time order."""
        column = self.columns[name]
        if pa.types.is_temporal(column.type) or pa.types.is_integer(column.type):
            if not column.null_count:
                return column.to_numpy()
        else:
            for time_type in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
                if _can_cast(text := self._get_text(name), time_type) and not text.null_count:
                    return text.cast(time_type).to_numpy()
        return self.parse_numbers(name)

    def get_cell(self, name: str, row: int | np.integer) -> str:
        """Returns the stripped text of one cell, for an error message."""
        return str(self.columns[name][row].as_py()).strip()

    def get_number_formatter(self, name: str) -> Callable[[np.ndarray], np.ndarray] | None:
        """Returns a function from row indices to numbers as written, or None for a float column."""
        if pa.types.is_floating(self.columns[name].type):
            return None
        return lambda rows: self._normalise_numbers(name).take(rows).to_numpy()

    def _encode_cells(self, name: str) -> tuple[list[str], Int[np.ndarray, " rows"]]:
        """Returns the distinct stripped cells by first appearance, and each row's index."""
        column = self.columns[name]
        if pa.types.is_dictionary(column.type):
            # Encoding the indices avoids expanding a long label once for each of its rows.
            dictionary = column.combine_chunks()
            encoded = dictionary.indices.dictionary_encode("encode")
            values = dictionary.dictionary.take(encoded.dictionary)
        else:
            encoded = column.dictionary_encode("encode").combine_chunks()
            values = encoded.dictionary
        if len(values) > MAX_LABELS:
            raise InputError(
                f"the {name} column has {len(values):,} distinct values, and the limit is "
                f"{MAX_LABELS:,}; discretise it"
            )
        with prefix_errors(f"column {self.headings[name]!r}"):
            cells = [
                "" if value is None or value != value else normalise_label(value).strip()
                for value in values.to_pylist()
            ]
        return cells, encoded.indices.to_numpy()

    def _get_text(self, name: str) -> pa.ChunkedArray:
        """Returns a column as stripped text, with null for an empty cell."""
        column = self.columns[name]
        if pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        if not _can_cast(column, pa.string()):
            raise InputError(f"the {name} column has type {column.type}; convert it to numbers")
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return pc.if_else(pc.equal(text, ""), None, text)

    def _normalise_numbers(self, name: str) -> pa.ChunkedArray:
        """Returns a column as text with ASCII minus signs and decimal points."""
        text = pc.replace_substring(self._get_text(name), "\N{MINUS SIGN}", "-")
        has_comma = pc.match_substring(text, ",")
        if not pc.any(has_comma).as_py():
            return text
        may_be_thousands = pc.match_substring_regex(text.filter(has_comma), _THOUSANDS_PATTERN)
        if pc.any(pc.match_substring(text, ".")).as_py() or pc.all(may_be_thousands).as_py():
            row = pc.index(has_comma, True).as_py()
            raise InputError(
                f"{self.format_location(row)}: the comma in the {name} "
                f"{self.get_cell(name, row)!r} may mark decimals or thousands; write numbers such "
                "as 1234.5"
            )
        return pc.replace_substring(text, ",", ".")


def _can_cast(column: pa.ChunkedArray, data_type: pa.DataType) -> bool:
    try:
        column.cast(data_type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return False
    return True


def _find_cast_failure(column: pa.ChunkedArray) -> int:
    """Bisects for the first cell that is not a number, since Arrow's error has no row index."""
    low, high = 0, len(column)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _can_cast(column[low:middle], pa.float64()) else (low, middle)
    return low
