"""Evaluations with known answers, for each kind of policy, attack and noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.echo_environment import ECHO_ENV, ECHO_POLICY, EchoEnvParams
from support.environments import TWO_STATE_ENV, TwoStateEnvParams

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.attacks.action import RandomAction
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.recording import Recording
from jaxrl_poison.experiment import Status

LONG_ENV = TWO_STATE_ENV.replace(params=TwoStateEnvParams(max_steps_in_episode=10))
THRESHOLD_POLICY = deep.Policy.from_function(lambda x: x[1] < 0, LONG_ENV)
"""It always takes action 0, for a return of 9, and each action 1 adds 0.5."""


class ConstantAttack(deep.Attack):
    value: float

    def __call__(self, key, q, observation):
        return jnp.array([self.value, 0])


class ConstantAction(deep.Attack):
    value: float

    def perturb_action(self, state, key, action):
        return state, jnp.full(action.shape, self.value)


class CountingAttack(deep.Attack):
    """Adds 0.01 for each earlier call, 0.1 for each step of the episode, and 1 at its start."""

    def init(self, key, env):
        return 0

    def perturb_observation(self, state, key, victim, observation, step):
        size = 0.01 * state + 0.1 * step.episode_step + step.is_episode_start
        is_consistent = step.index == step.env_state.simulator_state.time
        return state + 1, jnp.array([jnp.where(is_consistent, size, jnp.nan), 0])


@jax.jit
def run(experiment):
    return experiment.run(jax.random.key(0))


def evaluate(policy, attack=None, num_episodes=2, **settings):
    attack = deep.NoAttack() if attack is None else attack
    return run(deep.Evaluation(policy=policy, attack=attack, num_episodes=num_episodes, **settings))


def test_stateful_attack_sees_every_step_and_is_recorded():
    evaluation = deep.Evaluation(policy=ECHO_POLICY, attack=CountingAttack(budget=0.3))
    recording = Recording(evaluation=evaluation, episode=3, num_steps=6)
    results = jp.sweep(recording, {"evaluation.attack.probability": [1, 0.5]}, seeds=4)
    expected = [0.3, 0.11, 0.22, 0.3, 0, 0]
    clean, attacked = results["observation"].isel(axis_0=0).transpose("view", ...).values
    assert_allclose((attacked - clean)[0], np.tile(expected, (4, 1)), atol=1e-6)
    # The state advances on the steps that `probability` leaves alone.
    is_attacked = attacked[1] != clean[1]
    assert 0 < is_attacked[:, :4].mean() < 1
    assert_allclose((attacked - clean)[1], is_attacked * expected, atol=1e-6)
    assert_array_equal(results["reward"], attacked)
    assert_array_equal(results["action"].sel(view="clean", component=0), clean)
    assert_array_equal(results["simulator_state"].sel(variable="time")[0, 0], [0, 1, 2, 3, 0, 0])
    assert (results["length"] == 4).all()


def test_policy_receives_no_more_than_the_budget_after_rounding():
    env = ECHO_ENV.replace(params=EchoEnvParams(offset=2.0**19))
    policy = deep.Policy.from_function(lambda x: x - jnp.array([2.0**19, 0]), env)
    # Float32 numbers near the offset are 0.0625 apart.
    for budget, expected_change in ((0.04, 0), (0.1, 0.0625)):
        outputs = evaluate(policy, ConstantAttack(budget=budget, value=1.0))
        assert outputs["spent"] == outputs["action_change"] == expected_change
        assert outputs["return"] == 6 + 4 * expected_change


@pytest.mark.parametrize("norm", ["linf", "l2", "l0"])
def test_nan_perturbation_fails_even_if_the_policy_ignores_it(norm):
    outputs = evaluate(THRESHOLD_POLICY, ConstantAttack(budget=1, value=np.nan, norm=norm))
    assert outputs["status"] == Status.DIVERGED
    assert np.isnan(outputs["returns"]).all() and np.isnan(outputs["spent"])


def test_invalid_action_of_a_function_fails():
    policy = deep.Policy.from_function(lambda x: 2, TWO_STATE_ENV)
    assert evaluate(policy)["status"] == Status.DIVERGED


@pytest.mark.parametrize(
    ("budget", "value", "expected_return", "expected_norm"),
    [(0.25, 1, 10, 0.25), (1, 1, 14, 1), (0, 1, 9, 0), (1, 0, 9, 0)]
    + [(1, value, np.nan, np.nan) for value in (2, 0.5, np.nan)],
)
def test_share_of_replaced_actions_is_enforced(budget, value, expected_return, expected_norm):
    attack = ConstantAction(budget=9, action_budget=budget, value=float(value))
    outputs = evaluate(THRESHOLD_POLICY, attack)
    assert_array_equal(
        [outputs["return"], outputs["action_spent"]], [expected_return, expected_norm]
    )
    assert (outputs["status"] == Status.DIVERGED) == np.isnan(expected_return)
    assert outputs["spent"] == outputs["flip_rate"] == 0


@pytest.mark.parametrize(
    ("budget", "value", "expected"),
    [(0.5, -np.inf, (4, 0.5)), (100, 50, (40, 10)), (0.5, np.nan, (np.nan, np.nan))],
)
def test_change_of_a_continuous_action_is_enforced(budget, value, expected):
    outputs = evaluate(ECHO_POLICY, ConstantAction(budget=float(budget), value=float(value)))
    assert_array_equal([outputs["return"], outputs["action_spent"]], expected)


def test_random_action_replaces_a_discrete_action_by_another():
    assert evaluate(THRESHOLD_POLICY, RandomAction(budget=0.5))["return"] == 9 + 5 * 0.5


def test_sampling_smoothing_and_action_noise_are_independent_and_paired():
    options = {"output": "gaussian", "deterministic": False}
    env = ECHO_ENV.replace(unit=2.0)
    policy = deep.Policy.from_function(lambda x: (x, np.log(0.3)), env, **options)
    outputs = evaluate(policy, RandomAction(budget=0.5), num_episodes=4000, smoothing=0.2)
    assert_allclose(outputs["return"], 6, atol=0.07)
    assert_allclose(outputs["returns"].var(), 4 * (0.3**2 + 0.5**2 + (2 * 0.2) ** 2), rtol=0.06)
    assert outputs["flip_rate"] == 0


def test_episode_is_certified_only_if_every_step_is_certified_and_clean():
    # The margin is 2.5 - 3 * radius at the first step, and 0.5 - radius afterwards.
    parameters = {"actor.0.kernel": [[3, 0], [1, 0]], "actor.0.bias": [0, 0.5]}
    policy = deep.Policy.from_parameters(LONG_ENV, MLP(hidden=()), parameters)
    for radius, action_budget, expected in ((0.4, 0, [1, 1]), (0.6, 0, [0.1, 0]), (0.4, 1, [1, 0])):
        attack = RandomAction(budget=float(action_budget))
        outputs = evaluate(policy, attack, certify=radius)
        assert_allclose([outputs["certified"], outputs["certified_episodes"]], expected)
    truncated = evaluate(policy, RandomAction(budget=0.0), certify=0.4, max_steps=9)
    assert truncated["certified_episodes"] == 0


def test_bound_on_the_change_of_a_linear_action_is_attained():
    parameters = {"actor.0.kernel": [[1, 0], [-2, 0]], "actor.0.bias": [0, 0]}
    architecture = MLP(hidden=(), head="gaussian", std=None)
    policy = deep.Policy.from_parameters(ECHO_ENV, architecture, parameters)
    outputs = evaluate(policy, deep.PGD(budget=0.1), certify=0.1)
    for name in ("action_change", "action_change_bound", "mean_action_change_bound"):
        assert_allclose(outputs[name], 0.3, atol=1e-3)
    assert outputs["action_change"] <= outputs["mean_action_change_bound"]


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (THRESHOLD_POLICY, {"attack": deep.PGD(budget=1)}, "needs gradients"),
        (THRESHOLD_POLICY, {"certify": 0.1}, "known ReLU or tanh layers"),
        (ECHO_POLICY, {"attack": deep.Timed(budget=1)}, "Timed requires discrete"),
        (ECHO_POLICY, {"attack": deep.PGD(budget=1, loss="margin")}, "requires discrete"),
        (ECHO_POLICY, {"attack": deep.FGSM(budget=1, target=0)}, "pass a function"),
        (ECHO_POLICY, {"attack": deep.PGD(budget=1, norm="l0")}, "unbounded feature"),
        (ECHO_POLICY, {"attack": deep.BitFlip()}, "not binary"),
        (ECHO_POLICY, {"noise": "sampled"}, "deterministic=False"),
    ],
)
def test_unsupported_combinations_raise(policy, settings, message):
    with pytest.raises(jp.InputError, match=message):
        deep.Evaluation(policy=policy, **settings)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (jnp.zeros(2), r"return \(state, array\)"),
        ((0, jnp.zeros(3)), r"perturb_observation returned shape \(3,\)"),
        ((0.5, jnp.zeros(2)), r"float32\[\].* but init returned .*int32\[\]"),
    ],
)
def test_invalid_results_of_a_stateful_attack_raise(result, message):
    class InvalidAttack(CountingAttack):
        def perturb_observation(self, state, key, victim, observation, step):
            return result

    with pytest.raises(jp.InputError, match=message):
        evaluate(ECHO_POLICY, InvalidAttack(budget=1))
