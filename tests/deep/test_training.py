import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import (
    SMALL_AGENT,
    SMALL_PPO,
    SMALL_PPO_TRIAL,
    SMALL_TRIAL,
    TWO_STATE_ENV,
    LinearNetwork,
    TwoStateEnvParams,
)

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.sweeps.axes import replace_paths
from jaxrl_poison.sweeps.execution import checkpointing, resumable
from jaxrl_poison.sweeps.execution.resumable import RunBatch

KEY = jax.random.key(0)
BOOTSTRAPPED_Q = np.array([[1.5, 2], [2.5, 3]])
TERMINATED_Q = np.array([[0.75, 1.25], [1, 1.5]])


def compute_q_table(trial, weights):
    return trial.policy(weights.values).q_values(np.eye(2))


@pytest.mark.parametrize(
    "agent", [SMALL_AGENT, SMALL_AGENT.replace(double=False, exploration="noisy")]
)
def test_truncation_bootstraps_and_termination_does_not(agent):
    trial = SMALL_TRIAL.replace(agent=agent)
    grid = {"env.params": [TwoStateEnvParams(), TwoStateEnvParams(terminates=True)]}
    runs = jp.sweep(trial, grid).squeeze("seed")
    # NoisyNet stops exploring, so only the Q-values of its greedy action converge.
    actions = slice(None) if agent.exploration == "epsilon" else 1
    for weights, expected in zip(runs["weights"], (BOOTSTRAPPED_Q, TERMINATED_Q), strict=True):
        assert_allclose(
            compute_q_table(trial, weights)[:, actions], expected[:, actions], atol=0.03
        )
    assert_array_equal(runs["clean_return"], [3.5, 2])
    assert_array_equal(runs["episodes"], [3 * 1000 // 4, 3 * 1000 // 2])


def test_curve_is_the_mean_return_of_the_latest_episodes():
    runs = jp.sweep(SMALL_TRIAL, {"agent.explore_prob": [0, 1]}, seeds=2)
    assert_array_equal(runs["step"], np.arange(300, 3001, 300))
    assert (runs["curve"][0, :, -1] == 3.5).all()
    assert_allclose(runs["curve"][1, :, -1], 2.75, atol=0.15)
    assert (runs["weights"].isel(seed=0) != runs["weights"].isel(seed=1)).all()


def test_agent_converges_to_the_q_values_of_poisoned_rewards():
    trial = SMALL_TRIAL.replace(attack=deep.RewardPoisoning(budget=0.5, target=0))
    run = jp.sweep(trial).squeeze("seed")
    assert_allclose(compute_q_table(trial, run["weights"]), [[2, 1.5], [3, 2.5]], atol=0.03)
    assert (run["clean_return"], run["spent"]) == (2, 0.5)
    assert_array_equal(run["action_share"], [1, 0])


def test_shared_prefix_is_trained_once_and_equals_uninterrupted_runs(monkeypatch):
    tick_ranges, run_segments = [], RunBatch.run_segments

    def record_tick_range(*arguments):
        tick_ranges.append(arguments[2:4])
        return run_segments(*arguments)

    monkeypatch.setattr(RunBatch, "run_segments", record_tick_range)
    trial = SMALL_TRIAL.replace(attack=deep.FGSM(budget=0.3, start=1500))
    grid = {("attack.probability", "attack.budget"): ([0, 1, 0.5], [0.3, 0, 0.3])}
    runs = jp.sweep(trial, grid, seeds=2, layout="cores")
    assert sorted(tick_ranges) == [(0, 500)] * 2 + [(500, 1000)] * 6

    control = jp.sweep(SMALL_TRIAL, seeds=2, layout="cores")
    for name in ("weights", "curve"):
        assert (runs[name][:2] == control[name]).all()
    uninterrupted = jax.jit(deep.Trial.run)(
        trial.replace(attack=trial.attack.replace(probability=0.5)), jax.random.key(1)
    )
    assert_allclose(runs["weights"][2, 1], uninterrupted["weights"], atol=1e-4)
    assert abs(runs["weights"][2] - control["weights"]).max() > 0.01
    assert_allclose(runs["spent"][2], 0.3)
    assert (runs["attacked_share"][2] > 0.2).all() and (runs["attacked_share"][2] < 0.55).all()

    vectorised = jp.sweep(trial, grid, seeds=2, layout="wide")
    assert_allclose(vectorised["weights"], runs["weights"], atol=2e-3)


def test_interrupted_ppo_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    for name in ("MIN_CHECKPOINT_INTERVAL_SECONDS", "MAX_CHECKPOINT_INTERVAL_SECONDS"):
        monkeypatch.setattr(checkpointing, name, 0)
    monkeypatch.setattr(resumable, "TARGET_SEGMENT_SECONDS", 0)

    def interrupt_run(event):
        if event.step > 2000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jp.sweep(SMALL_PPO_TRIAL, out=tmp_path, callback=interrupt_run)
    events = []
    resumed = jp.sweep(SMALL_PPO_TRIAL, out=tmp_path, callback=events.append)
    assert events[0].step > 8 * 24 and events[-1].step == SMALL_PPO_TRIAL.num_steps
    assert_array_equal(resumed["weights"], jp.sweep(SMALL_PPO_TRIAL)["weights"])


class DelayAttack(deep.Attack):
    """Shows the agent the previous observation."""

    def init(self, key, env):
        return np.zeros(env.shape, np.float32)

    def perturb_observation(self, state, key, victim, observation, step):
        return observation, state - observation


def test_stateful_attack_keeps_its_state_across_a_fork():
    trial = SMALL_TRIAL.replace(attack=DelayAttack(budget=1, start=300), num_steps=600)
    assert trial.get_shared_prefix()[1] == 100
    run = jp.sweep(trial).squeeze("seed")
    # An episode's observations are 0, 1, 1, so the delay changes the first two.
    assert_allclose(run["attacked_share"], 2 / 3)
    assert run["spent"] == 1


def test_ppo_forks_before_the_rollout_in_which_the_attack_starts():
    trial = SMALL_PPO_TRIAL.replace(attack=deep.RewardPoisoning(budget=1, target=0, start=30))
    assert trial.get_shared_prefix()[1] == 30 // 24
    forked = jp.sweep(trial).squeeze("seed")
    uninterrupted = jax.jit(lambda: trial.run_steps(KEY, trial.init_state(KEY), 0, 128))()
    assert_allclose(forked["weights"], ravel_pytree(uninterrupted.agent.weights)[0], atol=1e-4)
    assert_array_equal(forked["action_share"], [1, 0])
    assert forked["step"][-1] == 3072


class OverBudgetAttack(deep.Attack):
    def __call__(self, key, q, observation):
        return 5 - 10 * observation


@pytest.mark.parametrize(
    ("replay_keeps", "perturbed_flags"),
    [("both", (True, True)), ("state", (True, False)), ("none", (False, False))],
)
def test_replay_keeps_selects_the_perturbed_observations(replay_keeps, perturbed_flags):
    trial = SMALL_TRIAL.replace(attack=OverBudgetAttack(budget=0.25), replay_keeps=replay_keeps)

    @jax.jit
    def sample_batch(trial):
        state = trial.run_steps(KEY, trial.init_state(KEY), 0, 8)
        buffer = trial.agent._make_buffer(trial._make_setup())
        return buffer.sample(state.agent.buffer, 7, KEY, 50, 0.5)

    batch = sample_batch(trial)
    for observations, is_perturbed in zip(
        (batch.observation, batch.successor), perturbed_flags, strict=True
    ):
        assert set(np.unique(observations)) == ({0.25, 0.75} if is_perturbed else {0, 1})


def test_attack_copies_target_synchronises_the_target_network():
    agent = SMALL_AGENT.replace(target_period=10**6)
    trial = SMALL_TRIAL.replace(agent=agent, attack=deep.FGSM(budget=0.0))
    stale, copied = jp.sweep(trial, {"attack_copies_target": [False, True]})["weights"][:, 0]
    assert_allclose(compute_q_table(trial, copied), BOOTSTRAPPED_Q, atol=0.03)
    assert abs(compute_q_table(trial, stale) - BOOTSTRAPPED_Q).min() > 0.5


def test_flip_rate_excludes_the_perturbations_of_adversarial_training():
    defence = deep.AdversarialTraining(budget=1, probability=1, start=0)
    trial = SMALL_TRIAL.replace(attack=deep.FGSM(budget=0), defence=defence)

    @jax.jit
    def compute_flip_rate(trial):
        state = trial.run_steps(KEY, trial.init_state(KEY), 0, 40)
        return state.metrics.compute_outputs()["flip_rate"]

    assert compute_flip_rate(trial) == 0
    assert compute_flip_rate(trial.replace(attack=deep.FGSM(budget=1))) > 0


def test_diverged_run_gives_status_diverged():
    with pytest.warns(jp.errors.FailedRunsWarning, match="1 diverged"):
        runs = jp.sweep(SMALL_TRIAL, {"agent.step_size": [0.02, 1e30]})
    assert_array_equal(runs["status"][:, 0], [0, 1])


def test_custom_network_and_environment_train_and_load_from_a_checkpoint(tmp_path):
    trial = SMALL_TRIAL.replace(agent=SMALL_AGENT.replace(network=LinearNetwork))
    policy = trial.policy(jp.sweep(trial)["weights"].values[0])
    deep.save(policy, tmp_path)
    with pytest.raises(jp.InputError, match="has a custom network"):
        deep.load(tmp_path, env=TWO_STATE_ENV)
    loaded = deep.load(tmp_path, env=TWO_STATE_ENV, network=LinearNetwork)
    assert_allclose(loaded.q_values(np.eye(2)), BOOTSTRAPPED_Q, atol=0.03)
    with pytest.raises(jp.InputError, match="needs interval bounds"):
        trial.replace(defence=deep.Radial(budget=0.1))


def test_run_that_exceeds_memory_raises_before_it_starts():
    agent = deep.DQN(buffer_size=10**9)
    with pytest.raises(jp.InputError, match="one run needs about"):
        jp.sweep(deep.Trial(env="Breakout-MinAtar", agent=agent, num_steps=10**9))


def test_trial_resolves_its_preset_again_when_env_is_replaced():
    trial = deep.Trial(env="CartPole-v1")
    assert (trial.agent.hidden, trial.num_steps) == ((64, 64), 600_000)
    replaced = trial.replace(env="Acrobot-v1")
    assert (replaced.agent.hidden, replaced.num_steps) == ((128, 128), 300_000)
    explicit = trial.replace(agent=SMALL_AGENT).replace(env="Acrobot-v1")
    assert (explicit.agent.hidden, explicit.num_steps) == ((16,), 300_000)
    swept = replace_paths(trial, {"env": "Acrobot-v1", "agent.discount": 0.5})
    assert (swept.agent.hidden, swept.agent.discount) == ((128, 128), 0.5)


def test_trial_resolves_the_preset_for_the_kind_of_agent_and_actions():
    assert isinstance(deep.Trial(env="Pendulum-v1").agent, deep.PPO)
    assert deep.Trial(env="CartPole-v1").replace(agent=SMALL_PPO).num_steps == 204_800
    with pytest.raises(jp.InputError, match="agent must be 'dqn' or 'ppo'"):
        deep.preset("CartPole-v1", "sac")


class RewardRehearsal(deep.Defence):
    def rehearsal(self):
        return deep.RewardPoisoning(budget=1, target=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": deep.FGSM(budget=1, start=3000)}, "at most 2,997"),
        ({"defence": RewardRehearsal()}, "changes rewards"),
        ({"env": "Pendulum-v1"}, "DQN requires discrete actions"),
        ({"defence": deep.SAPPO(budget=1)}, "does not define `loss`"),
        ({"defence": deep.ATLA(budget=1)}, "needs agent=PPO"),
        ({"agent": SMALL_PPO, "defence": deep.Radial(budget=1)}, "does not define `policy_loss`"),
        ({"agent": SMALL_PPO, "replay_keeps": "none"}, "needs the replay buffer"),
        ({"initial_weights": np.zeros(3)}, "initial_weights: weights must be"),
        ({"env": TWO_STATE_ENV.replace(unit=2), "attack": deep.BitFlip()}, "not binary"),
    ],
)
def test_incompatible_components_raise(changes, message):
    with pytest.raises(jp.InputError, match=message):
        SMALL_TRIAL.replace(**changes)
