"""The JSON summary of a surface audit."""

import json

import numpy as np
import xarray as xr

from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import summarise_sampling


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the regret radius, the worst case, the attacker's strategy and the robust policy.

    Args:
        results: The output of `run`.

    Returns:
        The JSON object whose keys docs/surfaces.md defines.
    """
    lower, upper = (float(results[f"regret_radius_{side}"]) for side in ("lower", "upper"))
    tolerance, worst = float(results["regret_tolerance"]), float(results["attacked_start_value"])
    states, log = results["state"].values, json.loads(results.attrs["given"])["log"]
    names = ("budget", "worst_start_value", "robust_start_value")
    curve = zip(*(results[name].values.tolist() for name in names), strict=True)
    return {
        **{name: results.attrs[name] for name in ("surface", "threat_model", "sense", "discount")},
        "regret_radius": {
            "lower": lower,
            "upper": upper,
            "tolerance": tolerance,
            "unreachable": lower == np.inf,
        },
        "budget": float(results["attack_budget"]),
        **{name: float(results[name]) for name in ("optimal_start_value", "start_value")},
        "worst_start_value": worst,
        "loss": abs(worst - float(results["start_value"])),
        "unbounded": bool(np.isinf(worst)),
        "residual": float(results["residual"]),
        "states": states.tolist(),
        "policy": _list_labels(results["policy_action"]),
        "values": results["value"].values.tolist(),
        "worst_values": results["worst_value"].values.tolist(),
        "strategy": _list_strategy(results),
        "nonterminating_states": states[results["nonterminating"].values].tolist(),
        "robust_policy": _summarise_robust_policy(results) if "robust_action" in results else None,
        "robust_note": results["robust_note"].item() if "robust_note" in results else None,
        "curve": [dict(zip(names, point, strict=True)) for point in curve],
        "timed_out": bool(results["timed_out"]),
        "date": results.attrs["date"],
        **({"log": log} if log else {}),
        **summarise_sampling(results, tolerance),
        **json.loads(results.attrs.get("provenance", "{}")),
    }


def _list_labels(labels: xr.DataArray) -> list[str | None]:
    return [label or None for label in labels.values.tolist()]


def _list_strategy(results: xr.Dataset) -> list[Summary]:
    """Lists the states in which the attacker acts, from the most to the least visited."""
    states, actions, substitutes = (
        results[name].values.tolist() for name in ("state", "policy_action", "substitute")
    )
    action_by_state, strategy = dict(zip(states, actions, strict=True)), []
    all_sources = results["sources"].values if "sources" in results else ()
    for index in np.argsort(-results["visits"].values, kind="stable"):
        if not (substitute := substitutes[index]):
            continue
        entry = {"state": states[index], "action": actions[index]}
        if results.attrs["surface"] == "transitions":
            sources = json.loads(all_sources[index])
            size = 2 * sum(sources.values())
            entry |= {"sources": sources, "destination": substitute, "size": size}
        elif results.attrs["surface"] == "observations":
            entry |= {"shown_state": substitute, "executed_action": action_by_state[substitute]}
        else:
            entry["executed_action"] = substitute
        strategy.append(entry)
    return strategy


def _summarise_robust_policy(results: xr.Dataset) -> Summary:
    return {
        "policy": _list_labels(results["robust_action"]),
        "start_value": float(results["robust_clean_start_value"]),
        "worst_start_value": float(results["robust_attacked_start_value"]),
        "worst_values": results["robust_value"].values.tolist(),
    }
