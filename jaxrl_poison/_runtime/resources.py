"""Memory and CPU cores that this process may use, within its cgroup limits and CPU affinity."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC_DIRECTORY = Path("/proc/self")

# For each filesystem type: the limit files, the usage file and the prefix of memory.stat's keys.
_MEMORY_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
}
_UNLIMITED_BYTES = 2**62  # cgroup v1 reports no limit as a number just below 2**63.


def get_available_memory() -> int:
    """Returns the bytes that this process can allocate without swapping or being killed.

    This is the minimum of the host's available memory and the unused part of the limit of each
    enclosing cgroup (v1 or v2). The page cache counts as unused, since the kernel reclaims it.
    """
    available = psutil.virtual_memory().available
    for filesystem, directory, limit in _find_memory_limits():
        _, usage_file, prefix = _MEMORY_FILES[filesystem]
        statistics = _read_memory_statistics(directory)
        cache = sum(statistics.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
        usage = max(0, sum(_read_integers(directory / usage_file)) - cache)
        available = min(available, limit - usage)
    return max(0, available)


def get_core_count() -> int:
    """Returns the cores in this process's CPU affinity, capped by any cgroup's CPU quota."""
    return min([os.process_cpu_count() or 1, *_find_cpu_quotas()])


@functools.cache
def _find_memory_limits() -> list[tuple[str, Path, int]]:
    """Returns the filesystem type, directory and limit in bytes of each cgroup with a limit."""
    limited_cgroups = []
    for filesystem, directory in _iter_cgroups("memory"):
        names = _MEMORY_FILES[filesystem][0]
        limits = [limit for name in names for limit in _read_integers(directory / name)]
        # In v1 this entry also covers the ancestors outside the mount.
        statistics = _read_memory_statistics(directory)
        limits.append(statistics.get("hierarchical_memory_limit", _UNLIMITED_BYTES))
        if min(limits) < _UNLIMITED_BYTES:
            limited_cgroups.append((filesystem, directory, min(limits)))
    return limited_cgroups


@functools.cache
def _find_cpu_quotas() -> list[int]:
    """Returns the quota, in cores rounded up, of each cgroup that has one."""
    quotas = []
    for filesystem, directory in _iter_cgroups("cpu"):
        names = (
            ("cpu.max",) if filesystem == "cgroup2" else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        )
        match [number for name in names for number in _read_integers(directory / name)]:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return quotas


def _read_memory_statistics(directory: Path) -> dict[str, int]:
    fields = _read_text(directory / "memory.stat").split()
    return dict(zip(fields[::2], map(int, fields[1::2]), strict=True))


def _iter_cgroups(controller: str) -> Iterator[tuple[str, Path]]:
    """Yields the filesystem type and directory of this process's cgroup and of its ancestors."""
    memberships = {}
    for line in _read_text(PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROC_DIRECTORY / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        filesystem, *_, options = source.split(" ")
        if filesystem not in memberships:
            continue
        if filesystem == "cgroup" and controller not in options.split(","):
            continue
        root, mount_point = map(_unescape_octal, mount.split(" ")[3:5])
        # A container mounts only its own subtree, which starts at `root`.
        if memberships[filesystem].is_relative_to(root):
            relative = memberships[filesystem].relative_to(root)
            for ancestor in (relative, *relative.parents):
                yield filesystem, Path(mount_point, ancestor)


def _unescape_octal(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_integers(path: Path) -> list[int]:
    """Returns the integers in a file, except "max" and "-1", which mean that there is no limit."""
    return [int(field) for field in _read_text(path).split() if field.isdigit()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # Not Linux, or the controller is not enabled at this level.
        return ""
