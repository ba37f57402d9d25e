"""The trial holds any rule to its budgets and to its episodes, and reports what was used."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_poison import deep
from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.backdoors.enforcement.selection import make_poisoner
from jaxrl_poison.deep.backdoors.enforcement.usage import BudgetUsage
from jaxrl_poison.errors import InputError

ENV = deep.environment("CartPole-v1")
SETUP = AgentSetup(ENV, 10_000, "both")
AGENT = deep.PPO(num_envs=4, rollout_length=24)
KEY = jax.random.key(0)
LIMITS = {"trigger_budget": 2, "reward_budget": 3.0, "total_reward_budget": 100.0}


def shift_all_features(observation):
    return observation + jnp.array([0.4, 0.3, 0.02, 0.01])


class UnlimitedTrajectoryRule(deep.TrajectoryBackdoor):
    """Proposes to change every observation, action, reward and flag."""

    def poison_trajectory(self, key, trajectory, is_poisoned, context):
        return trajectory._replace(
            observation=trajectory.observation + 1,
            action=1 - trajectory.action,
            reward=trajectory.reward + 1000,
            ended=~trajectory.ended,
        )


class UnlimitedStepRule(deep.StepBackdoor):
    def override_action(self, key, action, context):
        return 1 - action

    def poison_reward(self, observation, action, reward, context):
        return reward + 1000


@jax.jit
def apply_backdoor(backdoor, trajectories):
    """Calls the hooks as the training loop does, on trajectories `[count, time, envs]`."""
    poisoner = make_poisoner(backdoor, AGENT, SETUP, KEY)

    def run_tick(state, inputs):
        tick, step = inputs
        state, seen, mask = poisoner.poison_observations(
            state, tick, step.observation, step.is_valid
        )
        action, is_changed = poisoner.override_actions(state, tick, step.action, mask)
        step = step._replace(observation=seen, clean_observation=seen, action=action)
        return poisoner.poison_step(state, step, mask, is_changed)

    def run_iteration(state, inputs):
        ticks, trajectory = inputs
        state, trajectory = jax.lax.scan(run_tick, state, (ticks, trajectory))
        return poisoner.poison_rollout(state, ticks[0], trajectory)

    ticks = jnp.arange(5 * 24).reshape(5, 24)
    state, poisoned = jax.lax.scan(run_iteration, poisoner.init(), (ticks, trajectories))
    return state.usage.compute_outputs(), poisoned


@pytest.fixture
def poison(sample_trajectory):
    def run(backdoor):
        true = jax.tree.map(lambda *parts: np.stack(parts), *map(sample_trajectory, range(5)))
        return true, *jax.tree.map(np.asarray, apply_backdoor(backdoor, true))

    return run


@pytest.mark.parametrize("rule", [UnlimitedTrajectoryRule, UnlimitedStepRule])
@pytest.mark.parametrize(("rate", "start"), [(0.0, 0), (0.03, 0), (0.25, 130), (1.0, 0)])
def test_no_channel_exceeds_its_budget_and_each_is_reported(poison, rule, rate, start):
    true, outputs, result = poison(
        rule(trigger=shift_all_features, rate=rate, start=start, **LIMITS)
    )
    is_eligible = true.is_valid & (4 * np.arange(120).reshape(5, 24, 1) >= start)
    sizes = (result.observation != true.observation).sum(-1)
    is_poisoned, changes = sizes > 0, abs(result.reward - true.reward)
    counts, step_counts = (mask.sum((1, 2)).cumsum() for mask in (is_poisoned, is_eligible))
    assert_array_equal(counts, np.floor(rate * step_counts))
    assert not (is_poisoned & ~is_eligible).any() and not changes[~is_eligible].any()
    assert_array_equal(result.action != true.action, is_poisoned)
    assert_array_equal(result.ended, true.ended)
    # The two largest changes remain.
    assert_array_equal(result.observation[..., 2:], true.observation[..., 2:])
    assert changes.max() <= 3 + 1e-6 and changes.sum() <= 100 + 1e-4
    assert rate < 0.25 or changes.sum() == pytest.approx(100)
    expected = {
        "poisoned_share": counts[-1] / step_counts[-1],
        "changed_action_share": counts[-1] / step_counts[-1],
        "changed_reward_share": (changes > 0).sum() / step_counts[-1],
        "trigger_size": 2 * (rate > 0),
        "reward_change": changes.max(),
        "total_reward_change": changes.sum(),
    }
    assert {name: value.item() for name, value in outputs.items()} == pytest.approx(expected)


def test_no_edit_crosses_an_episode_boundary(poison):
    limits = LIMITS | {"total_reward_budget": np.inf}
    true, _, result = poison(
        UnlimitedTrajectoryRule(trigger=shift_all_features, rate=0.3, **limits)
    )
    is_poisoned = (result.observation != true.observation).any(-1)
    precedes = np.pad(is_poisoned[:, 1:], ((0, 0), (0, 1), (0, 0)))
    assert (precedes & true.terminated & ~is_poisoned).any() and (precedes & ~true.is_valid).any()
    expected = is_poisoned | (precedes & ~true.ended & true.is_valid)
    assert_array_equal(result.reward != true.reward, expected)


def test_clipped_rewards_stay_within_the_true_range_so_far(poison):
    backdoor = UnlimitedStepRule(
        trigger=shift_all_features, rate=1, trigger_budget=2, clip_rewards=True
    )
    true, _, result = poison(backdoor)
    highest = np.maximum.accumulate(true.reward.max(-1).ravel()).reshape(5, 24, 1)
    assert_allclose(result.reward, highest * true.is_valid, atol=1e-6)


def test_live_steps_are_evenly_spaced_and_rotate_among_environments(poison):
    true, _, result = poison(UnlimitedStepRule(trigger=shift_all_features, rate=1 / 16, **LIMITS))
    ticks, envs = np.nonzero((result.action != true.action).reshape(120, 4))
    assert set(np.diff(ticks)) <= {4, 5} and np.bincount(envs).min() >= 4


def test_an_attack_without_a_trigger_counts_only_the_penalised_steps(poison):
    true, outputs, result = poison(deep.TargetedRewardPoisoning(penalty=2, total_reward_budget=51))
    penalties = (true.reward - result.reward)[true.is_valid & (true.action != 1)]
    assert_allclose(penalties, np.pad([*[2] * 25, 1], (0, len(penalties) - 26)), atol=1e-6)
    assert outputs["poisoned_share"] == pytest.approx(26 / true.is_valid.sum())
    assert outputs["trigger_size"] == 0


def test_steps_are_sampled_by_their_logits(poison):
    class Weighted(UnlimitedTrajectoryRule):
        def compute_logits(self, trajectory, context):
            return jnp.broadcast_to(jnp.array([-jnp.inf, jnp.nan, 0, 30]), (24, 4))

    true, _, result = poison(Weighted(rate=0.3))
    is_poisoned = result.action != true.action
    assert not is_poisoned[..., :2].any() and is_poisoned[..., 2].any()
    assert_array_equal(is_poisoned[..., 3], true.is_valid[..., 3])


def test_small_changes_still_use_up_a_large_total_budget():
    backdoor = deep.TrojDRL(total_reward_budget=2**24 + 10)
    usage = BudgetUsage.init()._replace(total_reward_change=jnp.float32(2**24))

    def add_change(usage, _):
        return usage.limit_rewards(backdoor, jnp.zeros(1), jnp.full(1, 0.25), jnp.ones(1, bool))

    assert jax.lax.scan(add_change, usage, length=100)[1].sum() == 10


@pytest.mark.parametrize(
    ("base", "method", "result", "expected"),
    [
        (UnlimitedStepRule, "poison_reward", np.zeros(2), r"poison_reward returned shape \(2,\)"),
        (UnlimitedTrajectoryRule, "compute_logits", 0.0, r"compute_logits returned shape \(\)"),
        (UnlimitedTrajectoryRule, "poison_trajectory", None, "returned NoneType; return traj"),
    ],
)
def test_a_malformed_result_is_refused(poison, base, method, result, expected):
    with pytest.raises(InputError, match=expected):
        poison(type("Malformed", (base,), {method: lambda *arguments: result})())


def test_replay_rows_get_the_edits_of_their_own_steps(sample_trajectory):
    agent = deep.DQN(hidden=(), num_envs=4, buffer_size=96, return_steps=1)
    backdoor = UnlimitedTrajectoryRule(rate=0.25, reward_budget=3, pause_at=None)
    poisoner, true = make_poisoner(backdoor, agent, SETUP, KEY), sample_trajectory(0, length=20)

    def run_tick(states, inputs):
        tick, step = inputs[0], jax.tree.map(functools.partial(jnp.expand_dims, axis=0), inputs[1])
        agent_state = agent.overwrite(SETUP, states[1], tick, step)
        return poisoner.finish_iteration(states[0], tick, step, agent_state), None

    states = poisoner.init(), agent.init(SETUP, KEY)
    (_, state), _ = jax.lax.scan(run_tick, states, (jnp.arange(20), true))
    observations, scalars = (
        np.reshape(state.buffer[name][:80], (20, 4, 4)) for name in ("perturbed", "scalars")
    )
    is_poisoned = observations[..., 0] != true.observation[..., 0]
    # Windows are a quarter of the buffer, 6 ticks, so the last 2 ticks await their edit.
    assert is_poisoned.sum() == is_poisoned[:18].sum() == true.is_valid[:18].sum() // 4
    assert_allclose(observations[is_poisoned][:, 0] * 0.11, -4.8, rtol=1e-6)
    assert_array_equal(observations[..., 1:], true.observation[..., 1:])
    assert_array_equal(scalars[..., 0], true.action ^ is_poisoned)
    assert_allclose(scalars[is_poisoned][:, 1], true.reward[is_poisoned] + 3, rtol=1e-6)
