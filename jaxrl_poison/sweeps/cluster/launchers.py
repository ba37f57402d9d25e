"""Reads a process's position in a job from the environment of Slurm or Open MPI.

JAX's own detection does not expose the coordinator's address before it listens on every interface,
gives each process one GPU, and may query a cloud metadata server.
"""

import ctypes
import os
import re
import socket
import zlib
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

_FIRST_PORT, _PORT_COUNT = 61440, 4096  # Above Linux's ephemeral ports, as in JAX.


class Launch(NamedTuple):
    """A process's position in a job.

    Attributes:
        num_processes: Processes in the job.
        process_id: Index of this process.
        num_local_processes: Processes on this node.
        local_process_id: Index of this process among those.
        first_host: Host of process 0, or None if the environment does not name it.
        port: Port for the coordinator, derived from the job's ID.
    """

    num_processes: int
    process_id: int
    num_local_processes: int
    local_process_id: int
    first_host: str | None
    port: int

    @property
    def is_single_node(self) -> bool:
        """Whether all processes of the job run on this node."""
        return self.num_local_processes == self.num_processes


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Detects whether `mpirun` or `srun` started this process.

    Args:
        environment: Environment variables.

    Returns:
        This process's position in the job, or None under neither launcher.
    """
    # Open MPI comes first, since `mpirun` inside an allocation also inherits Slurm's variables.
    if "OMPI_COMM_WORLD_SIZE" in environment:
        return _read_open_mpi(environment)
    if "SLURM_STEP_NODELIST" in environment and "SLURM_PROCID" in environment:
        return _read_slurm(environment)
    return None


def broadcast_first_host() -> str | None:
    """Returns the host name of MPI rank 0, or None without mpi4py. All ranks must call it."""
    if find_spec("mpi4py") is None:
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD.bcast(socket.gethostname(), root=0)


def select_gpus(launch: Launch, environment: Mapping[str, str] = os.environ) -> list[int] | None:
    """Divides a node's visible GPUs among its processes.

    Args:
        launch: This process's position in the job.
        environment: Environment variables, which may show that GPUs are already assigned.

    Returns:
        The indices of this process's GPUs, or None to use JAX's selection.
    """
    if launch.num_local_processes == 1 or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpu_count = count_visible_gpus()
    # Slurm has already hidden the other tasks' GPUs.
    if "SLURM_GPUS_PER_TASK" in environment or (
        0 < gpu_count < int(environment.get("SLURM_GPUS_ON_NODE", 0))
    ):
        return None
    if gpu_count == 0:  # JAX's default, which matters for AMD GPUs only.
        return [launch.local_process_id]
    if gpu_count < launch.num_local_processes:
        return [launch.local_process_id % gpu_count]
    partitions = np.array_split(np.arange(gpu_count), launch.num_local_processes)
    return partitions[launch.local_process_id].tolist()


def count_visible_gpus() -> int:
    """Returns the number of visible NVIDIA GPUs, or 0 without a working CUDA driver.

    Queries the driver, since JAX must not list devices before the process joins its cluster.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    error_code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if error_code else count.value


def _read_slurm(environment: Mapping[str, str]) -> Launch:
    # "2(x3),1" means two tasks on each of three nodes, then one.
    task_counts = [
        int(count)
        for count, repeats in re.findall(
            r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"]
        )
        for _ in range(int(repeats or 1))
    ]
    return Launch(
        num_processes=sum(task_counts),
        process_id=int(environment["SLURM_PROCID"]),
        num_local_processes=task_counts[int(environment["SLURM_NODEID"])],
        local_process_id=int(environment["SLURM_LOCALID"]),
        first_host=_parse_first_host(environment["SLURM_STEP_NODELIST"]),
        port=_derive_port(f"{environment['SLURM_JOB_ID']}.{environment.get('SLURM_STEP_ID')}"),
    )


def _read_open_mpi(environment: Mapping[str, str]) -> Launch:
    # Open MPI 4 gives mpirun's address, as in "1531576320.0;tcp://10.0.0.1,10.1.0.1:34911".
    # Open MPI 5 does not.
    uri = environment.get("OMPI_MCA_orte_hnp_uri", "")
    address = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", uri)
    return Launch(
        num_processes=int(environment["OMPI_COMM_WORLD_SIZE"]),
        process_id=int(environment["OMPI_COMM_WORLD_RANK"]),
        num_local_processes=int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        local_process_id=int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]),
        first_host=(address[1] or address[2]) if address else None,
        port=_derive_port(uri.partition(";")[0] or environment.get("PMIX_NAMESPACE", "")),
    )


def _parse_first_host(node_list: str) -> str:
    """Returns "rack1-n07" for "rack[1-2]-n[07-09,12],other"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _derive_port(job_id: str) -> int:
    return _FIRST_PORT + zlib.crc32(job_id.encode()) % _PORT_COUNT
