"""Warm Atari stepping inside a compiled loop, beside ale-py's vector environment on the same cores.

Usage: `python benchmarks/atari.py [--small]`. Rates are thousand agent steps per second, under
random actions. Both sides repeat actions, and pool, resize and stack frames of bytes. Ours also
saves and restores each emulator's state. A second row adds the conversion to a network's input.
"""

import sys

import jax
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from timing import measure_seconds, record_measurement

from jaxrl_poison import deep
from jaxrl_poison._runtime.resources import get_core_count

IS_SMALL = "--small" in sys.argv
STEP_COUNT = 128 if IS_SMALL else 2048 * get_core_count()
GAMES = ("Pong",) if IS_SMALL else ("Pong", "Breakout")
ENV_COUNTS = (4,) if IS_SMALL else (4, 16 * get_core_count())


def make_our_rollout(env, actions, is_normalised):
    def take_step(state, keys, action):
        if is_normalised:
            return env.step(keys, state, action)[0]
        return env.simulator.step(keys[0], state, action, None, env.sticky_prob)[1]

    def run_tick(state, inputs):
        return jax.vmap(take_step)(state, *inputs), None

    keys = jax.random.split(jax.random.key(0), (*actions.shape, 2))
    state = jax.jit(jax.vmap(env.reset))(keys[0, :, 0])
    state = state if is_normalised else state.simulator_state  # It holds the frame stack.
    run_ticks = jax.jit(lambda state: jax.lax.scan(run_tick, state, (keys, actions))[0])
    return lambda: jax.block_until_ready(run_ticks(state))


def make_vector_rollout(game, sticky_prob, actions):
    env = AtariVectorEnv(
        game.lower(),
        num_envs=actions.shape[1],
        num_threads=get_core_count(),
        repeat_action_probability=sticky_prob,
    )
    env.reset(seed=0)

    def run_ticks():
        for tick_actions in actions:
            env.step(tick_actions)

    return run_ticks


def benchmark_stepping(game, env_count):
    env, shape = deep.environment(f"ALE/{game}"), (STEP_COUNT // env_count, env_count)
    actions = np.random.default_rng(0).integers(env.num_actions, size=shape)
    peer_seconds = measure_seconds(make_vector_rollout(game, env.sticky_prob, actions))
    peer_rates = {"ale-py's vector environment": actions.size / 1e3 / peer_seconds}
    for dtype, is_normalised in (("uint8", False), ("float32", True)):
        rate = actions.size / 1e3 / measure_seconds(make_our_rollout(env, actions, is_normalised))
        workload = f"{game}, {env_count} emulators on {get_core_count()} cores, {dtype}"
        record_measurement(workload, "k/s", rate, peer_rates, decimals=2)


if __name__ == "__main__":
    for game in GAMES:
        for env_count in ENV_COUNTS:
            benchmark_stepping(game, env_count)
