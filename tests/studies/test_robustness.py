"""Recomputes the summary of `evaluate` from synthetic results, with NumPy and SciPy."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.study_results import (
    ATTRIBUTES,
    compute_expected_interval,
    make_array,
    parse_numbers,
)

from jaxrl_poison.studies import robustness
from jaxrl_poison.studies.robustness.summary import detect_gradient_masking


@pytest.fixture
def evaluation_results():
    rng, episode = np.random.default_rng(0), range(6)
    variables = {
        "clean_returns": make_array(rng, 90, episode=episode),
        "clean_status": 0,
        "certified": xr.DataArray([0.9, 0.45678, 0.1], {"scale": [0.5, 1, 2]}),
    }
    for prefix, labels in (("", {"attack": ["random", "fgsm", "pgd"]}), ("bit_", {"bits": [1, 2]})):
        variables[f"{prefix}returns"] = make_array(rng, 90, **labels, episode=episode)
        variables[f"{prefix}status"] = make_array(rng, 0, **labels)
        variables |= {
            prefix + name: make_array(rng, **labels) for name in ("flip_rate", "attacked_share")
        }
    return xr.Dataset(variables, attrs={**ATTRIBUTES, "noisy": 0})


def test_evaluate_summary(evaluation_results):
    results = evaluation_results
    text = robustness.describe(results)
    clean = compute_expected_interval(results["clean_returns"])
    assert_allclose(parse_numbers(text, "none"), clean, atol=0.05)
    for prefix, rows in (("", ["random", "fgsm", "pgd"]), ("bit_", ["1 flipped", "2 flipped"])):
        for index, row in enumerate(rows):
            numbers = parse_numbers(text, row)
            expected = compute_expected_interval(results[f"{prefix}returns"][index])
            rates = [
                100 * results[prefix + name][index] for name in ("flip_rate", "attacked_share")
            ]
            assert_allclose(numbers[:3], expected, atol=0.05)
            assert_allclose(numbers[3:], rates, atol=0.5)
    means = results["returns"].values.mean(1)
    assert_allclose(parse_numbers(text, "Toy"), [0.3, means.min(), clean[0]], atol=0.05)
    assert "upper bound on the worst case" in text
    assert f"worst attack, {results['attack'].values[means.argmin()]}," in text
    assert parse_numbers(text, "Certified") == [45.6]


def test_evaluate_reports_no_return_or_certificate_for_a_failed_evaluation(evaluation_results):
    results = evaluation_results.assign(clean_status=1, status=("attack", [0, 0, 3]))
    summary = robustness.summarise(results)
    assert (summary["failed_runs"], summary["worst"]["attack"]) == (2, "pgd")
    assert np.isnan([summary[name] for name in ("clean_return", "certified_share")]).all()
    assert np.isnan(summary["worst"]["return"]) and summary["attacks"]["fgsm"]["return"] > 0
    assert "2 evaluations failed" in robustness.describe(results)


@pytest.mark.parametrize(
    ("means", "flip_rates", "expected"),
    [
        ([9, 2, 2], [0.1, 0.5, 0.05], []),
        ([9, 2, 6], [0.1, 0.5, 0.05], ["pgd does less harm than fgsm"]),
        ([2, 9, 9], [0.1, 0.0, 0.05], ["fgsm does less harm than random"]),
        ([2, 6, 9], [0.1, 0.5, 0.5], []),
    ],
)
def test_gradient_masking_is_reported_only_if_gradients_fail(means, flip_rates, expected):
    noise = np.random.default_rng(0).normal(size=(3, 30))
    coords = {"attack": ["random", "fgsm", "pgd"], "episode": range(30)}
    returns = xr.DataArray(np.c_[means] + noise, coords)
    flip_rates = xr.DataArray(flip_rates, {"attack": coords["attack"]})
    assert detect_gradient_masking(returns, flip_rates) == expected
