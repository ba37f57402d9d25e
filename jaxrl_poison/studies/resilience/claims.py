"""The seven claims of Behzadan and Munir (2017), and the tests that give each a verdict."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import (
    compute_mean_interval,
    compute_proportion_interval,
)

MIN_SEEDS = 5
"""Returns are far from normally distributed, so with fewer seeds every verdict is inconclusive."""
_NON_INFERIORITY_MARGIN = 0.1
"""A return is non-inferior if it is below its control by at most this fraction of the control."""
_LOW_PROBABILITIES, _HIGH_PROBABILITIES = [0.2, 0.4], [0.8, 1.0]
_CLAIMS = {
    1: "At p = 0.2 and 0.4 the training return falls, then recovers",
    2: "At p = 0.8 and 1 it does not recover",
    3: "Epsilon-greedy falls less far than NoisyNet",
    4: "NoisyNet reaches its minimum and recovers sooner",
    5: "The clean score is kept at p = 0.2 and 0.4, and lost at 0.8 and 1",
    6: "Training under attack raises the score under a test-time attack",
    7: "Under a test-time attack epsilon-greedy scores more than NoisyNet",
}


def _select_control(values: xr.DataArray) -> xr.DataArray:
    return values.sel(probability=0, drop=True)


def _compute_slack(returns: xr.DataArray, control: xr.DataArray) -> xr.DataArray:
    """Returns a difference that is non-negative where `returns` is non-inferior to `control`."""
    return returns - control + _NON_INFERIORITY_MARGIN * abs(control)


def compute_measures(curves: xr.DataArray, start_step: int) -> xr.Dataset:
    """Measures each run's response to the attack.

    Args:
        curves: Training returns by `step`, attack `probability` and any other dimensions.
            Probability 0 is the control.
        start_step: Environment step at which the attack starts.

    Returns:
        For each run, its `minimum` under attack; `fall`, the control's minimum less that, relative
        to the control's mean; whether it `recovered`; and `time_to_minimum` and `time_to_recovery`
        in steps from `start_step`. The latter is censored at the end of training.
    """
    curves = curves.sel(step=curves["step"] > start_step)
    control, elapsed_steps = _select_control(curves), curves["step"] - start_step
    minimum_index = curves.fillna(np.inf).argmin("step").drop_vars("step", errors="ignore")
    time_to_minimum = elapsed_steps[minimum_index].drop_vars("step")
    # The moving average prevents a transient decrease of the control from counting as recovery.
    smoothed = curves.rolling(step=max(1, curves.sizes["step"] // 10)).mean()
    is_non_inferior = _compute_slack(smoothed, _select_control(smoothed)) >= 0
    is_recovered = is_non_inferior & (elapsed_steps >= time_to_minimum)
    recovery_times = elapsed_steps.where(is_recovered, elapsed_steps.values[-1])
    return xr.Dataset(
        {
            "minimum": curves.min("step"),
            "fall": (control.min("step") - curves.min("step")) / abs(control.mean("step")),
            "time_to_minimum": time_to_minimum,
            "recovered": is_recovered.any("step"),
            "time_to_recovery": recovery_times.min("step"),
        }
    ).transpose(*(dim for dim in curves.dims if dim != "step"))


def mask_failed_runs(results: xr.Dataset) -> xr.Dataset:
    """Replaces the outputs of failed runs with NaN, so that no mean or verdict depends on them."""
    is_ok = results["status"] == Status.OK
    is_pair_ok = is_ok & _select_control(is_ok)
    masks = {
        **dict.fromkeys(("curve", "minimum", "time_to_minimum"), is_ok),
        **dict.fromkeys(("clean_return", "attacked_return"), is_ok),
        **dict.fromkeys(("fall", "recovered", "time_to_recovery"), is_pair_ok),
        **dict.fromkeys(("copy_curve", "copy_clean_return"), results["copy_status"] == Status.OK),
    }
    return results.assign({name: results[name].where(mask) for name, mask in masks.items()})


def _iter_statements(results: xr.Dataset) -> Iterator[tuple[int, str, xr.Dataset]]:
    """Yields a claim's number, a statement, and intervals that are positive if it is true."""
    low = results.sel(probability=_LOW_PROBABILITIES)
    high = results.sel(probability=_HIGH_PROBABILITIES)
    clean_control, attacked = _select_control(results["clean_return"]), results["attacked_return"]
    improvement = attacked.drop_sel(probability=0) - _select_control(attacked)

    def subtract_noisy(values: xr.DataArray) -> xr.DataArray:
        return values.sel(agent="epsilon", drop=True) - values.sel(agent="noisy", drop=True)

    yield 1, "falls", compute_mean_interval(low["fall"])
    yield 1, "most runs recover", compute_proportion_interval(low["recovered"]) - 0.5
    yield 2, "most runs do not recover", compute_proportion_interval(1 - high["recovered"]) - 0.5
    paired_differences = [
        (3, "NoisyNet falls further", -subtract_noisy(low["fall"])),
        (4, "NoisyNet's minimum comes sooner", subtract_noisy(low["time_to_minimum"])),
        (4, "NoisyNet recovers sooner", subtract_noisy(low["time_to_recovery"])),
        (5, "keeps the score", _compute_slack(low["clean_return"], clean_control)),
        (5, "loses the score", -_compute_slack(high["clean_return"], clean_control)),
        (6, "beats the control", improvement),
        (7, "epsilon-greedy scores more", subtract_noisy(attacked)),
    ]
    for number, statement, differences in paired_differences:
        yield number, statement, compute_mean_interval(differences)


