"""Tests of the table formatter and of control-code escaping."""

import pytest

from jaxrl_poison.reporting.text import escape_control_codes, format_table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\x1b[2Jb\r\n", "a\\x1b[2Jb\\r\\n"),
        ("\u202eé", "\\u202eé"),
        ("水 \udcff", "水 \\udcff"),
    ],
)
def test_control_codes_are_escaped(text, expected):
    assert escape_control_codes(text) == expected


def test_text_columns_are_left_aligned_and_the_others_right_aligned():
    rows = [("a", "up", "1.5"), ("medium", "", "")]
    assert format_table(("state", "action", "value"), rows, text_columns=2).split("\n") == [
        "state   action  value",
        "a       up        1.5",
        "medium",
    ]


def test_cells_are_escaped():
    assert format_table(["state"], [["x\ny\x9b"]]) == "state\nx\\ny\\x9b"


def test_markdown_table_has_a_delimiter_row_and_escapes_pipes():
    assert format_table(("a", "value"), [("x|y", "1")], markdown=True).split("\n") == [
        "| a    | value |",
        "| ---- | ----- |",
        r"| x\|y |     1 |",
    ]


def test_row_with_a_missing_cell_raises():
    with pytest.raises(ValueError, match="shorter"):
        format_table(("state", "value"), [("a",)])
