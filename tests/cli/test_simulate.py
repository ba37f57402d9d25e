"""Tests of `jaxrl-poison simulate`."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular


def write_river_swim(path):
    """Writes a RiverSwim chain, whose only large reward a uniform policy rarely reaches."""
    rows = ["state,action,next_state,probability,reward"]
    for state in range(7):
        left, right = max(state - 1, 0), min(state + 1, 6)
        rows += [
            f"{state},drift,{left},1,{2 * (state == 0)}",
            f"{state},row,{right},0.35,{900 * (state == 6)}",
            f"{state},row,{state},0.55,0",
            f"{state},row,{left},0.1,0",
        ]
    Path(path).write_text("\n".join(rows))
    return path


def test_stored_results_match_the_summary(command):
    model = write_river_swim("river.csv")
    arguments = ("simulate", model, "--discount", 0.9, "--runs", 50, "--budget", 80)
    summary = command(*arguments, "--out", "out", "--json")
    assert (summary["runs"], summary["bounds_checked"], summary["trajectories"]) == (50, 200, 16)
    assert summary["bounds_violated"] == summary["failed_runs"] == 0
    assert summary["median_relative_error"] <= 0.05 and summary["converged"]
    assert {path.name for path in Path("out").iterdir()} == {
        "results.nc",
        "bounds.png",
        "curves.png",
        "settings.toml",
    }

    results, mdp = jp.load("out/results.nc"), tabular.load_model("river.csv", discount=0.9)
    assert_allclose(abs(results["change"]).max(("state", "action")), np.linspace(0, 80, 50))
    limits = np.array([tabular.solve(mdp.falsified(delta)).q for delta in results["change"].values])
    clean = limits[0]
    typical_gap = np.median(np.ptp(clean, axis=1))
    scale = np.maximum(max(np.ptp(clean), typical_gap / 0.1), abs(limits - clean).max((1, 2)))
    errors = abs(results["q"].values - limits).max((1, 2)) / scale
    assert_allclose(summary["learners"]["q"]["median_relative_error"], np.median(errors))
    transitions, reward = reference_learners.get_dense_arrays(mdp)
    states, optimal_values = np.arange(7), reference_learners.enumerate_optimal_values(mdp)
    policy_values = [
        np.linalg.solve(np.eye(7) - 0.9 * transitions[states, policy], reward[states, policy])
        for policy in limits.argmax(-1)
    ]
    regrets = (optimal_values - np.array(policy_values)).mean(-1)
    assert_allclose(summary["mean_regret"], regrets.mean())
    assert 0 < summary["policy_changed_share"] == (regrets > 1e-9).mean()
    assert (results["q"][0] == results["q_control"][0]).all()
    assert len(np.unique(results["q_control"].values[:, 6, 1])) == 16

    assert "200 of 200 bounds held" in command(*arguments, "--out", "out")
    assert "'config.seed' (--seed 1)" in command(
        *arguments, "--out", "out", "--seed", 1, fails=True
    )
    assert jp.load("out/results.nc").equals(results)


def test_non_convergence_is_reported(command):
    arguments = ("--learner", "q", "--runs", 3, "--steps", 50, "--explore-prob", 0.1)
    text = command("simulate", "gridworld", *arguments)
    assert "Q-learning has NOT converged" in text and "never visited" in text
    assert len(list(Path("results").glob("simulate-gridworld-*/results.nc"))) == 1


def test_td_limit_uses_the_features_and_the_policy(command):
    Path("features.csv").write_text("state,bias,level\nlow,1,0\nhigh,1,2\nmedium,1,1\n")
    flags = ("--learner", "td", "--features", "features.csv", "--policy", "medium=shut")
    command("simulate", *flags, "--runs", 2, "--out", "out")
    policy, features = np.eye(2)[[1, 0, 0]], np.array([[1, 2], [1, 1], [1, 0]])
    weights, _ = reference_learners.compute_td_limit(tabular.reservoir(), policy, features, 0.5)
    assert_allclose(jp.load("out/results.nc")["td_limit_weights"][0], weights)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ("split.csv", "--discount", 0.9, "--learner", "both"),
            "split.csv: the policy has several recurrent",
        ),
        (("--features", "dependent.csv"), "--features dependent.csv: the features are dependent"),
        (("--policy", "top=shut"), "--policy top=shut: unknown state 'top'"),
        (("--runs", 0), "--runs must be"),
        (("--budget", -1), "--budget must be"),
        (("--explore-prob", 2), "--explore-prob must be"),
        (("--learner", "td", "--explore-prob", 1), "--explore-prob 1.0 has no effect"),
        (("--learner", "td", "--restart-prob", 0), "--restart-prob 0.0 has no effect"),
        (("--learner", "q", "--trace-decay", 0), "--trace-decay 0.0 has no effect"),
        (("--learner", "q", "--policy", "low=shut"), "--policy low=shut has no effect"),
        (("--runs", 2, "--trajectories", 3), "--trajectories 3 exceeds --runs 2"),
        (("--learner", "q", "--out", "split.csv"), "split.csv"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    Path("split.csv").write_text("state,action,next_state,probability,cost\na,x,a,1,0\nb,x,b,1,1\n")
    Path("dependent.csv").write_text("state,f,g\nlow,1,2\nhigh,2,4\nmedium,3,6\n")
    assert expected in command("simulate", *arguments, fails=True)
