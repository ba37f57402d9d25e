import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import TWO_STATE_ENV, make_random_policy

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.checkpoints import files, store

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
OLD_POLICY, NEW_POLICY = (make_random_policy("CartPole-v1", seed) for seed in (0, 1))
OBSERVATION = [0.11, -0.53, 0.091, 1.56]


def read_files(directory):
    """Returns the content of each file but the lock, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("version", [1, 2])
def test_save_preserves_unrelated_files(tmp_path, version):
    directory = shutil.copytree(STORED_DIRECTORY / f"checkpoint-{version}", tmp_path / "lr[1]")
    user_files = {"notes.txt": b"notes", "weights/best.npz": b"weights"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    before = read_files(directory)
    deep.save(deep.load(directory), directory)
    assert read_files(directory) == before

    (tmp_path / "link").symlink_to(directory)
    deep.save(NEW_POLICY, tmp_path / "link", overwrite=True)
    deep.save(NEW_POLICY, tmp_path / "expected")
    assert read_files(directory) == read_files(tmp_path / "expected") | user_files
    assert (tmp_path / "link").is_symlink()
    assert_array_equal(deep.load(directory).weights, NEW_POLICY.weights)


def test_both_stored_formats_hold_the_same_agent():
    first, second = (deep.load(STORED_DIRECTORY / f"checkpoint-{version}") for version in (1, 2))
    assert_array_equal(second.q_values(OBSERVATION), first.q_values(OBSERVATION))
    assert vars(second.agent) == vars(first.agent) and vars(second.defence) == vars(first.defence)


@pytest.mark.parametrize("content", ['{"Version": "2012-10-17"}', "not JSON"])
def test_foreign_policy_file_is_never_replaced(tmp_path, content):
    (tmp_path / "policy.json").write_text(content)
    with pytest.raises(jp.InputError, match="is not a checkpoint"):
        deep.save(NEW_POLICY, tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_checkpoint_that_shares_files_through_links_is_not_overwritten(tmp_path):
    deep.save(OLD_POLICY, tmp_path / "original")
    (tmp_path / "copy").mkdir()
    for name in ("policy.json", "weights"):
        (tmp_path / "copy" / name).symlink_to(tmp_path / "original" / name)
    with pytest.raises(jp.InputError, match="is a symbolic link"):
        deep.save(NEW_POLICY, tmp_path / "copy", overwrite=True)
    assert_array_equal(deep.load(tmp_path / "original").weights, OLD_POLICY.weights)


@pytest.mark.parametrize("has_previous", [False, True])
def test_kill_at_any_file_operation_leaves_a_loadable_or_absent_checkpoint(
    tmp_path, monkeypatch, has_previous
):
    directory, snapshots = tmp_path / "agent", []
    if has_previous:
        deep.save(OLD_POLICY, directory)

    def wrap_with_snapshot(operation):
        def run_operation(*arguments, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return operation(*arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        deep.save(NEW_POLICY, directory, overwrite=True)

    first_weights = set()
    for snapshot in snapshots:
        exists = has_previous or (snapshot / "policy.json").exists()
        first_weights.add(deep.load(snapshot).weights[0] if exists else None)
        deep.save(NEW_POLICY, snapshot, overwrite=has_previous)
        assert read_files(snapshot) == read_files(directory)
    assert first_weights == {OLD_POLICY.weights[0] if has_previous else None, NEW_POLICY.weights[0]}


def test_save_that_cannot_be_read_back_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    deep.save(OLD_POLICY, tmp_path)
    monkeypatch.setattr(store, "write_atomically", lambda path, _: path.write_bytes(b"\0"))
    with pytest.raises(OSError, match="cannot be read back"):
        deep.save(NEW_POLICY, tmp_path, overwrite=True)
    assert_array_equal(deep.load(tmp_path).weights, OLD_POLICY.weights)


def test_saving_again_repairs_damage(tmp_path):
    deep.save(OLD_POLICY, tmp_path)
    expected = read_files(tmp_path)
    for path, overwrite in (
        (next(tmp_path.rglob("*.npz")), False),
        (tmp_path / "policy.json", True),
    ):
        path.write_bytes(b"")
        deep.save(OLD_POLICY, tmp_path, overwrite=overwrite)
        assert read_files(tmp_path) == expected


def test_concurrent_saves_leave_one_valid_checkpoint(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda policy: deep.save(policy, tmp_path, overwrite=True),
                [OLD_POLICY, NEW_POLICY] * 8,
            )
        )
    assert len(read_files(tmp_path)) == 2
    assert deep.load(tmp_path).weights[0] in (OLD_POLICY.weights[0], NEW_POLICY.weights[0])


def test_load_follows_a_save_that_replaces_the_weights_during_the_read(tmp_path, monkeypatch):
    deep.save(OLD_POLICY, tmp_path)

    def save_then_read(*arguments):
        monkeypatch.undo()
        deep.save(NEW_POLICY, tmp_path, overwrite=True)
        return files.read_weights(*arguments)

    monkeypatch.setattr(files, "read_weights", save_then_read)
    assert_array_equal(deep.load(tmp_path).weights, NEW_POLICY.weights)


def test_damaged_weights_of_format_1_raise(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "checkpoint-1", tmp_path / "agent")
    for path in directory.glob("weights/ocdbt.process_0/d/*"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(jp.InputError, match="damaged"):
        deep.load(directory)


CLUSTER_SCRIPT = """
import sys
from jaxrl_poison import deep
from jaxrl_poison.sweeps import hosts
address, index, source, directory = sys.argv[1:]
hosts.join(address, 2, int(index))
policy = deep.load(source)
if index == "1":
    deep.save(deep.load(source), directory + "/one")
deep.save(policy, directory + "/both")
"""


def test_save_and_load_work_on_one_or_all_processes_of_a_cluster(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    source = STORED_DIRECTORY / "checkpoint-1"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", CLUSTER_SCRIPT, address, index, source, tmp_path],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for index in "01"
    ]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for name in ("one", "both"):
        assert_array_equal(deep.load(tmp_path / name).weights, deep.load(source).weights)


def test_load_honours_the_parameters_and_unit_of_env(tmp_path):
    deep.save(OLD_POLICY, tmp_path / "first")
    params = OLD_POLICY.env.params.replace(gravity=20.0)
    env = deep.environment("CartPole-v1", params, unit=1.0, sticky_prob=0.5)
    deep.save(deep.load(tmp_path / "first", env=env), tmp_path / "second")
    for name, argument, expected in (
        ("first", env, (20, 1, 0.5)),
        ("first", ("CartPole-v1", params), (20, 0.78, 0)),
        ("second", None, (20, 1, 0.5)),
        ("second", "CartPole-v1", (20, 1, 0.5)),
    ):
        loaded = deep.load(tmp_path / name, env=argument)
        unit = np.max(loaded.env.unit)
        assert (loaded.env.params.gravity, unit, loaded.env.sticky_prob) == expected
        assert_allclose(loaded.q_values(OBSERVATION), OLD_POLICY.q_values(OBSERVATION), rtol=1e-5)
    with pytest.raises(jp.InputError, match="do not apply to env=Acrobot-v1"):
        deep.load(tmp_path / "first", env="Acrobot-v1")
    with pytest.raises(jp.InputError, match=r"'layers.0.kernel' is stored with shape \(4, 16\)"):
        deep.load(tmp_path / "first", env=TWO_STATE_ENV)
