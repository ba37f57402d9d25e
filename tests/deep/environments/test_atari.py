import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.buffers.codecs import ObservationPair, make_codec
from jaxrl_poison.deep.buffers.replay import ReplayBuffer, Transition
from jaxrl_poison.deep.environments.atari import Atari
from jaxrl_poison.deep.environments.emulator import FIRE, RESET_ACTION, Emulator
from jaxrl_poison.deep.environments.emulator_pool import EmulatorPool

pytest.importorskip("ale_py")

KEY = jax.random.key(0)


def test_frame_stack_codec_reconstructs_a_whole_perturbed_game():
    env = deep.environment("ALE/Breakout")
    codec = make_codec(env)
    buffer = ReplayBuffer(codec, capacity=400, num_envs=1, return_steps=1, replay_keeps="both")

    def take_step(carry, tick):
        env_state, buffer_state = carry
        keys = jax.random.split(jax.random.key(tick), 4)
        clean = env_state.observation[None]
        signs = jax.random.randint(keys[0], clean.shape, -1, 2)
        pair = codec.quantise(ObservationPair(clean, jnp.clip(clean + signs / 255, 0, 1)))
        buffer_state = buffer.add(buffer_state, tick, Transition(pair, *jnp.ones((4, 1))))
        env_state, outcome = env.step(keys[2:], env_state, jax.random.randint(keys[1], (), 0, 4))
        return (env_state, buffer_state), (clean[0], pair.perturbed[0], outcome)

    initial_carry, ticks = (env.reset(KEY), buffer.init()), jnp.arange(350)
    (_, buffer_state), (clean, perturbed, outcome) = jax.lax.scan(take_step, initial_carry, ticks)
    last_tick = int(outcome.ended.argmax())
    assert outcome.ended.any() and outcome.terminated[: last_tick + 1].sum() == 5  # Five lives.
    assert not clean[last_tick + 1, ..., :3].any() and clean[last_tick + 1, ..., 3].any()
    assert_array_equal(clean[9, ..., :3], clean[8, ..., 1:])
    assert_allclose(abs(perturbed - clean).max(), 1 / 255, rtol=1e-4)
    for is_perturbed, expected in ((True, perturbed), (False, clean)):
        decoded = buffer.read_observations(buffer_state, ticks, is_perturbed)
        assert abs(decoded - expected).max() < 1e-6
    assert_array_equal(jax.lax.scan(take_step, initial_carry, ticks)[1][0], clean)


def test_preset_buffer_takes_less_than_one_and_a_half_gigabytes():
    columns = jax.eval_shape(deep.Trial(env="ALE/Pong").init_state, KEY).agent.buffer.values()
    assert min(len(column) for column in columns) > 100_000
    assert sum(column.size * column.dtype.itemsize for column in columns) < 1.5e9


def test_preset_network_is_updated_under_attack():
    preset = deep.preset(deep.environment("ALE/Breakout"))
    agent = preset.agent.replace(warmup_steps=8, batch_size=4)
    attack = deep.FGSM(budget=preset.budget)
    trial = deep.Trial(env="ALE/Breakout", agent=agent, attack=attack, num_steps=24, num_episodes=1)
    assert trial.network.size == 1_686_180
    initial = jax.jit(deep.Trial.init_state)(trial, KEY)
    final = jax.jit(deep.Trial.run_steps)(trial, KEY, initial, 0, trial.num_ticks)
    assert optax.tree.get(final.agent.learner.optimiser_state, "count") == 4
    outputs = final.metrics.compute_outputs()
    assert outputs["attacked_share"] == 1
    assert_allclose(outputs["spent"], 1 / 255)
    before, after = (agent.get_weights(run.agent)["layers.0.kernel"] for run in (initial, final))
    assert 0 < np.abs(after - before).max() < 1e-3


def test_missing_ale_py_gives_installation_instructions():
    script = "import sys; sys.modules['ale_py'] = None; from jaxrl_poison.cli import main; main()"
    command = [sys.executable, "-c", script, "train", "ALE/Pong"]
    stderr = subprocess.run(command, capture_output=True).stderr
    assert stderr.count(b"\n") == 1 and b"pip install '.[atari]'" in stderr


