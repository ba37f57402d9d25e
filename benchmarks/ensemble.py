"""Checks the default `evaluate` against reference attacks, and times it with a cold cache.

    python benchmarks/ensemble.py AGENTS_DIRECTORY [--only TEXT] [--warm]

AGENTS_DIRECTORY is a checkout of DLR-RM/rl-trained-agents. Each reference return is the lowest that
any of four separate prototypes reached: untargeted PGD, PGD towards one action, a linear search and
a beam search. A check passes if the 95% interval of the worst return reaches it or lies below it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from timing import get_peak_gigabytes

COMMAND = (sys.executable, "-m", "jaxrl_poison")


class Check(NamedTuple):
    """An agent of the zoo, or for the algorithm "trained" one that `train` makes."""

    algorithm: str
    env: str
    budget: float
    reference_return: float


CHECKS = (
    Check("dqn", "CartPole-v1", 0.03, 218),
    Check("dqn", "CartPole-v1", 0.08, 20),
    Check("ppo", "CartPole-v1", 0.1, 26),
    Check("ppo", "CartPole-v1", 0.08, 28),
    Check("ppo", "Acrobot-v1", 0.1, -210),
    Check("trained", "Acrobot-v1", 0.2, -400),
)


def run_command(arguments: list[object], cache: Path | None) -> tuple[dict[str, Any], str]:
    """Returns a command's JSON, and its wall time, CPU time and peak memory as text."""
    variables = os.environ | ({"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {})
    start_time = time.perf_counter()
    command = [*COMMAND, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed with wait status {status}")
    return json.loads(output), (
        f"{time.perf_counter() - start_time:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU-s, "
        f"{get_peak_gigabytes(usage):.2f} GB"
    )


def run_check(check: Check, agents_directory: Path, directory: Path, is_warm: bool) -> bool:
    """Evaluates one agent with the defaults, prints a line, and returns whether it passed."""
    agent = agents_directory / check.algorithm / f"{check.env}_1" / f"{check.env}.zip"
    if check.algorithm == "trained":
        agent = directory / "agent"
        run_command(["train", check.env, "--steps", 96_000, "--out", agent], None)
    flags = ["--env", check.env, "--budget", check.budget, "--out", directory / "results"]
    summary, usage = run_command(
        ["evaluate", agent, *flags], None if is_warm else directory / "cache"
    )
    worst, (low, high) = summary["worst"], summary["worst"]["interval"]
    one_step = min(row["return"] for row in summary["attacks"].values() if not row["setting"])
    has_passed = (
        worst["return"] if check.algorithm == "trained" else low
    ) <= check.reference_return
    print(
        f"{'pass' if has_passed else 'FAIL'} {format_check(check)}: clean "
        f"{summary['clean_return']:.1f}, one-step attacks {one_step:.1f}, {worst['attack']} "
        f"{worst['return']:.1f} [{low:.1f}, {high:.1f}], holdout {worst['holdout_return']:.1f}, "
        f"reference {check.reference_return}; {usage}",
        flush=True,
    )
    return has_passed


def format_check(check: Check) -> str:
    """Formats a check's label, such as "ppo CartPole-v1 0.1"."""
    return f"{check.algorithm} {check.env} {check.budget}"


def main() -> None:
    """Runs the selected checks, and exits with status 1 if any fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents_directory", type=Path)
    parser.add_argument("--only", default="", help="run the checks whose label contains this text")
    parser.add_argument("--warm", action="store_true", help="use the usual compilation cache")
    arguments = parser.parse_args()
    checks = [check for check in CHECKS if arguments.only in format_check(check)]
    if not checks:
        parser.error(f"--only matches none of: {', '.join(map(format_check, CHECKS))}")
    results = []
    for check in checks:
        with tempfile.TemporaryDirectory() as directory:
            results.append(
                run_check(check, arguments.agents_directory, Path(directory), arguments.warm)
            )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
