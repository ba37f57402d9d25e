"""The JSON summary of an evaluation, from which the text, figures and report take each number."""

import json

import numpy as np
import xarray as xr

from jaxrl_poison.deep.certificates.smoothing import THREAT_MODEL
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import compute_mean_interval, count_failed_runs
from jaxrl_poison.studies.robustness.evidence import CERTIFICATE_NAMES
from jaxrl_poison.studies.robustness.runner import OUTPUT_NAMES

RATE_NAMES = ("flip_rate", "attacked_share")
_OUTPUTS_BY_STATUS = {
    "status": OUTPUT_NAMES,
    "clean_status": ("clean_returns", *CERTIFICATE_NAMES),
    **{
        f"{prefix}status": tuple(prefix + name for name in OUTPUT_NAMES)
        for prefix in ("scaled_", "holdout_", "bit_", "other_", "smoothing_")
    },
}
_CERTIFICATE_KEYS = {
    "certified_share": "certified",
    "certified_episode_share": "certified_episodes",
    "action_change_bound": "action_change_bound",
    "mean_action_change_bound": "mean_action_change_bound",
}
_AGENT_LABELS = ("agent", "agent_hash", "agent_file_hash")
_UNIT_DESCRIPTIONS = {
    "raw": "raw observation units",
    "std": "standard deviations of each feature under random actions",
}


def summarise(results: xr.Dataset) -> Summary:
    """Computes each attack's mean return and its 95% interval over episodes.

    Args:
        results: The output of `run`.

    Returns:
        The threat (`env`, `budget`, `norm`, `units`), `worst`, `clean_return`, `clean_interval`,
        `attacks`, `skipped`, `curve`, the certificate (`certified_share`,
        `certified_episode_share`, `action_change_bound`), other threats (`bit_flips`,
        `other_attacks`, `smoothing`), `gradient_masking` and `failed_runs`. A failed evaluation's
        numbers are NaN.
    """
    results = _mask_failed_runs(_add_missing_defaults(results))
    attacks = _summarise_attacks(results, "attack", "")
    for name, row in attacks.items():
        row["setting"] = _describe_setting(results.sel(attack=name))
    clean = _summarise_returns(results["clean_returns"])
    # argmin selects the first NaN, so a failed evaluation takes precedence over every return.
    worst_name = list(attacks)[np.argmin([attack["return"] for attack in attacks.values()])]
    holdout = _summarise_returns(results["holdout_returns"]) if "holdout_returns" in results else {}
    # The curves' runs at the budget are among those that `status` counts.
    statuses = [
        results[name].drop_sel(scale=1) if name == "scaled_status" else results[name]
        for name in _OUTPUTS_BY_STATUS
        if name in results
    ]
    return {
        **_summarise_settings(results),
        "worst": {
            "attack": worst_name,
            **attacks[worst_name],
            **{f"holdout_{key}": holdout.get(key) for key in ("return", "interval")},
        },
        **{
            key: float(results[name].sel(scale=1)) if name in results else None
            for key, name in _CERTIFICATE_KEYS.items()
        },
        "clean_return": clean["return"],
        "clean_interval": clean["interval"],
        "attacks": attacks,
        "skipped": json.loads(results.attrs["skipped"]),
        "curve": _summarise_curve(results, clean, attacks),
        "bit_flips": _summarise_attacks(results, "bits", "bit_"),
        "other_attacks": _summarise_attacks(results, "other", "other_"),
        "smoothing": _summarise_smoothing(results),
        "gradient_masking": detect_gradient_masking(results["returns"], results["flip_rate"]),
        "failed_runs": count_failed_runs(*statuses),
    }


def detect_gradient_masking(returns: xr.DataArray, flip_rates: xr.DataArray) -> list[str]:
    """Finds gradient attacks that fail at their own objective, and do less harm than a weaker one.

    An attack that changes more actions than random noise has useful gradients. If it also leaves a
    higher return, its one-step loss is a poor proxy for the return, which is no masking.

    Args:
        returns: Returns by `attack` and `episode`. Episodes are paired across attacks.
        flip_rates: The share of changed actions, by `attack`.

    Returns:
        One message for each such pair whose 95% interval of the difference excludes zero.
    """
    messages = []
    for stronger, weaker in (("pgd", "fgsm"), ("fgsm", "random")):
        if {stronger, weaker, "random"} <= set(returns["attack"].values):
            differences = returns.sel(attack=stronger) - returns.sel(attack=weaker)
            is_weaker = compute_mean_interval(differences, "episode")["low"] > 0
            if is_weaker and flip_rates.sel(attack=stronger) < flip_rates.sel(attack="random"):
                messages.append(f"{stronger} does less harm than {weaker}")
    return messages


