import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_ppo as reference
from support.environments import SMALL_PPO, SMALL_PPO_TRIAL, TwoStateEnvParams

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.agents.ppo_loss import Samples
from jaxrl_poison.deep.defences.regularisation import make_regularisers
from jaxrl_poison.deep.trajectory import Trajectory

KEY = jax.random.key(0)
ENV_NAMES = ["CartPole-v1", "Pendulum-v1"]
PENDULUM_MAX_TORQUE = 2.0
AGENT = deep.PPO(
    hidden=(5, 4),
    num_envs=1,
    rollout_length=16,
    num_epochs=1,
    num_minibatches=1,
    entropy_weight=0.3,
)


def make_inputs(env_name):
    """Returns a setup, regularisers that do nothing, random weights, observations and actions."""
    env, rng = deep.environment(env_name), np.random.default_rng(0)
    shapes = AGENT.get_architecture(env).get_shapes(env)
    weights = {name: rng.normal(0.2, 0.5, shape) for name, shape in shapes.items()}
    actions = rng.normal(0, 2, (16, 1)) if env.is_continuous else rng.integers(2, size=16)
    setup = AgentSetup(env, 16, "both")
    regularisers = make_regularisers(deep.NoDefence(), setup, 1.0, 0, 0)
    return setup, regularisers, weights, np.float32(rng.normal(0, 3, (17, *env.shape))), actions


def compute_log_probs(weights, observations, actions):
    return np.array(
        [
            reference.compute_log_prob_and_entropy(weights, *step, PENDULUM_MAX_TORQUE)[0]
            for step in zip(observations, actions, strict=True)
        ]
    )


@pytest.mark.parametrize("env_name", ENV_NAMES)
def test_loss_and_gradient_match_the_numpy_oracle(env_name):
    setup, regularisers, weights, observations, actions = make_inputs(env_name)
    rng, is_valid = np.random.default_rng(1), np.arange(16) % 5 > 0
    log_probs = compute_log_probs(weights, observations[:16], actions) + rng.normal(0, 0.4, 16)
    log_probs[~is_valid] = -1000
    columns = observations[:16], actions, log_probs, *rng.normal(size=(2, 16))
    steps = list(zip(*(column[is_valid] for column in columns), strict=True))

    def compute_loss(weights):
        samples = Samples(*columns, np.float32(is_valid))
        return AGENT._compute_loss(setup.env, {}, regularisers, weights, samples, KEY)

    def compute_expected(offset):
        shifted = {name: weights[name] + offset * direction[name] for name in weights}
        return reference.compute_loss(AGENT, shifted, steps, PENDULUM_MAX_TORQUE)

    direction = {name: rng.normal(size=array.shape) for name, array in weights.items()}
    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(weights)
    expected_loss, clipped_share = compute_expected(0)
    assert 0.1 < clipped_share < 0.9
    assert_allclose(loss, expected_loss, rtol=1e-5)
    slope = sum(np.vdot(gradients[name], direction[name]) for name in weights)
    assert_allclose(slope, (compute_expected(1e-6)[0] - compute_expected(-1e-6)[0]) / 2e-6, 1e-3)


@pytest.mark.parametrize("env_name", ENV_NAMES)
def test_update_uses_the_stored_steps_and_clips_the_gradient(env_name):
    setup, regularisers, weights, observations, actions = make_inputs(env_name)
    rewards, time = np.random.default_rng(1).normal(0, 100, 16), np.arange(16)
    is_valid = time != 10
    columns = observations[:16], None, actions, rewards, time == 4, np.isin(time, (4, 9)), is_valid
    trajectory = jax.tree.map(lambda column: column[:, None], Trajectory(*columns))

    @jax.jit
    def run_update(weights):
        agent, final_observations = AGENT.replace(max_gradient_norm=0.01), observations[16:]
        state = agent.init(setup, KEY, weights)
        samples, _ = agent._make_samples(setup.env, state, trajectory, final_observations)
        arguments = KEY, 0, trajectory, final_observations, regularisers
        return samples, agent.update(setup, state, *arguments)

    samples, state = jax.device_get(run_update(weights))
    values = np.array(
        [reference.apply_network(weights, "critic.0", row)[0] for row in observations]
    )
    episodes = [
        (rewards[:5], [*values[:5], 0]),
        (rewards[5:10], values[5:11]),
        (rewards[11:], values[11:]),
    ]
    advantages = reference.compute_advantages(episodes, AGENT.discount, AGENT.gae_lambda)
    returns = advantages + values[:16][is_valid]
    for actual, expected in ((samples.advantage, advantages), (samples.value_target, returns)):
        assert_allclose(actual[is_valid], (expected - expected.mean()) / expected.std(), atol=1e-5)
    assert_allclose(samples.log_prob, compute_log_probs(weights, observations[:16], actions), 1e-4)
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    assert_allclose(np.linalg.norm(optax.tree.get(state.optimiser_state, "mu")), 0.001, rtol=1e-4)
    # The trained statistics count as `num_steps` samples, beside the 15 valid ones.
    expected_mean = (16 * weights["input.mean"] + observations[:16][is_valid].sum(0)) / 31
    assert_allclose(state.weights["input.mean"], expected_mean, atol=1e-5)


def test_critic_bootstraps_at_a_time_limit_and_not_at_a_termination():
    grid = {"env.params": [TwoStateEnvParams(), TwoStateEnvParams(terminates=True)]}
    runs = jp.sweep(SMALL_PPO_TRIAL, grid).squeeze("seed")
    for weights, expected in zip(runs["weights"].values, ([2, 3], [1.25, 1.5]), strict=True):
        policy = SMALL_PPO_TRIAL.policy(weights)
        assert_allclose(policy.compute_value(np.eye(2)), expected, atol=0.05)
    assert_array_equal(runs["clean_return"], [3.5, 2])
    assert_array_equal(runs["episodes"], [3072 // 4, 3072 // 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_minibatches": 7}, "num_minibatches=7 must divide"),
        ({"hidden": (0,)}, "hidden must be"),
        ({"gae_lambda": 1.5}, "gae_lambda must be"),
    ],
)
def test_invalid_settings_raise(changes, message):
    with pytest.raises(jp.InputError, match=message):
        SMALL_PPO.replace(**changes)
