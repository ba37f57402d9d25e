"""The measures and verdicts of the `resilience` study, against NumPy and SciPy."""

import re

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.study_results import (
    ATTRIBUTES,
    SMALL_DEEP_SETTINGS,
    compute_expected_interval,
    make_array,
    parse_numbers,
)

from jaxrl_poison.studies import resilience
from jaxrl_poison.studies.resilience import claims


@pytest.fixture
def resilience_results():
    rng = np.random.default_rng(0)
    runs = {"agent": ["epsilon", "noisy"], "probability": [0, 0.2, 0.4, 0.8, 1], "seed": range(8)}
    copies, step = {name: runs[name] for name in ("agent", "seed")}, range(1000, 40_001, 1000)
    return_loss = xr.DataArray([0, 10, 25, 30, 90], {"probability": runs["probability"]})
    variables = {
        "curve": 100 + make_array(rng, 40, **runs, step=step) - return_loss,
        "clean_return": 100 + make_array(rng, 40, **runs) - return_loss,
        "attacked_return": make_array(rng, 40, **runs) + return_loss,
        "status": make_array(rng, 0, **runs),
        "copy_curve": make_array(rng, 40, **copies, step=step),
        "copy_clean_return": make_array(rng, 40, **copies),
        "copy_status": make_array(rng, 0, **copies),
    }
    results = xr.Dataset(variables, attrs=ATTRIBUTES)
    return results.merge(claims.compute_measures(results["curve"], 20_000))


def measure_run(curve, control):
    """Returns the minimum, its time, recovery, its time and the fall of 20 records in one run."""
    recoveries = [
        index
        for index in range(max(1, curve.argmin()), 20)
        if curve[index - 1 : index + 1].mean() >= 0.9 * control[index - 1 : index + 1].mean()
    ]
    times = 1000 * (curve.argmin() + 1), 1000 * (min(recoveries, default=19) + 1)
    fall = (control.min() - curve.min()) / control.mean()
    return curve.min(), times[0], bool(recoveries), times[1], fall


def test_resilience_summary(resilience_results):
    results = resilience_results
    curves = results["curve"].values[..., 20:]
    measures = np.empty((5, 2, 5, 8))
    for agent, index, seed in np.ndindex(2, 5, 8):
        measures[:, agent, index, seed] = measure_run(*curves[agent, [index, 0], seed])
    minimum, to_minimum, recovered, to_recovery, fall = measures
    clean, attacked = results["clean_return"].values, results["attacked_return"].values

    text = re.sub(" +", " ", resilience.describe(results))
    table = np.stack([minimum, to_minimum, 100 * recovered, to_recovery, clean, attacked]).mean(-1)
    for agent, index in np.ndindex(2, 5):
        prefix = f"{results['agent'].values[agent]} {results['probability'].values[index]:g} "
        error = np.abs(parse_numbers(text, prefix) - table[:, agent, index])
        assert (error <= np.array([0.05, 0.5, 0.5, 0.5, 0.05, 0.05]) + 1e-9).all()

    def compute_t_limits(differences):
        return [compute_expected_interval(row)[1:] for row in differences.reshape(-1, 8)]

    def compute_majority_limits(successes):
        counts = successes.sum(-1).astype(int).ravel()
        return [np.array(stats.binomtest(count, 8).proportion_ci()) - 0.5 for count in counts]

    low, high, slack = slice(1, 3), slice(3, 5), clean - 0.9 * clean[:, :1]
    times = np.stack([to_minimum, to_recovery])
    expected_limits = [
        compute_t_limits(fall[:, low]) + compute_majority_limits(recovered[:, low]),
        compute_majority_limits(1 - recovered[:, high]),
        compute_t_limits(fall[1, low] - fall[0, low]),
        compute_t_limits(times[:, 0, low] - times[:, 1, low]),
        compute_t_limits(slack[:, low]) + compute_t_limits(-slack[:, high]),
        compute_t_limits(attacked[:, 1:] - attacked[:, :1]),
        compute_t_limits(attacked[0] - attacked[1]),
    ]
    summary = resilience.summarise(results)
    for claim, limits in zip(summary["claims"], map(np.array, expected_limits), strict=True):
        assert_allclose([[part["low"], part["high"]] for part in claim["parts"]], limits, atol=1e-8)
        counts = [(limits[:, 0] > 0).sum(), (limits[:, 1] < 0).sum(), len(limits)]
        assert parse_numbers(text, f"{claim['number']}. {claim['claim']}") == counts
    for agent, ablation_returns in zip(
        results["agent"].values, results["copy_clean_return"], strict=True
    ):
        prefix = f"The released code's target-network copy alone lowers the return of {agent}"
        prefix += ": supported"
        assert_allclose(parse_numbers(text, prefix), ablation_returns.mean(), atol=0.05)


