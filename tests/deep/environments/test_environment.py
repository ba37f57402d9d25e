import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.environments.construction import replace_unit

KEY = jax.random.key(0)


def test_minatar_repeats_the_last_action_with_probability_one_tenth():
    env = deep.environment("Breakout-MinAtar")
    state = env.reset(KEY)._replace(last_action=jnp.int32(1))
    keys = jax.random.split(jax.random.key(1), (2000, 2))
    next_states, _ = jax.jit(jax.vmap(lambda keys: env.step(keys, state, 2)))(keys)
    positions = next_states.simulator_state.pos
    assert_allclose((positions == 3).mean(), 0.1, atol=0.02)
    assert set(np.unique(positions)) == {3, 5}


def test_discrete_observations_are_one_hot():
    env = deep.environment("FrozenLake-misc")
    assert env.binary and env.reset(KEY).observation.sum() == 1


@pytest.mark.parametrize(
    ("name", "feature", "value"),
    [("GaussianBandit-misc", 0, -3), ("MemoryChain-bsuite", 2, -1), ("MetaMaze-misc", 13, 10)],
)
def test_violated_declared_bounds_do_not_restrict_attacks(name, feature, value):
    env = deep.environment(name)
    low, high = (
        np.broadcast_to(bound * env.unit, env.shape) for bound in env.get_observation_bounds()
    )
    assert low[feature] < value < high[feature]
    assert np.isfinite(low[1]) and np.isfinite(high[1])


def test_last_step_of_discounting_chain_terminates():
    env = deep.environment("DiscountingChain-bsuite")
    keys = jax.random.split(KEY, (100, 2))
    _, outcome = jax.lax.scan(lambda state, keys: env.step(keys, state, 4), env.reset(KEY), keys)
    assert_array_equal(np.flatnonzero(outcome.terminated), [99])


@pytest.mark.parametrize("name", ["Pendulum-v1", "MountainCarContinuous-v0"])
def test_continuous_actions_are_clipped_and_match_gymnasium(name):
    env, reference = deep.environment(name, unit="raw"), gymnasium.make(name).unwrapped
    actions = np.float32(np.random.default_rng(0).normal(0, 2, (30, 1)))

    @jax.jit
    def run_actions(state):
        def take_step(state, action):
            state, outcome = env.step(jax.random.split(KEY), state, action)
            return state, (state.observation, outcome.score)

        return jax.lax.scan(take_step, state, actions)[1]

    state = jax.jit(env.reset)(KEY)
    fields = ("theta", "theta_dot") if name == "Pendulum-v1" else ("position", "velocity")
    reference.state = np.array([getattr(state.simulator_state, field) for field in fields])
    space = reference.action_space
    steps = [reference.step(action.clip(space.low, space.high)) for action in actions]
    observations, rewards = run_actions(state)
    assert (env.is_continuous, env.action_shape) == (True, (1,))
    assert_allclose(observations, [step[0] for step in steps], atol=1e-3)
    assert_allclose(rewards, [step[1] for step in steps], atol=1e-3)


def test_named_units_change_neither_the_input_unit_nor_each_other():
    default, raw = deep.environment("CartPole-v1"), deep.environment("CartPole-v1", unit="raw")
    assert raw.unit == 1
    assert_array_equal(raw.input_unit, default.unit)
    assert_array_equal(replace_unit(raw, "std").unit, default.unit)
    with pytest.raises(jp.InputError, match="unit must be numbers or one of 'raw', 'std'"):
        deep.environment("CartPole-v1", unit="sd")