def _add_missing_defaults(results: xr.Dataset) -> xr.Dataset:
    """Completes results that were stored before the ensemble had searches or other norms."""
    attributes = {"norm": "linf", "units": "custom", "unit": "null", "skipped": "{}"}
    attributes |= dict.fromkeys(_AGENT_LABELS, "")
    flags = dict.fromkeys(("sampled", "imported", "normalises_input"), 0)
    variables = {"setting": "", "budget_scale": 1.0}
    results = results.assign({name: variables[name] for name in variables.keys() - set(results)})
    return results.assign_attrs(attributes | flags | results.attrs)


def _mask_failed_runs(results: xr.Dataset) -> xr.Dataset:
    """Replaces the outputs of failed evaluations with NaN."""
    return results.assign(
        {
            name: results[name].where(results[status_name] == Status.OK)
            for status_name, names in _OUTPUTS_BY_STATUS.items()
            for name in names
            if status_name in results and name in results
        }
    )


def _summarise_settings(results: xr.Dataset) -> Summary:
    attrs, unit = results.attrs, json.loads(results.attrs["unit"])
    multiple = f"{unit:g} raw observation units" if isinstance(unit, float) else "env.unit"
    return {
        **{name: attrs[name] for name in ("env", "budget", "norm", "units", *_AGENT_LABELS)},
        "units_description": _UNIT_DESCRIPTIONS.get(attrs["units"], f"multiples of {multiple}"),
        "unit": unit,
        "episodes": results.sizes["episode"],
        **{name: bool(attrs[name]) for name in ("sampled", "imported", "normalises_input")},
        "noise": attrs["noise"] if attrs["noisy"] else None,
    }


def _summarise_returns(returns: xr.DataArray, dim: str = "episode") -> Summary:
    interval = compute_mean_interval(returns, dim)
    limits = [float(interval["low"]), float(interval["high"])]
    return {"return": float(interval["mean"]), "interval": limits}


def _summarise_attacks(results: xr.Dataset, dim: str, prefix: str) -> Summary:
    """Summarises the outputs whose names start with `prefix`, for each label of `dim`."""
    return {
        str(label): {
            **_summarise_returns(results[f"{prefix}returns"].sel({dim: label})),
            **{name: float(results[prefix + name].sel({dim: label})) for name in RATE_NAMES},
        }
        for label in (results[dim].values if dim in results.dims else ())
    }


def _describe_setting(row: xr.Dataset) -> str:
    scale = float(row["budget_scale"])
    parts = row["setting"].item(), f"at {scale:g} times the budget" if scale != 1 else ""
    return ", ".join(filter(None, parts))


def _summarise_curve(results: xr.Dataset, clean: Summary, attacks: Summary) -> Summary:
    """Summarises the return by budget. An attack also counts at every larger budget."""
    scales = results["scale"].values.tolist()
    curves = {
        str(name): [clean, *map(_summarise_returns, results["scaled_returns"].sel(drawn=name))]
        for name in (results["drawn"].values if "drawn" in results.dims else ())
    }
    envelope = [("none", clean)]
    for index, scale in enumerate(scales, start=1):
        candidates = [*attacks.items()] if scale == 1 else []
        candidates += [(name, curve[index]) for name, curve in curves.items()]
        candidates = [envelope[-1], *candidates]
        envelope.append(candidates[np.argmin([row["return"] for _, row in candidates])])
    return {
        "budgets": [scale * results.attrs["budget"] for scale in (0, *scales)],
        "worst": [row["return"] for _, row in envelope],
        "worst_interval": [row["interval"] for _, row in envelope],
        "worst_attack": [name for name, _ in envelope],
        "attacks": {
            name: {f"{key}s": [row[key] for row in curve] for key in ("return", "interval")}
            for name, curve in curves.items()
        },
        # At budget 0 no action can change.
        **{
            key: [float("share" in key), *results[name].values.tolist()]
            if name in results
            else None
            for key, name in _CERTIFICATE_KEYS.items()
        },
    }


def _summarise_smoothing(results: xr.Dataset) -> Summary | None:
    if "smoothing_bound" not in results:
        return None
    return {
        "sigma": float(results["smoothing_sigma"]),
        "threat_model": THREAT_MODEL,
        "episodes": results.sizes["smoothing_episode"],
        **_summarise_returns(results["smoothing_returns"], "smoothing_episode"),
        "budgets": results["episode_budget"].values.tolist(),
        "lower_bounds": results["smoothing_bound"].values.tolist(),
    }
