"""Summaries over seeds match SciPy, cover the truth, and keep labels as text in every format."""

import csv
import io

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl_poison as jp

RUNS = xr.Dataset(
    {
        "return": (
            ("defence", "budget", "seed"),
            [[[1, 2, 3], [500] * 3], [[10, 30, 50], [1, 2, 3]]],
        )
    },
    {"defence": ["=1+1", r"[a_b] & <i>50%|\x"], "budget": [0.0, 0.25]},
).assign(status=(("defence", "budget", "seed"), np.arange(12).reshape(2, 2, 3) == 11))


def summarise_samples(samples, statistic):
    runs = xr.Dataset({"y": (("cell", "seed"), np.atleast_2d(samples))})
    return jp.summarise(runs, "y", statistic).to_dataarray().values.squeeze()


def test_estimates_and_intervals_match_scipy():
    samples = np.random.default_rng(0).exponential(size=12)
    t_interval = stats.ttest_1samp(samples, 0).confidence_interval()
    assert_allclose(summarise_samples(samples, "mean"), [samples.mean(), *t_interval])
    median_interval = stats.quantile_test(samples).confidence_interval()
    assert_allclose(summarise_samples(samples, "median"), [np.median(samples), *median_interval])
    # Yuen's test against a constant sample has the one-sample interval of the trimmed mean.
    with pytest.warns(RuntimeWarning, match="Precision loss"):
        yuen = stats.ttest_ind(samples, np.ones(12), equal_var=False, trim=0.25)
    expected = [stats.trim_mean(samples, 0.25), *np.add(yuen.confidence_interval(), 1)]
    assert_allclose(summarise_samples(samples, "iqm"), expected)


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
@pytest.mark.parametrize("seed_count", [3, 5, 8, 20])
def test_intervals_cover_the_centre_of_a_normal_distribution(statistic, seed_count):
    samples = np.random.default_rng(1).normal(size=(4000, seed_count))
    _, low, high = summarise_samples(samples, statistic)
    assert np.mean((low <= 0) & (high >= 0)) > 0.93


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
def test_a_failed_run_is_not_dropped(statistic):
    is_missing = jp.summarise(RUNS, "return", statistic)["estimate"].isnull()
    assert is_missing.values.tolist() == [[False, False], [False, True]]


def test_latex_table():
    assert jp.tabulate(jp.summarise(RUNS, "return"), "latex").splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"defence & budget = 0 & budget = 0.25 \\",
        r"\midrule",
        r"=1+1 & $2.0\ [-0.5, 4.5]$ & $500\ [500, 500]$ \\",
        r"{[}a\_b] \& \textless{}i\textgreater{}50\%\textbar{}\textbackslash{}x"
        r" & $30\ [-20, 80]$ & n/a \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_markdown_table_with_chosen_columns():
    table = jp.tabulate(jp.summarise(RUNS, "return"), "markdown", columns="defence", decimals=0)
    header, _, first_row, _ = table.splitlines()
    assert r"defence = \[a\_b\] \& \<i\>50%\|\\x |" in header
    assert [cell.strip() for cell in first_row.split("|")[1:-1]] == [
        "0",
        "2 [0, 4]",
        "30 [-20, 80]",
    ]


def test_csv_has_all_digits_and_no_formula():
    summary = jp.summarise(RUNS, "return")
    first_row = next(csv.DictReader(io.StringIO(jp.tabulate(summary, "csv"))))
    assert first_row["defence"] == "'=1+1"
    assert float(first_row["low"]) == summary["low"][0, 0] < 0


def test_table_of_a_single_sample_has_no_interval():
    summary = jp.summarise(RUNS.isel(defence=0, budget=0, seed=[1]), "return")
    assert jp.tabulate(summary) == "return\n     2\n"


def test_unknown_names_are_refused_with_the_valid_ones():
    with pytest.raises(jp.InputError, match="output must be one of 'return', 'status'"):
        jp.summarise(RUNS, "reward")
    with pytest.raises(jp.InputError, match="columns must be one of 'defence', 'budget'"):
        jp.tabulate(jp.summarise(RUNS, "return"), columns="seed")
