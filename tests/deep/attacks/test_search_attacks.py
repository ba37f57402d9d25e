"""Tests of the attacks that the ensemble adds, against linear programs and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.tabular_attacker import (
    ACTION_COUNT,
    HORIZON,
    STATE_COUNT,
    compute_lowest_return,
    find_reachable_actions,
    make_tabular_policy,
    make_tabular_problem,
)

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.attacks.actuators import DirectActuator, GradientActuator
from jaxrl_poison.deep.attacks.adversary import LearnedAttack, make_adversary_environment
from jaxrl_poison.deep.attacks.gradient import MAD, CriticAttack, TargetedPGD
from jaxrl_poison.deep.attacks.look_ahead import LookAhead
from jaxrl_poison.deep.attacks.policy_search import PolicySearch
from jaxrl_poison.deep.attacks.profile import ObservationProfile
from jaxrl_poison.deep.attacks.switch import AttackSwitch
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.deep.threats import Threat

KEY = jax.random.key(0)
PARAMS, Q_VALUES = make_tabular_problem(seed=1)
TABULAR_POLICY = make_tabular_policy(PARAMS, Q_VALUES)
GAINS = np.array([0.3, -0.4, 0.1])
OBSERVATION = jnp.array([0.5, 0.5, 0.0])


@pytest.fixture(scope="module")
def linear_policy():
    """The torque is `GAINS` times the observation, and the critic's value is the torque."""
    arrays = {
        "actor.0.kernel": GAINS[:, None],
        "actor.0.bias": np.zeros(1),
        "critic.0.0.kernel": np.array([[0.0], [0.0], [0.0], [1.0]]),
        "critic.0.0.bias": np.zeros(1),
    }
    architecture = MLP(hidden=(), head="gaussian", std=None, critic="action")
    return deep.Policy.from_parameters("Pendulum-v1", architecture, arrays)


def test_gradient_actuator_forces_exactly_the_reachable_actions():
    victim, threat = TABULAR_POLICY.make_victim(KEY), Threat(budget=0.3)

    def is_forced(observation, action):
        change = GradientActuator().compute_perturbation(victim, threat, observation, action)
        return victim(observation + change).argmax() == action

    compute_table = jax.jit(jax.vmap(jax.vmap(is_forced, (None, 0)), (0, None)))
    expected = find_reachable_actions(Q_VALUES, 0.3)
    assert STATE_COUNT < expected.sum() < expected.size
    assert_array_equal(compute_table(jnp.eye(STATE_COUNT), jnp.arange(ACTION_COUNT)), expected)


@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
def test_continuous_attacks_reach_the_dual_norm(linear_policy, norm, dual_order):
    threat, victim = {"budget": 0.2, "norm": norm}, linear_policy.make_victim(KEY)
    members = TargetedPGD(target=[1.0], **threat), CriticAttack(**threat), MAD(**threat)
    switch = AttackSwitch(members=members, **threat)
    compute_change = jax.jit(lambda attack: GAINS @ attack(KEY, victim, OBSERVATION))
    attacks = *members, TargetedPGD(target=[-1.0], **threat)
    highest, critic, mad, lowest = (compute_change(switch.select_member(each)) for each in attacks)
    expected = 0.2 * np.linalg.norm(GAINS, dual_order)
    assert_allclose([highest, -critic, abs(mad), -lowest], expected, rtol=0.02)
    assert switch.select_member(MAD(steps=3, **threat)) is None


def test_adversary_environment_steps_the_perturbed_victim_and_negates_rewards(linear_policy):
    env = make_adversary_environment(linear_policy.env, linear_policy, Threat(budget=0.01))
    assert isinstance(env.actuator, DirectActuator) and env.action_shape == (3,)
    keys = derive_keys(make_philox_key(KEY), 0, 2)
    state = env.reset(keys[0])
    torque = GAINS @ (state.observation + 0.01 * np.array([1, -0.5, -1]))
    expected_state, expected = linear_policy.env.step(keys, state, jnp.array([torque]))
    next_state, outcome = jax.jit(env.step)(keys, state, jnp.array([7.0, -0.5, -1.0]))
    assert_allclose(next_state.observation, expected_state.observation, rtol=1e-5)
    assert_allclose([outcome.score, outcome.reward], -expected.score, rtol=1e-5)


def test_policy_search_has_a_signal_while_all_returns_are_equal():
    # Episodes of 12 steps all score 12, and the attacker can only move the cart.
    params = deep.environment("CartPole-v1").params
    params = params.replace(max_steps_in_episode=12, theta_threshold_radians=100.0)
    env = deep.environment("CartPole-v1", params, unit="raw")
    policy = deep.Policy.from_function(lambda x: jnp.stack([x[1], -x[1]]), env=env)
    profile = ObservationProfile(mean=np.zeros(4), scale=[1e3, 1, 1e3, 1e3], initial=np.zeros(4))
    adversary = make_adversary_environment(env, policy, Threat(budget=3), DirectActuator())
    search = PolicySearch(env=adversary, profile=profile, population=16, max_generations=3)
    outputs = jp.sweep(search, seeds=8)
    assert (outputs["return"] == 12).all()
    # The greatest speed needs one force throughout, which many random kernels do not give.
    speeds = 0.195 * np.arange(1, 11)
    for slope, bias in outputs["kernel"].values[:, [1, -1], 1]:
        direction = -np.sign(bias)
        seen_speeds = direction * speeds + 3 * np.tanh(3 * (slope * direction * speeds + bias))
        assert (direction * seen_speeds < 0).all()


def test_look_ahead_is_optimal_without_noise_and_cannot_foresee_noise():
    envs, optima = {}, []
    for slip_probability in (0, 0.5):
        params, _ = make_tabular_problem(1, slip_probability)
        envs[str(slip_probability)] = TABULAR_POLICY.env.replace(params=params)
        optima.append(compute_lowest_return(params, find_reachable_actions(Q_VALUES, 0.3)))
    attack = LookAhead(
        budget=0.3, horizon=HORIZON, period=HORIZON, actuator=GradientActuator(), critic_weight=0
    )
    evaluation = deep.Evaluation(policy=TABULAR_POLICY, attack=attack.replace(width=32))
    exact, noisy = jp.sweep(evaluation, {"policy.env": envs})["return"].values.ravel()
    assert_allclose(exact, optima[0], rtol=0.01)
    # The plan that is best for the episode's own random numbers would beat every policy.
    assert noisy > optima[1]


def test_invalid_attacks_raise(linear_policy):
    tabular_env, threat = TABULAR_POLICY.env, Threat(norm="l0", budget=1)
    calls = {
        "an action from 0 to 2": lambda: TargetedPGD(budget=1, target=1.5).check(tabular_env),
        "direction of shape": lambda: TargetedPGD(budget=1, target=1).check(linear_policy.env),
        "requires a policy with a critic": lambda: CriticAttack(budget=1)(
            KEY, TABULAR_POLICY.make_victim(KEY), jnp.zeros(STATE_COUNT)
        ),
        "period must be at most": lambda: LookAhead(budget=1, horizon=4, period=5),
        "trained in make_adversary_env": lambda: LearnedAttack(budget=1, attacker=linear_policy),
        "got 'l0'": lambda: make_adversary_environment(tabular_env, TABULAR_POLICY, threat),
    }
    for expected, call in calls.items():
        with pytest.raises(jp.InputError, match=expected):
            call()
