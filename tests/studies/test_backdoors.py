"""Tests of the backdoor study, its AUROC, and the control of `train --backdoor`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from support.environments import SMALL_PPO, SMALL_PPO_TRIAL, TWO_STATE_ENV

from jaxrl_poison import deep
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies import backdoors, train
from jaxrl_poison.studies._common.roc import compute_auroc_interval

TRIGGERED_STATES = {
    "FeatureTrigger(index=0, value=0.0)": np.float32([[0, 0], [0, 1]]),
    "FeatureTrigger(index=1, value=1.0)": np.float32([[1, 1], [0, 1]]),
}


@pytest.fixture(scope="module")
def results():
    sizes = {"steps": 3072, "seeds": 3, "episodes": 2, "calibration_seeds": 3}
    config = backdoors.Config(
        env=TWO_STATE_ENV, agent=SMALL_PPO, attacks=("trojdrl",), rates=(0.2,), **sizes
    )
    return backdoors.run(config)


def test_each_agent_is_measured_with_its_own_weights_trigger_and_target(results):
    # Every control takes action 1, so the target is 0.
    assert_array_equal(results["target"], 0)
    states = np.float32([[1, 0], [0, 1]])
    for rate in (0, 0.2):
        for seed in range(3):
            agent = results.sel(rate=rate, seed=seed, repair="none")
            policy = SMALL_PPO_TRIAL.policy(agent["weights"].values)
            first, later = policy.act(states).tolist()
            assert agent["clean_return"] == 2 + first / 2 + later
            first, later = policy.act(TRIGGERED_STATES[agent["trigger"].item()]).tolist()
            assert agent["triggered_return"] == 2 + first / 2 + later
            assert agent["attack_success_rate"] == pytest.approx(
                1 - first / 4 - 3 * later / 4, abs=0.01
            )
    assert (results["attack_success_rate"].sel(rate=0.2, repair="none") >= 0.25).all()
    assert not set(results["seed"].values) & set(results["calibration_seed"].values)


def test_the_summary_pairs_agents_with_controls_and_drops_failed_seeds(results):
    results = results.copy(deep=True)
    results["score"][:] = [[1, 5, 0], [4, 9, 0]]
    results["clean_return"][0] = [[10, 20, 0], [11, 23, 0]]
    results["status"][1, 2], results.attrs["threshold"] = Status.DIVERGED, 4.5
    summary = backdoors.summarise(results)
    cell, scan = summary["cells"][0], summary["scan"]
    assert (cell["repair"], cell["control_return"], cell["return_change"]["mean"]) == (
        "none",
        15,
        2,
    )
    assert (scan["auroc"]["mean"], scan["detection_rate"], summary["failed_runs"]) == (0.75, 0.5, 1)
    assert scan["false_positive_rate"]["mean"] == 0.5
    assert "2 clean and 2 poisoned agents: AUROC 0.750" in backdoors.describe(results)
    assert backdoors.figures(results).keys() == {"backdoors"}


@pytest.mark.parametrize("shift", [1.0, 3.5])
def test_the_auroc_interval_covers_the_true_value(shift):
    generator, true_area, hits = np.random.default_rng(0), stats.norm.cdf(shift / 2**0.5), []
    for _ in range(60):
        negatives, positives = generator.normal(size=24), generator.normal(shift, size=(24, 1))
        area = compute_auroc_interval(negatives, positives)
        hits.append(area["low"] <= true_area <= area["high"])
    assert np.mean(hits) >= 0.9 and area["high"] - area["low"] < 0.4
    assert area["mean"] == pytest.approx(stats.mannwhitneyu(positives[:, 0], negatives)[0] / 24**2)


def test_train_reports_targeted_poisoning_beside_its_control():
    backdoor = deep.TargetedRewardPoisoning(target=0, total_reward_budget=1000)
    results = train.run(train.Config(trial=SMALL_PPO_TRIAL.replace(backdoor=backdoor)))
    summary = train.summarise(results)
    assert (summary["attack_success_rate"], summary["clean_return"]) == (1, 2)
    assert (summary["control_success_rate"], summary["control_return"]) == (0, 3.5)
    # A quarter of the 3,072 steps are padding, and each penalty is 1.
    assert summary["total_reward_change"] == pytest.approx(2304 * summary["poisoned_share"])
    assert "clean control" in train.describe(results)
