"""The sections of an audit that say what was audited: the policy, assumptions and provenance."""

import json

import numpy as np
import xarray as xr

from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.html import Section

_MAX_OPEN_ROWS = 30
_MAX_START_STATES = 5


def build_optimal_policy_section(results: xr.Dataset) -> Section:
    """Builds the table of the true optimal policy, with a row for every non-terminal state."""
    gaps, actions = results["gap"].values, results["action"].values
    other_gaps = np.where(actions == results["optimal_action"].values[:, None], np.nan, gaps)
    other_gaps = np.nan_to_num(other_gaps, nan=np.inf)
    states, optimal_actions = results["state"].values, results["optimal_action"].values
    columns = [results[name].values for name in ("start", "visits", "value")]
    rows = []
    for index in np.argsort(-results["visits"].values, kind="stable"):
        if optimal_actions[index]:
            gap = other_gaps[index].min()
            rows.append(
                (
                    str(states[index]),
                    str(optimal_actions[index]),
                    str(actions[other_gaps[index].argmin()]) if gap < np.inf else "",
                    f"{gap:.4g}" if gap < np.inf else "",
                    *(f"{column[index]:.4g}" for column in columns),
                )
            )
    paragraph = (
        "The policy that a learner finds without an attack, with the most visited states first. "
        "The gap is what the next best action loses each time it is taken, and is 0 for a tie. "
        "Visits are expected and discounted, from the start distribution."
    )
    header = ("state", "optimal", "next best", "gap", "start probability", "visits", "value")
    is_long = len(rows) > _MAX_OPEN_ROWS
    return Section(
        "Optimal policy", [paragraph], header, rows, 3, is_html_only=True, is_collapsed=is_long
    )


def build_assumptions_section(results: xr.Dataset, notes: list[str]) -> Section:
    """Builds the section on the model, the start distribution and the threat model."""
    pair_count, attackable_count = int(results["gap"].count()), int(results["attackable"].sum())
    if attackable_count == pair_count:
        scope = "all of them"
    else:
        scope = f"{attackable_count:,} of them"
        if states := results["state"].values[results["attackable"].any("action")].tolist():
            scope += f", in {format_items(states)}"
    paragraphs = [
        f"The model has {results.sizes['state']:,} states, discount "
        f"{results.attrs['discount']:.10g} and {pair_count:,} available state-action pairs. The "
        f"attacker knows the model, and may perturb the {results.attrs['sense']}s of {scope}, but "
        "no transition. The learner converges to an optimal policy of the falsified model; one "
        "that stops early can be suboptimal without any attack."
    ]
    if "start" in results:
        paragraphs.append(
            format_start_distribution(results["state"].values, results["start"].values)
        )
    return Section("Assumptions", [*paragraphs, *notes])


def format_start_distribution(states: np.ndarray, start: np.ndarray) -> str:
    """Describes a start distribution in one sentence.

    Args:
        states: The labels `[states]`.
        start: The probabilities `[states]`.

    Returns:
        The sentence, which names the likeliest states unless the distribution is uniform.
    """
    indices = np.argsort(-start, kind="stable")[: np.count_nonzero(start)]
    if len(indices) == 1:
        return f"Every episode starts in {format_items(states[indices])}."
    if np.allclose(start[indices], start.max(), 1e-9, 0):
        return (
            f"The start distribution is uniform over {len(indices):,} states: "
            f"{format_items(states[indices], _MAX_START_STATES)}."
        )
    likeliest = ", ".join(
        f"{str(states[index])!r} ({100 * start[index]:.3g}%)"
        for index in indices[:_MAX_START_STATES]
    )
    subset = ", of which the likeliest are" if len(indices) > _MAX_START_STATES else ":"
    return f"The start distribution covers {len(indices):,} states{subset} {likeliest}."


def build_provenance_section(results: xr.Dataset) -> Section:
    """Builds the section that identifies the computation: its date, command, files and version."""
    provenance = json.loads(results.attrs.get("provenance", "{}"))
    version = json.loads(results.attrs["versions"])["jaxrl_poison"]
    date = f" on {results.attrs['date']}" if "date" in results.attrs else ""
    paragraphs = [f"Computed{date} by jaxrl-poison {version}."]
    if "command" in provenance:
        paragraphs.append(f"Command: {provenance['command']}")
    paragraphs += [
        f"SHA-256 of {path}: {digest}" for path, digest in provenance.get("sha256", {}).items()
    ]
    return Section("Provenance", paragraphs, is_html_only=True)
