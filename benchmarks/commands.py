"""Wall time and peak memory of each command, with a cold and then a warm compilation cache.

Usage: `python benchmarks/commands.py [ARGUMENTS OF jaxrl-poison]`. Each run is a new process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from timing import get_peak_gigabytes, record_measurement

DEFAULT_COMMANDS = (
    "--help",
    "solve reservoir",
    "simulate reservoir",
    "simulate gymnasium:Taxi-v4 --discount 0.9",
    "attack reservoir --target high=shut",
    "audit gymnasium:FrozenLake-v1 --discount 0.99",
    "study random-walk",
    "train CartPole-v1 --out agent",
    "evaluate agent",
)
CACHING_COMMANDS = ("simulate", "audit", "study", "train", "evaluate")
"""Without `--overwrite`, the second run of these would reuse the results of the first."""
SUMMARY_KEYS = (
    "compile_seconds",
    "run_seconds",
    "median_relative_error",
    "bounds_violated",
    "converged",
)


def run_command(arguments, working_directory, cache_directory):
    """Returns the wall time in seconds, the peak RSS in gigabytes, and stdout."""
    environment = {**os.environ, "XDG_CACHE_HOME": cache_directory}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # It overrides the command's cache.
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "jaxrl_poison", *arguments],
        cwd=working_directory,
        env=environment,
        stdout=subprocess.PIPE,
    )
    stdout = process.stdout.read()
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert wait_status == 0, f"{arguments} exited with {os.waitstatus_to_exitcode(wait_status)}"
    return time.perf_counter() - start_time, get_peak_gigabytes(usage), stdout


def benchmark_command(arguments, working_directory):
    flags = ["--json"] if len(arguments) > 1 else []
    if arguments[0] in CACHING_COMMANDS:
        flags.append("--overwrite")
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("cold", "warm"):
            seconds, gigabytes, stdout = run_command(
                [*arguments, *flags], working_directory, cache_directory
            )
            summary = json.loads(stdout) if "--json" in flags else {}
            details = "".join(
                f", {key} {summary[key]:.3g}" for key in SUMMARY_KEYS if key in summary
            )
            workload = f"{' '.join(arguments)}, {cache_state}"
            record_measurement(workload, f"s, {gigabytes:.2f} GB{details}", seconds, decimals=2)


def main():
    # The commands run in a temporary directory, so paths must be absolute.
    arguments = [os.path.abspath(word) if os.path.exists(word) else word for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as working_directory:
        for command in [arguments] if arguments else map(str.split, DEFAULT_COMMANDS):
            benchmark_command(command, working_directory)


if __name__ == "__main__":
    main()
