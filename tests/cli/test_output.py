"""Tests of text and JSON output."""

import numpy as np

from jaxrl_poison.cli.output import print_json, print_text


def test_print_text_escapes_control_codes_except_newlines(capsys):
    print_text("a\x1b[2Jb\r\n\u202eé")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\r\n\\u202eé\n"


def test_print_json_converts_numpy_and_non_finite_values(capsys):
    print_json({"array": np.array([1.5, np.inf]), "nested": {"pair": (np.int32(2), np.nan)}})
    assert capsys.readouterr().out == '{"array": [1.5, null], "nested": {"pair": [2, null]}}\n'