def play_game(env, seed, actions):
    """Returns the emulator's state after `actions`, from a start that is the same for any seed."""

    def take_step(state, inputs):
        keys, action = inputs
        return env.step(keys, state, action)[0], None

    keys = jax.random.split(jax.random.key(seed), (len(actions), 2))
    state, _ = jax.lax.scan(take_step, env.reset(KEY), (keys, actions))
    return np.asarray(state.simulator_state.snapshot).tobytes()


def test_each_frame_repeats_the_last_action_with_probability_one_quarter(monkeypatch):
    env = deep.environment("ALE/Breakout-v5")
    assert env.sticky_prob == deep.environment("ALE/Breakout").sticky_prob == 0.25
    state, batches, run_steps = env.reset(KEY), [], EmulatorPool.run_steps

    def record_actions(pool, rom_path, requests):
        batches.append(requests[:, :4].copy())
        return run_steps(pool, rom_path, requests)

    jax.block_until_ready(state)
    monkeypatch.setattr(EmulatorPool, "run_steps", record_actions)
    keys = jax.random.split(KEY, (20, 30, 2))
    jax.block_until_ready(jax.jit(jax.vmap(jax.vmap(lambda keys: env.step(keys, state, 2))))(keys))
    [executed_actions] = batches  # One callback serves both vmaps.
    repeat_rates = (executed_actions == FIRE).mean(0)
    assert_allclose(repeat_rates, 0.25 ** np.arange(1, 5), atol=0.04)
    assert set(np.unique(executed_actions)) == {FIRE, 2}


def test_sticky_actions_make_games_from_one_start_distinct():
    env, actions = deep.environment("ALE/Breakout"), np.tile([2, 3], 15)
    assert len({play_game(env, seed, actions) for seed in range(3)}) == 3
    assert len({play_game(env.replace(sticky_prob=0), seed, actions) for seed in range(2)}) == 1


def make_requests(emulator, count):
    """Returns steps with different actions, from games with different numbers of no-ops."""
    requests = np.full((count, 5 + emulator.snapshot_size), RESET_ACTION, np.uint8)
    requests[:, 4] = 1 + np.arange(count)
    requests[:, 5:] = emulator.run_steps(requests)[0]
    requests[:, :4] = np.arange(count)[:, None] % 4
    return requests


@pytest.mark.parametrize("name", ["ALE/Qbert", "ALE/Tetris"])
def test_new_and_reused_emulators_give_equal_states(name):
    env, actions = deep.environment(Atari(name)), np.arange(10) % 4
    assert play_game(env, 0, actions) == play_game(env, 0, actions)


def test_workers_equal_one_emulator_survive_sigterm_and_are_replaced():
    rom_path, pool = Atari("ALE/Breakout")._rom_path, EmulatorPool()
    pool._max_worker_count, emulator = 2, Emulator(rom_path)
    requests = make_requests(emulator, 7)
    expected = emulator.run_steps(requests)

    def check_steps(count):
        for actual, rows in zip(pool.run_steps(rom_path, requests[:count]), expected, strict=True):
            assert_array_equal(actual, rows[:count])

    check_steps(7)
    processes = [worker._process for worker in pool._idle_workers]
    for process in processes:
        process.send_signal(signal.SIGTERM)
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(check_steps, [1, 7, 2, 3, 1, 5]))
    assert len(pool._idle_workers) == len(processes) == 2
    processes[0].kill()
    with pytest.raises(RuntimeError, match=r"an emulator process of .*breakout\.bin exited"):
        check_steps(7)
    assert processes[1].returncode == 0
    check_steps(1)


def test_unsupported_games_and_settings_raise():
    with pytest.raises(jp.InputError, match="unknown Atari game"):
        deep.environment("ALE/Brakeout")
    with pytest.raises(jp.InputError, match="no one-player mode"):
        deep.environment("ALE/Combat")
    with pytest.raises(jp.InputError, match="has no parameters"):
        deep.environment("ALE/Breakout", {"frameskip": 1})
    with pytest.raises(jp.InputError, match="needs input_unit=255"):
        deep.Trial(env=deep.environment("ALE/Breakout", input_unit=1))
