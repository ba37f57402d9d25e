"""Synthetic results, settings and parsers for the tests of the studies."""

import re

import numpy as np
import xarray as xr
from scipy import stats
from support.environments import SMALL_AGENT, TWO_STATE_ENV

ATTRIBUTES = {"env": "Toy", "budget": 0.3}
SMALL_DEEP_SETTINGS = {
    "env": TWO_STATE_ENV,
    "agent": SMALL_AGENT,
    "steps": 600,
    "budget": 0.6,
    "seeds": 2,
    "episodes": 2,
}


def make_array(rng, scale=1.0, **coords):
    return xr.DataArray(scale * rng.random([len(labels) for labels in coords.values()]), coords)


def compute_expected_interval(samples):
    return [np.mean(samples), *stats.ttest_1samp(np.asarray(samples), 0).confidence_interval()]


def parse_numbers(text, prefix):
    """Returns the numbers that follow `prefix` on the one line that starts with it."""
    (line,) = [line.strip() for line in text.splitlines() if line.strip().startswith(prefix)]
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?|\bnan", line.removeprefix(prefix))
    return [float(number.replace(",", "")) for number in numbers]
