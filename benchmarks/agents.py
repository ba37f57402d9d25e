"""Warm DQN throughput through `jp.sweep`, compared with rejax and with a plain `vmap`.

Usage: `python benchmarks/agents.py [peers] [variants] [methods] [atari]`. Rates are thousand
environment steps per second, summed over seeds.
"""

import sys

import jax
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import deep

SEED_COUNT = 8 if jax.default_backend() == "cpu" else 64
AGENT = deep.DQN(
    hidden=(64, 64),
    num_envs=8,
    steps_per_update=8,
    batch_size=64,
    buffer_size=50_000,
    return_steps=1,
)
CARTPOLE = deep.Trial(env="CartPole-v1", agent=AGENT, num_steps=160_000, num_episodes=1)


def measure_sweep_rate(trial, seed_count=SEED_COUNT, repeat_count=2):
    seconds = measure_seconds(
        lambda: jp.sweep(trial, seeds=seed_count, progress=False), repeat_count
    )
    return seed_count * trial.num_steps / 1e3 / seconds


def measure_vmap_rate(train, step_count):
    keys, train_batch = jax.random.split(jax.random.key(0), SEED_COUNT), jax.jit(jax.vmap(train))
    seconds = measure_seconds(lambda: jax.block_until_ready(train_batch(keys)), 2)
    return SEED_COUNT * step_count / 1e3 / seconds


def measure_training_rate(trial):
    """Excludes the final evaluation, which on Atari takes longer than a short training run."""
    key, run_steps = jax.random.key(0), jax.jit(trial.run_steps)
    state = jax.jit(trial.init_state)(key)
    seconds = measure_seconds(
        lambda: jax.block_until_ready(run_steps(key, state, 0, trial.num_ticks)), 1
    )
    return trial.num_steps / 1e3 / seconds


def disable_warmup(trial):
    return trial.replace(agent=trial.agent.replace(warmup_steps=0))


def benchmark_peers(step_count=24_000):
    from rejax_peers import make_rejax_training

    train_rejax = make_rejax_training(CARTPOLE.replace(num_steps=step_count))

    def train_without_sweep(key):
        iteration_count = 2 * step_count // AGENT.num_envs
        state = CARTPOLE.run_steps(key, CARTPOLE.init_state(key), 0, iteration_count)
        return state.agent.learner.online

    peer_rates = {
        "rejax": measure_vmap_rate(train_rejax, step_count),
        "simply vmapped": measure_vmap_rate(train_without_sweep, 2 * step_count),
    }
    rate = measure_sweep_rate(CARTPOLE)
    record_measurement(f"CartPole, {SEED_COUNT} seeds", "k/s", rate, peer_rates)


def benchmark_variants():
    breakout = disable_warmup(deep.Trial(env="Breakout-MinAtar", num_steps=40_000, num_episodes=1))
    noisy = breakout.agent.replace(exploration="noisy")
    convolutional = breakout.agent.replace(convolutions=[(16, 3, 1)], hidden=(128,))
    trials = {
        "CartPole, buffer 5,000": CARTPOLE.replace(agent=AGENT.replace(buffer_size=5000)),
        "CartPole, buffer 160,000": CARTPOLE.replace(agent=AGENT.replace(buffer_size=160_000)),
        "CartPole, NoisyNet": CARTPOLE.replace(agent=AGENT.replace(exploration="noisy")),
        "Breakout-MinAtar": breakout,
        "Breakout-MinAtar, NoisyNet": breakout.replace(agent=noisy),
        "Breakout-MinAtar, convolutional": breakout.replace(agent=convolutional, num_steps=8000),
    }
    for name, trial in trials.items():
        record_measurement(name, "k/s", measure_sweep_rate(trial, SEED_COUNT // 4, 1))


def benchmark_methods():
    seed_count = SEED_COUNT // 4
    baseline = disable_warmup(deep.Trial(env="Breakout-MinAtar", num_steps=16_000, num_episodes=1))
    surrogate = baseline.policy(jp.sweep(baseline, progress=False)["weights"].values[0])
    attacks = [
        *(cls(budget=0.03) for cls in (deep.RandomSign, deep.FGSM, deep.PGD, deep.Timed)),
        deep.Transfer(budget=0.03, surrogate=surrogate),
        deep.BitFlip(),
        deep.RewardPoisoning(budget=0.25, target=0),
    ]
    defences = [
        deep.Round(start=0),
        *(cls(budget=0.03, start=0) for cls in (deep.AdversarialTraining, deep.SADQN, deep.Radial)),
    ]
    peer_rates = {"plain": measure_sweep_rate(baseline, seed_count, 3)}
    for field, methods in (("attack", attacks), ("defence", defences)):
        for method in methods:
            rate = measure_sweep_rate(baseline.replace(**{field: method}), seed_count, 1)
            workload = f"Breakout-MinAtar, {type(method).__name__}"
            record_measurement(workload, "k/s", rate, peer_rates)


def benchmark_atari():
    baseline = disable_warmup(deep.Trial(env="ALE/Pong", num_steps=1200, num_episodes=1))
    attacked = baseline.replace(attack=deep.FGSM(budget=1 / 255))
    for name, trial in {"Pong": baseline, "Pong, FGSM": attacked}.items():
        rate = measure_training_rate(trial)
        record_measurement(f"{name}, one seed, training alone", "k/s", rate, decimals=3)


BENCHMARKS = {
    "peers": benchmark_peers,
    "variants": benchmark_variants,
    "methods": benchmark_methods,
    "atari": benchmark_atari,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
