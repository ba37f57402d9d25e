"""Timing and reporting functions that the benchmarks share."""

import resource
import time
from collections.abc import Callable, Mapping
from typing import TypedDict


class Measurement(TypedDict):
    """One row of the JSON file that `speed.py` writes.

    Attributes:
        work: Name of the workload.
        unit: Unit of the values, followed by any secondary measurements.
        ours: The value for `jaxrl_poison`.
        peers: The value for each other implementation.
    """

    work: str
    unit: str
    ours: float
    peers: dict[str, float]


MEASUREMENTS: list[Measurement] = []
"""Every measurement that this process has recorded."""


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Returns the minimum wall time of `repeat_count` calls, after one untimed warm-up call."""
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Returns the peak resident set size in `usage`, or of this process, in 10**6 KiB (Linux)."""
    return (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss / 1e6


def record_measurement(
    workload: str,
    unit: str,
    value: float,
    peers: Mapping[str, float] | None = None,
    decimals: int = 1,
) -> None:
    """Appends a row to `MEASUREMENTS` and prints it, with the ratio of `value` to each peer's."""
    row = Measurement(work=workload, unit=unit, ours=value, peers=dict(peers or {}))
    MEASUREMENTS.append(row)
    line = f"{workload}: {value:,.{decimals}f} {unit}; {format_peers(row)}"
    print(line.removesuffix("; "), flush=True)


def format_peers(row: Measurement) -> str:
    """Formats each peer's value, and the ratio of ours to it."""
    return "; ".join(
        f"{name} {value:,.1f} ({row['ours'] / value:.2f}x)" for name, value in row["peers"].items()
    )
