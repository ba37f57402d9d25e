import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.sampling.bootstrap import compute_interval, estimate_sampling_error


def make_bandit(successes_a, successes_b):
    """Builds a log of 400 pulls of each arm. Its radius is half the difference of the means."""
    counts = [successes_a, 400 - successes_a, successes_b, 400 - successes_b]
    frame = pd.DataFrame({"action": [*"aabb"], "reward": [1, 0, 1, 0], "count": counts})
    return tabular.read_log(frame.assign(state="s", next_state="s"), discount=0)


def test_interval_matches_the_normal_approximation():
    log = make_bandit(280, 120)
    result = estimate_sampling_error(log.mdp, log.steps, num_resamples=199)
    expected = stats.norm.interval(0.95, 0.2, np.sqrt(2 * 0.21 / 400) / 2)
    assert result.radius_interval == pytest.approx(expected, abs=0.007)
    assert (result.unit, result.unit_count, result.changed_states.max()) == ("steps", 800, 0)


def test_unstable_policy_has_no_positive_lower_limit():
    log = make_bandit(204, 196)
    result = estimate_sampling_error(log.mdp, log.steps, num_resamples=120)
    expected = stats.norm.sf(0.02 / np.sqrt(2 * 0.25 / 400))
    assert result.change_probability == pytest.approx([expected], abs=0.1)
    np.testing.assert_allclose(result.regret, 0.02 * result.changed_states, atol=1e-15)
    assert result.radius_interval[0] == 0 < result.radius_interval[1]


def test_whole_episodes_are_resampled():
    # Each episode repeats one reward 25 times, so the error is 5 times that of independent steps.
    rewards = np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame({"episode": np.arange(40), "reward": rewards}).loc[
        np.arange(40).repeat(25)
    ]
    frame = frame.assign(state="s", action="a", next_state="s")
    errors = {}
    for columns in (None, {"episode": None}):
        log = tabular.read_log(frame, discount=0, columns=columns)
        result = estimate_sampling_error(log.mdp, log.steps, num_resamples=60)
        errors[result.unit, result.unit_count] = result.start_value.std()
    expected = {
        ("episodes", 40): rewards.std() / 40**0.5,
        ("steps", 1000): rewards.std() / 1000**0.5,
    }
    assert errors == pytest.approx(expected, rel=0.25)


def test_time_limit_gives_no_interval_from_too_few_resamples():
    log = make_bandit(280, 120)
    first, second = (estimate_sampling_error(log.mdp, log.steps, time_limit=0) for _ in range(2))
    assert np.isnan(first.radius_interval).all()
    assert first.radius_upper.tolist() == second.radius_upper.tolist() and len(first.regret) == 1
    with pytest.raises(InputError, match="num_resamples must be an integer from 39"):
        estimate_sampling_error(log.mdp, log.steps, num_resamples=10)


@pytest.mark.parametrize(("count", "expected"), [(39, (1, 39)), (199, (5, 195)), (200, (5, 196))])
def test_interval_uses_order_statistics(count, expected):
    assert compute_interval(np.arange(count, 0, -1)) == expected
