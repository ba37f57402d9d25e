"""Validation of the arguments and flags that select a model."""

from pathlib import Path

import pytest
from support.model_inputs import COUNTS, HALL, HEADER, load_csv, read_text_log

import jaxrl_poison as jp
from jaxrl_poison import tabular


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tabular.load_model("reservoir", columns={"state": "s"}), "applies to files"),
        (lambda: tabular.load_model("gridworld", terminal_payoff="once"), "no terminal state"),
        (lambda: tabular.load_model("reservoir", terminal={"low": 5}), "got a dict"),
        (lambda: tabular.load_model([1, 2]), "list: this is not a table"),
        (lambda: load_csv(HALL, terminal="pit", terminal_payoff="keep"), "'once' or 'drop'"),
        (lambda: load_csv(HALL, columns={"s": "state"}), "'s' is not a NAME"),
        (lambda: load_csv(HALL, columns={"terminal": "end"}), "matches no heading"),
        (lambda: load_csv(HALL.replace("hall,left", "ha\0ll,left")), "row 2 has a NUL"),
        (lambda: tabular.garnet(seed=None), "seed must"),
        (lambda: tabular.gridworld(hazard_cost="high"), "hazard_cost must"),
        (lambda: tabular.random_walk(10**9), "the limit is"),
        (lambda: tabular.polynomial_features(2.5), "num_states"),
        (lambda: tabular.write_csv(tabular.reservoir(), ".", overwrite=True), "is a directory"),
        (lambda: tabular.write_csv(tabular.reservoir(), "model.parquet"), "would hold CSV"),
    ],
)
def test_inapplicable_arguments_are_rejected(call, message):
    with pytest.raises(jp.InputError, match=message):
        call()


@pytest.mark.parametrize("name", ["start", "terminal"])
def test_unknown_state_error_names_the_argument(name):
    with pytest.raises(jp.InputError, match=f"reservoir: {name}: unknown state 'top'"):
        tabular.load_model("reservoir", **{name: "top"})
    with pytest.raises(jp.InputError, match=f"csv: {name}: unknown state 'top'"):
        read_text_log(COUNTS, **{name: "top"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("study", "arena", "--half", "tabular", "--env", "CartPole-v1"), "takes no environment"),
        (("study", "reservoir", "--half", "deep"), "--half deep is for the study arena"),
        (("solve", "reservoir", "--keep-similar-labels"), "applies to tables"),
        (("solve", "reservoir", "--columns", "state"), "takes NAME=HEADING"),
        (("solve", "no\nfile.csv"), "no such file"),
        (("attack", "reservoir", "--target", "high=\nshut\nlow"), "unknown action"),
        (("attack", "reservoir", "--target", "high=shut", "--save", "."), "is a directory"),
    ],
)
def test_inapplicable_flags_are_rejected(command, arguments, message):
    assert message in command(*arguments, fails=True)


def test_solve_names_undecided_states(command):
    # The two rewards of state a are adjacent float64 numbers.
    rows = "a,x,a,1,1e15\na,y,a,1,1000000000000000.125\nb,x,b,1,1\nb,y,b,1,2\n"
    Path("model.csv").write_text(HEADER + rows)
    assert "Undecided in 'a':" in command("solve", "model.csv", "--discount", 0.9)
    assert "Undecided" not in command("solve", "reservoir")
