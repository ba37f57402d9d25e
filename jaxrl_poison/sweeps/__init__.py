"""Runs an experiment over a grid of field values and seeds, and stores the results."""

from jaxrl_poison.sweeps.run import sweep
from jaxrl_poison.sweeps.storage.netcdf import load, save

__all__ = ["load", "save", "sweep"]
