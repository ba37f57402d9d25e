import numpy as np
import pandas as pd
import pytest
from support.model_inputs import COUNTS, TRAJECTORY, read_text_log

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError

FRAME = pd.DataFrame(
    [
        (7, 0, "a", "b", 0, 0),
        (7, 1, "b", "c", 0, 0),
        (7, 2, "c", "c", 1, 0),
        (3, 0, "b", "c", 0, 0),
        (3, 1, "c", "a", 0, 1),
        (5, 0, "a", "a", 0, 0),
        (5, 1, "a", "c", 1, 0),
    ],
    columns=["episode", "step", "state", "next_state", "terminal", "truncated"],
).assign(action="x", reward=1)
SHUFFLED = FRAME.iloc[[4, 1, 6, 0, 2, 5, 3]]
EPISODE_START, UNIFORM_START = [2 / 3, 1 / 3, 0], [1 / 3] * 3


@pytest.mark.parametrize(
    ("frame", "expected_start", "has_episodes", "unused_columns"),
    [
        (FRAME, EPISODE_START, True, ()),
        (SHUFFLED, EPISODE_START, True, ()),
        (FRAME.drop(index=1), EPISODE_START, True, ()),
        (FRAME.drop(columns="step"), EPISODE_START, True, ()),
        (FRAME.drop(columns=["episode", "step"]), EPISODE_START, True, ()),
        (FRAME.drop(columns=["episode", "truncated"]), EPISODE_START, True, ()),
        (FRAME.drop(columns="next_state"), EPISODE_START, True, ()),
        (FRAME.drop(columns=["next_state", "episode", "step"]), EPISODE_START, True, ()),
        (FRAME.assign(episode=None, step="x"), EPISODE_START, True, ("episode", "step")),
        (SHUFFLED.drop(columns="step"), UNIFORM_START, True, ()),
        (SHUFFLED.drop(columns="episode"), UNIFORM_START, False, ("step",)),
        (FRAME.drop(columns=["episode", "step"]).assign(count=2), UNIFORM_START, False, ()),
    ],
)
def test_start_comes_from_the_episodes(frame, expected_start, has_episodes, unused_columns):
    log = tabular.read_log(frame, discount=0.9)
    start = [log.mdp.start[log.mdp.get_state_index(state)] for state in "abc"]
    np.testing.assert_allclose(start, expected_start)
    assert log.start_episodes == 3 * (expected_start == EPISODE_START)
    assert log.unused_columns == unused_columns
    assert (log.steps.episode is not None) == has_episodes
    if has_episodes:
        expected = FRAME["episode"][frame.index[log.rows]].to_numpy()
        assert (
            len({*zip(expected, log.steps.episode, strict=True)}) == 3 == len({*log.steps.episode})
        )


def test_start_is_uniform_for_one_episode_and_can_be_overridden():
    assert tabular.read_log(FRAME[:3], discount=0.9).mdp.start.tolist() == UNIFORM_START
    log = read_text_log(TRAJECTORY, start="b")
    assert (log.mdp.start.tolist(), log.start_episodes) == ([0, 1], 0)


def test_malformed_episode_column_raises_if_it_is_named():
    with pytest.raises(InputError, match="row 0: the episode is empty"):
        tabular.read_log(FRAME.assign(id=None), discount=0.9, columns={"episode": "id"})


def test_steps_reproduce_the_model():
    log = read_text_log(COUNTS + "up,run,up,3,1\n")
    estimate = log.steps.estimate_model(log.mdp)
    np.testing.assert_array_equal(estimate.probability, log.mdp.probability)
    np.testing.assert_array_equal(estimate.payoff, log.mdp.payoff)
    with pytest.raises(InputError, match="steps must belong to mdp"):
        log.steps.estimate_model(tabular.reservoir())


def test_min_count_drops_and_lists_rare_pairs():
    log = read_text_log(COUNTS + "up,gamble,up,9,2\n", min_count=10)
    assert log.rare_pairs == {("up", "gamble"): 2} and ("up", "gamble") not in log.unseen_pairs
    assert (
        tabular.solve(log.mdp).start_value == tabular.solve(read_text_log(COUNTS).mdp).start_value
    )
    assert log.get_summary()["rare_pairs"] == [("up", "gamble", 2)]
    assert any("'up=gamble'. No result covers" in note for note in log.format_notes())


def test_min_count_hides_a_risky_state_only_on_request():
    with pytest.raises(
        InputError, match=r"--min-count 11 leaves no action in 'down'.*--drop-unseen"
    ):
        read_text_log(COUNTS, min_count=11)
    log = read_text_log(COUNTS, min_count=11, drop_unseen=True)
    assert (log.unseen_states, log.unused_rows, log.counts.sum()) == (("down",), 2, 149)
    # Dropping the step into `down` leaves `up=run` with 99 steps.
    with pytest.raises(InputError, match=r"no row is left.*lower --min-count 100"):
        read_text_log(COUNTS, min_count=100, drop_unseen=True)


def test_min_count_removes_a_cycle_at_discount_one():
    frame = pd.concat([FRAME, FRAME, FRAME[5:6].assign(action="wait")]).drop(columns="step")
    with pytest.raises(InputError, match=r"'a' \('wait'\) -> 'a'.* --min-count$"):
        tabular.read_log(frame, discount=1)
    assert tabular.read_log(frame, discount=1, min_count=2).rare_pairs == {("a", "wait"): 1}
