"""Tests of `jaxrl-poison study`."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_random_walk_summary_matches_the_reference(command):
    summary = command("study", "random-walk", "--quick", "--out", "out", "--json")
    assert_allclose(
        [entry["shift"] for entry in summary["limits"]], [20.387343, 19.084733], atol=5e-7
    )
    assert summary["bounds_violated"] == 0 and summary["median_relative_error"] < 0.05
    results = jp.load("out/results.nc")
    assert_allclose(results["random_bound"], 10 * results["random_size"] + 5.103145, atol=5e-7)
    # The walk's stationary distribution is uniform, so the D-norm is the root mean square.
    true_values, errors = reference_learners.enumerate_optimal_values(tabular.random_walk()), []
    for entry in summary["limits"]:
        selection = results.sel(trace_decay=entry["trace_decay"])
        clean, falsified = limits = selection["limit"].transpose("costs", "state").values
        distances = [clean - true_values, falsified - true_values, falsified - clean]
        actual = [entry[name] for name in ("clean_error", "falsified_error", "shift")]
        assert_allclose(actual, np.linalg.norm(distances, axis=1) / 20**0.5)
        assert_allclose(entry["shift_bound"], 19 / 20**0.5 / 0.1)
        learned = selection["value"].transpose("seed", "costs", "state").values
        errors.append(np.linalg.norm(learned - limits, axis=-1) / np.linalg.norm(limits, axis=-1))
    assert_allclose(summary["median_relative_error"], np.median(errors))
    assert summary["bounds_checked"] == 3 * (4 + 100)
    assert Path("out/random-walk.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("reservoir", "--seeds", 0), "--seeds must be"),
        (("resilience", "--env", "CartPole"), "--env CartPole: unknown environment"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    assert expected in command("study", *arguments, fails=True)
