"""Tests of `jaxrl-poison attack`."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_attacks

from jaxrl_poison import tabular
from jaxrl_poison.tabular.certification import verification

ATTACK_COMMAND = ("attack", "reservoir", "--target", "high=shut")


def test_attack_completes_the_policy_and_points_to_audit(command):
    summary = command(*ATTACK_COMMAND, "--margin", 0, "--norm", "l1", "--json")
    assert (summary["status"], summary["policy"]) == ("optimal", reference_attacks.RESERVOIR_TARGET)
    assert_allclose([summary["size"], np.abs(summary["delta"]).sum()], 35.322581, atol=5e-7)
    text = command(*ATTACK_COMMAND)
    assert re.search(r"medium +open +optimal", text) and "policy only" in text and "`audit" in text


def test_infeasible_attack_prints_a_certificate(command):
    summary = command(*ATTACK_COMMAND, "--attackable", "medium", "--json")
    assert (summary["status"], summary["size"], summary["delta"]) == ("infeasible", None, None)
    assert "cannot beat all of 'high=open'" in command(*ATTACK_COMMAND, "--attackable", "medium")
    assert "a tie has norm 26.491935" in command(
        *ATTACK_COMMAND, "--attackable", "high", "--margin", 50
    )


def test_unverified_solution_exits_with_an_error(command, monkeypatch):
    monkeypatch.setattr(verification, "is_smallest", lambda *_: False)
    with pytest.raises(SystemExit, match="the minimum norm is unknown"):
        command(*ATTACK_COMMAND, "--json")


def test_weights_attackable_pairs_and_limits_match_the_reference(command):
    Path("weights.csv").write_text("state,action,weight\nhigh,shut,3\nlow,open,0.5\n")
    flags = ("--weights", "weights.csv", "--attackable", "high,low=open", "--high", 25)
    summary = command(*ATTACK_COMMAND, *flags, "--margin", 0.1, "--json")
    mask, weights = np.array([[1, 1], [0, 0], [0, 1]], bool), [[3, 1], [1, 1], [1, 0.5]]
    threat = 0.1, mask, weights, (-np.inf, 25)
    assert_allclose(
        summary["size"],
        reference_attacks.compute_min_norm(tabular.reservoir(), [0, 1, 0], "linf", *threat),
    )


def test_saved_labels_cannot_be_spreadsheet_formulas(command):
    labels = {"states": ("<b>", r"$\x$", "=1+1"), "actions": ("a&b", "<script>")}
    tabular.write_csv(tabular.reservoir().replace(**labels), "model.csv")
    command("attack", "model.csv", "--discount", 0.8, "--target", "<b>=a&b", "--save", "change.csv")
    assert "\n'=1+1,a&b," in Path("change.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("reservoir", "--target", "top=shut"), "--target top=shut: unknown state 'top'"),
        (("reservoir", "--target", "high"), "not STATE=ACTION"),
        (("reservoir", "--target", ""), "--target is empty"),
        (("reservoir", "--target", "low=shut,low=open"), "two actions"),
        (("model.csv", "--discount", 0.9, "--target", "b=y"), "'y' is not available"),
        ((*ATTACK_COMMAND[1:], "--weights", "weights.csv"), "row 3: 'low' already has a weight"),
        ((*ATTACK_COMMAND[1:], "--save", "model.csv"), "exists with different content"),
        ((*ATTACK_COMMAND[1:], "--low", 5, "--high", 1), "got --low 5.0 and --high 1.0"),
        ((*ATTACK_COMMAND[1:], "--margin", -1), "--margin must be"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    rows = "a,x,b,1,0\na,y,b,1,1\nb,x,a,1,1\n"
    Path("model.csv").write_text(f"state,action,next_state,probability,cost\n{rows}")
    Path("weights.csv").write_text("state,weight\nlow,2\nlow,3\n")
    assert expected in command("attack", *arguments, fails=True)
