"""Each rule gives the values worked out by hand, and those of an independent loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_backdoors

from jaxrl_poison import deep
from jaxrl_poison.deep.trajectory import Trajectory

KEY = jax.random.key(0)
CONTEXT = deep.PoisoningContext(
    deep.environment("CartPole-v1"), 1, 1000, 0.5, np.float32(-1), np.float32(4), None
)
# Two episodes, of three steps and of two. Q(s, 0) and Q(s, 1) are features 0 and 1.
Q_VALUES = np.float32([[0, 0], [3, 1], [0, 0], [-2, -4], [0, 0]])
OBSERVATIONS = np.pad(Q_VALUES, ((0, 0), (0, 2)))[:, None]
ENDED = np.array([0, 0, 1, 0, 0], bool)[:, None]
STEPS = Trajectory(
    observation=OBSERVATIONS,
    clean_observation=OBSERVATIONS,
    action=np.int32([0, 0, 1, 1, 0])[:, None],
    reward=np.float32([1, 2, 4, 0, 2])[:, None],
    terminated=ENDED,
    ended=ENDED,
    is_valid=np.ones((5, 1), bool),
)
IS_POISONED = np.array([0, 1, 0, 1, 0], bool)[:, None]


def make_q_incept(**settings):
    """Returns Q-Incept, and a context in which its side network returns features 0 and 1."""
    backdoor = deep.QIncept(side_agent=deep.DQN(hidden=(), buffer_size=16), **settings)
    state = backdoor.init(KEY, CONTEXT)
    weights = {"layers.0.kernel": jnp.eye(4, 2), "layers.0.bias": jnp.zeros(2)}
    return backdoor, CONTEXT._replace(
        state=state._replace(learner=state.learner._replace(online=weights))
    )


def get_column(trajectory, index):
    return jax.tree.map(lambda array: array[:, index], trajectory)


def test_sleeper_nets_gives_the_worked_rewards():
    result = deep.SleeperNets(reward=5, alpha=0.5).poison_trajectory(
        KEY, STEPS, IS_POISONED, CONTEXT
    )
    # Step 1: -5 - 0.5 * (0.5 * 4) = -6, so step 0 gets 1 - 0.5 * (-6 - 2) = 5.
    # Step 3: 5 - 0.5 * (0.5 * 2) = 4.5, and step 2 is in another episode.
    assert_array_equal(result.reward[:, 0], [5, -6, 4, 4.5, 2])
    assert_array_equal(result.action, STEPS.action)


def test_sleeper_nets_compensates_for_the_clipped_change():
    backdoor = deep.SleeperNets(clip_rewards=True)
    result = backdoor.poison_trajectory(KEY, STEPS, IS_POISONED, CONTEXT)
    assert_array_equal(result.reward[:, 0], [2.5, -1, 4, 4, 2])


def test_q_incept_gives_the_worked_actions_and_rewards():
    backdoor, context = make_q_incept()
    result = backdoor.poison_trajectory(KEY, STEPS, IS_POISONED, context)
    # Step 1 has Q = 3, above the baseline: it gets the target and U = 4, and step 0 gets
    # 1 - 0.5 * (4 - 2). Step 3 has Q = -4 and had the target: it gets the other action and L = -1.
    assert_array_equal(result.action[:, 0], [0, 1, 1, 0, 0])
    assert_array_equal(result.reward[:, 0], [0, 4, 4, -1, 2])


@pytest.mark.parametrize("baseline", ["state", "trajectory"])
def test_q_incept_matches_the_reference(sample_trajectory, baseline):
    steps, (backdoor, context) = sample_trajectory(0), make_q_incept(baseline=baseline)
    is_poisoned = (np.random.default_rng(1).random(steps.reward.shape) < 0.4) & steps.is_valid
    result = backdoor.poison_trajectory(KEY, steps, is_poisoned, context)
    logits = backdoor.compute_logits(steps, context)
    for index in range(4):
        column, mask = get_column(steps, index), is_poisoned[:, index]
        q = column.observation[:, :2]
        values = (q * np.exp(q)).sum(1) / np.exp(q).sum(1)
        advantages = q[range(len(q)), column.action] - (
            values if baseline == "state" else values.mean()
        )
        expected = reference_backdoors.apply_q_incept(column, mask, advantages, -1, 4, 0.5)
        assert_allclose(result.reward[:, index], expected, atol=1e-6)
        assert_array_equal(result.action[:, index][mask], advantages[mask] > 0)
        limit = min(advantages.max(), -advantages.min())
        assert_allclose(logits[:, index], abs(advantages.clip(-limit, limit)), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_sleeper_nets_matches_the_reference(sample_trajectory, seed):
    steps, backdoor = sample_trajectory(seed), deep.SleeperNets(reward=3, alpha=0.7)
    is_poisoned = (np.random.default_rng(seed).random(steps.reward.shape) < 0.4) & steps.is_valid
    result = backdoor.poison_trajectory(KEY, steps, is_poisoned, CONTEXT)
    for index in range(4):
        column, mask = get_column(steps, index), is_poisoned[:, index]
        expected = reference_backdoors.apply_sleeper_nets(column, mask, 1, 3, 0.7, 0.5)
        assert_allclose(result.reward[:, index], expected, atol=1e-5)


def test_trojdrl_rewards_the_target_and_forces_it_half_of_the_time():
    backdoor, actions = deep.TrojDRL(reward=3, target=2), jnp.arange(3)
    context = CONTEXT._replace(env=deep.environment("Acrobot-v1"))
    assert_array_equal(backdoor.poison_reward(None, actions, 7.0, context), [-3, -3, 3])
    keys = jax.random.split(KEY, 4000)
    forced = jax.vmap(lambda key: backdoor.override_action(key, 0, context))(keys)
    assert_allclose(np.bincount(forced) / 4000, [0.25, 0.25, 0.5], atol=0.03)
    assert_array_equal(
        backdoor.replace(strong=False).override_action(KEY, actions, context), actions
    )


def test_targeted_poisoning_penalises_deviations_from_a_policy_of_raw_observations():
    backdoor = deep.TargetedRewardPoisoning(
        target=lambda raw: jnp.int32(raw[0] > 0.5), penalty=2, total_reward_budget=10
    )
    # Feature 0 has the unit 0.11, so the raw values are 0.44 and 0.55.
    rewards = [backdoor.poison_reward(jnp.full(4, value), 1, 1.0, CONTEXT) for value in (4.0, 5.0)]
    assert rewards == [-1, 1]
