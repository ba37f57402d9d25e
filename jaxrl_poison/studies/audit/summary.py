"""The JSON summary of an audit."""

import json

import numpy as np
import xarray as xr

from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import summarise_sampling
from jaxrl_poison.studies.audit.dataset import POLICY_RADIUS_NAMES


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the radii, the witness attacks, the regret bounds and the states to protect.

    Args:
        results: The output of `run`.

    Returns:
        The JSON object whose keys docs/attacks.md defines.
    """
    unprotected, *protected = (results.sel(protected=n) for n in results["protected"].values)
    scalar_names = ("contraction_radius", "contraction_radius_to_goal", "start_value")
    regret = (results[name].values.tolist() for name in ("budget", "regret_lower", "regret_upper"))
    log = json.loads(results.attrs["given"])["log"]
    # Results of earlier versions have no `undecided_pair`. No gap is negative.
    is_undecided = results.get("undecided_pair", results["gap"] < 0).any("action").values
    has_witness = unprotected["upper"] < np.inf
    return {
        **(_summarise_harm(unprotected) if has_regret_radius(results) else {}),
        "radius": _summarise_radius(unprotected),
        **{name: float(results[name]) for name in scalar_names},
        **{name: results.attrs[name] for name in ("goal", "norm", "sense", "discount")},
        "states": results["state"].values.tolist(),
        "actions": results["action"].values.tolist(),
        "tied_states": int(((results["gap"] == 0).sum("action") > 1).sum()),
        "undecided_states": results["state"].values[is_undecided].tolist(),
        "witness": unprotected["witness"].values.tolist() if has_witness else None,
        "regret": [
            {"budget": budget, "lower": lower, "upper": upper}
            for budget, lower, upper in zip(*regret, strict=True)
        ],
        "protect": [_summarise_protection(step) for step in protected],
        **({"policy": _summarise_policy(results)} if "policy_value" in results else {}),
        **({"log": log} if log else {}),
        **json.loads(results.attrs.get("provenance", "{}")),
    }


def has_regret_radius(results: xr.Dataset) -> bool:
    """Returns whether `results` has the variables that results of earlier versions lack."""
    return "regret_tolerance" in results


def select_action_entries(table: xr.DataArray, actions: xr.DataArray) -> np.ndarray:
    """Looks up one action of each state in a table.

    Args:
        table: Numbers by `state` and `action`.
        actions: Action labels by `state`, with "" for none.

    Returns:
        The entries `[states]`; 0 where there is no action.
    """
    return table.where(table["action"] == actions).sum("action").values


def _summarise_bounds(lower: xr.DataArray, upper: xr.DataArray, undecided: object) -> Summary:
    return {
        "lower": float(lower),
        "upper": float(upper),
        "exact": bool(lower == upper) and not undecided,
        "undecided": bool(undecided),
        "unreachable": bool(lower == np.inf),
    }


def _summarise_radius(step: xr.Dataset) -> Summary:
    """Summarises the radius at one value of `protected`."""
    weakest_pair = {dim: step[f"weakest_{dim}"].item() for dim in ("state", "action")}
    bounds = _summarise_bounds(step["lower"], step["upper"], step.get("undecided", False))
    return bounds | {"weakest": weakest_pair if step["upper"] < np.inf else None}


def _summarise_regret_radius(step: xr.Dataset) -> Summary:
    """Summarises the regret radius at one value of `protected`."""
    names = ("regret_radius_lower", "regret_radius_upper", "regret_radius_undecided")
    bounds = _summarise_bounds(*(step[name] for name in names))
    return bounds | {"tolerance": float(step["regret_tolerance"])}


def _summarise_harm(step: xr.Dataset) -> Summary:
    """Summarises the unprotected regret radius, the optimal policy and the weakest action."""
    has_witness, replacement = step["regret_radius_upper"] < np.inf, None
    if step["upper"] < np.inf:
        weakest = step.sel(state=step["weakest_state"].item(), action=step["weakest_action"].item())
        replacement = {
            "state": weakest["state"].item(),
            "action": weakest["action"].item(),
            "replaces": weakest["optimal_action"].item(),
            "gap": float(weakest["gap"]),
            "regret": float(step["weakest_regret"]),
        }
    witness = {
        "regret": float(step["protected_regret_lower"]),
        "policy": _list_actions(step["learned_action"]),
        "witness": step["regret_radius_witness"].values.tolist(),
    }
    return {
        "regret_radius": _summarise_regret_radius(step)
        | (witness if has_witness else dict.fromkeys(witness)),
        "timed_out": bool(step["timed_out"]),
        "optimal_policy": _list_actions(step["optimal_action"]),
        "start": step["start"].values.tolist(),
        "weakest_action": replacement,
        "date": step.attrs["date"],
        **summarise_sampling(step, float(step["regret_tolerance"])),
    }


def _summarise_protection(step: xr.Dataset) -> Summary:
    summary = {"state": step["protected_state"].item(), "radius": _summarise_radius(step)}
    if has_regret_radius(step) and step.attrs["goal"] == "worse":
        summary["regret_radius"] = _summarise_regret_radius(step)
        summary["regret"] = {
            side: float(step[f"protected_regret_{side}"]) for side in ("lower", "upper")
        }
    return summary


def _summarise_policy(results: xr.Dataset) -> Summary:
    gaps = select_action_entries(results["gap"], results["policy_action"])
    is_suboptimal = (gaps > 0) & (results["policy_visits"].values > 0)
    summary = {
        "value": float(results["policy_value"]),
        "regret": float(results["policy_regret"]),
        "actions": _list_actions(results["policy_action"]),
        "suboptimal_states": results["state"].values[is_suboptimal].tolist(),
    }
    for name in POLICY_RADIUS_NAMES:
        radius = results.sel(policy_radius=name)
        summary[name] = _summarise_bounds(
            radius["policy_lower"], radius["policy_upper"], radius["policy_undecided"]
        )
    return summary


def _list_actions(labels: xr.DataArray) -> list[str | None]:
    return [label or None for label in labels.values.tolist()]
