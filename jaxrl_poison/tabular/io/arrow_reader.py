"""Reads a Parquet file or a pandas DataFrame into Arrow columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.limits import check_byte_count, check_row_count
from jaxrl_poison.tabular.io.headings import Schema
from jaxrl_poison.tabular.io.tables import Table

_DELTA_BATCH_ROWS = 1024


def read_parquet_table(path: Path, schema: Schema) -> Table:
    """Reads a Parquet file, and enforces the size limits before or while decoding it.

    Args:
        path: The file.
        schema: The columns to read.

    Returns:
        The columns, with 0-based row numbers.

    Raises:
        InputError: If the file is corrupt, does not match `schema`, or exceeds a size limit.
    """
    with path.open("rb") as file:
        try:
            return _read_parquet(pa.PythonFile(file), schema)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"the file is not valid Parquet ({cause}); write it again") from None


def read_data_frame(frame: pd.DataFrame, schema: Schema) -> Table:
    """Converts a DataFrame, whose named index levels are treated as columns.

    Args:
        frame: The table.
        schema: The columns to read.

    Returns:
        The columns, with 0-based row numbers.

    Raises:
        InputError: If `frame` does not match `schema`, or has too many rows.
    """
    check_row_count(len(frame))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    header = [str(heading).strip() for heading in frame.columns]
    indices = schema.resolve_header(header)
    columns = {name: _convert_series(frame.iloc[:, index]) for name, index in indices.items()}
    return Table.from_header(header, indices, columns, np.arange(len(frame)))


def _convert_series(series: pd.Series) -> pa.ChunkedArray:
    dtype = series.dtype
    values_dtype = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
    if pd.api.types.is_object_dtype(values_dtype) or isinstance(values_dtype, pd.IntervalDtype):
        # Tuples, intervals and mixed types are labels with no scalar Arrow type.
        series = series.astype(object).astype("str")
    try:
        column = pa.chunked_array(pa.table({"column": pa.Array.from_pandas(series)})["column"])
    except pa.ArrowException:
        raise InputError(f"column {series.name!r} has dtype {dtype}; convert it to text") from None
    _check_type(str(series.name), column.type)
    return column


def _check_type(heading: str, data_type: pa.DataType) -> None:
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    if (
        pa.types.is_nested(data_type)
        or pa.types.is_fixed_size_binary(data_type)
        or isinstance(data_type, pa.BaseExtensionType)
    ):
        raise InputError(f"column {heading!r} has type {data_type}; convert it to text or numbers")


def _read_parquet(file: pa.NativeFile, schema: Schema) -> Table:
    metadata = pq.read_metadata(file)
    fields = metadata.schema.to_arrow_schema()
    header = [heading.strip() for heading in fields.names]
    indices = schema.resolve_header(header)
    for index in indices.values():
        _check_type(header[index], fields[index].type)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = sum(group.num_rows for group in groups)
    check_row_count(row_count)
    paths = {name: fields.names[index] for name, index in indices.items()}
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    chunks = [chunk for chunk in chunks if chunk.path_in_schema in paths.values()]
    check_byte_count(sum(chunk.total_uncompressed_size for chunk in chunks))
    check_byte_count(sum(chunk.num_values for chunk in chunks) * 4)

    # The metadata has encoded sizes. Dictionary-encoded text stays encoded, and delta-encoded
    # text, which Arrow cannot read as a dictionary, is measured as it is decoded.
    delta_paths = {
        chunk.path_in_schema
        for chunk in chunks
        if any("DELTA" in encoding for encoding in chunk.encodings)
    }
    parquet = pq.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=[path for path in paths.values() if path not in delta_paths],
        page_checksum_verification=True,
    )
    columns, byte_count = {}, 0
    for name, path in paths.items():
        batch_size = _DELTA_BATCH_ROWS if path in delta_paths else max(row_count, 1)
        arrays = []
        for batch in parquet.iter_batches(batch_size, columns=[path]):
            arrays.append(batch.column(0))
            byte_count += batch.nbytes
            check_byte_count(byte_count)
        columns[name] = pa.chunked_array(arrays, None if arrays else pa.string())
        if name not in ("state", "action", "next_state", "episode"):
            check_byte_count(sum(map(_measure_decoded_text, arrays)))
    return Table.from_header(header, indices, columns, np.arange(row_count))


def _measure_decoded_text(values: pa.Array) -> int:
    """Returns the bytes that dictionary-encoded text takes once it is parsed as numbers."""
    if not pa.types.is_dictionary(values.type):
        return 0
    lengths = pc.binary_length(values.dictionary.cast(pa.large_string()))
    return int(pc.sum(lengths.take(values.indices)).as_py() or 0)
