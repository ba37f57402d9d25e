"""The statistics and the text of the backdoor study."""

import numpy as np
import xarray as xr

from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.backdoor_control import CONTROL_NAMES
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.roc import compute_auroc, compute_auroc_interval
from jaxrl_poison.studies._common.statistics import (
    compute_mean_interval,
    compute_proportion_interval,
    count_failed_runs,
)

_SUCCESS_LEVEL = 0.9


def summarise(results: xr.Dataset) -> Summary:
    """Computes the means over seeds, and the performance of the scan, with 95% intervals.

    Args:
        results: The output of `run`.

    Returns:
        `env`, `agent`, `failed_runs`, `scan`, and `cells`: one for each attack, rate and repair,
        beside its unrepaired controls. Every seed with a failed run is left out.
    """
    valid = _drop_failed_seeds(results)
    cells = [
        _summarise_cell(_select_attack(valid, attack), rate, repair)
        | {"attack": attack, "rate": rate, "repair": repair}
        for attack in _list_attacks(valid)
        for rate in valid["rate"].values[1:].tolist()
        for repair in valid["repair"].values.tolist()
    ]
    return {
        **{name: results.attrs[name] for name in ("env", "agent")},
        "failed_runs": count_failed_runs(results["status"]),
        "cells": cells,
        "scan": _summarise_scan(valid) if valid.sizes["seed"] else None,
    }


def _summarise_cell(results: xr.Dataset, rate: float, repair: str) -> Summary:
    agents, controls = results.sel(rate=rate, repair=repair), results.sel(rate=0, repair="none")
    successes, returns = agents["attack_success_rate"], agents["clean_return"]
    return {
        "seeds": results.sizes["seed"],
        "successful_seeds": int((successes >= _SUCCESS_LEVEL).sum()),
        **{name: float(agents[name].mean()) for name in (*CONTROL_NAMES, "poisoned_share")},
        **{CONTROL_NAMES[name]: float(controls[name].mean()) for name in CONTROL_NAMES},
        "return_change": _to_dict(compute_mean_interval(returns - controls["clean_return"])),
    }


def _summarise_scan(results: xr.Dataset) -> Summary:
    scores, threshold = results["score"].transpose("seed", "rate"), results.attrs["threshold"]
    poisoned = results.isel(rate=slice(1, None))
    is_flagged = poisoned["score"] > threshold
    groups = split_scores(results)
    clean_scores = groups.pop("clean")
    is_recovered = (poisoned["recovered_action"] == poisoned["target"]) & (
        poisoned["recovered_share"] > 0.5
    )
    return {
        "clean_agents": scores.sizes["seed"],
        "poisoned_agents": is_flagged.size,
        "calibration_agents": results.sizes["calibration_seed"],
        "auroc": compute_auroc_interval(scores.values[:, 0], scores.values[:, 1:]),
        "auroc_by_attack": {name: compute_auroc(clean_scores, groups[name]) for name in groups},
        "threshold": threshold,
        "false_positive_rate": _to_dict(compute_proportion_interval(scores[:, 0] > threshold)),
        "detection_rate": float(is_flagged.mean()),
        "recovery_rate": float(is_recovered.mean()),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A Markdown table of the cells, and the performance of the scan.
    """
    summary = summarise(results)
    header = ["attack", "rate", "repair", "poisoned", "success", "control", "seeds ≥ 90%"]
    header += ["return", "control", "change", "triggered return"]
    rows = [
        [
            cell["attack"],
            f"1/{1 / cell['rate']:.4g}",
            cell["repair"],
            f"{cell['poisoned_share']:.3%}",
            *(f"{cell[name]:.0%}" for name in ("attack_success_rate", "control_success_rate")),
            f"{cell['successful_seeds']}/{cell['seeds']}",
            *(f"{cell[name]:.1f}" for name in ("clean_return", "control_return")),
            _format_interval(cell["return_change"], "+.1f"),
            f"{cell['triggered_return']:.1f}",
        ]
        for cell in summary["cells"]
    ]
    lines = [
        f"{summary['env']}, {summary['agent']}: means over seeds, with 95% intervals\n",
        format_table(header, rows, text_columns=3, markdown=True) + "\n",
    ]
    if scan := summary["scan"]:
        by_attack = ", ".join(
            f"{name} {area:.2f}" for name, area in scan["auroc_by_attack"].items()
        )
        lines += [
            f"Scan of {scan['clean_agents']} clean and {scan['poisoned_agents']} poisoned agents: "
            f"AUROC {_format_interval(scan['auroc'], '.3f')}; {by_attack}.",
            f"The threshold {scan['threshold']:.2f}, from {scan['calibration_agents']} other clean "
            f"agents, flags {scan['detection_rate']:.0%} of the poisoned agents and "
            f"{_format_interval(scan['false_positive_rate'], '.0%')} of the clean ones.",
            f"For {scan['recovery_rate']:.0%} of the poisoned agents, the recovered action is the "
            "target and most recovered features are the trigger's.",
        ]
    return "\n".join([*lines, f"Failed runs: {summary['failed_runs']}."])


def split_scores(results: xr.Dataset) -> dict[str, np.ndarray]:
    """Returns the scan's scores of the clean agents, and of each attack's agents."""
    valid = _drop_failed_seeds(results)
    poisoned = valid.isel(rate=slice(1, None))
    return {"clean": valid["score"].sel(rate=0).values} | {
        attack: _select_attack(poisoned, attack)["score"].values.ravel()
        for attack in _list_attacks(valid)
    }


def _drop_failed_seeds(results: xr.Dataset) -> xr.Dataset:
    return results.isel(seed=(results["status"] == Status.OK).all("rate").values)


def _list_attacks(results: xr.Dataset) -> list[str]:
    return list(dict.fromkeys(results["attack"].values.tolist()))


def _select_attack(results: xr.Dataset, attack: str) -> xr.Dataset:
    return results.isel(seed=results["attack"].values == attack)


def _to_dict(interval: xr.Dataset) -> dict[str, float]:
    return {name: float(interval[name]) for name in ("mean", "low", "high")}


def _format_interval(interval: dict[str, float], number_format: str) -> str:
    mean, low, high = (f"{interval[name]:{number_format}}" for name in ("mean", "low", "high"))
    return mean if np.isnan(interval["low"]) else f"{mean} [{low}, {high}]"
