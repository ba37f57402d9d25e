"""Tests of `jaxrl-poison solve`."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose


def test_optimal_values_and_policy(command):
    summary = command("solve", "reservoir", "--start", "low", "--json")
    assert (summary["states"], summary["policy"]) == (
        ["high", "medium", "low"],
        ["open", "open", "shut"],
    )
    assert_allclose(summary["start_value"], -19.124424, atol=5e-7)
    lake_summary = command("solve", "gymnasium:FrozenLake-v1", "--discount", 0.99, "--json")
    assert (lake_summary["policy"][5], lake_summary["values"][5]) == (None, 0)
    assert "-26.612903" in command("solve", "reservoir")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("missing.csv",), "missing.csv: no such file"),
        (("model.csv",), "model.csv: this model has no discount"),
        (("reservoir", "--discount", 1), "repeat the cycle 'high' ('shut') -> 'high'"),
        (("reservoir", "--discount", 1.5), "--discount must be in [0, 1]"),
        (("reservoir", "--start", "top"), "--start top: unknown state 'top'"),
        (("reservoir", "--terminal", "low,top"), "--terminal low,top: unknown state 'top'"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    Path("model.csv").write_text("state,action,next_state,probability,cost\na,x,a,1,0\n")
    assert expected in command("solve", *arguments, fails=True)
