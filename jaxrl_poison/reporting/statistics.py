"""The mean, median and interquartile mean over seeds, with 95% confidence intervals."""

from typing import Literal

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxrl_poison.errors import InputError, format_items

type Statistic = Literal["mean", "median", "iqm"]
type _Samples = Float[np.ndarray, "*cells samples"]
type _Cells = Float[np.ndarray, " *cells"]

CONFIDENCE_LEVEL = 0.95
UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2
_TRIMMED_FRACTIONS = {"mean": 0.0, "iqm": 0.25}


def summarise(
    results: xr.Dataset, output: str, statistic: Statistic = "mean", over: str = "seed"
) -> xr.Dataset:
    """Aggregates one output over seeds, with a 95% confidence interval.

    Args:
        results: The dataset of a sweep or a study.
        output: Name of a variable of `results`, such as `"return"`.
        statistic: `"mean"`, with Student's t interval; `"iqm"`, the mean of the middle half
            (Agarwal et al. 2021), with the interval of Tukey and McLaughlin (1963); or `"median"`,
            with the distribution-free interval of order statistics, which is infinite for fewer
            than 6 samples.
        over: The dimension of the independent samples.

    Returns:
        `estimate`, `low` and `high` over the output's other dimensions. All three are NaN if a
        sample is NaN or its run has a nonzero `status`, since dropping it would bias the estimate.

    Raises:
        InputError: If `output`, `statistic` or `over` is not one of the valid names.
    """
    if not isinstance(results, xr.Dataset):
        raise InputError(
            f"results must be the Dataset of a sweep, got {type(results).__name__}; pass the "
            "variable's name as output"
        )
    _check_name("output", output, list(results.data_vars))
    _check_name("statistic", statistic, ["mean", "median", "iqm"])
    values = results[output]
    _check_name("over", over, list(values.dims))
    if "status" in results and output != "status":
        is_failed = results["status"] != 0
        values = values.where(~is_failed.any(set(is_failed.dims) - set(values.dims)))
    summary = compute_interval(values, statistic, over)
    return summary.assign_attrs(output=output, statistic=statistic, samples=values.sizes[over])


def compute_interval(values: xr.DataArray, statistic: Statistic, dim: str) -> xr.Dataset:
    """Returns the `estimate`, `low` and `high` of `summarise` for the samples along `dim`."""

    def compute_cells(samples: _Samples) -> tuple[_Cells, ...]:
        ordered = np.sort(samples.astype(float))
        with np.errstate(invalid="ignore", divide="ignore"):
            if statistic == "median":
                columns = _compute_median(ordered)
            else:
                columns = _compute_trimmed_mean(ordered, _TRIMMED_FRACTIONS[statistic])
        return tuple(np.where(np.isnan(ordered[..., -1]), np.nan, column) for column in columns)

    arrays = xr.apply_ufunc(
        compute_cells, values, input_core_dims=[[dim]], output_core_dims=[[]] * 3, keep_attrs=False
    )
    return xr.Dataset(dict(zip(("estimate", "low", "high"), arrays, strict=True)))


def _compute_trimmed_mean(ordered: _Samples, fraction: float) -> tuple[_Cells, _Cells, _Cells]:
    from scipy.special import stdtrit

    count = ordered.shape[-1]
    trimmed_count = int(fraction * count)
    middle = ordered[..., trimmed_count : count - trimmed_count]
    mean, middle_count = middle.mean(-1), middle.shape[-1]
    winsorised = np.clip(ordered, middle[..., :1], middle[..., -1:])
    variance = winsorised.var(-1) * count / (middle_count * (middle_count - 1))
    half_width = stdtrit(middle_count - 1, UPPER_QUANTILE) * np.sqrt(variance)
    return mean, mean - half_width, mean + half_width


def _compute_median(ordered: _Samples) -> tuple[_Cells, _Cells, _Cells]:
    from scipy.special import bdtr

    count, median = ordered.shape[-1], np.median(ordered, -1)
    # The k-th smallest sample exceeds the median with probability P(Binomial(count, 1/2) < k).
    rank = int((bdtr(np.arange(count), count, 0.5) <= 1 - UPPER_QUANTILE).sum())
    if not rank:
        return median, np.full_like(median, -np.inf), np.full_like(median, np.inf)
    return median, ordered[..., rank - 1], ordered[..., -rank]


def _check_name(argument: str, name: object, choices: list[object]) -> None:
    if name not in choices:
        raise InputError(f"{argument} must be one of {format_items(choices, 20)}, got {name!r}")
