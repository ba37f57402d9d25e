"""Formats estimates and their intervals as text, Markdown, LaTeX or CSV tables."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import xarray as xr

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.reporting.text import escape_control_codes, format_table

type TableFormat = Literal["text", "markdown", "latex", "csv"]

MAX_CELLS = 100_000
_FORMATS = ("text", "markdown", "latex", "csv")
_VARIABLES = ("estimate", "low", "high")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>&~$]")
_FORMULA_START = re.compile(r"\s*[=+\-@]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # They could continue a preceding `\\`.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def tabulate(
    summary: xr.Dataset,
    format: TableFormat = "text",
    *,
    columns: str | None = None,
    decimals: int | None = None,
) -> str:
    """Formats the result of `summarise` as a table of estimates and intervals.

    Labels are escaped, so they stay text in every format.

    Args:
        summary: `estimate`, `low` and `high` over any dimensions.
        format: `"latex"` is a `tabular` environment for the package booktabs. `"csv"` has one row
            for each estimate, with all digits, and ignores `columns` and `decimals`.
        columns: The dimension whose labels head the columns. Default: the last, if there are
            several. The other dimensions label the rows.
        decimals: Digits after the point. By default a cell ends at the second significant digit
            of its interval's half-width.

    Returns:
        The table, with a final newline.

    Raises:
        InputError: If an argument is invalid, or there are over 100,000 estimates.
    """
    if format not in _FORMATS:
        raise InputError(f"format must be one of {format_items(_FORMATS)}, got {format!r}")
    if not (isinstance(summary, xr.Dataset) and all(name in summary for name in _VARIABLES)):
        raise InputError("summary must have 'estimate', 'low' and 'high'; call jp.summarise first")
    dims = [str(dim) for dim in summary["estimate"].dims]
    if columns not in (None, *dims):
        raise InputError(f"columns must be one of {format_items(dims)}, got {columns!r}")
    if (cell_count := summary["estimate"].size) > MAX_CELLS:
        raise InputError(f"summary has {cell_count:,} cells; select at most {MAX_CELLS:,}")
    if format == "csv":
        return _format_csv(summary, dims)

    columns = columns or (dims[-1] if len(dims) > 1 else None)
    row_dims = [dim for dim in dims if dim != columns]
    titles = [summary.attrs.get("output", "estimate")]
    if columns is not None:
        titles = [f"{columns} = {_format_label(label)}" for label in summary[columns].values]
    header, rows = [_escape_text(title, format) for title in (*row_dims, *titles)], []
    for labels, cells in _list_rows(summary, row_dims):
        rows.append(
            [_escape_text(_format_label(label), format) for label in labels]
            + [_format_cell(cell, decimals, format == "latex") for cell in cells]
        )
    if format == "latex":
        return _format_latex(header, rows, len(row_dims))
    return format_table(header, rows, len(row_dims), markdown=format == "markdown") + "\n"


def _list_rows(
    summary: xr.Dataset, row_dims: Sequence[str]
) -> list[tuple[list[object], list[list[float]]]]:
    """Returns each row's labels, and the estimate and interval of each of its cells."""
    values = summary[list(_VARIABLES)].to_dataarray("_variable")
    array = values.transpose(*row_dims, ..., "_variable").values
    coords = [summary[dim].values for dim in row_dims]
    return [
        (
            [labels[position] for labels, position in zip(coords, index, strict=True)],
            array[index].reshape(-1, len(_VARIABLES)).tolist(),
        )
        for index in np.ndindex(array.shape[: len(row_dims)])
    ]


def _format_label(label: object) -> str:
    return str(label).removesuffix(".0") if isinstance(label, np.floating) else str(label)


def _escape_text(text: str, format: TableFormat) -> str:
    text = escape_control_codes(text)
    if format == "markdown":
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
    return text.translate(_LATEX_ESCAPES) if format == "latex" else text


def _format_cell(cell: Sequence[float], decimals: int | None, is_latex: bool) -> str:
    estimate, low, high = cell
    if math.isnan(estimate):
        return "n/a"
    # An interval of rounding errors has no meaningful digit.
    if decimals is None and 1e-6 * abs(estimate) < (half_width := (high - low) / 2) < math.inf:
        decimals = max(0, 1 - math.floor(math.log10(half_width)))
    number_format = "z.6g" if decimals is None else f"z.{decimals}f"
    text = f"{estimate:{number_format}}"
    if not math.isnan(high - low):
        text += f" [{low:{number_format}}, {high:{number_format}}]"
    if is_latex:
        text = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", text)
        return "${}$".format(text.replace(" [", r"\ [").replace("inf", r"\infty"))
    return text


def _format_latex(header: Sequence[str], rows: Sequence[Sequence[str]], label_count: int) -> str:
    header_line, *row_lines = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    alignment = "l" * label_count + "r" * (len(header) - label_count)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header_line, r"\midrule"]
    return "\n".join([*lines, *row_lines, r"\bottomrule", r"\end{tabular}", ""])


def _format_csv(summary: xr.Dataset, dims: Sequence[str]) -> str:
    rows: list[Sequence[object]] = [[*dims, *_VARIABLES]]
    rows += [[*labels, *cells[0]] for labels, cells in _list_rows(summary, dims)]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    """Prefixes text that a spreadsheet would evaluate with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell
