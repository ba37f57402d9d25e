import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.reference_ppo import compute_advantages

from jaxrl_poison.deep.agents.advantages import estimate_advantages
from jaxrl_poison.deep.trajectory import Trajectory

LENGTH = 12
estimate = jax.jit(estimate_advantages)


def estimate_for_one_env(rewards, values, terminated, ended, is_valid, discount, gae_lambda):
    columns = (np.array(column)[:, None] for column in (rewards, terminated, ended, is_valid))
    trajectory = Trajectory(None, None, None, *columns)
    return estimate(trajectory, np.array(values)[:, None], discount, gae_lambda)[:, 0]


def test_truncation_bootstraps_from_the_padding_step_and_termination_does_not():
    terminated, ended = np.bool_([0, 0, 0, 1, 0]), np.bool_([0, 1, 0, 1, 0])
    is_valid, values = np.bool_([1, 1, 0, 1, 1]), [1.0, 2, 10, 3, 4, 20]
    rewards = [1.0, 1, 0, 1, 1]
    advantages = estimate_for_one_env(rewards, values, terminated, ended, is_valid, 0.5, 0.5)
    # The TD errors are 1 + 1 - 1, 1 + 5 - 2, none, 1 - 3 and 1 + 10 - 4.
    assert_allclose(advantages, [1 + 4 / 4, 4, 0, -2, 7])


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.9, 1.0]), st.sampled_from([0.0, 0.7, 1.0]))
def test_advantages_equal_weighted_n_step_returns(seed, discount, gae_lambda):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=LENGTH), rng.normal(size=LENGTH + 1)
    terminated, ended, is_valid = np.zeros((3, 2 * LENGTH), bool)
    episodes, start = [], int(rng.integers(2))  # The trajectory may start with a padding step.
    while start < LENGTH:
        stop, terminates = start + rng.integers(1, 5), rng.random() < 0.5
        is_valid[start:stop], ended[stop - 1], terminated[stop - 1] = True, True, terminates
        episode_values = values[start : stop + 1].copy()
        episode_values[-1] *= not (terminates and stop <= LENGTH)
        episodes.append((rewards[start:stop], episode_values))
        start = stop + (not terminates)
    flags = terminated[:LENGTH], ended[:LENGTH], is_valid[:LENGTH]

    advantages = np.array(estimate_for_one_env(rewards, values, *flags, discount, gae_lambda))
    expected = compute_advantages(episodes, discount, gae_lambda)
    assert_allclose(advantages[flags[2]], expected, atol=1e-5)
    assert not advantages[~flags[2]].any()