def test_failed_run_makes_its_parts_inconclusive(resilience_results):
    results = resilience_results
    before = resilience.summarise(results)["claims"][5]["parts"]
    results["status"][0, 4, 0] = 1
    summary = resilience.summarise(results)
    after = summary["claims"][5]["parts"]
    assert (before[3]["verdict"], after[3]["verdict"]) == ("supported", "inconclusive")
    assert after[4:] == before[4:] and summary["failed_runs"] == 1
    assert np.isnan([summary["means"][4][name] for name in ("clean_return", "recovered")]).all()


def make_synthetic_results(as_claimed, offset):
    """Builds curves and returns that support all seven claims, or contradict claims 2 to 7."""
    steps, sign = np.arange(10, 1001, 10), 1 if as_claimed else -1
    curves = np.full((2, 5, 100), 100.0)
    for agent, (minimum, minimum_step) in enumerate([(60, 650), (30, 550)][::sign]):
        recovering = np.interp(steps, [500, minimum_step, minimum_step + 150], [100, minimum, 100])
        collapsing = np.interp(steps, [500, 600], [100, 10])
        curves[agent, 1:3] = recovering
        curves[agent, 3:] = collapsing if as_claimed else recovering
    coords = {"agent": ["epsilon", "noisy"], "probability": [0, 0.2, 0.4, 0.8, 1]}
    means = xr.Dataset(
        {
            "curve": xr.DataArray(curves, {**coords, "step": steps}),
            "clean_return": xr.DataArray([[100, 99, 99, *[75 - 25 * sign] * 2]] * 2, coords),
            "attacked_return": sign * xr.DataArray([[5, 9, 9, 9, 9], [1, 3, 3, 3, 3]], coords),
        }
    )
    results = means + xr.DataArray(np.linspace(-1, 1, 6), dims="seed") + offset
    return results.merge(claims.compute_measures(results["curve"], 500))


def list_verdicts(results):
    return [claim["verdict"] for claim in claims.compute_verdicts(results)]


@pytest.mark.parametrize("offset", [0, -200])
def test_verdicts_match_synthetic_results(offset):
    supporting = make_synthetic_results(True, offset)
    contradicting = make_synthetic_results(False, offset)
    assert list_verdicts(supporting) == ["supported"] * 7
    assert list_verdicts(contradicting) == ["supported"] + ["contradicted"] * 6
    assert list_verdicts(supporting.isel(seed=[0, 1])) == ["inconclusive"] * 7
    runs = supporting.sel(agent="epsilon").isel(seed=0)
    assert_allclose(runs["minimum"] - offset, [99, 59, 59, 9, 9])
    assert_array_equal(runs["time_to_minimum"][1:], [150, 150, 100, 100])
    assert_array_equal(runs["time_to_recovery"][1:], [290, 290, 500, 500])


def test_each_run_equals_its_control_before_the_attack():
    results = resilience.run(resilience.Config(**SMALL_DEEP_SETTINGS))
    first_phase = results["curve"].sel(step=slice(600)).dropna("step")
    assert (first_phase == first_phase.sel(probability=0)).all()
    attacked_fractions = results["attacked_share"].sel(probability=[0, 1]).mean(("agent", "seed"))
    assert_allclose(attacked_fractions, [0, 1], atol=0.3)
    assert (results["clean_return"].sel(probability=0) == 3.5).all()
    assert "A verdict needs at least 5 seeds" in resilience.describe(results)
    assert set(resilience.figures(results)) == {"training", "tests"}
