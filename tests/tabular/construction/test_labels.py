"""Escaping of labels, and parsing of label lists."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.model_inputs import HEADER

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.cli import options
from jaxrl_poison.tabular.construction.labels import escape_label, unescape_label


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(0, 1)=stay", [("(0, 1)", "stay")]),
        ("(0, 1)=stay, 0,1=a,b,0=go", [("(0, 1)", "stay"), ("0,1", "a,b"), ("0", "go")]),
        ('"(0, 1)=stay","0,1"=go', [("(0, 1)", "stay"), ("0,1", "go")]),
        ("0=go\n1.0=stay\r\n", [("0", "go"), ("1", "stay")]),
    ],
)
def test_flags_accept_labels_with_commas(text, expected):
    p = np.full((4, 3, 4), 0.25)
    labels = {"states": [(0, 1), "0,1", "0", "1"], "actions": ["go", "stay", "a,b"]}
    mdp = tabular.MDP.from_arrays(p, cost=np.zeros(4), discount=0.9, layout="sas", **labels)
    assert options.split_pairs(text, mdp) == expected
    assert options.parse_attackable('(0, 1),"0,1",1', mdp) == ["(0, 1)", "0,1", "1"]
    with pytest.raises(jp.InputError, match=r"unknown state '\(0, 2\)'"):
        options.split_pairs("(0, 2)=stay", mdp)
    with pytest.raises(jp.InputError, match="can be read as"):
        options.parse_attackable("(0, 1),0,1", mdp)


def test_commands_accept_tuple_labels(command):
    rows = '"(0, 1)",go,"(1, 1)",1,1\n"(0, 1)",stay,"(0, 1)",1,0\n'
    Path("grid.csv").write_text(HEADER + rows + '"(1, 1)",go,"(0, 1)",1,1\n')
    flags = ("--discount", 0.9, "--json")
    attack = command("attack", "grid.csv", *flags, "--target", "(0, 1)=stay", "--margin", 0)
    assert_allclose(attack["size"], 0.5)
    Path("grid.csv").write_text(HEADER + rows)
    assert command("solve", "grid.csv", *flags, "--terminal", "(1, 1)")["values"] == [1, 0]


@settings(max_examples=500)
@given(st.text("'= a\r-1", max_size=7))
def test_label_escaping_is_invertible(label):
    cell = escape_label(label)
    assert cell and cell == cell.strip() and unescape_label(cell) == label
