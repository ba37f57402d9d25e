"""The sampling error of a log in an audit: its dataset, its JSON and its text."""

import math

import numpy as np
import xarray as xr

from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.html import Section
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.tabular.io.logged_steps import LoggedSteps
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.sampling.bootstrap import (
    CONFIDENCE,
    MIN_RESAMPLES,
    RESAMPLE_COUNT,
    SamplingError,
    compute_interval,
)
from jaxrl_poison.validation import SEED

MAX_DIGITS = 7
_SAMPLE_NAMES = ("radius_lower", "radius_upper", "changed_states", "regret", "start_value")
_MIN_RELIABLE_STEPS = 10


class Bootstrap(Spec):
    """Settings of the bootstrap of a log.

    Attributes:
        steps: The log's `steps`.
        resamples: The number of resamples.
        seed: The seed of the resampling.
    """

    steps: LoggedSteps
    resamples: int = field(default=200, static=True, dtype=int, within=RESAMPLE_COUNT)
    seed: int = field(default=0, static=True, dtype=int, within=SEED)


def build_sampling_variables(
    error: SamplingError, bootstrap: Bootstrap, mdp: MDP
) -> dict[str, object]:
    """Converts the results of a bootstrap to dataset variables, whose names start with `resample`.

    Args:
        error: The results.
        bootstrap: Their settings.
        mdp: The log's model.

    Returns:
        Variables on the dimensions `resample` and `state`.
    """
    steps = bootstrap.steps
    pair_counts = np.bincount(steps.outcome // mdp.probability.shape[-1], steps.count)
    change_probability = np.where(mdp.terminal, np.nan, error.change_probability)
    return {
        **{f"resample_{name}": ("resample", getattr(error, name)) for name in _SAMPLE_NAMES},
        "resample_change_probability": ("state", change_probability),
        "resample_unit": error.unit,
        "resample_unit_count": error.unit_count,
        "resamples_requested": bootstrap.resamples,
        "resample_sparse_pairs": ((pair_counts > 0) & (pair_counts < _MIN_RELIABLE_STEPS)).sum(),
    }


def summarise_sampling(results: xr.Dataset, tolerance: float) -> Summary:
    """Summarises the bootstrap.

    Args:
        results: A dataset with or without the variables of `build_sampling_variables`.
        tolerance: The audit's regret tolerance.

    Returns:
        `{"sampling": ...}` with the keys that docs/logs.md defines, or `{}` without a bootstrap.
    """
    if "resample" not in results.dims:
        return {}
    samples = {name: results[f"resample_{name}"].values for name in _SAMPLE_NAMES}

    def summarise_samples(values: np.ndarray) -> Summary:
        lower, upper = compute_interval(values)
        return {"mean": float(values.mean()), "lower": lower, "upper": upper}

    probability = results["resample_change_probability"].dropna("state")
    unstable = probability[probability > 0].sortby(-probability[probability > 0])
    sampling = {
        "unit": results["resample_unit"].item(),
        "unit_count": int(results["resample_unit_count"]),
        "resamples": results.sizes["resample"],
        "timed_out": results.sizes["resample"] < int(results["resamples_requested"]),
        "confidence": CONFIDENCE,
        "radius": {
            "lower": compute_interval(samples["radius_lower"])[0],
            "upper": compute_interval(samples["radius_upper"])[1],
        },
        **{name: summarise_samples(samples[name]) for name in _SAMPLE_NAMES[2:]},
        "state_count": probability.size,
        "policy_change_share": float((samples["changed_states"] > 0).mean()),
        "tolerance_exceeded_share": float((samples["regret"] > tolerance).mean()),
        "unstable_states": dict(
            zip(unstable["state"].values.tolist(), unstable.values.tolist(), strict=True)
        ),
        "sparse_pairs": int(results["resample_sparse_pairs"]),
    }
    return {"sampling": sampling}


def count_supported_digits(summary: Summary, quantity: str = "radius") -> int:
    """Counts the significant digits that the sampling error supports.

    Args:
        summary: An audit's summary.
        quantity: "radius" or "start_value".

    Returns:
        The digits of the interval's midpoint down to the first digit of its half-width; 7 without a
        bootstrap, and 2 if the interval is unknown.
    """
    if "sampling" not in summary:
        return MAX_DIGITS
    interval = summary["sampling"][quantity]
    return _count_digits(interval["lower"], interval["upper"])


def _count_digits(lower: float, upper: float) -> int:
    if lower == upper:
        return MAX_DIGITS
    if not math.isfinite(upper - lower):
        return 2
    half_width = (upper - lower) / 2
    magnitude = max(abs(lower + half_width), half_width)
    return min(
        math.floor(math.log10(magnitude)) - math.floor(math.log10(half_width)) + 1, MAX_DIGITS
    )


def format_log_caveats(summary: Summary) -> str:
    """Formats what a headline must add about its log: sentences that each start with a space."""
    text, log = "", summary.get("log") or {}
    if (sampling := summary.get("sampling")) and sampling["policy_change_share"]:
        changed_states = _format_number(sampling["changed_states"]["mean"], 2)
        text += (
            f" With no attacker, resampling the log changes the action in {changed_states} of "
            f"{sampling['state_count']:,} states on average."
        )
    dropped = {
        "pairs that --min-count dropped": log.get("rare_pairs"),
        "states that --drop-unseen dropped": log.get("unseen_states"),
    }
    if parts := [f"the {name} ({len(items):,})" for name, items in dropped.items() if items]:
        text += f" This does not cover {' or '.join(parts)}."
    return text


def build_sampling_section(summary: Summary, radius_name: str) -> Section | None:
    """Builds the report's section on sampling error.

    Args:
        summary: An audit's summary, with the keys `sense` and optionally `sampling`.
        radius_name: The name of the radius that was resampled, with its unit.

    Returns:
        The section, or None without a bootstrap.
    """
    if not (sampling := summary.get("sampling")):
        return None
    unit = "whole episodes" if sampling["unit"] == "episodes" else "independent steps"
    paragraphs = [
        "The other sections are exact only for this log. Here it is resampled "
        f"{sampling['resamples']:,} times with no attacker, as {sampling['unit_count']:,} {unit} "
        f"(Bayesian bootstrap). The policy changes in {sampling['policy_change_share']:.0%} of the "
        "resamples, and loses more than the regret tolerance in "
        f"{sampling['tolerance_exceeded_share']:.0%}."
    ]
    if states := [*sampling["unstable_states"]]:
        paragraphs.append(f"The least stable actions are in {format_items(states)}.")
    if sampling["radius"]["lower"] == 0:
        paragraphs.append(
            "The interval reaches 0, so this log does not establish a positive radius."
        )
    if sampling["sparse_pairs"]:
        paragraphs.append(
            f"Pairs with fewer than {_MIN_RELIABLE_STEPS} steps: {sampling['sparse_pairs']:,}. No "
            "resample has an outcome that was never logged, so their error is understated."
        )
    if sampling["timed_out"]:
        paragraphs.append(
            f"The time limit stopped the resampling. An interval needs {MIN_RESAMPLES} resamples; "
            "raise --time-limit for more."
        )
    names = {
        "radius": radius_name,
        "changed_states": f"states whose action changes, of {sampling['state_count']:,}",
        "regret": f"regret of the resampled policy ({summary['sense']})",
        "start_value": f"optimal start value ({summary['sense']})",
    }
    rows = [(name, _format_interval(sampling[key], key)) for key, name in names.items()]
    return Section(
        "Sampling error", paragraphs, ("quantity", f"{CONFIDENCE:.0%} interval"), rows, 1
    )


def _format_interval(interval: Summary, key: str) -> str:
    lower, upper = interval["lower"], interval["upper"]
    if math.isnan(lower):
        return "unknown"
    # One more digit than the estimate has keeps the two limits distinct.
    digit_count = MAX_DIGITS if key == "changed_states" else _count_digits(lower, upper) + 1
    return " to ".join(
        _format_number(limit, min(digit_count, MAX_DIGITS)) for limit in (lower, upper)
    )


def _format_number(value: float, digit_count: int) -> str:
    """Rounds to significant digits, without an exponent for a number such as 120."""
    return (
        "unlimited" if value == math.inf else f"{float(f'{value:.{digit_count}g}'):,.{MAX_DIGITS}g}"
    )
