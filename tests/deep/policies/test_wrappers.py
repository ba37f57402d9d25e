import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal
from support.echo_environment import ECHO_ENV
from support.environments import TWO_STATE_ENV

import jaxrl_poison as jp
from jaxrl_poison import deep

OBSERVATIONS = np.float32([[0.2, 0.9], [0.7, 0.1], [12, -1]])
act = jax.jit(deep.Policy.act)


class ActorCritic(linen.Module):
    @linen.compact
    def __call__(self, inputs):
        features = linen.BatchNorm(use_running_average=True)(inputs)
        return linen.Dense(2)(features), linen.Dense(1)(features)


@pytest.mark.parametrize(
    ("env", "apply_fn", "output", "kind", "expected"),
    [
        (TWO_STATE_ENV, lambda x: x, None, "q", [1, 0, 0]),
        (TWO_STATE_ENV, lambda x: -x, "logits", "categorical", [0, 1, 1]),
        (TWO_STATE_ENV, lambda x: x[0] > 0.5, None, "q", [0, 1, 1]),
        (ECHO_ENV, lambda x: x, None, "gaussian", [[0.2, 0.9], [0.7, 0.1], [10, 0]]),
        (ECHO_ENV, lambda x: (-x, 0.0), "gaussian", "gaussian", [[-0.2, 0], [-0.7, 0], [-10, 1]]),
    ],
)
def test_output_is_interpreted_by_the_action_space(env, apply_fn, output, kind, expected):
    policy = deep.Policy.from_function(apply_fn, env=env, output=output)
    assert policy.output_kind == kind
    assert_allclose(act(policy, OBSERVATIONS), expected)


def test_function_receives_raw_observations_in_any_unit():
    policy = deep.Policy.from_function(lambda x: x[2], env="Pendulum-v1")
    assert policy.env.unit == 1
    rescaled = policy.replace(env=deep.environment("Pendulum-v1", unit=[2, 3, 4]))
    assert_array_equal(act(rescaled, np.float32([0, 0, 1.5])), [1.5])


def test_sampled_policy_needs_a_key_and_follows_its_logits():
    options = {"output": "logits", "deterministic": False}
    policy = deep.Policy.from_function(jnp.log, TWO_STATE_ENV, **options)
    actions = act(policy, np.tile([0.2, 0.8], (5000, 1)), jax.random.key(0))
    assert_allclose(actions.mean(), 0.8, atol=0.02)
    with pytest.raises(jp.InputError, match="pass key"):
        policy.act([0.2, 0.8])


def test_linen_module_with_batch_statistics_and_two_outputs():
    module = ActorCritic()
    shapes = jax.eval_shape(module.init, jax.random.key(0), OBSERVATIONS)
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: np.float32(rng.uniform(0.5, 2, leaf.shape)), shapes)
    policy = deep.Policy.from_module(
        module, TWO_STATE_ENV, variables, output="logits", output_fn=lambda outputs: outputs[0]
    )
    expected = jax.jit(module.apply)(variables, OBSERVATIONS)[0]
    assert_allclose(jax.jit(deep.Policy.__call__)(policy, OBSERVATIONS).logits, expected, rtol=1e-5)
    assert_array_equal(policy.weights[:2], variables["batch_stats"]["BatchNorm_0"]["mean"])
    with pytest.raises(jp.InputError, match="select it with output_fn"):
        deep.Policy.from_module(module, TWO_STATE_ENV, variables)


def test_nnx_module_is_copied_and_acts_without_dropout():
    rngs = nnx.Rngs(0)
    layer = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=rngs)
    module = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs))
    policy = deep.Policy.from_module(module, TWO_STATE_ENV)
    layer.kernel[...] = jnp.zeros((2, 2))
    q_values = jax.jit(deep.Policy.q_values)(policy, OBSERVATIONS)
    assert_allclose(q_values, OBSERVATIONS @ np.ones((2, 2)), rtol=1e-6)
    assert not module.layers[1].deterministic


@pytest.mark.parametrize(
    ("apply_fn", "options", "message"),
    [
        (lambda x: jnp.zeros(3), {}, r"returned shape \(3,\); return shape \(2,\)"),
        (lambda x: 1 if x[0] > 0 else 0, {}, "must be JAX code"),
        (lambda x: None, {}, "returned NoneType"),
        (lambda x: x, {"output": "gaussian"}, "output must be one of 'q', 'logits', 'action'"),
        (lambda x: x, {"deterministic": False}, "needs logits"),
        (lambda x: x, {"value_fn": lambda x: x}, "value_fn returned shape"),
        (np.zeros(2), {}, "must be JAX code"),
    ],
)
def test_invalid_functions_raise(apply_fn, options, message):
    with pytest.raises(jp.InputError, match=message) as error:
        deep.Policy.from_function(apply_fn, TWO_STATE_ENV, **options)
    assert "\n" not in str(error.value)


def test_function_cannot_be_saved(tmp_path):
    with pytest.raises(jp.InputError, match="holds no code"):
        deep.save(deep.Policy.from_function(lambda x: x, TWO_STATE_ENV), tmp_path / "agent")
    assert not (tmp_path / "agent").exists()
