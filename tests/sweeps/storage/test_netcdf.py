"""`save` and `load` round-trip results, protect other results and detect damage."""

import copy
import json
import pickle
import subprocess
import sys

import h5py
import jax
import pytest
import xarray as xr
from support.experiments import AffineExperiment, ConstantExperiment
from support.files import write_zeros

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.storage import checksums

VALUE_GRID = {"value": [1.0, 2.0, 3.0, 4.0]}


def test_save_round_trips_and_does_not_replace_other_experiments(tmp_path):
    limit = tabular.Limit(mdp=tabular.gridworld(), learner=tabular.QLearning())
    runs, path = jp.sweep(limit, {"mdp.discount": [0.5, 0.9]}), tmp_path / "new" / "results.nc"
    jp.save(runs, path)
    jp.save(runs, path)
    xr.testing.assert_identical(jp.load(path), runs)
    assert json.loads(runs.attrs["settings"])["grid"]["mdp.discount"] == [0.5, 0.9]
    assert json.loads(runs.attrs["versions"])["jax"] == jax.__version__
    modified = jp.sweep(limit, {"mdp.discount": [0.5, 0.8]})
    with pytest.raises(jp.InputError, match=r"another 'grid\.mdp\.discount'"):
        jp.save(modified, path)
    with pytest.raises(jp.InputError, match="holds more of"):
        jp.save(runs.isel(discount=[0]), path)
    xr.testing.assert_identical(jp.load(path), runs)
    jp.save(modified, path, overwrite=True)
    xr.testing.assert_identical(jp.load(path), modified)


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    runs, path = jp.sweep(AffineExperiment()), tmp_path / "results.nc"
    jp.save(runs, path)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        jp.save(runs + 1, path, overwrite=True)
    xr.testing.assert_identical(jp.load(path), runs)
    assert list(tmp_path.iterdir()) == [path]


def test_foreign_and_newer_files_are_rejected(tmp_path):
    (tmp_path / "text.nc").write_text("notes")
    xr.Dataset(attrs={"format_version": 99}).to_netcdf(tmp_path / "newer.nc", engine="h5netcdf")
    for name, message in (("text.nc", "not netCDF"), ("newer.nc", "upgrade")):
        with pytest.raises(jp.InputError, match=message):
            jp.load(tmp_path / name)
        with pytest.raises(jp.InputError, match=r"cannot verify that .* holds the same experiment"):
            jp.save(jp.sweep(AffineExperiment()), tmp_path / name)


@pytest.mark.parametrize("block_bytes", [2**24, 2500, 100])
@pytest.mark.parametrize("variable", ["y", "value"])
def test_zeroed_results_fail_the_checksum(variable, block_bytes, tmp_path, monkeypatch):
    expected, path = (
        jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path),
        tmp_path / "results.nc",
    )
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", block_bytes)
    assert jp.load(path).equals(expected)
    with h5py.File(path) as file:
        end = file[variable].id.get_offset() + file[variable].nbytes
    write_zeros(path, end - 4, 4)
    message = f"damaged, '{variable}' failed the checksum"
    with pytest.raises(jp.InputError, match=message):
        jp.load(path, lazy=True)
    with pytest.raises(jp.InputError, match=message):
        jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path)
    assert jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path, overwrite=True).equals(expected)


def test_zeroed_string_heap_is_reported_and_does_not_hang(tmp_path):
    jp.sweep(ConstantExperiment(), out=tmp_path)
    path = tmp_path / "results.nc"
    write_zeros(path, path.read_bytes().index(b"GCOL") + 16, 256)
    with pytest.raises(jp.InputError, match="damaged"):
        jp.load(path)


def test_file_that_another_process_has_open_loads(tmp_path):
    expected = jp.sweep(ConstantExperiment(), out=tmp_path)
    script = (
        "import h5py, sys; f = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    )
    arguments = [sys.executable, "-c", script, tmp_path / "results.nc"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        assert jp.load(tmp_path).equals(expected)


def test_lazy_results_never_show_the_values_of_a_replacement(tmp_path):
    jp.sweep(ConstantExperiment(value=1.0), out=tmp_path)
    lazy = jp.load(tmp_path, lazy=True)
    copied, pickled = copy.deepcopy(lazy), pickle.dumps(lazy)
    assert (pickle.loads(pickled)["y"] == 1).all()
    jp.sweep(ConstantExperiment(value=2.0), out=tmp_path, overwrite=True)
    assert (lazy["y"] == 1).all() and (copied["y"] == 1).all()
    with pytest.raises(jp.InputError, match="changed after it was opened"):
        pickle.loads(pickled).load()

    lazy = jp.load(tmp_path, lazy=True)
    jp.save(jp.sweep(ConstantExperiment(value=3.0)), tmp_path / "other.nc")
    (tmp_path / "results.nc").write_bytes((tmp_path / "other.nc").read_bytes())  # As `cp` does.
    with pytest.raises(jp.InputError, match="changed after it was opened"):
        lazy.load()
