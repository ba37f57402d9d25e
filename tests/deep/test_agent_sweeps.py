"""The agents of a training sweep are evaluated with their own settings and dimensions."""

import numpy as np
import pytest
import xarray as xr

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.sweeps.fingerprint import get_sweep_settings
from jaxrl_poison.sweeps.grid import Grid
from jaxrl_poison.sweeps.storage.metadata import build_metadata

TRIAL = deep.Trial(
    env="CartPole-v1", agent=deep.DQN(hidden=(2,)), attack=deep.FGSM(budget=1), num_steps=100
)
GRID = {"agent.hidden": {"narrow": (2,), "wide": (3,)}, "attack.budget": [0.1, 0.2]}


def make_runs(seed_count):
    """Returns a sweep's dataset with random weights, which saves compiling the training."""
    weights = np.moveaxis(np.random.default_rng(0).normal(size=(seed_count, 2, 2, 23)), 0, 2)
    weights[0, ..., 16:] = np.nan
    dims = ("hidden", "budget", "seed")
    return xr.Dataset(
        {"weights": ((*dims, "weight"), weights), "status": (dims, np.zeros((2, 2, seed_count)))},
        {"hidden": ["narrow", "wide"], "budget": [0.1, 0.2], "seed": range(seed_count)},
        build_metadata(get_sweep_settings(Grid(TRIAL, GRID, seed_count), None)),
    )


def test_evaluation_keeps_the_dimensions_and_extends_with_the_seeds(tmp_path):
    settings = {"attack": deep.RandomSign(budget=0), "num_episodes": 4, "out": tmp_path}
    deep.evaluate_agents(TRIAL, GRID, make_runs(2), {"attack.budget": [0, 9]}, **settings)
    runs = make_runs(3)
    runs["status"][0, 1, 2] = jp.Status.DIVERGED
    tests = deep.evaluate_agents(TRIAL, GRID, runs, {"attack.budget": [0, 9]}, **settings)
    assert tests["return"].dims == ("hidden", "budget", "seed", "test_budget")
    assert tests.attrs["local_runs"] == 8
    assert np.argwhere(tests["status"].values).tolist() == [[0, 1, 2, 0], [0, 1, 2, 1]]

    labels = {"hidden": "wide", "budget": 0.1, "seed": 1}
    trial = TRIAL.replace(agent=deep.DQN(hidden=(3,)))
    policy = trial.policy(runs["weights"].sel(labels).values)
    evaluation = deep.Evaluation(policy=policy, attack=deep.RandomSign(budget=9), num_episodes=4)
    expected = jp.sweep(evaluation, seeds=[1])["returns"].values[0]
    np.testing.assert_array_equal(tests["returns"].sel(labels).sel(test_budget=9), expected)


@pytest.mark.parametrize(
    ("trial", "runs", "message"),
    [
        (TRIAL.replace(num_steps=200), make_runs(2), r"'trial\.num_steps'"),
        (TRIAL, make_runs(2).isel(seed=[0]), r"'grid\.seed'"),
        (TRIAL, make_runs(2).isel(budget=[1, 0]), "'layout'"),
        (TRIAL, make_runs(2).transpose("seed", ...), "'layout'"),
    ],
)
def test_runs_of_another_sweep_are_refused(trial, runs, message):
    with pytest.raises(jp.InputError, match=message):
        deep.get_policies(trial, GRID, runs)
