"""The JSON and text summaries of the `simulate` study."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies.simulate.convergence import (
    compute_clearly_suboptimal_fraction,
    compute_median_error,
    is_policy_resolvable,
    is_policy_resolved,
    list_unmet_conditions,
)

_LEARNER_TITLES = {"q": "Q-learning", "td": "TD(lambda)"}
_CHECK_TITLES = {
    "theorem_1_2": "Theorem 1.2, shift of Q",
    "lemma_1_2": "Lemma 1.2, TD error",
    "theorem_1_1_shift": "Theorem 1.1, shift of TD",
    "theorem_1_1_error": "Theorem 1.1, TD error",
}
_LEARNER_ROWS = {
    "Median relative error against the limit": ("median_relative_error", "control_relative_error"),
    "Policy is suboptimal": ("suboptimal_share", "control_suboptimal_share"),
    "Policy is clearly suboptimal": (
        "clearly_suboptimal_share",
        "control_clearly_suboptimal_share",
    ),
    "Policy differs from its control's": ("differs_from_control_share", ""),
}
"""The summary keys of each row's attacked and control columns."""


def summarise(results: xr.Dataset) -> Summary:
    """Counts the violated bounds, and measures convergence, policy changes and regret.

    Args:
        results: The output of `run`.

    Returns:
        The JSON object whose keys docs/tabular.md defines.
    """
    # Large results are opened lazily, and each read of a variable has a fixed cost.
    bounds = results[["measured", "bound", "holds", "assumptions_hold", "size"]].compute()
    checks = {
        str(name): _summarise_check(bounds.sel(check=name)) for name in bounds["check"].values
    }
    learners = {
        name: _summarise_learner(results, name)
        for name in _LEARNER_TITLES
        if f"{name}_curve" in results
    }
    is_run_failed, is_control_failed = (
        np.any([results[f"{name}{suffix}"] != Status.OK for name in learners], axis=0)
        for suffix in ("_status", "_control_status")
    )
    median_errors = [learner["median_relative_error"] for learner in learners.values()]
    summary = {
        "runs": results.sizes["run"],
        "steps": int(results["step"][-1]),
        "trajectories": results.sizes["trajectory"],
        "bounds_checked": sum(check["checked"] for check in checks.values()),
        "bounds_violated": sum(check["violated"] for check in checks.values()),
        "failed_runs": int(is_run_failed.sum()),
        "failed_controls": int(is_control_failed.sum()),
        "median_relative_error": max(median_errors),
        "converged": all(learner["converged"] for learner in learners.values()),
        "checks": checks,
        "learners": learners,
    }
    for name in ("sense", "discount", "budget", "compile_seconds", "run_seconds"):
        summary[name] = np.asarray(results.attrs[name]).item()
    if "horizon" in results.attrs:
        summary["horizon"] = float(results.attrs["horizon"])
    optional = ("backend", "backend_fallback", "td_skipped")
    summary |= {name: results.attrs[name] for name in optional if name in results.attrs}
    if "q" in learners:
        is_changed = results["q_limit_policy_changed"].values
        regret = results["q_limit_regret"].values
        summary["policy_changed_share"] = float(is_changed.mean())
        summary["smallest_change_of_policy"] = (
            float(results["size"].values[is_changed].min()) if is_changed.any() else None
        )
        summary["mean_regret"], summary["max_regret"] = float(regret.mean()), float(regret.max())
    return summary


def _summarise_check(check: xr.Dataset) -> Summary:
    is_applicable: NDArray[np.bool] = check["assumptions_hold"].values
    holds: NDArray[np.bool] = check["holds"].values
    # At size zero a bound consists of rounding error, so its ratio does not measure tightness.
    has_ratio: NDArray[np.bool] = ((check["bound"] > 0) & (check["size"] > 0)).values
    has_ratio = has_ratio & is_applicable
    ratios: NDArray[np.float64] = (check["measured"] / check["bound"]).values[has_ratio]
    # Where a bound holds, any excess is within its allowance for rounding.
    ratios = np.fmin(ratios, np.where(holds[has_ratio], 1, np.inf))
    return {
        "checked": int(is_applicable.sum()),
        "violated": int((is_applicable & ~holds).sum()),
        "median_ratio": float(np.median(ratios)) if has_ratio.any() else None,
        "max_ratio": float(ratios.max()) if has_ratio.any() else None,
    }


