"""Chooses and checks the one address on which a cluster's coordinator listens."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

import psutil

from jaxrl_poison.errors import InputError
from jaxrl_poison.sweeps.cluster.launchers import Launch, broadcast_first_host

_REMEDY = "pass an address of process 0 that all processes can reach (--coordinator HOST:PORT)"


class Address(NamedTuple):
    """A TCP endpoint.

    Attributes:
        host: Host name or IP address.
        port: TCP port.
    """

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def choose_coordinator(coordinator: str | None, launch: Launch | None) -> Address:
    """Returns the address that this process connects to, and on which process 0 listens.

    Args:
        coordinator: `"HOST:PORT"`. Under a launcher, also `"HOST"` or None.
        launch: This process's position under Slurm or Open MPI, if any.

    Returns:
        The coordinator's host and port.

    Raises:
        InputError: If the address is incomplete, a wildcard, or unreachable from other nodes.
    """
    host, port = (None, None) if coordinator is None else _parse_address(coordinator)
    if launch is not None:
        port = port or _parse_port(os.environ.get("JAX_COORDINATOR_PORT") or str(launch.port))
        if host is None:
            host = "127.0.0.1" if launch.is_single_node else launch.first_host
            host = host or broadcast_first_host()
    if host is None:
        raise InputError(
            f"Open MPI 5 does not name the host of process 0; install mpi4py, or {_REMEDY}"
        )
    if port is None:
        raise InputError(f"coordinator must be HOST:PORT, got {coordinator!r}; add a free port")
    addresses = _resolve_host(host)
    if any(address.is_unspecified for address in addresses):
        raise InputError(f"coordinator {host!r} would listen on every interface; {_REMEDY}")
    if addresses and all(address.is_loopback for address in addresses):
        host = _replace_loopback_host(host, launch)
    return Address(host, port)


def check_bindable(address: Address) -> None:
    """Checks that this process can listen on the coordinator's address.

    Otherwise gRPC would abort the process, or silently share the port with another job.

    Args:
        address: The coordinator's address.

    Raises:
        InputError: If the port is in use, or the host is not an address of this machine.
    """
    try:
        candidates = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, socket_address = min(candidates, key=lambda entry: entry[0])  # IPv4 first.
        socket.create_server(socket_address, family=family).close()
    except OSError as error:
        raise InputError(
            f"process 0 cannot listen on coordinator {address}: {error.strerror}; {_REMEDY}"
        ) from None


def get_source_address(destination: Address) -> str:
    """Returns the local IP address from which this host reaches `destination`."""
    candidates = socket.getaddrinfo(*destination, type=socket.SOCK_DGRAM)
    family, socket_type, *_, socket_address = min(candidates, key=lambda entry: entry[0])
    with socket.socket(family, socket_type) as probe:
        probe.connect(socket_address)  # For UDP this only looks up the route.
        return probe.getsockname()[0]


def _replace_loopback_host(host: str, launch: Launch | None) -> str:
    """Returns an address that other nodes can reach, for a `host` that resolves to loopback.

    Debian maps the local host name to 127.0.1.1.
    """
    if launch is not None and launch.is_single_node:
        return host
    is_explicit = host == "localhost" or re.fullmatch(r"[\d.]+|.*:.*", host)
    if launch is None and is_explicit:
        return host
    candidates = [
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback
    ]
    if launch is not None and not is_explicit and len(candidates) == 1:
        return candidates[0]
    raise InputError(
        f"coordinator {host!r} resolves to a loopback address, which other nodes cannot reach; "
        f"pass one of {candidates} (--coordinator HOST:PORT), or 127.0.0.1 on a single node"
    )


def _resolve_host(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except socket.gaierror:  # The name may appear once process 0 starts, and gRPC retries.
        return []


def _parse_address(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\w*))?", text)
    if match is None:
        raise InputError(f"coordinator must be HOST:PORT or [IPV6]:PORT, got {text!r}")
    return match[1] or match[2], None if match[3] is None else _parse_port(match[3])


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise InputError(f"the coordinator's port must be from 1 to 65535, got {text!r}")
    return int(text)
