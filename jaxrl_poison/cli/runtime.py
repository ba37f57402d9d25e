"""Flags that configure JAX: the backend, the compilation cache and multi-process execution."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Literal

from jaxrl_poison.cli.command import Command
from jaxrl_poison.cli.options import OptionalInt, make_flag_config


@dataclass(kw_only=True)
class BackendOptions(Command):
    """The flag that selects the implementation of the compiled loops."""

    # Implementation of the compiled loops: reference is plain JAX with no fast path, and gpu-kernel
    # also enables the kernel on untested GPUs. Default: $JAXRL_POISON_BACKEND, or else auto.
    backend: Annotated[
        Literal["auto", "reference", "gpu-kernel"] | None,
        make_flag_config("{auto,reference,gpu-kernel}"),
    ] = None


@dataclass(kw_only=True)
class DistributedOptions(BackendOptions):
    """Flags that distribute the runs over several processes."""

    # Distribute the runs over several processes. Process 0 listens on this address, without
    # authentication. Default: a single process.
    coordinator: Annotated[str | None, make_flag_config("HOST:PORT")] = None
    # Number of processes. Default: from the cluster launcher.
    num_processes: OptionalInt = None
    # Index of this process, from 0. Process 0 writes the results. Default: from the cluster
    # launcher.
    process_id: OptionalInt = None
    # Read --coordinator, --num-processes and --process-id from Slurm or Open MPI.
    cluster: bool = False


@contextmanager
def configure_jax(command: Command) -> Iterator[None]:
    """Enables the compilation cache, and applies the backend and cluster flags of `command`."""
    import platformdirs

    from jaxrl_poison._runtime.backends import get_backend, use_backend
    from jaxrl_poison._runtime.compilation_cache import enable_compilation_cache

    backend = command.backend if isinstance(command, BackendOptions) else None
    with use_backend(backend or get_backend()):
        enable_compilation_cache(platformdirs.user_cache_path("jaxrl-poison") / "compiled")
        if isinstance(command, DistributedOptions):
            arguments = (command.coordinator, command.num_processes, command.process_id)
            if command.cluster or any(argument is not None for argument in arguments):
                from jaxrl_poison.sweeps.hosts import join

                join(*arguments)
        yield
