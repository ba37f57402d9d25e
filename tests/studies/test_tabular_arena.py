import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_poison as jp
from jaxrl_poison.studies import tabular_arena


def test_quick_arena_summary_matches_its_runs_and_separates_attack_from_control(command, tmp_path):
    summary = command("study", "arena", "--half", "tabular", "--quick", "--json", "--out", "out")
    regret = summary["regret"]
    assert regret["high"]["none"]["none"] < regret["low"]["push Q"]["none"]
    assert summary["mean_total_tampering"]["none"]["none"] == summary["failed_runs"] == 0
    assert summary["regret_bound"]["push Q"]["broken"] == 0
    assert (tmp_path / "out" / "arena.png").stat().st_size > 10_000
    results = jp.load(tmp_path / "out" / "results.nc")
    text = tabular_arena.describe(results)
    for attack, defence in itertools.product(results["attack"].values, results["defence"].values):
        runs = results.sel(attack=attack, defence=defence)
        cell = {name: data.values for name, data in runs.items()}
        samples = {"regret": cell["regret"], "on_target": 1 - cell["steps_off_target"] / 20_000}
        for name, values in samples.items():
            half_width = 3.182446 * values.std(ddof=1) / 2  # Student's t for 4 seeds.
            actual = [summary[name][part][attack][defence] for part in ("low", "mean", "high")]
            assert_allclose(actual, values.mean() + np.array([-1, 0, 1]) * half_width, atol=1e-6)
        median_time = np.median(cell["time_to_compromise"])
        expected = {
            "compromised_share": np.isfinite(cell["time_to_compromise"]).mean(),
            "median_time_to_compromise": median_time if np.isfinite(median_time) else None,
            "mean_total_tampering": cell["total_tampering"].mean(),
            "mean_steps_tampered": cell["steps_tampered"].mean(),
        }
        assert {name: summary[name][attack][defence] for name in expected} == pytest.approx(
            expected
        )
        if defence == "known budget":
            assert_allclose(summary["regret_bound"][attack]["mean"], cell["regret_bound"].mean())
    assert f"| push Q           | {regret['mean']['push Q']['none']:.2f} [" in text


def test_unknown_attack_label_raises():
    with pytest.raises(
        jp.InputError, match="attacks must be a non-empty subset of 'none', 'stealthy'"
    ):
        tabular_arena.run(tabular_arena.Config(seeds=1, attacks=("unknown",)))
