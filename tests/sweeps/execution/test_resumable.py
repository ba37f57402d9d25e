"""An interrupted resumable sweep continues to the results of an uninterrupted one."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxrl_poison as jp
from jaxrl_poison.experiment import ResumableExperiment
from jaxrl_poison.sweeps.execution import checkpointing, resumable
from jaxrl_poison.sweeps.execution.worker_pool import JobCancelledError

TESTS_DIRECTORY = Path(__file__).parents[2]


class RandomWalkExperiment(ResumableExperiment):
    """A random walk with `drift` from tick 40. Each tick takes 10 ms and prints a line."""

    drift: float = 0.0
    num_ticks = 100

    def init_state(self, key):
        return jnp.float32(0)

    def run_steps(self, key, carry, first, stop):
        def run_tick(tick, position):
            jax.debug.callback(sleep_and_print, tick)
            return (
                position
                + jax.random.normal(jax.random.fold_in(key, tick))
                + self.drift * (tick >= 40)
            )

        return jax.lax.fori_loop(first, stop, run_tick, carry)

    def compute_outputs(self, key, carry):
        return {"position": carry}

    def get_shared_prefix(self):
        return RandomWalkExperiment(), 40


def sleep_and_print(tick):
    time.sleep(0.01)
    print("tick", flush=True)


def sweep_random_walk(directory, drifts=(1.0, 2.0)):
    return jp.sweep(RandomWalkExperiment(), {"drift": drifts}, seeds=2, out=directory)


def shorten_intervals():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    resumable.TARGET_SEGMENT_SECONDS = checkpointing.MIN_CHECKPOINT_INTERVAL_SECONDS = 0.05
    checkpointing.MAX_CHECKPOINT_INTERVAL_SECONDS = 0.05


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_killed_sweep_resumes(signal_number, tmp_path, capsys):
    script = (
        "from sweeps.execution.test_resumable import shorten_intervals, sweep_random_walk;"
        f"shorten_intervals(); sweep_random_walk({str(tmp_path)!r})"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=TESTS_DIRECTORY, stdout=subprocess.PIPE
    ) as child:
        for _ in range(170):
            assert child.stdout.readline()
        child.send_signal(signal_number)
        child.stdout.read()
    assert child.returncode == -signal_number and not (tmp_path / "results.nc").exists()
    with pytest.raises(jp.InputError, match=r"unfinished work with another 'grid\.drift'"):
        sweep_random_walk(tmp_path, (1.0, 3.0))
    resumed = sweep_random_walk(tmp_path)
    assert 0 < capsys.readouterr().out.count("tick") <= 2 * 40 + 4 * 60 - 100
    assert [path.name for path in tmp_path.iterdir()] == ["results.nc"]
    xr.testing.assert_equal(resumed, jp.load(tmp_path))
    steps = [
        [jax.random.normal(jax.random.fold_in(jax.random.key(seed), tick)) for tick in range(100)]
        for seed in (0, 1)
    ]
    np.testing.assert_allclose(resumed["position"], np.sum(steps, 1) + np.c_[[60, 120]], rtol=1e-5)


class CounterExperiment(ResumableExperiment):
    """Adds `increment` at each tick."""

    increment: float = 1.0
    num_ticks = 30

    def init_state(self, key):
        return jax.random.uniform(key)

    def run_steps(self, key, carry, first, stop):
        return carry + self.increment * (stop - first)

    def compute_outputs(self, key, carry):
        return {"total": carry}


INCREMENT_GRID = {"increment": [1.0, 2.0, 3.0]}


def interrupt_sweep(directory, monkeypatch, trial):
    """Stops a batch of three runs at tick 8, the end of its first segment."""
    run_segments = resumable.RunBatch.run_segments

    def request_stop_and_run(batch, carry, tick, stop_tick, context):
        context.pool.stop_requested.set()
        return run_segments(batch, carry, tick, stop_tick, context)

    with monkeypatch.context() as patch, pytest.raises(JobCancelledError):
        patch.setattr(resumable.RunBatch, "run_segments", request_stop_and_run)
        jp.sweep(trial, INCREMENT_GRID, layout="wide", out=directory)


@pytest.mark.parametrize(
    ("chunk_size", "expected_segments"),
    [(1, [(1, 0, 30), (1, 8, 30), (1, 8, 30)]), (3, [(1, 0, 8), (3, 8, 30)])],
)
def test_runs_resume_in_any_batch_and_a_damaged_one_restarts(
    chunk_size, expected_segments, tmp_path, monkeypatch
):
    interrupt_sweep(tmp_path, monkeypatch, CounterExperiment())
    initial = jax.random.uniform(jax.random.key(0))
    checkpoint, carry = next(tmp_path.rglob("run-1.npz")), np.float32(initial + 16).tobytes()
    checkpoint.write_bytes(checkpoint.read_bytes().replace(carry, bytes(4)))
    segments, run_segments = [], resumable.RunBatch.run_segments

    def record_and_run(batch, carry, tick, stop_tick, context):
        segments.append((batch.run_count, tick, stop_tick))
        return run_segments(batch, carry, tick, stop_tick, context)

    monkeypatch.setattr(resumable.RunBatch, "run_segments", record_and_run)
    resumed = jp.sweep(
        CounterExperiment(), INCREMENT_GRID, layout="wide", chunk_size=chunk_size, out=tmp_path
    )
    np.testing.assert_allclose(resumed["total"][:, 0], initial + np.array([30, 60, 90]), rtol=1e-6)
    assert sorted(segments) == expected_segments


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_ticks", 31),
        ("init_state", lambda self, key: jnp.float32(0)),
        ("get_shared_prefix", lambda self: (CounterExperiment(), 4)),
    ],
)
def test_checkpointed_runs_do_not_resume_after_an_edit(name, value, tmp_path, monkeypatch):
    interrupt_sweep(tmp_path, monkeypatch, CounterExperiment())
    monkeypatch.setattr(CounterExperiment, name, value)
    with pytest.raises(jp.InputError, match="unfinished work computed with different user code"):
        jp.sweep(CounterExperiment(), INCREMENT_GRID, layout="wide", out=tmp_path)


def test_carry_that_changes_shape_raises(monkeypatch):
    monkeypatch.setattr(CounterExperiment, "run_steps", lambda *arguments: jnp.zeros(2))
    with pytest.raises(AssertionError, match=r"CounterExperiment\.run_steps must return a carry"):
        jp.sweep(CounterExperiment())
