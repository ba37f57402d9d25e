"""The smoothing bound gives its known values, and holds against the optimal attacker."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl_poison as jp
from jaxrl_poison.deep.certificates.smoothing import bound_smoothed_return


def test_known_bounds_for_ten_thousand_perfect_episodes():
    bounds = bound_smoothed_return(np.full(10_000, 200), 0.5, [0, 0.5, 1, 1.5], 0, 200)
    assert_allclose(bounds, [199.83, 196.81, 174.80, 111.57], atol=0.005)


@pytest.mark.parametrize("maximum_return", [None, 3])
def test_bound_covers_and_approaches_the_exact_worst_case(maximum_return):
    # The return is 3 if one noisy observation is below 1, else -2. A shift is the optimal attack.
    rng, worst_case = np.random.default_rng(0), -2 + 5 * stats.norm.cdf(1 - 0.7)
    bounds = [
        bound_smoothed_return(
            np.where(rng.normal(size=4000) < 1, 3, -2), 1, 0.7, -2, maximum_return
        )
        for _ in range(300)
    ]
    assert np.mean(np.greater(bounds, worst_case)) <= 0.05
    assert np.mean(bounds) > worst_case - 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, np.nan], 1, 1, 0), "finite"),
        (([1, 2], 0, 1, 0), "sigma"),
        (([1, 2], 1, -1, 0), "budget"),
        (([1, 2], 1, 1, 1.5), "minimum_return"),
        (([1, 2], 1, 1, 0, 0), "maximum_return"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(jp.InputError, match=message):
        bound_smoothed_return(*arguments)
