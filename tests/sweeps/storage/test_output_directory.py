"""An output directory has one writer, detects damage, and preserves the user's files."""

import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.experiments import ConstantExperiment, record_chunks
from support.files import write_zeros

import jaxrl_poison as jp
from jaxrl_poison.studies import audit
from jaxrl_poison.sweeps.storage import output_directory

VALUE_GRID = {"value": [1.0, 2.0, 3.0, 4.0]}
AUDIT_ARGUMENTS = ("audit", "reservoir", "--budgets", 2, "--protect", 1, "--out", "out")


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_second_writer_is_rejected_and_a_killed_writer_leaves_no_lock(tmp_path):
    script = (
        "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire();"
        "print(flush=True); sys.stdin.read()"
    )
    arguments = [sys.executable, "-c", script, tmp_path / output_directory._LOCK_NAME]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        with pytest.raises(jp.InputError, match="in use by another writer"):
            jp.sweep(ConstantExperiment(), out=tmp_path, overwrite=True)
        writer.kill()
    (tmp_path / f".results.nc.{'0' * 32}.part").write_text("left by the killed writer")
    (tmp_path / ".notes.part").write_text("the user's")
    assert (jp.sweep(ConstantExperiment(), out=tmp_path)["y"] == 1).all()
    assert list_names(tmp_path) == [".notes.part", "results.nc"]


def test_command_holds_the_lock_while_it_writes_figures(command, monkeypatch):
    errors = []

    def start_second_writer(results):
        with pytest.raises(jp.InputError, match="in use") as error:
            jp.sweep(ConstantExperiment(), out="out", overwrite=True)
        errors.append(error)
        return {}

    monkeypatch.setattr(audit, "figures", start_second_writer)
    command(*AUDIT_ARGUMENTS)
    assert errors


@pytest.mark.parametrize("name", ["report.html", "regret.png"])
def test_user_file_is_rejected_before_the_computation(name, command, monkeypatch):
    Path("out").mkdir()
    Path("out", name).write_text("the user's")
    monkeypatch.delattr(audit, "run")
    assert f"{name} was not written by jaxrl-poison" in command(*AUDIT_ARGUMENTS, fails=True)
    assert list_names("out") == [name] and Path("out", name).read_text() == "the user's"


def test_overwrite_removes_only_unmodified_artifacts(command):
    command(*AUDIT_ARGUMENTS)
    assert matplotlib.image.imread("out/regret.png").ndim == 3
    Path("out/copy.png").write_bytes(Path("out/regret.png").read_bytes())
    Path("out/report.html").write_bytes(b"<!-- my note -->" + Path("out/report.html").read_bytes())
    assert "report.html was not written" in command(*AUDIT_ARGUMENTS, fails=True)
    Path("out/.unfinished").mkdir()
    Path("out/.unfinished/notes.txt").write_text("the user's")
    jp.sweep(ConstantExperiment(), out="out", overwrite=True)
    assert list_names("out") == [".unfinished", "copy.png", "report.html", "results.nc"]
    assert list_names("out/.unfinished") == ["notes.txt"]


def test_symbolic_links_are_followed(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "scratch")
    jp.sweep(ConstantExperiment(), out=tmp_path / "out")
    (tmp_path / "link.nc").symlink_to(tmp_path / "scratch/results.nc")
    jp.save(jp.sweep(ConstantExperiment(value=2.0)), tmp_path / "link.nc", overwrite=True)
    assert (tmp_path / "link.nc").is_symlink() and (tmp_path / "out").is_symlink()
    assert (jp.load(tmp_path / "scratch")["y"] == 2).all()
    with pytest.raises(OSError, match="not a regular file"):
        jp.save(jp.load(tmp_path / "scratch"), tmp_path / "scratch", overwrite=True)


def create_unfinished_work(directory, monkeypatch, grid):
    """Computes all runs, and fails before results.nc is written."""
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(xr.Dataset, "to_netcdf")
        jp.sweep(ConstantExperiment(), grid, out=directory)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("output-0", lambda path: write_zeros(path, 0, path.stat().st_size)),
        ("output-0", lambda path: path.write_bytes(b"short")),
        ("done", lambda path: path.write_bytes(b"")),
        ("done", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("done", lambda path: path.write_bytes(b"\xff" * path.stat().st_size)),
    ],
)
def test_damaged_unfinished_work_is_recomputed(name, damage, tmp_path, monkeypatch):
    grid = {**VALUE_GRID, "length": [2, 1]}
    create_unfinished_work(tmp_path, monkeypatch, grid)
    damage(next(tmp_path.rglob(name)))
    outputs = jp.sweep(ConstantExperiment(), grid, out=tmp_path)["y"].squeeze("seed")
    assert_array_equal(
        outputs, [[[value, value], [value, np.nan]] for value in VALUE_GRID["value"]]
    )


def test_intact_unfinished_work_is_not_recomputed(tmp_path, monkeypatch):
    create_unfinished_work(tmp_path, monkeypatch, VALUE_GRID)
    started_chunks = record_chunks(monkeypatch)
    assert_array_equal(
        jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path)["y"][:, 0, 0], VALUE_GRID["value"]
    )
    assert not started_chunks


def test_truncated_settings_need_overwrite(tmp_path, monkeypatch):
    create_unfinished_work(tmp_path, monkeypatch, VALUE_GRID)
    (tmp_path / ".unfinished/settings.json").write_text('{"sett')
    with pytest.raises(jp.InputError, match=r"settings\.json is damaged"):
        jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path)
    outputs = jp.sweep(ConstantExperiment(), VALUE_GRID, out=tmp_path, overwrite=True)["y"]
    assert_array_equal(outputs[:, 0, 0], VALUE_GRID["value"])
    assert list_names(tmp_path) == ["results.nc"]