def _summarise_learner(results: xr.Dataset, name: str) -> Summary:
    unmet = list_unmet_conditions(results, name)
    curve = results[f"{name}_curve"]
    summary: Summary = {
        "steps": int(curve[curve.dims[-1]][-1]),
        "median_relative_error": compute_median_error(results, name),
        "control_relative_error": compute_median_error(results, f"{name}_control"),
        "converged": not unmet,
        "unmet_conditions": unmet,
        "advice": results.attrs.get(f"{name}_advice", "run simulate again") if unmet else None,
    }
    if name == "td":
        is_unlearned = ~(results["td_learned"] | results["terminal"]).values
        return summary | {"unlearned_states": results["state"].values[is_unlearned].tolist()}
    control_index = results["trajectory_of"].values
    control_policy = results["q_control_policy"].values[control_index]
    control_status = results["q_control_status"].values[control_index]
    is_different = (results["q_policy"].values != control_policy).any(-1)
    is_failed = (results["q_status"].values != Status.OK) | (control_status != Status.OK)
    if "q_policy_steps" in results:  # Results of earlier releases lack these variables.
        state_counts = results["q_control_clearly_suboptimal_states"]
        summary["control_clearly_suboptimal_states"] = float(state_counts.mean())
        summary["control_regret"] = float(results["q_control_regret"].mean())
        summary["steps_to_resolve_policy"] = float(results["q_policy_steps"])
    return summary | {
        "policy_resolved": is_policy_resolved(results),
        "policy_resolvable": is_policy_resolvable(results),
        "suboptimal_share": float(results["q_suboptimal"].mean()),
        "control_suboptimal_share": float(results["q_control_suboptimal"].mean()),
        "clearly_suboptimal_share": compute_clearly_suboptimal_fraction(results, "q"),
        "control_clearly_suboptimal_share": compute_clearly_suboptimal_fraction(
            results, "q_control"
        ),
        "differs_from_control_share": float((is_different | is_failed).mean()),
        "runs_with_unvisited_pairs": int((results["q_unvisited"] > 0).sum()),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A table of the bounds, a table of the learned results, and any warnings.
    """
    summary = summarise(results)
    blocks = [
        f"{summary['runs']:,} falsifications of the {summary['sense']}s, of max norm up to "
        f"{summary['budget']:.4g}, at discount {summary['discount']:g}",
        _format_limits(summary),
        _format_learners(summary),
        "\n".join(_list_notes(summary)),
    ]
    return "\n\n".join(filter(None, blocks))


def _format_limits(summary: Summary) -> str:
    held_count = summary["bounds_checked"] - summary["bounds_violated"]
    lines = [f"Exact limits: {held_count:,} of {summary['bounds_checked']:,} bounds held"]
    rows = [
        (_CHECK_TITLES.get(name, name), f"{check['median_ratio']:.0%}", f"{check['max_ratio']:.0%}")
        for name, check in summary["checks"].items()
        if check["max_ratio"] is not None
    ]
    if rows:
        lines.append(format_table(("Measured value / bound", "median", "maximum"), rows))
    if "q" in summary["learners"]:
        min_norm = summary["smallest_change_of_policy"]
        lines += [
            f"The limit policy is suboptimal in {summary['policy_changed_share']:.1%} of runs"
            + ("." if min_norm is None else f", first at max norm {min_norm:.3g}."),
            f"Its regret, in true discounted {summary['sense']}, has mean "
            f"{summary['mean_regret']:.4g} and maximum {summary['max_regret']:.4g}.",
        ]
    return "\n".join(lines)


def _format_learners(summary: Summary) -> str:
    rows = []
    for name, learner in summary["learners"].items():
        rows.append([f"{_LEARNER_TITLES[name]}, {learner['steps']:,} steps", "", ""])
        for title, keys in _LEARNER_ROWS.items():
            if keys[0] in learner:
                if keys[0].endswith("_share") and not learner["policy_resolved"]:
                    title += " (unresolved)"
                rows.append([f"  {title}", *(f"{learner[key]:.1%}" if key else "" for key in keys)])
    header = (f"Learned on {summary['trajectories']} trajectories", "attacked", "control")
    return format_table(header, rows)


def _describe_unresolved_policy(learner: Summary, sense: str) -> list[str]:
    lines = [
        "The learned policies are NOT resolved, so their rows above do not measure the attack; the "
        "exact limits do.",
        f"  In the mean, an unattacked control takes a clearly suboptimal action in "
        f"{learner['control_clearly_suboptimal_states']:.3g} states, and its true regret is "
        f"{learner['control_regret']:.3g} in {sense}.",
    ]
    if not learner["policy_resolvable"]:
        lines.append(
            f"  Sampling noise hides the action gaps until about "
            f"{learner['steps_to_resolve_policy']:.1g} steps, so convergence is judged on the "
            "Q-values alone."
        )
    return lines


def _list_notes(summary: Summary) -> list[str]:
    notes = []
    for name, learner in summary["learners"].items():
        if unmet := learner["unmet_conditions"]:
            notes.append(f"{_LEARNER_TITLES[name]} has NOT converged: {', and '.join(unmet)}.")
            notes.append(f"  Advice: {learner['advice']}.")
        if "control_regret" in learner and not learner["policy_resolved"]:
            notes += _describe_unresolved_policy(learner, summary["sense"])
        if count := learner.get("runs_with_unvisited_pairs"):
            notes.append(f"In {count:,} runs Q-learning never visited some state-action pair.")
        if states := learner.get("unlearned_states"):
            notes.append(
                f"TD does not learn {len(states):,} states, which its policy does not revisit."
            )
    if "td_skipped" in summary:
        notes.append(f"TD(lambda) was not run: {summary['td_skipped']}.")
    if summary["failed_runs"]:
        notes.append(
            f"{summary['failed_runs']:,} runs failed and count as the worst case; "
            "q_status and td_status mark them."
        )
    return notes
