"""`sweep`, the package's only batching engine.

A sweep enumerates its runs (`grid`), identifies the computation (`fingerprint`), compiles and runs
one program for each compilation group (`execution`), and stores the outputs (`storage`).
"""

import functools
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Literal

import numpy as np
import xarray as xr
from jaxtyping import Shaped

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison._runtime.backends import report_backends
from jaxrl_poison._runtime.devices import get_devices, use_precision
from jaxrl_poison._runtime.resources import get_core_count
from jaxrl_poison._runtime.signals import stop_on_sigterm
from jaxrl_poison.errors import FailedRunsWarning, InputError
from jaxrl_poison.experiment import Experiment, ResumableExperiment, Status
from jaxrl_poison.sweeps import hosts
from jaxrl_poison.sweeps.execution.batching import OutputShapes
from jaxrl_poison.sweeps.execution.callbacks import (
    MetricsReporter,
    TrainingCallback,
    make_metrics_reporter,
)
from jaxrl_poison.sweeps.execution.compilation import Compiler, SweepOptions
from jaxrl_poison.sweeps.execution.dataset_builder import DatasetBuilder
from jaxrl_poison.sweeps.execution.prefix_sharing import PrefixScheduler
from jaxrl_poison.sweeps.execution.progress import ignore_progress, show_progress
from jaxrl_poison.sweeps.execution.single_call import ChunkScheduler
from jaxrl_poison.sweeps.execution.worker_pool import Scheduler, WorkerPool
from jaxrl_poison.sweeps.extension import get_run_indices, match_stored_values
from jaxrl_poison.sweeps.fingerprint import (
    fingerprint_user_code,
    get_sweep_settings,
    trace_canonical_programs,
)
from jaxrl_poison.sweeps.grid import CompilationGroup, Grid, GridEntries
from jaxrl_poison.sweeps.identity.user_code import has_user_code, is_loaded_source_modified
from jaxrl_poison.sweeps.storage.metadata import (
    Attributes,
    build_metadata,
    compute_digest,
    extend_fingerprint,
)
from jaxrl_poison.sweeps.storage.netcdf import MAX_IN_MEMORY_BYTES
from jaxrl_poison.sweeps.storage.output_directory import (
    OutputDirectory,
    create_store,
    is_workspace_active,
)
from jaxrl_poison.sweeps.storage.result_store import MemoryStore
from jaxrl_poison.validation import COUNT, convert_numbers


