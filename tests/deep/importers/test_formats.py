import numpy as np
import pytest
from support.agent_files import (
    apply_linear_layers,
    describe_box,
    make_linear_layers,
    make_sb3_file,
    make_torch_file,
)

from jaxrl_poison import deep
from jaxrl_poison.deep.importers.loading import import_policy
from jaxrl_poison.errors import InputError

OBSERVATIONS = np.float32(np.random.default_rng(0).normal(size=(64, 4)))
STATES = OBSERVATIONS[:, :3]
ACTIONS = 2 * np.tanh(OBSERVATIONS[:, 3:])
PENDULUM_SPACES = {
    "observation_space": describe_box([-1, -1, -8], [1, 1, 8]),
    "action_space": describe_box([-2], [2]),
}
Q_NAMES = ["q_net.q_net.0", "q_net.q_net.2"]
Q_TENSORS = make_linear_layers(Q_NAMES, (4, 5, 2))


def relu(inputs):
    return np.maximum(inputs, 0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_dqn_uses_the_online_network_in_numeric_order_in_either_unit(write_file):
    names = [f"q_net.q_net.{index}" for index in range(0, 12, 2)]
    tensors = make_linear_layers(names, (4, 5, 5, 5, 5, 5, 2))
    target = make_linear_layers(["q_net_target.q_net.0"], (4, 2))
    settings = {"activation_fn": "<class 'torch.nn.modules.activation.Tanh'>"}
    content = make_sb3_file("dqn", dict(sorted(tensors.items())) | target, policy_kwargs=settings)
    path = write_file("agent.zip", content)
    expected = apply_linear_layers(tensors, names, np.tanh, OBSERVATIONS)
    for units, unit in ((None, 1), ("std", deep.environment("CartPole-v1").unit)):
        policy = import_policy(path, env="CartPole-v1", units=units)
        assert_close(policy(OBSERVATIONS).scores, expected)
        assert_close(policy.env.unit, unit)


def test_ppo_with_shared_layers_survives_a_checkpoint(write_file, cartpole, tmp_path):
    actor = ["mlp_extractor.shared_net.0", "mlp_extractor.policy_net.0", "action_net"]
    critic = [actor[0], "value_net"]
    tensors = make_linear_layers(actor, (4, 5, 6, 2)) | make_linear_layers(critic[1:], (5, 1))
    path = write_file("agent.zip", make_sb3_file("common", tensors))
    deep.save(import_policy(path, cartpole, deterministic=False), tmp_path / "checkpoint")
    policy = deep.load(tmp_path / "checkpoint")
    assert (policy.output_kind, policy.deterministic) == ("categorical", False)
    assert_close(
        policy(OBSERVATIONS).scores, apply_linear_layers(tensors, actor, np.tanh, OBSERVATIONS)
    )
    values = apply_linear_layers(tensors, critic, np.tanh, OBSERVATIONS)
    assert_close(policy.compute_value(OBSERVATIONS), values[:, 0])


@pytest.mark.parametrize("is_squashed", [False, True])
def test_continuous_ppo_clips_or_squashes(write_file, pendulum, is_squashed):
    names = ["mlp_extractor.policy_net.0", "action_net"]
    tensors = make_linear_layers(names, (3, 5, 1)) | make_linear_layers(["value_net"], (3, 1))
    tensors["log_std"] = np.full((5, 1) if is_squashed else 1, -1.0)
    settings = {"squash_output": is_squashed}
    content = make_sb3_file("common", tensors, policy_kwargs=settings, **PENDULUM_SPACES)
    distribution = import_policy(write_file("agent.zip", content), pendulum)(STATES)
    mean = apply_linear_layers(tensors, names, np.tanh, STATES)
    assert (abs(mean) > 2).any()
    assert_close(distribution.mode(), 2 * np.tanh(mean) if is_squashed else mean.clip(-2, 2))
    features = np.tanh(apply_linear_layers(tensors, names[:1], None, STATES))
    norms = np.linalg.norm(features, axis=1, keepdims=True) if is_squashed else 1
    assert_close(np.exp(distribution.log_std), np.exp(-1) * norms)


@pytest.mark.parametrize(
    ("package", "names", "extra_tensors", "limit"),
    [
        ("sac", ["latent_pi.0", "mu"], make_linear_layers(["actor.log_std"], (5, 1)), np.inf),
        ("sac", ["latent_pi.0", "mu.0"], {"actor.log_std": np.zeros((5, 1))}, 2),
        ("td3", ["mu.0", "mu.2"], {}, np.inf),
    ],
)
def test_squashed_actors_and_their_critics(
    write_file, pendulum, package, names, extra_tensors, limit
):
    names = [f"actor.{name}" for name in names]
    tensors = make_linear_layers(names, (3, 5, 1)) | extra_tensors
    critics = [[f"critic.qf{index}.0", f"critic.qf{index}.2"] for index in range(2)]
    for seed, critic in enumerate(critics):
        tensors |= make_linear_layers(critic, (4, 6, 1), seed)
    content = make_sb3_file(package, tensors, **PENDULUM_SPACES)
    policy = import_policy(write_file("agent.zip", content), pendulum)
    mean = apply_linear_layers(tensors, names, relu, STATES)
    assert (abs(mean) > 2).any()
    assert_close(policy.act(STATES), 2 * np.tanh(mean.clip(-limit, limit)))
    inputs = np.hstack([STATES, ACTIONS / 2])
    values = [apply_linear_layers(tensors, critic, relu, inputs)[:, 0] for critic in critics]
    assert_close(policy.compute_action_value(STATES, ACTIONS), np.min(values, 0))


@pytest.mark.parametrize(("prefix", "activation"), [("network", relu), ("actor", np.tanh)])
def test_cleanrl_discrete_agents(write_file, cartpole, prefix, activation):
    names = [f"{prefix}.0", f"{prefix}.2"]
    tensors = make_linear_layers(names, (4, 5, 2))
    tensors |= make_linear_layers(["critic.0"], (4, 1)) if prefix == "actor" else {}
    content = make_torch_file(tensors, is_legacy=prefix == "actor")
    policy = import_policy(write_file("agent.cleanrl_model", content), cartpole)
    expected = apply_linear_layers(tensors, names, activation, OBSERVATIONS)
    assert_close(policy(OBSERVATIONS).scores, expected)


@pytest.mark.parametrize("head", ["fc_mu", "fc_mean"])
def test_cleanrl_squashed_agents(write_file, pendulum, head):
    names, critic_names = ["fc1", "fc2", head], ["fc1", "fc2", "fc3"]
    actor = make_linear_layers(names, (3, 5, 5, 1)) | {"action_scale": [2], "action_bias": [0]}
    actor |= make_linear_layers(["fc_logstd"], (5, 1)) if head == "fc_mean" else {}
    critic = make_linear_layers(critic_names, (4, 6, 6, 1))
    policy = import_policy(
        write_file("agent.cleanrl_model", make_torch_file(actor, critic)), pendulum
    )
    assert_close(policy.act(STATES), 2 * np.tanh(apply_linear_layers(actor, names, relu, STATES)))
    values = apply_linear_layers(critic, critic_names, relu, np.hstack([STATES, ACTIONS]))
    assert_close(policy.compute_action_value(STATES, ACTIONS), values[:, 0])


def test_cleanrl_continuous_ppo_requires_statistics(write_file, pendulum, tmp_path):
    names = ["actor_mean.0", "actor_mean.2"]
    tensors = make_linear_layers(names, (3, 5, 1)) | make_linear_layers(["critic.0"], (3, 1))
    path = write_file("agent.cleanrl_model", make_torch_file(tensors | {"actor_logstd": [[0]]}))
    with pytest.raises(InputError, match="NormalizeObservation"):
        import_policy(path, pendulum)
    np.savez(tmp_path / "moments.npz", mean=[1, 0, 0], var=[4, 1, 1e-4])
    policy = import_policy(path, pendulum, vec_normalize=tmp_path / "moments.npz")
    inputs = ((STATES - [1, 0, 0]) / [2, 1, 0.01]).clip(-10, 10)
    expected = apply_linear_layers(tensors, names, np.tanh, inputs).clip(-2, 2)
    np.testing.assert_allclose(policy.act(STATES), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("tensors", "data", "message"),
    [
        (make_linear_layers(Q_NAMES, (3, 5, 2)), {}, r"takes 3 features.*shape \(4,\)"),
        (make_linear_layers(Q_NAMES, (4, 5, 3)), {}, "3 discrete actions, but"),
        (Q_TENSORS | {"q_net.q_net.2.weight": np.ones((2, 6))}, {}, "shape"),
        (Q_TENSORS | {"q_net.q_net.0.bias": np.ones(6)}, {}, "shape"),
        (Q_TENSORS | {"q_net.q_net.2.bias": [0, np.nan]}, {}, "not finite"),
        (Q_TENSORS | {"q_net.q_net.1.weight": np.ones(5)}, {}, r"weights of shape \(5,\)"),
        (Q_TENSORS | {"lstm.weight_ih_l0": np.ones(5)}, {}, "'lstm.weight_ih_l0'"),
        (Q_TENSORS | {"q_net.features_extractor.cnn.0.bias": [1]}, {}, "CnnPolicy"),
        (make_linear_layers(["q_net.q_net.0", "q_net.q_net.3"], (4, 5, 2)), {}, "indices"),
        ({}, {}, "unsupported architecture"),
        (Q_TENSORS, {"policy_class": {"__module__": "sb3_contrib.qrdqn.policies"}}, "sb3_contrib"),
        (Q_TENSORS, {"policy_kwargs": {"activation_fn": "<class '__main__.ReLU'>"}}, "__main__"),
        (Q_TENSORS, {"policy_kwargs": {"features_extractor_class": "<class 'a.B'>"}}, "a.B"),
        (Q_TENSORS, {"action_space": {":type:": "<class 'a.MultiDiscrete'>"}}, "MultiDiscrete"),
        (Q_TENSORS, {"observation_space": {":type:": "<class 'a.Dict'>"}}, "MultiInputPolicy"),
    ],
)
def test_unsupported_agents_raise(write_file, cartpole, tensors, data, message):
    path = write_file("agent.zip", make_sb3_file("dqn", tensors, **data))
    with pytest.raises(InputError, match=rf"^\S*agent\.zip: .*{message}[^\n]*$"):
        import_policy(path, cartpole)


def test_other_action_bounds_raise(write_file, pendulum):
    spaces = PENDULUM_SPACES | {"action_space": describe_box([-1], [1])}
    content = make_sb3_file("td3", make_linear_layers(["actor.mu.0"], (3, 1)), **spaces)
    with pytest.raises(InputError, match=r"in \[-1, 1\], but .* in \[-2, 2\]"):
        import_policy(write_file("agent.zip", content), pendulum)
