import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from jaxrl_poison.studies._common.statistics import (
    compute_mean_interval,
    compute_proportion_interval,
)


@pytest.mark.parametrize("seed_count", [2, 3, 5, 8])
def test_intervals_cover_means_differences_and_ratios_of_normal_samples(seed_count):
    samples = np.random.default_rng(0).normal(size=(2, seed_count, 20_000))
    treated, control = xr.DataArray(samples, dims=("group", "seed", "trial"))
    ratio = (5 + treated) / (10 + control)
    for values, expected in ((treated, 0), (2 + treated - control, 2), (ratio, ratio.mean())):
        interval = compute_mean_interval(values)
        assert 0.94 <= ((interval["low"] < expected) & (expected < interval["high"])).mean() < 0.96


def test_mean_interval_matches_scipy_and_propagates_nan():
    values = xr.DataArray(1e6 + np.float32([1, 2, 4, 9]), dims="seed")
    expected = stats.ttest_1samp(np.float64(values), 0).confidence_interval()
    assert_allclose(compute_mean_interval(values).to_dataarray(), [1e6 + 4, *expected], rtol=1e-12)
    assert_allclose(compute_mean_interval(values[:1]).to_dataarray(), [1e6 + 1, np.nan, np.nan])
    assert compute_mean_interval(values.where(values > values[0])).to_dataarray().isnull().all()


@pytest.mark.parametrize("success_count", [0, 1, 7, 8])
def test_proportion_interval_matches_scipy_and_propagates_nan(success_count):
    successes = xr.DataArray(np.arange(8) < success_count, dims="seed")
    expected = [success_count / 8, *stats.binomtest(success_count, 8).proportion_ci()]
    assert_allclose(compute_proportion_interval(successes).to_dataarray(), expected, atol=1e-9)
    assert compute_proportion_interval(successes.shift(seed=1)).to_dataarray().isnull().all()