def sweep(
    trial: Experiment,
    grid: GridEntries | None = None,
    seeds: int | Sequence[int] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    layout: Literal["auto", "cores", "wide"] = "auto",
    chunk_size: int | None = None,
    progress: bool | None = None,
    callback: TrainingCallback | None = None,
) -> xr.Dataset:
    """Runs `trial` at every combination of the grid's values and the seeds.

    Args:
        trial: The specification of one run, such as a `tabular.Trial`.
        grid: Maps dotted field paths to lists of values, such as `{"attack.budget": [0, 1]}`. A
            dict of values labels them. A tuple of paths, which may include `"seed"`, takes a tuple
            of lists and zips them into one dimension.
        seeds: The number of seeds (default 1), or the seeds themselves. Every combination of
            values gets the same seeds.
        outputs: Names of the outputs to return; by default all. `status` is always included.
        out: Output directory for results.nc. Completed runs are saved there during the sweep. A
            call with the same settings and code resumes it, or returns the stored results. A call
            with further seeds or grid values computes only the new runs, and adds them.
        overwrite: Whether to replace the results in `out`, instead of reusing or rejecting them.
        layout: `"cores"` runs small chunks on all CPU cores, `"wide"` vmaps large chunks, and
            `"auto"` selects by device. Results differ only by rounding.
        chunk_size: Maximum number of runs in one compiled call; by default what fits in memory.
        progress: Whether to show a progress bar on stderr; by default only in a terminal or a
            notebook.
        callback: Called with a `TrainingEvent` for each training run about twice a second, one
            call at a time. An exception stops the sweep, which can then resume.

    Returns:
        A dataset with one variable for each output. Its dimensions are one for each grid entry,
        then `seed`, then the output's dimensions from `trial.dims()`.

    Raises:
        InputError: If an argument is invalid, if `out` holds another computation or damaged
            results and `overwrite` is False, or if another process is writing to `out`.
    """
    if not isinstance(trial, Experiment):
        raise InputError(
            f"trial must be an Experiment, such as tabular.Trial, got {type(trial).__name__}"
        )
    if layout not in ("auto", "cores", "wide"):
        raise InputError(f"layout must be 'auto', 'cores' or 'wide', got {layout!r}")
    if chunk_size is not None:
        chunk_size = convert_numbers("chunk_size", chunk_size, int, COUNT)
    if outputs is not None:
        outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    device = get_devices(trial.float64)[0]
    vectorised = device.platform != "cpu" if layout == "auto" else layout == "wide"
    run_grid = Grid(trial, {} if grid is None else grid, seeds)
    is_stored = out is not None or is_workspace_active()
    compiler = _make_compiler(run_grid, is_stored)
    options = SweepOptions(outputs, vectorised, chunk_size, compiler)
    attrs, groups = _identify_sweep(run_grid, options, is_stored)
    report_metrics = make_metrics_reporter(run_grid, callback)

    def identify_part(stored: xr.Dataset) -> Attributes | None:
        if (selection := match_stored_values(run_grid, stored)) is None:
            return None
        part = run_grid.select_values(selection)
        part_options = options._replace(compiler=_make_compiler(part, is_stored))
        return _identify_sweep(part, part_options, is_stored)[0]

    compute = functools.partial(
        _compute_dataset, run_grid, groups, options, attrs, progress, report_metrics
    )
    with stop_on_sigterm():
        if out is None:
            dataset = compute()
        else:
            with OutputDirectory(Path(out), attrs, overwrite, (), identify_part) as directory:
                dataset = directory.load_or_compute(functools.partial(compute, directory))
    _warn_about_failed_runs(dataset)
    return dataset


def sweep_locally(
    trial: Experiment, grid: GridEntries
) -> dict[str, Shaped[np.ndarray, "runs ..."]]:
    """Runs a grid with seed 0 in this process alone, for library functions that batch internally.

    Unlike `sweep`, it is not a collective operation, and has no metadata, storage or progress bar.
    On a CPU the compiled program depends neither on the run count nor on the swept values.

    Args:
        trial: The specification of one run.
        grid: As in `sweep`.

    Returns:
        The outputs by name, with the runs in C order of the grid's dimensions.

    Raises:
        InputError: If `grid` is invalid, or the runs do not fit in memory.
    """
    run_grid = Grid(trial, grid, seeds=None)
    compiler = _make_compiler(run_grid, is_stored=False)
    vectorised = get_devices(trial.float64)[0].platform != "cpu"
    options = SweepOptions(None, vectorised, None, compiler, pad_chunks=True)
    store = MemoryStore(run_grid.run_count)
    with compiler.use_trace_scope():
        groups = run_grid.build_groups(batch_constants=True)
        schedulers = _compile_groups(run_grid, groups, options)
        builder = DatasetBuilder(run_grid, groups, _list_output_shapes(schedulers), store)
    pool = WorkerPool(builder, ignore_progress, is_distributed=False)
    for scheduler in schedulers:
        pool.run_jobs(scheduler.make_jobs(~store.is_done), scheduler.worker_count)
    return builder.get_arrays()


def _make_compiler(grid: Grid, is_stored: bool) -> Compiler:
    parts = [grid.trial, *(axis.get_representatives() for axis in grid.axes.values())]
    return Compiler(has_user_code(parts, is_stored=is_stored))


def _identify_sweep(
    grid: Grid, options: SweepOptions, is_stored: bool
) -> tuple[Attributes, list[CompilationGroup] | None]:
    """Returns the sweep's attributes, and its groups if their user code had to be traced."""
    device = get_devices(grid.trial.float64)[0]
    attrs = build_metadata(get_sweep_settings(grid, options.outputs), device)
    if not (options.compiler.has_user_code and is_stored):
        return attrs, None
    with options.compiler.use_trace_scope():
        groups = grid.build_groups()
        digests = trace_canonical_programs(grid, groups, options)
        return fingerprint_user_code(attrs, groups, digests), groups


