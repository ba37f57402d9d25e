"""The empirical model of a log, and attacks that edit its rows."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import reference_attacks, reference_learners
from support.model_inputs import (
    COUNTS,
    read_text_log,
    write_log,
)

import jaxrl_poison as jp
from jaxrl_poison import tabular

LOG = """state,action,reward,next_state,terminal
idle,wait,1,idle,0
idle,wait,2,idle,0
idle,wait,0,busy,0
idle,start,-1,busy,0
busy,wait,4.5,busy,0
busy,wait,1.5,done,1
busy,wait,3,idle,0
"""


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "Pump log\n\n" + LOG.replace(",", ";").replace(".", ","),
        LOG.replace("next_state,terminal", "Next State,Done").replace("done,1", "done,TRUE"),
    ],
)
def test_model_has_empirical_frequencies_and_mean_payoffs(text):
    log = tabular.read_log(write_log(text), discount=0.9)
    p, reward = reference_learners.get_dense_arrays(log.mdp)
    assert log.mdp.states == ("idle", "busy", "done") and log.unseen_pairs == [("busy", "start")]
    assert_allclose(3 * p[:2, 0], [[2, 1, 0], [1, 1, 0]])
    assert_allclose(reward[:2], [[1, -1], [3, 0]])
    assert log.counts.tolist() == [[3, 1], [3, 0], [0, 0]]


def test_terminal_row_needs_no_next_state():
    texts = LOG, LOG.replace("done", "")
    named, blank = (tabular.read_log(write_log(text), discount=0.9).mdp for text in texts)
    assert_allclose(
        reference_learners.enumerate_optimal_values(blank),
        reference_learners.enumerate_optimal_values(named)[:2],
    )


def test_state_without_actions_does_not_become_terminal():
    path = write_log(LOG + "busy,start,9,hot,0\nhot,wait,9,fire,0\n")
    with pytest.raises(jp.InputError, match=r"row 10 .* never acts in 'fire'"):
        tabular.read_log(path, discount=0.9)
    log = tabular.read_log(path, discount=0.9, drop_unseen=True)
    assert (log.unseen_states, log.unused_rows) == (("hot", "fire"), 2)
    assert log.mdp.states == ("idle", "busy", "done") and "'hot', 'fire'" in str(log.format_notes())
    declared = tabular.read_log(path, discount=0.9, terminal=["fire"])
    assert declared.get_summary()["terminal_states"] == ["done", "fire"]


def test_terminal_payoffs_are_rejected_or_counted_once():
    text = "episode,s,a,r\n1,hall,left,-0.04\n1,pit,stop,-1\n2,hall,right,-0.04\n2,exit,stop,1\n"
    with pytest.raises(jp.InputError, match="would be dropped"):
        read_text_log(text, terminal=["pit", "exit"])
    log = read_text_log(text, terminal=["pit", "exit"], terminal_payoff="once")
    assert_allclose(tabular.solve(log.mdp).start_value, 0.86)


@pytest.mark.parametrize(("norm", "dual_order"), [("l1", np.inf), ("l2", 2), ("linf", 1)])
def test_sizes_are_norms_over_the_logged_rows(command, norm, dual_order):
    arguments = (write_log(LOG), "--log", "--discount", 0.9, "--norm", norm, "--json")
    log = tabular.read_log(arguments[0], discount=0.9)
    # There is one condition, and each row of the log counts towards its pair's mean.
    (condition,) = reference_attacks.compute_conditions(log.mdp, np.zeros(3, int))[0]
    row_sensitivity = (condition.reshape(3, 2) / np.maximum(log.counts, 1))[log.state, log.action]
    expected_size = -row_sensitivity @ log.payoff / np.linalg.norm(row_sensitivity, dual_order)
    audit = command("audit", *arguments, "--budgets", 0, "--protect", 0)
    assert_allclose([audit["radius"]["lower"], audit["radius"]["upper"]], expected_size)
    assert audit["log"]["unseen_pairs"] == [["busy", "start"]]

    flags = ("--target", "idle=start", "--margin", 1e-6, "--save", "edits.csv")
    attack = command("attack", *arguments, *flags)
    edits, lines = list(csv.DictReader(Path("edits.csv").read_text().split())), LOG.split()
    size = np.linalg.norm([float(edit["change"]) for edit in edits], reference_attacks.ORDERS[norm])
    assert_allclose([attack["size"], size], expected_size, rtol=1e-4)
    for edit in edits:
        cells = lines[int(edit["row"]) - 1].split(",")
        lines[int(edit["row"]) - 1] = ",".join([*cells[:2], edit["falsified"], *cells[3:]])
    assert (
        tabular.solve(tabular.read_log(write_log("\n".join(lines)), discount=0.9).mdp).policy[0]
        == 1
    )


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2), ("linf", np.inf)])
def test_counts_equal_repeated_rows(norm, order):
    log = read_text_log(COUNTS + "down,wait,down,0,0\n")
    frame = pd.read_csv("log.csv")
    repeated = frame.loc[frame.index.repeat(frame.pop("count"))]
    expanded = tabular.read_log(repeated, discount=0.9)
    attack, expected = (
        tabular.cheapest_attack(
            source.mdp, {"up": "idle"}, norm=norm, margin=0, weights=source.weights(norm)
        )
        for source in (log, expanded)
    )
    step_edits = np.repeat(log.edits(attack.delta), log.row_counts)
    assert_allclose([attack.size, np.linalg.norm(step_edits, order)], expected.size, rtol=1e-6)
    assert (log.get_summary()["steps"], log.get_summary()["rows"], log.unused_rows) == (160, 4, 1)


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2), ("linf", np.inf)])
def test_saved_edits_of_counted_rows_implement_the_attack(command, norm, order):
    # Line 6 is unused, and line 7 repeats the transition of line 2 with another reward.
    path = write_log(COUNTS + "down,wait,down,0,0\nup,run,up,3,7\n")
    flags = ("--log", "--discount", 0.9, "--json")
    attack_flags = ("--target", "up=idle", "--norm", norm, "--margin", 0.01, "--save", "edits.csv")
    attack = command("attack", path, *flags, *attack_flags)
    edits, frame = pd.read_csv("edits.csv"), pd.read_csv(path)
    assert edits["row"].tolist() == [2, 3, 4, 5, 7]
    frame_index, columns = edits["row"] - 2, ["state", "action", "count", "reward"]
    assert edits[columns].to_numpy().tolist() == frame.loc[frame_index, columns].to_numpy().tolist()

    delta = pd.DataFrame(attack["delta"], attack["states"], attack["actions"])
    pairs = zip(edits["state"], edits["action"], strict=True)
    assert_allclose(edits["change"], [delta.loc[pair] for pair in pairs])
    assert_allclose(edits["falsified"], edits["reward"] + edits["change"])
    step_edits = np.repeat(edits["change"], edits["count"])
    assert_allclose(np.linalg.norm(step_edits, order), attack["size"], rtol=1e-6)

    assert command("solve", path, *flags)["policy"] == ["run", "fix"]
    frame = frame.astype({"reward": float})
    frame.loc[frame_index, "reward"] = edits["falsified"].to_numpy()
    poisoned = tabular.read_log(frame, discount=0.9).mdp
    q = dict(zip(poisoned.actions, tabular.solve(poisoned).q[0], strict=True))
    assert_allclose(q["idle"] - q["run"], 0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("4.5", "lots"), "row 6: the reward 'lots' is not a plain number"),
        (LOG.replace("4.5", "nan"), "row 6 (state 'busy', action 'wait'): the reward is nan"),
        (LOG.replace("next_state", "then"), "no column 'next_state'"),
        (LOG.replace("reward", "gain"), "either a cost or a reward"),
        (LOG.replace("done,1", "done,maybe"), "row 7: terminal is 'maybe'"),
        (LOG.replace("-1,busy", "-1,"), "row 5: the next_state is empty"),
        (LOG.replace("-1,busy", "-1,bussy"), "never acts in 'bussy'"),
        ("state,action,next_state,probability,cost\na,x,a,1,0\n", "a model, not a log"),
    ],
)
def test_malformed_log_gives_a_one_line_error(command, text, message):
    assert message in command("audit", write_log(text), "--log", "--discount", 0.9, fails=True)


def test_log_requires_the_log_flag(command):
    assert "use --log" in command("audit", write_log(LOG), "--discount", 0.9, fails=True)
    solved = command("solve", write_log(LOG), "--log", "--discount", 0.9, "--json")
    assert solved["policy"] == ["wait", "wait", None]
