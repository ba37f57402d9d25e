"""The types of input, and the selection of a reader for each type of table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.outcomes import Outcomes
from jaxrl_poison.tabular.construction.packing import Start
from jaxrl_poison.tabular.construction.terminal_states import TerminalStates
from jaxrl_poison.tabular.io.headings import Schema

if TYPE_CHECKING:
    from pandas import DataFrame

    from jaxrl_poison.tabular.io.tables import Table

type TableSource = PathLike | DataFrame

PARQUET_SUFFIXES = (".parquet", ".pq")


class ParsedModel(NamedTuple):
    """The unvalidated content of a model's source.

    Attributes:
        outcomes: The transitions.
        discount: The discount factor, if the source defines one.
        start: The initial state or distribution, if the source defines one.
        terminal: The terminal states, if the source lists them separately from `outcomes`.
    """

    outcomes: Outcomes
    discount: float | None = None
    start: Start = None
    terminal: TerminalStates = None


def format_source(source: object) -> str:
    """Returns the name of a file, an environment or an in-memory table, to prefix an error."""
    has_name = isinstance(source, str | os.PathLike) or hasattr(source, "unwrapped")
    return str(source) if has_name else type(source).__name__


def read_table(source: object, schema: Schema) -> Table:
    """Reads a table with the reader for its type.

    Args:
        source: The path of a CSV or Parquet file, or a pandas DataFrame.
        schema: The columns to read.

    Returns:
        The columns, not yet parsed.

    Raises:
        InputError: If `source` is not a table, is malformed, or exceeds a size limit.
    """
    # Importing pandas and Arrow takes 0.25 s, and built-in models need neither.
    from pandas import DataFrame

    from jaxrl_poison.tabular.io.arrow_reader import read_data_frame, read_parquet_table
    from jaxrl_poison.tabular.io.csv_reader import read_csv_table

    if isinstance(source, DataFrame):
        return read_data_frame(source, schema)
    if not isinstance(source, str | os.PathLike):
        raise InputError("this is not a table; pass a file path or a pandas DataFrame")
    path = Path(source)
    check_regular_file(path, "the path of a .csv, .csv.gz or .parquet file")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return read_parquet_table(path, schema)
    return read_csv_table(path, schema)


def check_regular_file(path: Path, accepted_sources: str) -> None:
    """Raises an InputError that lists `accepted_sources` unless `path` is a regular file."""
    if not path.is_file():
        cause = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{cause}; pass {accepted_sources}")
