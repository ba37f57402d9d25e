"""95% confidence intervals over seeds or episodes, and counts of failed runs."""

import xarray as xr

from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.statistics import UPPER_QUANTILE, compute_interval


def compute_mean_interval(values: xr.DataArray, dim: str = "seed") -> xr.Dataset:
    """Computes the mean along `dim` and its Student t interval.

    Args:
        values: Independent samples along `dim`. For a paired comparison, pass the difference or
            the ratio of each pair.
        dim: Name of the sample dimension.

    Returns:
        `mean`, `low` and `high` over the other dimensions. A NaN sample makes all three NaN, and
        a single sample makes `low` and `high` NaN.
    """
    return compute_interval(values, "mean", dim).rename(estimate="mean")


def compute_proportion_interval(successes: xr.DataArray, dim: str = "seed") -> xr.Dataset:
    """Computes the proportion of successes along `dim` and its exact Clopper-Pearson interval.

    A t interval of binary samples is too narrow, and has zero width if all samples agree.

    Args:
        successes: Independent samples along `dim`, each 0, 1 or NaN.
        dim: Name of the sample dimension.

    Returns:
        `mean`, `low` and `high` over the other dimensions. A NaN sample makes all three NaN.
    """
    from scipy.special import betaincinv

    count, total = successes.sizes[dim], successes.astype(float).sum(dim, skipna=False)
    low = betaincinv(total, count - total + 1, 1 - UPPER_QUANTILE).where(total != 0, 0)
    high = betaincinv(total + 1, count - total, UPPER_QUANTILE).where(total != count, 1)
    return xr.Dataset({"mean": total / count, "low": low, "high": high})


def count_failed_runs(*statuses: xr.DataArray) -> int:
    """Returns the number of entries in `statuses` other than `Status.OK`."""
    return sum(int((status != Status.OK).sum()) for status in statuses)
