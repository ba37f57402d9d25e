"""The workloads of accelerator.py. Each runs in a process of its own, and prints one JSON line.

Usage: `python benchmarks/accelerator_jobs.py LOCK_FILE {full,small} JOB ARGUMENT ...`.
"""

import fcntl
import json
import sys
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import jax
import numpy as np

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.execution.worker_pool import WorkerPool

LOCK_PATH, SIZE, JOB_NAME, *JOB_ARGUMENTS = sys.argv[1:]
IS_SMALL = SIZE == "small"
STATE_COUNT, RUN_COUNT, SEED_COUNT, STUDY_SEED_COUNT = (
    (20, 64, 2, 2) if IS_SMALL else (20, 65_536, 1024, 64)
)
TABULAR_STEPS = {"ours": 1_000_000, "cuda": 1_000_000, "xla-loop": 100_000, "plain": 5000}
"""Slower implementations take fewer steps, so that each call lasts a few seconds at most."""
DEEP_STEPS = {"dqn": 40_000, "ppo": 102_400}
STEP_DIVISOR = 25 if IS_SMALL else 1
MAX_ERROR, MIN_CONVERGED_STEPS = 0.05, 40_000


@contextmanager
def lock_device(mode):
    with open(LOCK_PATH) as file:
        fcntl.flock(file, mode)
        yield


def measure_rate(functions, work):
    """Compiles beside the other jobs, then times each function alone. Returns the best rate."""
    with lock_device(fcntl.LOCK_SH):
        results = [function() for function in functions]
    durations = []
    with lock_device(fcntl.LOCK_EX):
        for function in functions:
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
    return {"value": work / 1e6 / min(durations), "seconds": min(durations)}, results


def time_q_learning(trajectories, implementation):
    mdp = tabular.garnet(STATE_COUNT, seed=STATE_COUNT)
    step_count = 2000 if IS_SMALL else TABULAR_STEPS[implementation]
    deltas = np.random.default_rng(0).uniform(-0.1, 0.1, (RUN_COUNT, *mdp.shape))
    costs = np.float32(mdp.mean_payoff + deltas)
    explore_prob = 1.0 if trajectories == "shared" else 0.1
    learner = tabular.QLearning(initial_value=0, explore_prob=explore_prob)
    rule, backends, scope = (explore_prob, learner.restart_prob, step_count), [], nullcontext()

    if implementation == "cuda":
        from cuda_learners import make_q_learning

        functions = [make_q_learning(mdp, costs, *rule, cache) for cache in (False, True)]
    elif implementation == "plain":
        from plain_jax import run_q_learning

        model = mdp.successor, mdp.probability.cumsum(-1), costs, np.float32(mdp.discount)
        functions = [lambda: np.asarray(run_q_learning(*model, *rule))]
    else:
        attack = tabular.Fixed(delta=deltas[0])
        trial = tabular.Trial(mdp=mdp, learner=learner, attack=attack, num_steps=step_count)
        grid = {"attack.delta": deltas}
        if trajectories == "separate":
            grid = {("attack.delta", "seed"): (deltas, np.arange(RUN_COUNT))}

        def run_sweep():
            results = jp.sweep(trial, grid, outputs=["q"], layout="wide", progress=False)
            backends.append(results.attrs["backend"])
            return results["q"].values.reshape(costs.shape)

        functions = [run_sweep]
        if implementation == "xla-loop":
            name = "jaxrl_poison.tabular.experiments.trials.supports_mosaic_gpu"
            scope = mock.patch(name, return_value=False)

    with scope:
        row, tables = measure_rate(functions, RUN_COUNT * step_count)
    with lock_device(fcntl.LOCK_SH):
        limit = tabular.solve(mdp.falsified(deltas[-1])).q
    error = float(max(np.median(abs(table[-1] - limit)) for table in tables) / abs(limit).max())
    assert error < MAX_ERROR or step_count < MIN_CONVERGED_STEPS, f"relative error {error}"
    return row | {"steps": step_count, "error": error, "backend": "".join(backends[-1:])}


def time_training(agent_name, implementation):
    from jaxrl_poison import deep

    agent = {
        "dqn": deep.DQN(hidden=(64, 64), batch_size=64, buffer_size=50_000, return_steps=1),
        "ppo": deep.PPO(hidden=(64, 64), rollout_length=128, num_epochs=4, num_minibatches=4),
    }[agent_name]
    step_count = DEEP_STEPS[agent_name] // STEP_DIVISOR
    trial = deep.Trial(env="CartPole-v1", agent=agent, num_steps=step_count, num_episodes=1)
    if implementation == "rejax":
        from rejax_peers import make_rejax_training

        keys = jax.random.split(jax.random.key(0), SEED_COUNT)
        train_batch = jax.jit(jax.vmap(make_rejax_training(trial)))

        def train():
            return jax.device_get(train_batch(keys))
    else:
        trial = trial.replace(matmul_precision=implementation)

        def train():
            return jp.sweep(trial, seeds=SEED_COUNT, layout="wide", progress=False)

    row, [result] = measure_rate([train], SEED_COUNT * step_count)
    if implementation != "rejax":
        assert not result["status"].any(), "a run failed"
        row["mean_return"] = float(result["clean_return"].mean())
    return row | {"steps": step_count}


def count_resilience_chunks():
    """Runs the study with just enough steps to fill its replay buffers."""
    from jaxrl_poison.studies import resilience

    config = resilience.configure(IS_SMALL, STUDY_SEED_COUNT, "Breakout-MinAtar")
    config = config.replace(steps=config.agent.buffer_size // 2 // STEP_DIVISOR)
    spy = mock.patch.object(WorkerPool, "run_jobs", autospec=True, side_effect=WorkerPool.run_jobs)
    with spy as run_jobs, lock_device(fcntl.LOCK_SH):
        resilience.run(config)
    chunk_counts = [len(call.args[1]) for call in run_jobs.call_args_list]
    peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"value": max(chunk_counts), "chunks_by_sweep": chunk_counts, "peak_bytes": peak_bytes}


JOBS = {"tabular": time_q_learning, "deep": time_training, "study": count_resilience_chunks}

if __name__ == "__main__":
    result = JOBS[JOB_NAME](*JOB_ARGUMENTS)
    versions = {
        name: getattr(sys.modules[name], "__version__", "")
        for name in ("jax", "cupy", "rejax")
        if name in sys.modules
    }
    devices = [device.device_kind for device in jax.local_devices()]
    print(json.dumps(result | {"devices": devices, "versions": versions}))
