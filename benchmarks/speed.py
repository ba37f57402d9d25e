"""Runs every benchmark on JAX's default device, and saves the measurements as JSON.

Usage: `python benchmarks/speed.py [FILE.json [BENCHMARK ...]]`. It takes about an hour on two
cores. A benchmark raises an error if its results disagree with the exact ones.
"""

import json
import platform
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

import jax
import psutil
from timing import MEASUREMENTS, format_peers

from jaxrl_poison._runtime.resources import get_core_count
from jaxrl_poison.reporting.text import format_table

# A child process inherits its parent's peak RSS, so the benchmarks that measure memory run first.
BENCHMARKS = (
    "commands",
    "scale",
    "large_models",
    "learners",
    "solving",
    "attacks",
    "audits",
    "surfaces",
    "methods",
    "agents",
    "ppo",
    "atari",
)
PACKAGES = (
    "jaxrl-poison",
    "jax",
    "jaxlib",
    "flax",
    "gymnax",
    "numba",
    "rejax",
    "scipy",
    "clarabel",
)


def get_environment():
    """Returns the package versions and the hardware."""
    package_versions = {package: version(package) for package in PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **package_versions},
        "hardware": {
            "platform": platform.platform(),
            "cores": get_core_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "devices": [device.device_kind for device in jax.local_devices()],
        },
    }


def main():
    output_name, *names = sys.argv[1:] or ["results/speed.json"]
    output_path, environment = Path(output_name), get_environment()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for name in sorted(names or BENCHMARKS, key=BENCHMARKS.index):
        print(f"\n{name}", flush=True)
        sys.argv = [str(Path(__file__).with_name(f"{name}.py"))]
        runpy.run_path(sys.argv[0], run_name="__main__")
        output_path.write_text(json.dumps({**environment, "rows": MEASUREMENTS}, indent=1))
    rows = [
        (row["work"], row["unit"], format_peers(row), f"{row['ours']:,.2f}") for row in MEASUREMENTS
    ]
    header = ("workload", "unit", "peers (ratio)", "jaxrl_poison")
    print(f"\n{format_table(header, rows, text_columns=3)}")


if __name__ == "__main__":
    main()
