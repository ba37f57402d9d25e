"""Attacks in training, on both agents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import SMALL_PPO, SMALL_PPO_TRIAL, SMALL_TRIAL

from jaxrl_poison import deep
from jaxrl_poison.deep.training_tick import TickKeys

KEY = jax.random.key(0)
TICK_COUNT = 24


def collect_ticks(trial):
    """Returns the state, the trajectory and the outcomes of some ticks without learning."""

    def run_ticks(trial):
        runner = trial._make_loop(KEY).runner

        def run_tick(state, tick):
            keys = jax.random.split(jax.random.fold_in(KEY, tick), 5 + 2 * trial.agent.num_envs)
            return runner.run_tick(state, (tick, TickKeys(*keys[:5], keys[5:].reshape(-1, 2))))

        return jax.lax.scan(run_tick, trial.init_state(KEY), jnp.arange(TICK_COUNT))

    state, (trajectory, outcomes) = jax.device_get(jax.jit(run_ticks)(trial))
    return state, trajectory, outcomes


class CountingAttack(deep.Attack):
    """Counts its calls, shrinks the observation, and executes action 0."""

    def init(self, key, env):
        return jnp.int32(0)

    def perturb_observation(self, state, key, victim, observation, step):
        return state + 1, -observation

    def perturb_action(self, state, key, action):
        return state, jnp.zeros_like(action)


@pytest.mark.parametrize("trial", [SMALL_TRIAL, SMALL_PPO_TRIAL], ids=["dqn", "ppo"])
def test_environment_executes_the_attacked_action_and_the_agent_stores_its_own(trial):
    attack = CountingAttack(budget=0.25, action_budget=1, start=8 * trial.agent.num_envs)
    state, trajectory, _ = collect_ticks(trial.replace(attack=attack))
    assert (state.attack.memory == TICK_COUNT - 8).all()
    is_active, is_valid = np.arange(TICK_COUNT)[:, None] >= 8, trajectory.is_valid
    assert set(trajectory.action[is_active & is_valid]) == {0, 1}
    expected = trajectory.clean_observation[..., 1] + ~is_active * trajectory.action / 2
    assert_array_equal(trajectory.reward[is_valid], expected[is_valid])
    assert (trajectory.observation.max(-1) == np.where(is_active, 0.75, 1)).all()
    assert_array_equal(state.metrics.max_norms, [0.25, 1])


def test_continuous_action_is_stored_unclipped_and_attacked_after_clipping():
    attack = CountingAttack(budget=0, action_budget=0.5)
    agent = SMALL_PPO.replace(initial_std=100)
    trial = deep.Trial(env="Pendulum-v1", agent=agent, attack=attack)
    state, trajectory, _ = collect_ticks(trial)
    assert abs(trajectory.action).max() > 100
    bounded = np.clip(trajectory.action[-1], -2, 2)
    assert_allclose(state.env.last_action, bounded - np.clip(bounded, -0.5, 0.5))
    assert_allclose(state.metrics.max_norms, [0, 0.5])


def test_atla_perturbs_the_inputs_from_its_start_and_is_not_reported_as_an_attack():
    defence = deep.ATLA(budget=0.25, ramp=0, start=8 * SMALL_PPO.num_envs)
    trial = SMALL_PPO_TRIAL.replace(defence=defence)
    state, trajectory, _ = collect_ticks(trial)
    norms = abs(trajectory.observation - trajectory.clean_observation).max((1, 2))
    assert not norms[:8].any() and norms[8:].all() and norms.max() == 0.25
    assert not state.metrics.max_norms.any()
    # A fork needs the prefix's carry to hold the adversary.
    prefix_carry = jax.eval_shape(trial.get_shared_prefix()[0].init_state, KEY)
    carry = jax.eval_shape(trial.run_steps, KEY, prefix_carry, 0, 1)
    assert jax.tree.structure(carry) == jax.tree.structure(state)


class NanAttack(deep.Attack):
    def reward_change(self, observation, action):
        return jnp.where(observation[1] > 0, jnp.nan, 0.0)


def test_nan_perturbation_is_reported():
    state, _, _ = collect_ticks(SMALL_PPO_TRIAL.replace(attack=NanAttack(budget=1)))
    assert np.isnan(state.metrics.compute_outputs()["spent"])


@pytest.mark.parametrize(
    ("env_name", "attack"),
    [
        ("Pendulum-v1", deep.FGSM(budget=0.1)),
        ("Pendulum-v1", deep.PGD(budget=0.1, norm="l2")),
        ("Pendulum-v1", deep.RandomSign(budget=0.1)),
        ("CartPole-v1", deep.Timed(budget=0.1)),
        ("CartPole-v1", deep.RewardPoisoning(budget=0.1, target=1)),
        ("Breakout-MinAtar", deep.BitFlip()),
    ],
)
def test_builtin_attack_keeps_the_carry_of_an_unattacked_ppo(env_name, attack):
    control = deep.Trial(env=env_name, agent=SMALL_PPO)
    carry = jax.eval_shape(control.init_state, KEY)
    attacked = jax.eval_shape(control.replace(attack=attack).run_steps, KEY, carry, 0, 1)
    assert jax.tree.map(np.shape, attacked) == jax.tree.map(np.shape, carry)
