"""Files that a release wrote, one of each format version, still load completely."""

import json
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import jaxrl_poison as jp
from jaxrl_poison import deep, tabular
from jaxrl_poison.deep import checkpoints
from jaxrl_poison.studies import simulate
from jaxrl_poison.sweeps.storage import metadata
from jaxrl_poison.sweeps.storage.settings import serialise_settings

STORED_DIRECTORY = Path(__file__).parent / "stored"


def test_current_formats_have_a_stored_file():
    assert (STORED_DIRECTORY / f"results-{metadata.FORMAT_VERSION}.nc").is_file()
    assert (STORED_DIRECTORY / f"checkpoint-{checkpoints.FORMAT_VERSION}").is_dir()


def test_results_of_format_1_load():
    results = jp.load(STORED_DIRECTORY / "results-1.nc")
    assert list(results["state"].values) == ["high", "medium", "low"]
    assert_allclose(results["q_clean"][0], [8.709677, -26.612903], atol=5e-7)
    assert json.loads(results.attrs["settings"])["config"]["runs"] == 3
    summary = simulate.summarise(results)
    assert (summary["bounds_checked"], summary["bounds_violated"]) == (12, 0)


def test_settings_have_the_tags_and_keys_of_format_1():
    expected = json.loads(jp.load(STORED_DIRECTORY / "results-1.nc").attrs["settings"])["config"]
    config = simulate.Config(
        mdp=tabular.reservoir(),
        q=tabular.QLearning(initial_value=0.0, restart_prob=0.5),
        td=tabular.TDLambda(),
        runs=3,
        steps=100,
        trajectories=2,
    )
    actual = serialise_settings(config)
    del actual["td"]["initial_value"]  # Added after that file was written.
    assert actual == expected


def test_checkpoint_of_format_1_loads():
    policy = deep.load(STORED_DIRECTORY / "checkpoint-1")
    assert (policy.env.name, policy.agent.exploration) == ("CartPole-v1", "noisy")
    assert policy.defence.budget == 0.1
    # Its weights are 0.01, 0.02 and so on, in the order of their names.
    hidden_layer, output_layer = np.arange(1, 21) / 100, np.arange(21, 33) / 100
    observation = np.array([0.11, -0.53, 0.091, 1.56])
    hidden = np.array([1, -1, 1, 2]) @ hidden_layer[4:12].reshape(4, 2) + hidden_layer[:2]
    assert_allclose(
        policy.q_values(observation),
        hidden @ output_layer[4:8].reshape(2, 2) + output_layer[:2],
        rtol=1e-5,
    )
