import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.echo_environment import ECHO_ENV
from support.environments import TWO_STATE_ENV

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.networks.sequential import apply_layers

OBSERVATIONS = np.float32(np.random.default_rng(1).normal(size=(50, 2)))
CENTRE, RADIUS = np.array([0, 0.5]), np.array([10, 0.5])


def make_policy(env=ECHO_ENV, **settings):
    architecture, rng = MLP(hidden=(5, 3), **settings), np.random.default_rng(0)
    parameters = {
        name: rng.normal(size=shape) for name, shape in architecture.get_shapes(env).items()
    }
    return deep.Policy.from_parameters(env, architecture, parameters), parameters


def apply_reference_stack(parameters, prefix, inputs):
    """Returns the last hidden layer and the output, for the activations (ReLU, tanh)."""
    for depth, activation in enumerate([lambda x: np.maximum(x, 0), np.tanh, lambda x: x]):
        features, name = inputs, f"{prefix}.{depth}"
        inputs = activation(inputs @ parameters[f"{name}.kernel"] + parameters[f"{name}.bias"])
    return features, inputs


@pytest.mark.parametrize(
    ("action_mapping", "std"),
    [("clip", "sde"), ("scaled_clip", "constant"), ("tanh", "clipped"), ("tanh", "squashed")],
)
def test_continuous_policy_matches_numpy(action_mapping, std):
    settings = {"critic": "action", "num_critics": 2, "input_limit": 1.5, "mean_limit": 1.2}
    policy, parameters = make_policy(
        head="gaussian",
        activation=("relu", "tanh"),
        action_mapping=action_mapping,
        std=std,
        **settings,
    )

    @jax.jit
    def compute_outputs(policy):
        return (
            policy(OBSERVATIONS).log_std,
            policy.act(OBSERVATIONS),
            apply_layers(policy.get_layers(), OBSERVATIONS),
            policy.compute_value(OBSERVATIONS),
        )

    log_std, actions, layer_actions, values = map(np.asarray, compute_outputs(policy))
    inputs = (OBSERVATIONS - parameters["input.mean"]) * parameters["input.scale"]
    inputs = inputs.clip(-1.5, 1.5)
    features, mean = apply_reference_stack(parameters, "actor", inputs)
    expected = {
        "clip": mean.clip(-1.2, 1.2).clip(CENTRE - RADIUS, CENTRE + RADIUS),
        "scaled_clip": CENTRE + RADIUS * mean.clip(-1, 1),
        "tanh": CENTRE + RADIUS * np.tanh(mean.clip(-1.2, 1.2)),
    }[action_mapping]
    assert_allclose([actions, layer_actions], [expected, expected], atol=1e-4)

    if std == "sde":
        expected_std = np.sqrt(features**2 @ np.exp(parameters["log_std"]) ** 2 + 1e-6)
    elif std == "constant":
        expected_std = np.tile(RADIUS * np.exp(parameters["log_std"]), (50, 1))
    else:
        head = features @ parameters["log_std.kernel"] + parameters["log_std.bias"]
        expected_std = np.exp(head.clip(-20, 2) if std == "clipped" else 3.5 * np.tanh(head) - 1.5)
    assert_allclose(np.exp(log_std), expected_std, rtol=1e-4)

    critic_inputs = np.hstack([inputs, expected])
    critics = [apply_reference_stack(parameters, f"critic.{i}", critic_inputs)[1] for i in (0, 1)]
    assert_allclose(values, np.minimum(*critics)[:, 0], atol=1e-4)


def test_bound_on_the_change_of_action_holds_in_another_unit():
    settings = {"action_mapping": "tanh", "input_limit": 1.5, "mean_limit": 1.2}
    policy, _ = make_policy(ECHO_ENV.replace(unit=[5, 0.5]), head="gaussian", **settings)
    corners = np.float32(list(itertools.product([-0.05, 0, 0.05], [-0.005, 0, 0.005])))
    actions = np.asarray(jax.jit(deep.Policy.act)(policy, OBSERVATIONS + corners[:, None]))
    bounds = np.asarray(jax.jit(deep.Policy.bound_action_change)(policy, OBSERVATIONS, 0.01))
    changes = abs(actions - actions[4]).max(0)
    assert (changes <= bounds).all()
    assert bounds.mean() < 2 * changes.mean()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": ("relu",)}, "one for each of 2 hidden layers"),
        ({"activation": "swish"}, "activation must be one of"),
        ({"critic": "action"}, "requires head='gaussian'"),
        ({"head": "categorical"}, "has continuous actions"),
        ({"head": "gaussian", "env": TWO_STATE_ENV}, "has discrete actions"),
    ],
)
def test_inconsistent_settings_raise(settings, message):
    with pytest.raises(jp.InputError, match=message):
        make_policy(**settings)


def test_unknown_activations_and_sampling_rule_out_the_certificate():
    policy = make_policy(TWO_STATE_ENV)[0]
    assert policy.can_certify and not policy.replace(deterministic=False).can_certify
    assert not make_policy(TWO_STATE_ENV, activation="gelu")[0].can_certify
    with pytest.raises(jp.InputError, match="needs a deterministic policy"):
        deep.Evaluation(policy=policy.replace(deterministic=False), certify=0.1)
