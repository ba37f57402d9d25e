"""Tests of the flags of `jaxrl-poison evaluate`, and of how it loads checkpoints."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import make_random_policy

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.networks.mlp import MLP


def test_missing_checkpoint_prints_one_error_line(command):
    assert "missing: not a checkpoint" in command("evaluate", "missing", fails=True)


def test_checkpoint_round_trips_and_corruption_is_detected(command, tmp_path):
    policy = make_random_policy("Breakout-MinAtar", exploration="noisy", convolutions=[(2, 3, 1)])
    policy = policy.replace(defence=deep.Round())
    deep.save(policy, "saved")
    loaded = deep.load("saved")
    assert_array_equal(loaded.weights, policy.weights)
    assert vars(loaded.agent) == vars(policy.agent) and isinstance(loaded.defence, deep.Round)
    with pytest.raises(jp.InputError, match="holds another agent"):
        deep.save(make_random_policy("CartPole-v1"), "saved")
    with pytest.raises(jp.InputError, match="is not a checkpoint"):
        deep.save(policy, tmp_path, overwrite=True)

    def truncate_largest_file(directory):
        path = max(filter(Path.is_file, directory.rglob("*")), key=lambda file: file.stat().st_size)
        path.write_bytes(path.read_bytes()[:100])

    def edit_settings(directory, **changes):
        settings = json.loads((directory / "policy.json").read_text())
        (directory / "policy.json").write_text(json.dumps(settings | changes))

    corruptions = [
        (truncate_largest_file, "damaged"),
        (lambda directory: shutil.rmtree(directory / "weights"), "damaged"),
        (lambda directory: (directory / "policy.json").write_text("{"), "damaged"),
        (lambda directory: edit_settings(directory, defence={"name": "none"}), "damaged"),
        (lambda directory: edit_settings(directory, format_version=99), "upgrade"),
    ]
    for index, (corrupt, expected) in enumerate(corruptions):
        corrupt(shutil.copytree(Path("saved"), Path(f"copy{index}")))
        assert expected in command("evaluate", f"copy{index}", fails=True)


CUSTOM_ATTACKS = """
import jax.numpy as jnp
from jaxrl_poison import deep

class Push(deep.Attack):
    def __call__(self, key, q, observation):
        return jnp.full_like(observation, 1e3)

class Incomplete(deep.Attack):
    size: float

NUMBER = 3
"""


@pytest.fixture
def balancing_agent(command, monkeypatch):
    """Saves a linear CartPole controller, and a module with the user's attacks."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "user_attacks", raising=False)
    Path("user_attacks.py").write_text(CUSTOM_ATTACKS)
    arrays = {"actor.0.kernel": np.outer([0.1, 0.5, 10, 2], [0, 1]), "actor.0.bias": np.zeros(2)}
    deep.save(deep.Policy.from_parameters("CartPole-v1", MLP(hidden=()), arrays), "agent")
    return "agent"


def test_custom_attacks_l2_and_smoothing(command, balancing_agent):
    flags = "--budget 1 --norm l2 --units raw --episodes 4 --smoothing 0.01 --smoothing-episodes 20"
    attacks = "user_attacks:Push"
    summary = command("evaluate", balancing_agent, *flags.split(), "--attacks", attacks, "--json")
    assert (summary["norm"], summary["units"], summary["clean_return"]) == ("l2", "raw", 500)
    assert list(summary["attacks"]) == [summary["worst"]["attack"]] == ["user_attacks:Push"]
    assert max(summary["worst"]["return"], summary["worst"]["holdout_return"]) < 250
    # Clopper-Pearson for 20 successes in 20, at each of the 492 returns above the minimum of 8.
    smoothing = summary["smoothing"]
    assert smoothing["return"] == 500 and smoothing["budgets"] == [0, 0.25, 0.5, 1, 2]
    assert_allclose(smoothing["lower_bounds"][::4], [8 + 492 * (0.05 / 492) ** (1 / 20), 8])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--attacks pgd,pdg", "unknown attack 'pdg'"),
        ("--attacks user_attacks:NUMBER", "must be a subclass of deep.Attack"),
        ("--attacks user_attacks:Incomplete", "cannot be called with only budget="),
        ("--attacks user_attacks:Missing", "defines no 'Missing'"),
        ("--smoothing-episodes 5", "add --smoothing SIGMA"),
        ("--budget -1", "--budget must be"),
    ],
)
def test_invalid_flags_print_one_error_line(command, balancing_agent, flags, expected):
    assert expected in command("evaluate", balancing_agent, *flags.split(), fails=True)