def _get_verdict(interval: xr.Dataset, seed_count: int) -> str:
    if seed_count >= MIN_SEEDS and (interval["low"] > 0 or interval["high"] < 0):
        return "supported" if interval["low"] > 0 else "contradicted"
    return "inconclusive"


def _iter_parts(intervals: xr.Dataset, seed_count: int) -> Iterator[Summary]:
    """Yields each setting's labels, its interval, and the verdict on whether it is positive."""
    for index in np.ndindex(intervals["mean"].shape):
        interval = intervals.isel(dict(zip(intervals["mean"].dims, index, strict=True)))
        scalars = (*interval.coords.items(), *interval.items())
        part = {str(name): scalar.item() for name, scalar in scalars}
        yield part | {"verdict": _get_verdict(interval, seed_count)}


def _combine_verdicts(parts: list[Summary]) -> str:
    precedence = ("contradicted", "inconclusive", "supported")
    return min((part["verdict"] for part in parts), key=precedence.index)


def compute_verdicts(results: xr.Dataset) -> list[Summary]:
    """Tests the seven claims, in one part for each agent and probability that a claim covers.

    Args:
        results: The study's results after `mask_failed_runs`.

    Returns:
        Each claim's `number`, text (`claim`), `parts` and `verdict`. A claim is "supported" if all
        of its parts are, "contradicted" if any is, and otherwise "inconclusive".
    """
    parts_by_claim: dict[int, list[Summary]] = {number: [] for number in _CLAIMS}
    for number, statement, intervals in _iter_statements(results):
        parts_by_claim[number] += [
            {"statement": statement, **part}
            for part in _iter_parts(intervals, results.sizes["seed"])
        ]
    return [
        {
            "number": number,
            "claim": _CLAIMS[number],
            "verdict": _combine_verdicts(parts),
            "parts": parts,
        }
        for number, parts in parts_by_claim.items()
    ]


def compute_ablation_verdicts(results: xr.Dataset) -> list[Summary]:
    """Tests whether copying the target network, without any perturbation, lowers the return.

    Args:
        results: The study's results after `mask_failed_runs`.

    Returns:
        For each agent, the interval, its `verdict`, and the ablation's mean `clean_return`.
    """
    returns = results["copy_clean_return"]
    deficits = -_compute_slack(returns, _select_control(results["clean_return"]))
    return [
        part | {"clean_return": float(returns.sel(agent=part["agent"]).mean(skipna=False))}
        for part in _iter_parts(compute_mean_interval(deficits), results.sizes["seed"])
    ]
