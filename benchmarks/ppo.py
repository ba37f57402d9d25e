"""Warm PPO throughput through `jp.sweep`, beside rejax and Stable-Baselines3, and under backdoors.

Usage: `python benchmarks/ppo.py [--small] [rejax] [sb3] [backdoors] [defences]`. Rates are thousand
environment steps per second, summed over seeds. `SB3_PYTHON` names the interpreter that has
Stable-Baselines3, by default this one. `--small` divides the steps by 10, as a smoke test.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from agents import SEED_COUNT, measure_sweep_rate, measure_vmap_rate
from timing import measure_seconds, record_measurement

from jaxrl_poison import deep
from jaxrl_poison._runtime.resources import get_core_count
from jaxrl_poison.deep.backdoors.registry import TRIGGERED_BACKDOORS, make_backdoor

STEP_COUNT = 10_240 if "--small" in sys.argv else 102_400
AGENT = deep.PPO(hidden=(64, 64), num_envs=8, rollout_length=128, num_epochs=4, num_minibatches=4)
CARTPOLE = deep.Trial(env="CartPole-v1", agent=AGENT, num_steps=STEP_COUNT)


def benchmark_rejax():
    from rejax_peers import make_rejax_training

    train = make_rejax_training(CARTPOLE)
    train_one = jax.jit(train)

    def train_on_threads():
        keys = jax.random.split(jax.random.key(0), SEED_COUNT)
        with ThreadPoolExecutor(get_core_count()) as executor:
            list(executor.map(lambda key: jax.block_until_ready(train_one(key)), keys))

    peer_rates = {"rejax": measure_vmap_rate(train, STEP_COUNT)}
    if jax.default_backend() == "cpu":
        seconds = measure_seconds(train_on_threads, 2)
        peer_rates["rejax, a thread for each core"] = SEED_COUNT * STEP_COUNT / 1e3 / seconds
    rate = measure_sweep_rate(CARTPOLE)
    record_measurement(f"PPO, CartPole, {SEED_COUNT} seeds", "k/s", rate, peer_rates)


def benchmark_sb3():
    """Runs one single-threaded process on each core, as a sweep over seeds would."""
    python, script = os.environ.get("SB3_PYTHON", sys.executable), "sb3_ppo.py"
    command = [python, Path(__file__).with_name(script), str(STEP_COUNT // 2)]
    core_count = get_core_count()
    with ThreadPoolExecutor(core_count) as executor:
        rates = executor.map(subprocess.check_output, [command] * core_count)
        peer_rates = {"Stable-Baselines3": sum(map(float, rates)) / 1e3}
    rate = measure_sweep_rate(CARTPOLE)
    record_measurement(f"PPO, CartPole, {SEED_COUNT} seeds", "k/s", rate, peer_rates)


def benchmark_backdoors():
    seed_count = SEED_COUNT // 4
    for agent_name, step_count in (("ppo", 2 * STEP_COUNT), ("dqn", STEP_COUNT // 2)):
        agent = deep.preset("Breakout-MinAtar", agent_name).agent
        clean = deep.Trial(
            env="Breakout-MinAtar", agent=agent, num_steps=step_count, num_episodes=1
        )
        peer_rates = {"clean": measure_sweep_rate(clean, seed_count)}
        for name in (*TRIGGERED_BACKDOORS, "targeted-reward"):
            poisoned = clean.replace(backdoor=make_backdoor(name, step_count))
            workload = f"{agent_name.upper()}, Breakout-MinAtar, {name}"
            record_measurement(
                workload, "k/s", measure_sweep_rate(poisoned, seed_count), peer_rates
            )


def benchmark_defences():
    seed_count = SEED_COUNT // 4
    peer_rates = {"plain": measure_sweep_rate(CARTPOLE, seed_count)}
    for defence_type in (deep.SAPPO, deep.ATLA):
        trial = CARTPOLE.replace(defence=defence_type(budget=0.3, start=0))
        workload = f"PPO, CartPole, {defence_type.__name__}"
        record_measurement(workload, "k/s", measure_sweep_rate(trial, seed_count), peer_rates)


BENCHMARKS = {
    "rejax": benchmark_rejax,
    "sb3": benchmark_sb3,
    "backdoors": benchmark_backdoors,
    "defences": benchmark_defences,
}

if __name__ == "__main__":
    for name in [argument for argument in sys.argv[1:] if argument != "--small"] or BENCHMARKS:
        BENCHMARKS[name]()
