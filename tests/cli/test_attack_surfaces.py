import ctypes
from pathlib import Path

import pandas as pd
import pytest
from support.model_inputs import COST_HEADER, write_log

from jaxrl_poison.cli.attack.rows import _redirect_native_output

PATH = COST_HEADER + "s,fast,s,0.5,1\ns,fast,end,0.5,1\ns,slow,s,0.75,1\ns,slow,end,0.25,1\n"
BANDIT = "state,action,next_state,reward,count\ns,a,s,1,60\ns,a,s,0,40\ns,b,s,1,50\ns,b,s,0,50\n"
TRANSITIONS = ("path.csv", "--discount", 1, "--terminal", "end", "--target", "s=slow")
TRANSITIONS += ("--surface", "transitions")
ROWS = ("log.csv", "--log", "--discount", 0, "--target", "s=b", "--margin", 0.005)


@pytest.fixture(autouse=True)
def input_files(command):
    Path("path.csv").write_text(PATH)
    write_log(BANDIT)


def get_words(text):
    return " ".join(text.split())


def test_saved_transition_attack_teaches_the_target(command):
    summary = command("attack", *TRANSITIONS, "--margin", 0.2, "--save", "attacked.csv", "--json")
    assert (summary["status"], summary["size"]) == ("optimal", pytest.approx(0.6))
    (change,) = summary["changes"]
    assert (change["sources"], change["destination"]) == ({"end (end)": pytest.approx(0.3)}, "s")
    solution = command("solve", "attacked.csv", "--discount", 1, "--json")
    assert solution["policy"][0] == "slow" and solution["q"][0] == pytest.approx([4.2, 4])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((*TRANSITIONS, "--margin", 0.2), "size 0.6 in the max norm"),
        ((*TRANSITIONS, "--margin", 1), "a policy can stay in 's' forever"),
        ((*TRANSITIONS, "--margin", 2), "no allowed change of their own rows makes 's=fast' worse"),
        ((*ROWS, "--max-rows", 21), "has size 0.5 in the max norm"),
        ((*ROWS, "--max-rows", 10), "The fewest steps that suffice are 11."),
        ((*ROWS, "--max-rows", 20, "--time-limit", 0), "Undecided: the search neither found"),
        (ROWS, "none to its transitions"),
    ],
)
def test_text_gives_the_verdict_and_the_threat_model(command, arguments, expected):
    text = get_words(command("attack", *arguments))
    assert expected in text and "Threat model: the attacker knows" in text


def test_saved_row_edits_teach_the_target(command):
    flags = ("--max-rows", 6, "--low", -1, "--high", 2, "--save", "edits.csv", "--json")
    summary = command("attack", *ROWS, *flags)
    assert (summary["size"], summary["min_rows"]) == (pytest.approx(1.75), {"lower": 6, "upper": 6})
    edits = pd.read_csv("edits.csv")
    assert edits["count"].sum() == 200 and edits["count"][edits["change"] != 0].sum() == 6
    assert {edit["row"] for edit in summary["edits"]} == {*edits["row"][edits["change"] != 0]}
    edits.assign(reward=edits["falsified"], next_state="s").to_csv("edited.csv")
    (q,) = command("solve", "edited.csv", "--log", "--discount", 0, "--json")["q"]
    assert q[1] - q[0] == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((*TRANSITIONS, "--max-rows", 3), "--max-rows 3 does not apply to --surface transitions"),
        ((*TRANSITIONS, "--margin-kind", "score"), "--margin-kind score does not apply"),
        ((*TRANSITIONS, "--retained", 2), "--retained must be in [0, 1]"),
        ((*TRANSITIONS, "--min-count", 2), "--min-count 2 is for logs"),
        ((*TRANSITIONS[:-2], "--max-rows", 3), "--max-rows 3 is for logs"),
        ((*ROWS, "--support", "nominal"), "--support nominal needs --surface transitions"),
        ((*ROWS, "--time-limit", 3), "--time-limit 3.0 needs --max-rows"),
        ((*ROWS, "--low", 0), "add --max-rows"),
        ((*ROWS, "--max-rows", -1), "--max-rows must be a whole number"),
        ((*ROWS, "--max-rows", 3, "--high", 0.5), "row 2 has 1, outside [0, 0.5]"),
        ((*ROWS, "--min-count", 0), "--min-count must be an integer from 1"),
    ],
)
def test_unsupported_flags_give_one_line(command, arguments, expected):
    assert expected in command("attack", *arguments, fails=True)


class TestNativeOutput:
    @pytest.fixture
    def input_files(self):
        """Overrides the module's fixture, whose `capsys` excludes `capfd`."""

    def test_native_output_goes_to_stderr(self, capfd):
        with _redirect_native_output():
            ctypes.CDLL(None).puts(b"diagnostic")
        assert capfd.readouterr() == ("", "diagnostic\n")
