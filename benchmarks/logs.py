"""Time and peak memory of `read_log` on a large generated log, each format in a new process.

Usage: `python benchmarks/logs.py [ROWS]`. Peak RSS includes the interpreter and JAX.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jaxrl_poison.reporting.text import format_table

STATE_COUNT, ACTION_COUNT, EPISODE_LENGTH = 1000, 4, 100
FILE_NAMES = ("transitions.csv", "trajectories.csv", "transitions.parquet")
HEADER = ("file", "rows", "size (MB)", "wall time (s)", "CPU time (s)", "peak RSS (GB)")


def write_logs(directory: Path, row_count: int) -> None:
    """Writes random walks on a ring, with and without a next_state column."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    states = np.cumsum(rng.integers(-3, 5, row_count + 1)) % STATE_COUNT
    episode, step = np.divmod(np.arange(row_count), EPISODE_LENGTH)
    columns = {
        "state": states[:-1],
        "action": rng.integers(ACTION_COUNT, size=row_count),
        "reward": rng.normal(size=row_count),
        "terminal": step == EPISODE_LENGTH - 1,
    }
    transitions = pa.table({**columns, "next_state": states[1:]})
    trajectories = pa.table({"episode": episode, "step": step, **columns})
    pyarrow.csv.write_csv(transitions, directory / FILE_NAMES[0])
    pyarrow.csv.write_csv(trajectories, directory / FILE_NAMES[1])
    pyarrow.parquet.write_table(transitions, directory / FILE_NAMES[2])


def measure_loading(path: Path) -> tuple[str, ...]:
    """Loads the log at `path`, and returns a table row with the columns of `HEADER`."""
    from jaxrl_poison import tabular

    wall_start, cpu_start = time.perf_counter(), time.process_time()
    log = tabular.read_log(path, discount=0.9)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit
    return (
        path.name,
        f"{len(log.rows):,}",
        f"{path.stat().st_size / 1e6:,.0f}",
        f"{wall_seconds:.1f}",
        f"{cpu_seconds:.1f}",
        f"{peak_bytes / 1e9:.2f}",
    )


def main() -> None:
    row_count = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_logs, Path(directory), row_count).result()
        rows = [pool.submit(measure_loading, Path(directory, name)).result() for name in FILE_NAMES]
    print(format_table(HEADER, rows))


if __name__ == "__main__":
    main()
