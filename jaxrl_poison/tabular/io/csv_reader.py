"""Streams a CSV file into Arrow columns, detecting its separator and its header row."""

import csv
import gzip
import io
import zlib
from array import array
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.limits import check_byte_count, check_row_count
from jaxrl_poison.tabular.io.headings import Schema
from jaxrl_poison.tabular.io.tables import Table

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50
_BLOCK_CHARACTERS = 2**20
_HEADER_CHARACTERS = 2**16
_CELLS_PER_CHUNK = 2**18
_SENTINEL = "\0"


def read_csv_table(path: Path, schema: Schema) -> Table:
    """Reads the rows under the header of a CSV file.

    Args:
        path: A UTF-8 file. A .gz suffix selects gzip decompression.
        schema: The columns to read, which also identify the header row.

    Returns:
        The columns as text, with 1-based line numbers.

    Raises:
        InputError: If the file is malformed, does not match `schema`, or exceeds a size limit.
    """
    try:
        with _open_text(path) as file:
            _check_text(file)
            file.seek(0)
            separator, header_row_count, header = _find_header(
                file.read(_HEADER_CHARACTERS), schema
            )
            file.seek(0)
            return _read_rows(file, separator, header_row_count, header, schema)
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise InputError(f"the file is not valid CSV ({error}); check its quotes") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"the file is not valid gzip ({error}); compress it again") from None


def _open_text(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", newline="")
    check_byte_count(path.stat().st_size)
    return path.open(encoding="utf-8-sig", newline="")


def _check_text(file: IO[str]) -> None:
    """Enforces the size limits in constant memory, before any row is stored."""
    byte_count = line_count = 0
    while block := file.read(_BLOCK_CHARACTERS):
        if (index := block.find("\0")) >= 0:
            line_number = line_count + _count_lines(block[:index]) + 1
            raise InputError(
                f"row {line_number} has a NUL character; remove it, or save as CSV UTF-8"
            )
        block_line_count = _count_lines(block)
        if not block_line_count and len(block) == _BLOCK_CHARACTERS:
            raise InputError(
                f"row {line_count + 1} has over {_BLOCK_CHARACTERS:,} characters; check that the "
                "file is a CSV"
            )
        byte_count += len(block.encode())
        line_count += block_line_count
        check_byte_count(byte_count)
        check_row_count(line_count - _MAX_TITLE_ROWS)


def _count_lines(text: str) -> int:
    return max(text.count("\n"), text.count("\r"))


def _parse_csv(lines: Iterable[str], separator: str) -> Reader:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(text: str, schema: Schema) -> tuple[str, int, list[str]]:
    """Returns the separator, the number of rows through the header, and the headings."""
    candidates = [
        (separator, row_count, [cell.strip() for cell in row])
        for separator in _SEPARATORS
        for row_count, row in enumerate(
            islice(_parse_csv(io.StringIO(text, newline=""), separator), _MAX_TITLE_ROWS), 1
        )
    ]
    return max(
        candidates,
        key=lambda candidate: (schema.score_header(candidate[2]), -candidate[1]),
        default=(",", 0, []),
    )


def _read_rows(
    file: IO[str], separator: str, header_row_count: int, header: list[str], schema: Schema
) -> Table:
    indices, column_count = schema.resolve_header(header), len(header)
    chunks: dict[str, list[pa.Array]] = {name: [] for name in indices}
    cells: list[str] = []
    line_numbers = array("i")

    def flush_cells() -> None:
        for name, index in indices.items():
            chunks[name].append(pa.array(cells[index::column_count], pa.string()))
        cells.clear()

    # After an unclosed quote, the rest of the file and the sentinel are parsed as one cell.
    reader = _parse_csv(chain(file, [_SENTINEL]), separator)
    has_row_names = False
    for row in islice(reader, header_row_count, None):
        if not (text := "".join(row).strip()):
            continue
        if text == _SENTINEL:
            break
        if len(row) != column_count or has_row_names:
            # R's write.table numbers the rows in a column that has no heading.
            is_numbered = len(row) == column_count + 1 and row[0] == str(len(line_numbers) + 1)
            if not line_numbers:
                has_row_names = is_numbered and bool(row[-1].strip())
            is_valid = is_numbered if has_row_names else not "".join(row[column_count:]).strip()
            if not is_valid:
                raise InputError(
                    f"row {reader.line_num} has {len(row)} cells under {column_count} headings; "
                    f"write decimals with a point, and quote any label that contains {separator!r}"
                )
            row = row[1:] if has_row_names else (row + [""] * column_count)[:column_count]
        cells += row
        line_numbers.append(reader.line_num)
        if len(cells) >= _CELLS_PER_CHUNK:
            flush_cells()
    else:
        line_number = line_numbers[-2] + 1 if len(line_numbers) > 1 else header_row_count + 1
        raise InputError(f"row {line_number} opens a quote that is never closed; close it")
    flush_cells()
    columns = {name: pa.chunked_array(chunks[name]) for name in indices}
    return Table.from_header(header, indices, columns, np.asarray(line_numbers))
