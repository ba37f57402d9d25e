"""Completed chunks survive a failure, and large results stay on disk."""

import errno

import pytest
import xarray as xr
from support.experiments import record_chunks

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps import run
from jaxrl_poison.sweeps.storage import netcdf, output_directory, result_store

TRIAL = tabular.Trial(
    mdp=tabular.reservoir(),
    learner=tabular.QLearning(),
    attack=tabular.RandomBall(budget=1),
    num_steps=50,
)


def run_sweep(directory=None):
    """Runs 40 runs in 20 chunks."""
    return jp.sweep(TRIAL, {"attack.draw": range(20)}, seeds=2, chunk_size=2, out=directory)


def test_full_disk_loses_no_completed_chunk(tmp_path, monkeypatch):
    expected = run_sweep()
    started_chunks = record_chunks(monkeypatch)

    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = (result_store, "_create_output_file", 0), (xr.Dataset, "to_netcdf", 20)
    for owner, name, expected_chunk_count in failures:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(owner, name, raise_disk_full)
            run_sweep(tmp_path)
        assert len(started_chunks) == expected_chunk_count
    xr.testing.assert_equal(run_sweep(tmp_path), expected)
    assert len(started_chunks) == 20


def test_only_the_missing_chunks_run_again(tmp_path, monkeypatch):
    expected = run_sweep()
    started_chunks = record_chunks(monkeypatch, interrupt_at=12)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path)
    xr.testing.assert_equal(run_sweep(tmp_path), expected)
    assert sorted(started_chunks) == sorted([*range(20), 12])


def test_large_results_stay_on_disk(tmp_path, monkeypatch):
    for module in (output_directory, run, netcdf):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 10)
    streamed = run_sweep(tmp_path)
    assert not streamed["q"].variable._in_memory
    xr.testing.assert_equal(streamed, run_sweep())
