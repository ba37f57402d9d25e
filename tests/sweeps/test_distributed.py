"""Sweeps on several devices, and on several processes that connect over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import psutil
import pytest
import xarray as xr
from support.environments import SMALL_TRIAL

import jaxrl_poison as jp
from jaxrl_poison import deep, tabular
from jaxrl_poison.sweeps import hosts

TESTS_DIRECTORY = Path(__file__).parents[1]
TABULAR_TRIAL = tabular.Trial(
    mdp=tabular.reservoir(),
    learner=tabular.QLearning(),
    attack=tabular.RandomBall(budget=1),
    num_steps=500,
)
DEEP_TRIAL = SMALL_TRIAL.replace(num_steps=240, attack=deep.FGSM(budget=0.2, start=120))


def run_uneven_sweeps(output_directory):
    """Runs sweeps whose run counts are not multiples of 3."""
    jp.sweep(TABULAR_TRIAL, {"attack.draw": range(7)}, seeds=2, out=output_directory / "tabular")
    jp.sweep(DEEP_TRIAL, {"attack.probability": [0.5, 1]}, seeds=2, out=output_directory / "deep")


def test_three_devices_equal_one_and_open_no_port(tmp_path):
    script = f"""
import jax, pathlib, psutil
from sweeps import test_distributed
assert jax.local_device_count() == 3
test_distributed.run_uneven_sweeps(pathlib.Path({str(tmp_path / "three")!r}))
assert not psutil.Process().net_connections()
"""
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=TESTS_DIRECTORY, env=environment, check=True)
    run_uneven_sweeps(tmp_path / "one")
    for name in ("tabular", "deep"):
        expected, actual = jp.load(tmp_path / "one" / name), jp.load(tmp_path / "three" / name)
        xr.testing.assert_allclose(expected, actual, atol=1e-4)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


JOIN_SCRIPT = """
import time, jax
from jaxrl_poison.sweeps import hosts
hosts.join()
message = hosts.run_on_primary(lambda: b"from process 0").decode()
print(jax.process_index(), jax.local_device_count(), message, flush=True)
time.sleep(200)
"""


def test_slurm_processes_listen_only_on_the_coordinator_interface_and_exit_on_sigterm():
    port = find_free_port()
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_PORT": str(port),
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_NODEID": "0",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", JOIN_SCRIPT],
            env=environment
            | {"SLURM_PROCID": index, "SLURM_LOCALID": index, "JAX_NUM_CPU_DEVICES": device_count},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index, device_count in (("0", "2"), ("1", "1"))
    ]
    try:
        lines = [process.stdout.readline() for process in processes]
        assert lines == ["0 2 from process 0\n", "1 1 from process 0\n"]
        listeners = [
            connection.laddr
            for process in processes
            for connection in psutil.Process(process.pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert port in {listener.port for listener in listeners}
        assert {listener.ip.removeprefix("::ffff:") for listener in listeners} == {"127.0.0.1"}
        processes[1].terminate()
        assert processes[1].wait(timeout=20) == -signal.SIGTERM
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def launch_two_processes(output_directory, *arguments):
    command = [sys.executable, "-m", "jaxrl_poison", *map(str, arguments)]
    command += ["--out", output_directory, "--json", "--num-processes", "2"]
    command += ["--coordinator", f"127.0.0.1:{find_free_port()}", "--process-id"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, str(process_id)], **pipes) for process_id in (0, 1)]


@pytest.mark.parametrize("killed", [0, 1])
def test_sweep_resumes_after_a_process_is_killed_and_equals_one_process(killed, command, tmp_path):
    arguments = ("simulate", "--learner", "q", "--runs", 41, "--steps", 10_000_000)
    processes = launch_two_processes(tmp_path / "two", *arguments)
    try:
        while not any((tmp_path / "two").rglob("done")):
            assert [process.poll() for process in processes] == [None, None]
            time.sleep(0.02)
        processes[killed].kill()
        _, error = processes[1 - killed].communicate(timeout=100)
        # If the coordinator stops, JAX may abort the process before it reports the lost host.
        assert "run the same command" in error or (not killed and "another task died" in error), (
            error
        )
        assert processes[1 - killed].returncode != 0
        processes += launch_two_processes(tmp_path / "two", *arguments)
        first, second = (
            json.loads(process.communicate(timeout=200)[0]) for process in processes[2:]
        )
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert sorted([first.pop("local_runs"), second.pop("local_runs")]) in ([20, 21], [19, 22])
    expected = command(*arguments, "--out", "one", "--json")
    assert first["mean_regret"] == second["mean_regret"] == pytest.approx(expected["mean_regret"])
    xr.testing.assert_allclose(jp.load("two"), jp.load("one"))


def test_processes_with_different_digests_are_named(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(hosts, "_gather", lambda message: [message, message, b"other"])
    with pytest.raises(jp.InputError, match=r"processes \[2\] have different settings"):
        hosts.require_same_digest("digest")
