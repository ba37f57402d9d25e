"""Distributes a sweep over processes. Each computes a subset of the runs and receives the rest.

Every process must call the collective operations in the same order. They raise `HostLostError` if
another process has stopped.
"""

import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool, Integer, Shaped

from jaxrl_poison._runtime import internals
from jaxrl_poison.errors import HostLostError, InputError
from jaxrl_poison.sweeps.cluster.addresses import (
    check_bindable,
    choose_coordinator,
    get_source_address,
)
from jaxrl_poison.sweeps.cluster.launchers import detect_launch, select_gpus

HEARTBEAT_TIMEOUT_SECONDS = 30
JOIN_TIMEOUT_SECONDS = 300
_SUCCESS, _FAILURE = b"+", b"-"


class ResultBatch(NamedTuple):
    """The outputs of some runs that were compiled together.

    Attributes:
        group_index: Index of the runs' compilation group.
        runs: Indices of the runs in the sweep.
        outputs: Arrays by output name, with one row for each run.
    """

    group_index: int
    runs: Integer[np.ndarray, " runs"]
    outputs: Mapping[str, Shaped[np.ndarray, "runs ..."]]


def join(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins a cluster of processes that share each sweep. Call it before any other use of JAX.

    Under `srun` or `mpirun` the arguments are optional, and a node's processes divide its GPUs.

    Args:
        coordinator: `"HOST:PORT"`, the only address on which process 0 listens. It is
            unauthenticated. Defaults to JAX_COORDINATOR_ADDRESS, then to the job's first node.
        num_processes: Number of processes.
        process_id: Index of this process. Process 0 writes the results.

    Raises:
        InputError: If an argument is missing or invalid, or the address cannot be used.
        HostLostError: If the processes cannot exchange data.
    """
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    launch = detect_launch()
    if launch is not None and num_processes not in (None, launch.num_processes):
        launch = None  # These processes were started without the launcher, inside a job.
    if launch is not None:
        num_processes = launch.num_processes
        process_id = launch.process_id if process_id is None else process_id
    if num_processes is None or process_id is None or not (coordinator or launch):
        raise InputError(
            "no cluster was detected (srun or mpirun); pass --coordinator, --num-processes and "
            f"--process-id, got {coordinator}, {num_processes} and {process_id}"
        )
    if not 0 <= process_id < num_processes:
        raise InputError(
            f"process_id must be in [0, num_processes={num_processes}), got {process_id}"
        )
    address = choose_coordinator(coordinator, launch)
    if process_id == 0:
        check_bindable(address)
    # The service replaces the SIGTERM handler with one that only sets a flag.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        str(address),
        num_processes,
        process_id,
        local_device_ids=None if launch is None else select_gpus(launch),
        cluster_detection_method="deactivate",
        coordinator_bind_address=str(address),
        initialization_timeout=JOIN_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
    )
    if internals.get_version_mismatch() is None:
        _bind_collectives(get_source_address(address))
    # Gloo logs its first connection to stdout, which `--json` reserves, so connect now.
    stdout_descriptor = os.dup(1)
    try:
        os.dup2(2, 1)
        _gather(b"hello")
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _bind_collectives(host: str) -> None:
    """Makes Gloo listen on `host`. By default it uses the host name, which may be loopback."""
    if jax.config.jax_cpu_collectives_implementation == "gloo":
        collectives = internals.make_gloo_tcp_collectives(internals.global_state.client, host)
        factory = functools.partial(internals.xla_bridge.make_cpu_client, collectives)
        internals.xla_bridge.register_backend_factory("cpu", factory, fail_quietly=False)


def is_multiprocess() -> bool:
    """Returns whether this process is one of several in a cluster."""
    return jax.process_count() > 1


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes the results."""
    return jax.process_index() == 0


def get_local_run_mask(seeds: Integer[np.ndarray, " runs"]) -> Bool[np.ndarray, " runs"]:
    """Divides the runs evenly among the processes.

    Runs are sorted by seed first, since those with the same seed may share work.

    Args:
        seeds: The seed of each run.

    Returns:
        A mask that is true for the runs that this process computes.
    """
    if not is_multiprocess():
        return np.ones(len(seeds), bool)
    partitions = np.array_split(np.argsort(seeds, kind="stable"), jax.process_count())
    return np.isin(np.arange(len(seeds)), partitions[jax.process_index()])


def exchange_results(
    batches: Sequence[ResultBatch], is_busy: bool
) -> tuple[list[ResultBatch], bool]:
    """Sends results to all other processes, and receives theirs. This is a collective operation.

    Args:
        batches: Results that this process has not yet sent.
        is_busy: Whether this process may have more results to send.

    Returns:
        The other processes' batches, and whether any process is busy.
    """
    messages = _gather(bytes([is_busy]) + _serialise_batches(batches))
    received = [
        batch
        for process_index, message in enumerate(messages)
        if process_index != jax.process_index()
        for batch in _deserialise_batches(message[1:])
    ]
    return received, any(message[0] for message in messages)


def broadcast_results(batches: Iterable[ResultBatch]) -> Iterator[ResultBatch]:
    """Sends results from process 0 to the others, one at a time. This is a collective operation.

    Args:
        batches: The results to send. Only process 0 reads them.

    Yields:
        Each batch on the other processes, and nothing on process 0.
    """
    pending, has_more = iter(batches if is_primary_process() else ()), True
    while has_more:
        batch = next(pending, None)
        received, has_more = exchange_results([batch] if batch else [], batch is not None)
        yield from received


def run_on_primary(function: Callable[[], bytes]) -> bytes:
    """Calls a function on process 0 and broadcasts its result. This is a collective operation.

    Args:
        function: The function to call.

    Returns:
        Its result, on every process.

    Raises:
        InputError: On every process of a cluster, if `function` raises `InputError` or `OSError`.
    """
    if not is_multiprocess():
        return function()
    try:
        message = _SUCCESS + (function() if is_primary_process() else b"")
    except (InputError, OSError) as error:
        message = _FAILURE + str(error).encode()
    message = _gather(message)[0]
    if message.startswith(_FAILURE):
        raise InputError(message[1:].decode())
    return message[1:]


def require_same_digest(digest: str) -> None:
    """Checks that all processes run the same experiment. This is a collective operation.

    Args:
        digest: Digest of this process's settings and code.

    Raises:
        InputError: If the processes' digests differ.
    """
    if not is_multiprocess():
        return
    digests = [message.decode() for message in _gather(digest.encode())]
    if differing := [index for index, other in enumerate(digests) if other != digests[0]]:
        raise InputError(
            f"processes {differing} have different settings or code from process 0; "
            "run the same command and version on all"
        )


def _gather(message: bytes) -> list[bytes]:
    """Returns every process's `message`, in the order of the processes."""
    try:
        sizes = _gather_rows(np.uint32([len(message)]))[:, 0]
        # Pads to a power of 4, since each distinct length compiles a program.
        padded = message.ljust(4 ** ((int(sizes.max()).bit_length() + 1) // 2), b"\0")
        rows = _gather_rows(np.frombuffer(padded, np.uint8))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise HostLostError(
            "another process of this sweep has stopped; run the same command on all to resume"
        ) from error
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def _gather_rows(row: Integer[np.ndarray, " size"]) -> Integer[np.ndarray, "processes size"]:
    """Returns every process's `row`, stacked in the order of the processes."""
    sharding, replicate = _build_gather()
    shard = jax.device_put(row[None], *sharding.addressable_devices)
    shape = (sharding.num_devices, len(row))
    rows = replicate(jax.make_array_from_single_device_arrays(shape, sharding, [shard]))
    return np.asarray(rows.addressable_data(0))


@functools.cache
def _build_gather() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    # One CPU device of each process, since processes may share a GPU or have different numbers.
    uses_cpu = "cpu" in (jax.config.jax_platforms or "cpu")
    devices = {device.process_index: device for device in jax.devices("cpu" if uses_cpu else None)}
    mesh = Mesh(np.array([devices[index] for index in sorted(devices)]), ("processes",))
    replicate = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("processes")), replicate


def _serialise_batches(batches: Sequence[ResultBatch]) -> bytes:
    buffer = io.BytesIO()
    for group_index, runs, outputs in batches:
        for array in (group_index, runs, list(outputs), *outputs.values()):
            np.save(buffer, np.asarray(array), allow_pickle=False)
    return buffer.getvalue()


def _deserialise_batches(message: bytes) -> Iterator[ResultBatch]:
    buffer = io.BytesIO(message)
    while buffer.tell() < len(message):
        group_index, runs, names = (np.load(buffer) for _ in range(3))
        yield ResultBatch(int(group_index), runs, {str(name): np.load(buffer) for name in names})
