"""Checks the library on an NVIDIA GPU, times it beside its peers, and writes JSON and a table.

Requires `pip install '.[cuda,dev,benchmarks]'` and CuPy. The jobs compile concurrently, and each is
timed with the card to itself, after the checks. The exit status is 1 if a check or a job fails.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxrl_poison._runtime.resources import get_core_count
from jaxrl_poison.reporting.text import format_table

ROOT = Path(__file__).resolve().parents[1]
CHECKS = (
    "tests/tabular/simulation/test_gpu_backend.py",
    "tests/deep/certificates/test_crown.py",
    "tests/deep/buffers",
    "tests/deep/test_precision.py",
)
JOB_TIMEOUT_SECONDS = 1200
TABLE_MARKER = "<!-- benchmarks/accelerator.py -->"
"""The table replaces whatever docs/speed.md has between two of these lines."""


class Comparison(NamedTuple):
    """A row of the table: two jobs of accelerator_jobs.py, and the target for their ratio."""

    workload: str
    job: str
    peer_name: str
    peer_job: str
    min_ratio: float | None


COMPARISONS = [
    *(
        Comparison(
            f"Q-learning, {name}",
            f"tabular {kind} ours",
            peer_name,
            f"tabular {kind} {peer}",
            ratio,
        )
        for kind, name in (("shared", "shared trajectory"), ("separate", "separate trajectories"))
        for peer, peer_name, ratio in (
            ("plain", "`jit(vmap(scan))`", 10),
            ("xla-loop", "XLA's loop", 2),
            ("cuda", "CUDA", 0.5),
        )
    ),
    *(
        Comparison(
            f"{agent.upper()} on CartPole, {precision}",
            f"deep {agent} {precision}",
            "rejax",
            f"deep {agent} rejax",
            ratio,
        )
        for agent in ("dqn", "ppo")
        for precision, ratio in (("tf32", 2), ("float32", None))  # rejax has JAX's default, TF32.
    ),
]
STUDY_JOB = "study"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke test that needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("results/accelerator.json"))
    parser.add_argument("--only", default="", help="run the jobs with this prefix, such as deep")
    parser.add_argument("--skip-checks", action="store_true")
    parser.add_argument(
        "--processes",
        type=int,
        default=get_core_count(),
        help="jobs that may hold GPU memory at once (default: one for each core)",
    )
    return parser.parse_args()


def run_python(*arguments):
    """Returns whether a Python process succeeded, and the last line of its output or its error."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
            timeout=JOB_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        return False, str(error)
    if process.returncode:
        print(process.stdout[-4000:], process.stderr[-4000:], file=sys.stderr, flush=True)
    output = process.stdout.strip() or process.stderr.strip() or f"status {process.returncode}"
    return not process.returncode, output.splitlines()[-1]


def run_jobs(arguments):
    """Returns the result of the checks, and that of each job by name."""
    names = [STUDY_JOB, *(name for row in COMPARISONS for name in (row.job, row.peer_job))]
    names = [name for name in dict.fromkeys(names) if name.startswith(arguments.only)]
    names = [name for name in names if not (arguments.small and name.endswith("cuda"))]
    script, size = ROOT / "benchmarks/accelerator_jobs.py", "small" if arguments.small else "full"
    with (
        tempfile.NamedTemporaryFile() as lock_file,
        ThreadPoolExecutor(arguments.processes) as executor,
    ):

        def run_job(name):
            succeeded, line = run_python(script, lock_file.name, size, *name.split())
            print(f"{name}: {line}", flush=True)
            return json.loads(line) if succeeded else {"failure": line}

        fcntl.flock(lock_file, fcntl.LOCK_SH)  # No job is timed until this is released.
        results = executor.map(run_job, names)
        checks = {"passed": None, "summary": "skipped"}
        if not arguments.skip_checks:
            paths = CHECKS[-1:] if arguments.small else CHECKS
            options = "-q", "--tb=short", f"--numprocesses={arguments.processes // 3}"
            checks["passed"], checks["summary"] = run_python("-m", "pytest", *options, *paths)
        print(f"checks: {checks['summary']}", flush=True)
        fcntl.flock(lock_file, fcntl.LOCK_UN)
        return checks, dict(zip(names, results, strict=True))


def format_report(report):
    """Returns the Markdown table of a report, as `main` saves it in JSON."""
    jobs = report["jobs"]

    def format_value(name, format_spec=",.2f"):
        if name not in jobs:
            return "not run"
        return format(jobs[name]["value"], format_spec) if "value" in jobs[name] else "failed"

    rows = []
    for workload, job, peer_name, peer_job, min_ratio in COMPARISONS:
        rate, peer_rate = (jobs.get(name, {}).get("value") for name in (job, peer_job))
        ratio, target = "", f"{min_ratio}x" if min_ratio else ""
        if rate and peer_rate:
            ratio = f"{rate / peer_rate:.2f}x"
            if min_ratio and not report["small"]:
                target += ", met" if rate >= min_ratio * peer_rate else ", missed"
        if backend := jobs.get(job, {}).get("backend"):
            workload += f" ({backend})"
        rows.append((workload, peer_name, format_value(job), format_value(peer_job), ratio, target))
    header = "Workload", "Peer", "Ours", "Peer's", "Ratio", "Target"
    devices = {", ".join(job["devices"]) for job in jobs.values() if "devices" in job}
    sizes = "Q-learning has 65,536 runs of 20 states, CartPole 1,024 seeds, and the study 64 seeds."
    summary = report["checks"]["summary"]
    return "\n".join(
        [
            f"Million steps a second on {', '.join(devices)}. Checks: {summary}.",
            "These are the sizes of a smoke test." if report["small"] else sizes,
            "",
            format_table(header, rows, text_columns=2, markdown=True),
            "",
            "Chunks in the largest sweep of `study resilience` on Breakout-MinAtar: "
            f"{format_value(STUDY_JOB, 'd')}.",
        ]
    )


def main():
    arguments = parse_arguments()
    if not arguments.small and not run_python("-c", "import jax; jax.devices('cuda')")[0]:
        sys.exit("JAX finds no CUDA device; run pip install '.[cuda]', or pass --small")
    checks, jobs = run_jobs(arguments)
    report = {"small": arguments.small, "cores": get_core_count(), "checks": checks, "jobs": jobs}
    table = format_report(report)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(report, indent=1))
    arguments.output.with_suffix(".md").write_text(f"{table}\n")
    print(f"\n{table}")
    if checks["passed"] is False or any("failure" in job for job in jobs.values()):
        sys.exit(1)
    if not (arguments.small or arguments.only or arguments.skip_checks):
        page = ROOT / "docs/speed.md"
        before, _, after = page.read_text().split(TABLE_MARKER)
        page.write_text(TABLE_MARKER.join([before, f"\n{table}\n", after]))


if __name__ == "__main__":
    main()
