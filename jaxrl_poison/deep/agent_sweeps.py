"""Turns the outputs of a training sweep into policies, and evaluates them all in one sweep."""

import json
from typing import Any

import numpy as np
import xarray as xr

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.training import Trial
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.sweeps.fingerprint import get_sweep_settings
from jaxrl_poison.sweeps.grid import Grid, GridEntries
from jaxrl_poison.sweeps.storage.settings import find_differences, serialise_settings


def get_policies(trial: Trial, grid: GridEntries | None, runs: xr.Dataset) -> xr.DataArray:
    """Builds the trained policy of every run of a sweep, each with the settings of its run.

    Args:
        trial: The trial that was passed to `sweep`.
        grid: The grid that was passed with it, or None.
        runs: The whole result of that sweep, which includes `weights`.

    Returns:
        An array of `Policy` objects with the sweep's dimensions. `.sel(...).item()` gives one.

    Raises:
        InputError: If `runs` is not the whole result of `trial` and `grid`.
    """
    run_grid = _rebuild_grid(trial, grid or {}, runs)
    weights = runs["weights"].values.reshape(run_grid.run_count, -1)
    policies = np.empty(run_grid.run_count, object)
    for index, run_weights in enumerate(weights):
        run_trial: Any = run_grid.build_trial(index)
        # A sweep pads the weights of smaller networks with NaN.
        weight_count = run_trial.agent.get_architecture(run_trial.env).count_weights(run_trial.env)
        policies[index] = run_trial.policy(run_weights[:weight_count])
    status = runs["status"]
    return xr.DataArray(policies.reshape(status.shape), status.coords, status.dims, "policy")


def evaluate_agents(
    trial: Trial,
    grid: GridEntries | None,
    runs: xr.Dataset,
    test_grid: GridEntries | None = None,
    *,
    out: PathLike | None = None,
    **settings: Any,
) -> xr.Dataset:
    """Evaluates every agent of a training sweep with its training seed, and keeps its dimensions.

    Args:
        trial: The trial that was passed to `sweep`.
        grid: The grid that was passed with it, or None.
        runs: The whole result of that sweep.
        test_grid: A grid over the fields of `Evaluation`, such as `{"attack.budget": [0, 0.1]}`.
        out: An output directory for the evaluation, as in `sweep`.
        **settings: Fields of `Evaluation` other than `policy`, such as `attack`.

    Returns:
        The outputs of `Evaluation`, by the dimensions of `runs` and then of `test_grid`. A name
        that `runs` has too gets the prefix `test_`. A failed training run keeps its status.

    Raises:
        InputError: If `runs` is not the whole result of `trial` and `grid`, or if a setting is
            invalid.
    """
    policies = get_policies(trial, grid, runs)
    # With the seeds outermost, further seeds extend a stored evaluation.
    ordered = policies.transpose(*policies["seed"].dims, ...)
    seeds = ordered["seed"].broadcast_like(ordered).values.ravel()
    agents = list(ordered.values.ravel())
    evaluation = Evaluation(policy=agents[0], **settings)
    tests = sweep(evaluation, {("policy", "seed"): (agents, seeds), **(test_grid or {})}, out=out)

    (agent_dim,) = tests["seed"].dims
    tests = tests.drop_vars(["seed", agent_dim])
    tests = tests.rename({name: f"test_{name}" for name in tests.coords if name in ordered.coords})
    indices = ordered.copy(data=np.arange(ordered.size).reshape(ordered.shape))
    tests = tests.rename_dims({agent_dim: "_agent"}).isel(_agent=indices.transpose(*policies.dims))
    tests["status"] = tests["status"].where(runs["status"] == 0, runs["status"])
    return tests


def _rebuild_grid(trial: Trial, grid: GridEntries, runs: xr.Dataset) -> Grid:
    if not ("weights" in runs and "seed" in runs.coords and "settings" in runs.attrs):
        raise InputError("runs must be the result of a sweep of a deep.Trial, with its 'weights'")
    has_seed_key = any("seed" in np.ravel(key) for key in grid)
    run_grid = Grid(trial, grid, None if has_seed_key else np.ravel(runs["seed"]).tolist())
    stored = json.loads(runs.attrs["settings"]) | {"outputs": None}
    paths = find_differences(stored, serialise_settings(get_sweep_settings(run_grid, None)))
    if paths or runs["status"].shape != run_grid.shape or not _has_grid_order(run_grid, runs):
        raise InputError(
            f"runs differs from the sweep of trial and grid in {format_items(paths or ['layout'])};"
            " pass the same trial and grid, and select or sort runs only afterwards"
        )
    return run_grid


def _has_grid_order(grid: Grid, runs: xr.Dataset) -> bool:
    """Returns whether the dimensions and coordinates of `runs` are still those of `grid`."""
    dims = runs["status"].dims
    return runs["weights"].dims[:-1] == dims and all(
        str(dim).endswith(axis.path.rpartition(".")[2])
        and np.array_equal(runs[dim], np.arange(length) if axis.labels is None else axis.labels)
        for dim, length, (axis, *_) in zip(dims, grid.shape, grid.dimensions, strict=True)
    )
