"""Parsing of transitions and trajectories, against values derived from the Bellman equation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.model_inputs import COUNTS, TRAJECTORY, get_values, read_text_log

import jaxrl_poison as jp
from jaxrl_poison import tabular

SHORT = "s,a,r,sp\n1,1,0,2\n1,2,1,1\n2,1,3,1\n"
SHORT_VALUES = {"1": 2.7 / 0.19, "2": 3 / 0.19}
FLAGS = "state,action,reward,next_state,{}\nnew,run,1,worn,0,0\nworn,run,5,new,1,0\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SHORT, SHORT_VALUES),
        (SHORT.replace("sp", "s'"), SHORT_VALUES),
        (SHORT.replace("s,a,r,sp", "observations,actions,rewards,next_observations"), SHORT_VALUES),
        (SHORT.replace("0,2", "0,2.000000000000000000e+00"), SHORT_VALUES),
        ("state,action,r,cost,next_state\na,x,7,\N{MINUS SIGN}1,a\n", {"a": -10}),
        ("s,a,r,sp\ncaf\xe9,x,1,cafe\u0301\ncafe\u0301,x,3,caf\xe9\n", {"caf\xe9": 20}),
        ("s,a,r,sp\n007,x,1,7\n7,x,0,7\n", {"007": 1, "7": 0}),
        ("s,a,r,sp,done\n0,0,1,1.0,False\n1,0,5,,True\n1,1,1,1.0,False\n", {"0": 10, "1": 10}),
        (
            "# s,a,r,sp,terminal\n0.000,0.000,1,1.000,0.000\n1.000,0.000,5,0.000,1.000\n",
            {"0": 5.5, "1": 5},
        ),
        (FLAGS.format("done,truncated") + "worn,nurse,1,worn,1,1\n", {"new": 10, "worn": 10}),
        (FLAGS.format("terminals,timeouts") + "worn,nurse,1,worn,0,1\n", {"new": 10, "worn": 10}),
        (FLAGS.format("terminated,truncated") + "worn,nurse,1,worn,1,1\n", {"new": 5.5, "worn": 5}),
        (FLAGS.format("done,truncated") + "worn,nurse,9,,1,1\n", {"new": 5.5, "worn": 5}),
        (COUNTS, {"up": 0.745 / 0.1009, "down": -5 + 0.9 * 0.745 / 0.1009}),
        ("step,timestep,s,a,r,sp\n5,5,a,x,1,a\n", {"a": 10}),
        (TRAJECTORY, {"a": 3.7, "b": 3}),
        ("s,a,r,done\na,x,1,0\nb,x,2,1\na,x,1,0\nb,x,4,1\n", {"a": 3.7, "b": 3}),
        ("t,s,a,r,done\n0,a,x,1,0\n1,b,x,2,1\n0,a,x,1,0\n0,b,x,4,1\n", {"a": 3.7, "b": 3}),
        ("ep,s,a,r,done\n1,a,x,1,0\n1,b,x,2,0\n1,c,,,1\n", {"a": 2.8, "b": 2, "c": 0}),
        ("time,s,a,r,done\n2026-01-10,b,x,3,1\n2026-01-09,a,x,1,0\n", {"a": 3.7, "b": 3}),
        ('s,a,r,sp\n"1",a,x,1,a\n"2",a,x,3,a\n', {"a": 20}),
    ],
)
def test_log_formats_give_the_expected_values(text, expected):
    assert get_values(read_text_log(text)) == pytest.approx(expected)


def test_shuffled_trajectories_equal_explicit_transitions():
    rng = np.random.default_rng(0)
    episode_count, length = 40, 6
    states = rng.integers(4, size=(episode_count, length + 1))
    episode, step = np.indices((episode_count, length)).reshape(2, -1)
    frame = pd.DataFrame(
        {
            "episode": episode,
            "step": step,
            "state": states[episode, step],
            "action": rng.integers(2, size=len(step)),
            "reward": rng.normal(size=len(step)),
            "terminal": (step == length - 1) & (episode % 2 == 0),
        }
    )
    # The last row of an odd episode has no successor, and does not terminate.
    explicit = frame.assign(next_state=states[episode, step + 1])
    explicit = explicit[(step < length - 1) | frame["terminal"]]
    expected = tabular.read_log(explicit, discount=0.9)
    interleaved = frame.sort_values(["step", "episode"]).drop(columns="step")
    for source in (
        frame.sample(frac=1, random_state=0),
        interleaved,
        frame.drop(columns="episode"),
    ):
        log = tabular.read_log(source, discount=0.9)
        assert get_values(log) == pytest.approx(get_values(expected))
        assert (log.counts == expected.counts).all()
        assert log.unused_rows == log.rows_without_successor == episode_count // 2
        assert (source["reward"].to_numpy()[log.rows] == log.payoff).all()


def test_columns_flag_overrides_headings(command):
    Path("log.csv").write_text('"Level, m",valve,gain,after,n\n' + COUNTS.partition("\n")[2])
    columns = "state=Level, m,action=valve,next_state=gain,reward=after,count="
    arguments = ("solve", "log.csv", "--log", "--discount", 0.9, "--json", "--columns")
    assert_allclose(command(*arguments, columns + "n")["values"][0], 7.383548)
    assert_allclose(command(*arguments, columns)["values"][0], 0)


def test_similar_labels_need_confirmation():
    text = COUNTS + "up,RUN,up,1,2\n"
    with pytest.raises(jp.InputError, match=r"row 6 .* 'RUN' \(count 2\) nearly duplicates 'run'"):
        read_text_log(text)
    assert read_text_log(text, keep_similar_labels=True).similar_labels == ("run", "RUN")
    assert read_text_log(COUNTS + "up,RUN,up,1,90\n").similar_labels == ("run", "RUN")
    assert read_text_log("s,a,r,sp\n1 12,x,0,11 2\n11 2,x,0,1 12\n").similar_labels == ()


def test_gap_in_steps_is_dropped_only_on_request():
    text = TRAJECTORY + "3,0,a,x,50,0\n3,2,b,x,3,1\n"
    with pytest.raises(jp.InputError, match="row 7: 'step' jumps from 0 to 2"):
        read_text_log(text)
    assert get_values(read_text_log(text, drop_unseen=True))["a"] == pytest.approx(3.7)
    timed = read_text_log(text, columns={"time": "step"})
    assert get_values(timed)["a"] == pytest.approx(52 / 3 + 2.7)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (COUNTS.replace("99", "0.5"), {}, "row 2: the count is 0.5"),
        (COUNTS + "up.,run,up,1,1\n", {}, "nearly duplicates 'up'"),
        (COUNTS.replace("count", "n"), {}, "--columns count=n"),
        (COUNTS.replace("next_state", "then"), {}, "rows with a count"),
        (COUNTS.replace("-20", "-inf"), {}, "row 3 .* the reward is -inf"),
        (COUNTS.replace("count", "t"), {"columns": {"step": "t"}}, "has no effect"),
        (TRAJECTORY.replace("2,1,a", "2,0,a"), {}, "'step' is 0 twice in one episode"),
        ("t,s,a,r\n0,a,x,1\n0,b,x,1\n1,a,x,1\n1,b,x,1\n", {}, "twice in one episode"),
        ("ep,s,a,r\n1,a,x,1\n1,a,,5\n", {}, "row 3: the reward 5 has no action"),
        ("ep,s,a,r\n1,a,x,1\n1,b,x,5\n", {}, "never acts in 'b'"),
        ("s,a,r,sp,done,terminated,truncated\na,x,1,a,1,0,0\n", {}, "neither"),
        ('s,a,r,sp,note\na,x,1,a,\na,x,1,a,"5 inch\na,x,9,a,\n', {}, "row 3 opens a quote"),
        (SHORT, {"start": 1}, "start=1 is an index"),
        (SHORT, {"columns": {"state": "s", "next_state": "s"}}, "maps both"),
    ],
)
def test_ambiguous_logs_are_rejected(text, arguments, message):
    with pytest.raises(jp.InputError, match=message):
        read_text_log(text, **arguments)
