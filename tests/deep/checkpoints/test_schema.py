import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.checkpoints import components, schema

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def test_schemas_cover_every_field():
    schemas = components.AGENT_SCHEMAS | components.DEFENCE_SCHEMAS
    for cls, fields in (*schemas.values(), components.MLP_SCHEMA):
        assert set(fields.values()) == set(cls.field_metadata) - {"network"}


@pytest.mark.parametrize("version", [2, 3])
def test_saving_a_stored_checkpoint_reproduces_its_settings(tmp_path, version):
    source = STORED_DIRECTORY / f"checkpoint-{version}"
    deep.save(deep.load(source), tmp_path)
    actual, stored = (json.loads((path / "policy.json").read_text()) for path in (tmp_path, source))
    expected = schema.upgrade_settings(stored)
    assert actual.keys() == expected.keys()
    for key in actual.keys() - {"format_version", "written_by", "sha256"}:
        assert actual[key] == expected[key]


def test_checkpoint_of_format_3_holds_a_sampled_continuous_policy():
    policy = deep.load(STORED_DIRECTORY / "checkpoint-3")
    assert (policy.agent, policy.deterministic, policy.env.unit) == (None, False, 1)
    # Its weights are 0.01, 0.02 and so on, in the order of their names.
    parts = np.split(np.arange(1, 19) / 100, [2, 8, 9, 11, 14, 17])
    bias, kernel, output_bias, output_kernel, mean, scale, log_std = parts
    observation = np.float32([0.6, 0.8, 7])
    hidden = (observation - mean) * scale @ kernel.reshape(3, 2) + bias
    distribution = jax.jit(deep.Policy.__call__)(policy, observation)
    expected = 2 * np.tanh(hidden @ output_kernel + output_bias)
    assert_allclose([distribution.mode(), distribution.log_std], [expected, log_std], rtol=1e-5)
    with pytest.raises(jp.InputError, match="applies only to a DQN"):
        deep.load(STORED_DIRECTORY / "checkpoint-3", network=deep.QNetwork)
    with pytest.raises(jp.InputError, match="stored with shape"):
        deep.load(STORED_DIRECTORY / "checkpoint-3", env=deep.environment("CartPole-v1"))


def test_ppo_policy_keeps_its_agent_and_both_units(tmp_path):
    env = deep.environment("CartPole-v1", unit=2, input_unit=3)
    agent = deep.PPO(hidden=(3,), clip_range=0.3)
    weights = np.arange(agent.get_architecture(env).count_weights(env))
    deep.save(deep.Policy(env=env, agent=agent, weights=weights), tmp_path)
    loaded = deep.load(tmp_path)
    assert type(loaded.agent) is deep.PPO and vars(loaded.agent) == vars(agent)
    assert (loaded.env.unit, loaded.env.input_unit, loaded.input_unit) == (2, 3, 3)
    assert_array_equal(loaded.weights, weights)


def test_stored_environment_name_never_imports_a_module(tmp_path, monkeypatch):
    policy = deep.load(STORED_DIRECTORY / "checkpoint-3")
    deep.save(policy, tmp_path / "agent")
    (tmp_path / "stored_module.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    settings = json.loads((tmp_path / "agent/policy.json").read_text())
    settings["env"]["name"] = "stored_module:make_env"
    settings["sha256"] = schema.compute_digest(settings, policy.weights)
    (tmp_path / "agent/policy.json").write_text(json.dumps(settings))
    with pytest.raises(jp.InputError, match="stored_module:make_env"):
        deep.load(tmp_path / "agent")
