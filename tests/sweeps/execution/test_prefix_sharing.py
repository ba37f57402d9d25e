"""Runs start from the right prefix in any chunk, and their carries stay on the device."""

import errno
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_poison as jp
from jaxrl_poison.experiment import ResumableExperiment
from jaxrl_poison.sweeps.execution import checkpointing, resumable
from jaxrl_poison.sweeps.execution.run_sets import list_schedules
from jaxrl_poison.sweeps.grid import Grid
from jaxrl_poison.sweeps.storage.result_store import CheckpointStore

GRID = {"offset": [0.0, 100.0], "slope": [0.0, 1.0, 2.0]}


class PrefixExperiment(ResumableExperiment):
    """Counts ticks from a random start plus `offset`."""

    offset: float = 0.0

    def init_state(self, key):
        return jnp.full(5, self.offset + jax.random.uniform(key))

    def run_steps(self, key, carry, start, stop):
        return carry + (stop - start)


class ForkExperiment(ResumableExperiment):
    """Continues the prefix after 10 ticks with `slope`, in a carry of another structure."""

    offset: float = 0.0
    slope: float = 0.0
    num_ticks = 30

    @property
    def batch_key(self):
        return self.slope == 0

    def get_shared_prefix(self):
        return PrefixExperiment(offset=self.offset), 10

    def fork_state(self, carry):
        return {"total": carry.mean()}

    def run_steps(self, key, carry, start, stop):
        return {"total": carry["total"] + self.slope * (stop - start)}

    def compute_outputs(self, key, carry):
        return carry


def check_totals(results):
    starts = [jax.random.uniform(jax.random.key(seed)) for seed in results["seed"].values]
    expected = results["offset"] + 10 + 20 * results["slope"] + results["seed"].copy(data=starts)
    assert_allclose(results["total"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("chunk_size", "expected_sizes"),
    [(None, {0: [4], 10: [4, 8]}), (3, {0: [1, 3], 10: [1, 2, 3, 3, 3]})],
)
def test_prefixes_are_computed_once_and_batch_keys_separate_runs(
    chunk_size, expected_sizes, monkeypatch
):
    sizes, run_segments = {0: [], 10: []}, resumable.RunBatch.run_segments

    def record_and_run(batch, carry, tick, *arguments):
        sizes[tick].append(batch.run_count)
        return run_segments(batch, carry, tick, *arguments)

    monkeypatch.setattr(resumable.RunBatch, "run_segments", record_and_run)
    monkeypatch.setattr(resumable.RunBatch, "_copy_to_devices", None)
    check_totals(jp.sweep(ForkExperiment(), GRID, [3, 1], layout="wide", chunk_size=chunk_size))
    assert {tick: sorted(counts) for tick, counts in sizes.items()} == expected_sizes


def test_trials_are_built_for_each_setting_and_not_for_each_seed(monkeypatch):
    grid = Grid(ForkExperiment(), GRID, seeds=10_000)
    groups, build_trial, run_indices = grid.build_groups(), grid.build_trial, []
    monkeypatch.setattr(
        grid, "build_trial", lambda index: run_indices.append(index) or build_trial(index)
    )
    controls, attacked = list_schedules(grid, groups)
    assert len(run_indices) == 6 and controls.prefixes is attacked.prefixes
    assert len(controls.prefixes.group.seeds) == 20_000


def test_training_continues_during_a_save_that_holds_the_earlier_carry(tmp_path, monkeypatch):
    is_last_segment_done, saves = threading.Event(), []

    def save_late(store, name, tick, leaves):
        assert is_last_segment_done.wait(60)
        saves.append((name, tick, leaves[0].mean()))

    def record_event(event):
        if event.step == 30:
            is_last_segment_done.set()

    monkeypatch.setattr(checkpointing, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(CheckpointStore, "save_checkpoint", save_late)
    trial = UnforkedExperiment()
    total = jp.sweep(trial, out=tmp_path, callback=record_event)["total"].item()
    assert saves[0] == ("run-0", 8, pytest.approx(total - 22))


class UnforkedExperiment(PrefixExperiment):
    num_ticks = 30

    def compute_outputs(self, key, carry):
        return {"total": carry.mean()}


def test_error_of_a_background_save_stops_the_sweep(tmp_path, monkeypatch):
    def fail_to_save(*arguments):
        raise OSError(errno.ENOSPC, "no space left")

    monkeypatch.setattr(checkpointing, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(np, "savez", fail_to_save)
    with pytest.raises(OSError, match="no space left"):
        jp.sweep(UnforkedExperiment(), out=tmp_path)
    assert not list(tmp_path.rglob("*.npz*"))
