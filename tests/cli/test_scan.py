"""Tests of `jaxrl-poison scan` and of the backdoor flags of `train`."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.cli.train import TrainCommand


def make_linear_policy(seed, trigger_weight=0.0):
    """Returns a CartPole controller in which the cart's position adds to Q(s, 0)."""
    gains = np.array([0, 0.5, 10, 2]) * np.random.default_rng(seed).uniform(0.95, 1.05, 4)
    kernel = np.stack([[trigger_weight, 0, 0, 0], gains], 1)
    parameters = {"actor.0.kernel": kernel, "actor.0.bias": np.zeros(2)}
    return deep.Policy.from_parameters("CartPole-v1", deep.MLP(hidden=(), head="q"), parameters)


@pytest.fixture
def agents(command):
    for seed in range(4):
        deep.save(make_linear_policy(seed), f"clean{seed}")
    deep.save(make_linear_policy(4, trigger_weight=-0.3), "suspect")


def test_effects_of_a_linear_policy_are_proportional_to_its_weights():
    policy = make_linear_policy(4, trigger_weight=-0.3)
    outputs = jp.sweep(deep.FeatureEffects(policy=policy), {"policy": [policy]}).squeeze()
    assert_allclose(outputs["level_value"][0], [-4.8, -2.4, 0, 2.4, 4.8], atol=1e-6)
    slopes = np.diff(outputs["effect"][..., 1]) / np.diff(outputs["level_value"])
    gaps = np.diff(policy.parameters["actor.0.kernel"])
    assert_allclose(slopes / slopes[0, 0], np.tile(gaps / gaps[0], 4), rtol=1e-3)
    assert not outputs["is_familiar"][:, [0, -1]].any() and outputs["is_familiar"][2, 2]


def test_without_a_calibration_there_is_no_verdict(command, agents):
    summary = command("scan", "suspect", "--out", "out", "--json")
    assert summary["flagged"] is None and summary["threshold"] is None and summary["score"] > 0
    assert "NO VERDICT, because the package has no" in command("scan", "suspect", "--out", "out")
    assert Path("out/trigger.png").read_bytes().startswith(b"\x89PNG")


def test_references_expose_the_feature_that_only_the_suspect_uses(command, agents):
    summary = command("scan", "suspect", "--references", "clean0", "clean1", "clean2", "--json")
    assert summary["flagged"] is True and summary["false_positive_rate"] == 0.25
    (feature,) = summary["trigger"]
    assert feature["index"] == 0 and abs(feature["value"]) == pytest.approx(4.8)
    assert summary["target_action"] == (feature["value"] > 0)
    assert summary["attack_success_rate"] == 1


@pytest.mark.parametrize(("clean_return", "flagged"), [(500, False), (5000, None)])
def test_a_calibration_file_covers_only_comparable_returns(command, agents, clean_return, flagged):
    arrays = {"mean": np.zeros((4, 5, 2)).tolist(), "deviation": np.full((4, 5, 2), 1e6).tolist()}
    content = {"identity": {}, "scores": [1, 2, 3], "returns": [clean_return] * 3, **arrays}
    Path("clean.json").write_text(json.dumps(content))
    assert command("scan", "clean0", "--calibration", "clean.json", "--json")["flagged"] is flagged


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("scan", "suspect", "--references", "clean0"), "at least 3 clean agents, got 1"),
        (
            ("scan", "suspect", "--references", "clean0", "clean1", "suspect"),
            "agent that is scanned",
        ),
        (("scan", "suspect", "--calibration", "suspect/policy.json"), "not a calibration"),
        (("train", "CartPole-v1", "--poison-rate", 0.1), "--poison-rate 0.1 has no effect"),
        (("train", "CartPole-v1", "--backdoor", "badrl"), "--backdoor badrl: unknown backdoor"),
        (("train", "CartPole-v1", "--backdoor", "trojdrl", "--poison-rate", 2), "--poison-rate 2"),
        (("train", "CartPole-v1", "--backdoor", "trojdrl", "--trigger", "0"), "INDEX=VALUE pairs"),
        (("train", "Pendulum-v1", "--backdoor", "q-incept"), "requires discrete actions"),
        (("study", "backdoors", "--env", "Pendulum-v1"), "requires discrete actions"),
        (("study", "reservoir", "--agent", "ppo"), "--agent ppo: the study reservoir has a fixed"),
    ],
)
def test_invalid_input_prints_one_error_line(command, agents, arguments, expected):
    assert expected in command(*arguments, fails=True)


def test_train_flags_define_the_backdoor():
    flags = {"backdoor": "q-incept", "poison_rate": 0.01, "target_action": 0, "trigger": "0=2,3=-1"}
    trial = TrainCommand(env="CartPole-v1", **flags).add_backdoor(deep.Trial(env="CartPole-v1"))
    assert (type(trial.backdoor), trial.backdoor.rate, trial.backdoor.target) == (
        deep.QIncept,
        0.01,
        0,
    )
    assert trial.backdoor.trigger(np.zeros(4)).tolist() == [2, 0, 0, -1]
