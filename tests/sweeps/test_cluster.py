"""Cluster detection from mock environments. Name resolution and JAX's service are mocks too."""

import os
import socket
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import jax
import psutil
import pytest

from jaxrl_poison.errors import InputError
from jaxrl_poison.sweeps import hosts
from jaxrl_poison.sweeps.cluster import addresses, launchers

DNS = {"n07": "192.0.2.7", "debian": "127.0.1.1", "localhost": "127.0.0.1"}


def make_slurm_environment(tasks="1(x4)", node=2, local=0, process=2, nodes="n[07-09,12]"):
    return {
        "SLURM_JOB_ID": "41",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local),
        "SLURM_PROCID": str(process),
    }


def make_mpi_environment(local_size=1, **variables):
    values = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": local_size, "LOCAL_RANK": local_size - 1}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()} | variables


@pytest.fixture
def join(monkeypatch):
    """Calls `hosts.join` in an environment, and returns what it passed to JAX."""
    calls, settings = [], {}

    def resolve_host(host, port, **options):
        if host not in DNS and host[0].isalpha():
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (DNS.get(host, host), port))]

    def initialize(address, count, index, **options):
        calls.append(SimpleNamespace(address=address, position=(count, index), **options))

    def join_cluster(environment, *arguments, gpu_count=4, interfaces=("192.0.2.9",)):
        for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_"))]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        entries = [SimpleNamespace(family=socket.AF_INET, address=ip) for ip in interfaces]
        entries.append(SimpleNamespace(family=socket.AF_INET, address="127.0.0.1"))
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"all": entries})
        monkeypatch.setattr(launchers, "count_visible_gpus", lambda: gpu_count)
        hosts.join(*arguments)
        assert calls[-1].coordinator_bind_address == calls[-1].address
        assert calls[-1].cluster_detection_method == "deactivate"
        assert settings == {"jax_enable_preemption_service": False}
        return calls[-1]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for name in ("check_bindable", "get_source_address", "_bind_collectives", "_gather"):
        monkeypatch.setattr(hosts, name, lambda argument: None)
    return join_cluster


def test_slurm_with_one_process_per_node_uses_every_gpu(join):
    call = join(make_slurm_environment())
    assert call.address.startswith("n07:") and call.position == (4, 2)
    assert call.local_device_ids is None
    assert join(make_slurm_environment(node=0, process=0)).address == call.address
    assert join(make_slurm_environment() | {"SLURM_STEP_ID": "1"}).address != call.address


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [("a,b", "a"), ("n[5],m", "n5"), ("a,n[1-2]", "a"), ("r[1-2]-n[07,09].ib,b", "r1-n07.ib")],
)
def test_first_node_of_a_slurm_node_list_is_the_coordinator(join, nodes, expected):
    assert join(make_slurm_environment(nodes=nodes)).address.partition(":")[0] == expected


@pytest.mark.parametrize(
    ("gpu_count", "expected"),
    [(6, [[0, 1], [2, 3], [4, 5]]), (4, [[0, 1], [2], [3]]), (2, [[0], [1], [0]])],
)
def test_processes_of_a_node_divide_its_gpus(join, gpu_count, expected):
    environments = [make_slurm_environment("2(x2),3", 2, rank, 4 + rank) for rank in range(3)]
    calls = [join(environment, gpu_count=gpu_count) for environment in environments]
    assert [call.local_device_ids for call in calls] == expected
    assert [call.position for call in calls] == [(7, 4), (7, 5), (7, 6)]


@pytest.mark.parametrize(
    "binding",
    [{"SLURM_GPUS_PER_TASK": "2"}, {"SLURM_GPUS_ON_NODE": "4"}, {"JAX_LOCAL_DEVICE_IDS": "1"}],
)
def test_gpus_that_are_already_assigned_are_not_divided(join, binding):
    environment = make_slurm_environment("2(x4)", local=1) | binding
    assert join(environment, gpu_count=2).local_device_ids is None


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("15.0;tcp://192.0.2.1,192.0.2.2:349", "192.0.2.1:"),
        ("15.0;tcp6://[2001:db8::1,2001:db8::2]:349", "[2001:db8::1]:"),
    ],
)
def test_open_mpi_4_takes_precedence_over_its_slurm_allocation(join, uri, expected):
    call = join(make_slurm_environment() | make_mpi_environment(2, OMPI_MCA_orte_hnp_uri=uri))
    assert call.address.startswith(expected) and call.position == (4, 3)
    assert call.local_device_ids == [2, 3]


def test_open_mpi_5_needs_a_host_from_the_user_or_from_mpi4py(join, monkeypatch):
    environment = make_mpi_environment(PMIX_NAMESPACE="prterun-n07-99@1")
    with pytest.raises(InputError, match=r"Open MPI 5 .*mpi4py.*--coordinator"):
        join(environment)
    call = join(environment, "n07")
    assert call.address.startswith("n07:6") and call.position == (4, 3)
    assert call.local_device_ids is None
    world = SimpleNamespace(bcast=lambda value, root: "n07")
    module = SimpleNamespace(
        __spec__=ModuleSpec("mpi4py", None), MPI=SimpleNamespace(COMM_WORLD=world)
    )
    monkeypatch.setitem(sys.modules, "mpi4py", module)
    assert join(environment).address == call.address


def test_single_node_job_listens_on_loopback(join):
    assert join(make_mpi_environment(4, JAX_COORDINATOR_PORT="9000")).address == "127.0.0.1:9000"


def test_host_name_that_resolves_to_loopback_is_replaced_or_refused(join):
    environment = make_slurm_environment(node=0, process=0, nodes="debian,n07")
    assert join(environment).address.startswith("192.0.2.9:")
    with pytest.raises(InputError, match=r"'debian' resolves to a loopback.*192.0.2.9.*198.51"):
        join(environment, interfaces=("192.0.2.9", "198.51.100.9"))
    with pytest.raises(InputError, match="other nodes cannot reach"):
        join(environment, "localhost:9000")
    assert join({}, "localhost:9000", 2, 0).address == "localhost:9000"


def test_processes_started_without_the_launcher_ignore_the_enclosing_job(join):
    call = join(make_slurm_environment("2(x4)"), "127.0.0.1:9000", 2, 1)
    assert (call.position, call.local_device_ids) == ((2, 1), None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no cluster was detected"),
        (("n07:9000", 2), "got n07:9000, 2 and None"),
        (("n07:9000", 2, 2), r"process_id must be in \[0, num_processes=2\), got 2"),
        (("n07", 2, 0), "HOST:PORT, got 'n07'"),
        (("n07:99999", 2, 0), "from 1 to 65535, got '99999'"),
        (("a..b:9000", 2, 0), "HOST:PORT"),
        (("0.0.0.0:9000", 2, 0), "every interface"),
        (("[::]:9000", 2, 0), "every interface"),
        (("debian:9000", 2, 0), "resolves to a loopback"),
    ],
)
def test_invalid_arguments_raise(join, arguments, message):
    with pytest.raises(InputError, match=message):
        join({}, *arguments)


def test_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        address = addresses.Address(*server.getsockname())
        with pytest.raises(InputError, match=f"cannot listen on coordinator {address}"):
            addresses.check_bindable(address)
    addresses.check_bindable(address)
