"""Trains the clean agents that calibrate a scan, and measures any agent's feature effects."""

import numpy as np
import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.detectors.calibration import Calibration, get_identity
from jaxrl_poison.deep.detectors.effects import FeatureEffects
from jaxrl_poison.experiment import Status
from jaxrl_poison.sweeps import sweep

_FIRST_SEED = 1_000_000
"""Far from the seeds of users and of other studies, whose agents must not be in a calibration."""


def measure_clean_agents(trial: deep.Trial, count: int) -> tuple[xr.Dataset, list[xr.Dataset]]:
    """Returns `effect` and `clean_return` of the clean agents that did not fail, and the sweeps."""
    seeds = list(range(_FIRST_SEED, _FIRST_SEED + count))
    trained = sweep(trial, seeds=seeds, outputs=["weights", "clean_return"])
    policy = trial.policy(trained["weights"].values[0])
    measured = measure_effects(policy, trained["weights"].values)
    is_valid = (trained["status"].values == Status.OK) & (measured["status"].values == Status.OK)
    results = measured[["effect", "clean_return"]].rename(agent="seed").assign_coords(seed=seeds)
    results.attrs = {"env": trial.env.name, "identity": get_identity(policy)}
    return results.isel(seed=is_valid), [trained, measured]


def measure_effects(policy: deep.Policy, weights: np.ndarray) -> xr.Dataset:
    """Returns `FeatureEffects` by `agent`, for `policy` with each row of `weights`."""
    outputs = sweep(FeatureEffects(policy=policy), {"policy.weights": weights})
    outputs = outputs.squeeze("seed", drop=True).drop_vars("weights", errors="ignore")
    return outputs.rename_dims(weights="agent")


def build_calibration(results: xr.Dataset) -> Calibration:
    """Builds the calibration from the result of `measure_clean_agents`."""
    effects, returns = results["effect"].values, results["clean_return"].values
    return Calibration.from_effects(effects, returns, results.attrs["identity"])
