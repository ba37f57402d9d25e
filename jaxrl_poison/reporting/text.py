"""Formats plain-text tables, and escapes the control codes in user-supplied labels."""

import re
from collections.abc import Sequence

# C0 and C1 controls, line separators, bidirectional overrides and surrogates.
_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_codes(text: str) -> str:
    """Replaces each character that a terminal would interpret, newline included, by its escape.

    Args:
        text: Any text, such as a label from a user's file.

    Returns:
        One line, in which each such character is a Python escape sequence.
    """
    return _CONTROL_CODES.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    text_columns: int = 1,
    markdown: bool = False,
) -> str:
    """Formats rows of cells as a table with aligned columns.

    Args:
        header: Column titles.
        rows: Rows of `len(header)` cells each. Control codes are escaped.
        text_columns: Number of leading columns that are left-aligned; the rest are right-aligned.
        markdown: Whether to write a Markdown pipe table.

    Returns:
        The lines of the table, without a final newline.

    Raises:
        ValueError: If the length of a row differs from that of `header`.
    """
    table = [[escape_control_codes(cell) for cell in row] for row in (header, *rows)]
    if markdown:
        table = [[cell.replace("|", r"\|") for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    if markdown:
        table.insert(1, ["-" * width for width in widths])
    lines = []
    for row in table:
        cells = [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append(f"| {' | '.join(cells)} |" if markdown else "  ".join(cells).rstrip())
    return "\n".join(lines)