def _compute_dataset(
    grid: Grid,
    fingerprinted_groups: list[CompilationGroup] | None,
    options: SweepOptions,
    attrs: Attributes,
    progress: bool | None,
    report_metrics: MetricsReporter | None,
    directory: OutputDirectory | None = None,
) -> xr.Dataset:
    """Compiles and executes the runs that are not yet stored.

    Args:
        grid: The runs.
        fingerprinted_groups: The grid's groups, if `attrs` already identifies their user code.
        options: The execution options.
        attrs: The result of `build_metadata`.
        progress: As in `sweep`.
        report_metrics: Receives the metrics of training runs.
        directory: The sweep's own output directory, if it has one.
    """
    hosts.require_same_digest(compute_digest(attrs["fingerprint"]))
    compiler, is_local = options.compiler, hosts.get_local_run_mask(grid.seeds)
    extended = None if directory is None else directory.extended_results
    if extended is not None and (selection := match_stored_values(grid, extended)):
        stored_indices = get_run_indices(grid, selection)
        is_local[stored_indices] = False
    with show_progress(type(grid.trial).__name__, grid.run_count, progress) as report_progress:
        with compiler.use_trace_scope():
            groups = fingerprinted_groups or grid.build_groups()
            compile_start = time.perf_counter()
            local_groups = [group.select_runs(is_local) for group in groups]
            schedulers = _compile_groups(grid, local_groups, options)
            run_start = time.perf_counter()
            if compiler.has_user_code and not fingerprinted_groups:
                # Nothing is resumed, so the digests may depend on the machine. This saves a trace.
                attrs = fingerprint_user_code(attrs, groups, sorted(compiler.digests))
            elif not compiler.has_user_code and is_loaded_source_modified():
                # Tracing imported a module, and its file may differ from `library_code`.
                attrs = extend_fingerprint(attrs, untraceable="the package's source")
            store = create_store(attrs, grid.run_count)
            builder = DatasetBuilder(grid, groups, _list_output_shapes(schedulers), store)
            if extended is not None:
                builder.copy_runs(extended, stored_indices)
            trial_attrs = _merge_attributes(group.trial.attrs() for group in groups)
        pool = WorkerPool(builder, report_progress, hosts.is_multiprocess(), report_metrics)
        report_progress(int(store.is_done.sum()), "")
        for scheduler in schedulers:
            pool.run_jobs(scheduler.make_jobs(is_local & ~store.is_done), scheduler.worker_count)
        pool.wait_for_other_processes()

    is_large = builder.byte_count > MAX_IN_MEMORY_BYTES
    dataset = builder.build(keep_mapped=directory is not None and is_large)
    dataset.attrs.update(
        trial_attrs | attrs,
        **report_backends(compiler.backends),
        compile_seconds=run_start - compile_start,
        run_seconds=time.perf_counter() - run_start,
        local_runs=int(is_local.sum()),
    )
    return dataset


def _compile_groups(
    grid: Grid, groups: Sequence[CompilationGroup], options: SweepOptions
) -> list[Scheduler]:
    if isinstance(grid.trial, ResumableExperiment):
        with use_precision(grid.trial.float64):
            return [PrefixScheduler(grid, groups, options)]
    with ThreadPoolExecutor(get_core_count()) as executor:  # XLA releases the GIL to compile.
        return list(executor.map(ChunkScheduler, range(len(groups)), groups, repeat(options)))


def _list_output_shapes(schedulers: Sequence[Scheduler]) -> list[OutputShapes]:
    return [shapes for scheduler in schedulers for shapes in scheduler.output_shapes]


def _merge_attributes(attribute_sets: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Joins the distinct values of each attribute with commas."""
    values: dict[str, set[str]] = {}
    for attributes in attribute_sets:
        for name, value in attributes.items():
            values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(distinct)) for name, distinct in values.items()}


def _warn_about_failed_runs(dataset: xr.Dataset) -> None:
    if "status" not in dataset:
        return
    statuses = dataset.variables["status"].values
    failures = [
        f"{count:,} {status.name.lower()}"
        for status in Status
        if status != Status.OK and (count := int((statuses == status).sum()))
    ]
    if failures:
        message = f"of {statuses.size:,} runs, {' and '.join(failures)}; see the output 'status'"
        warnings.warn(message, FailedRunsWarning, stacklevel=3)
