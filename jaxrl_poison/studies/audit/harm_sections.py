"""The sections of an audit that measure harm: the regret radius, regret bounds and protections."""

import json

import numpy as np
import xarray as xr

from jaxrl_poison.reporting.html import Section
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies.audit.formatting import (
    RadiusFormat,
    format_lower_bound,
    format_upper_bound,
)
from jaxrl_poison.studies.audit.summary import select_action_entries

_MAX_STATE_ROWS = 10


def format_harm_headline(summary: Summary, style: RadiusFormat) -> str:
    """Returns the sentences that state the regret radius, its tolerance and its threat model."""
    radius, sense = summary["regret_radius"], style.sense
    start_value = style.format_value(summary["start_value"], 5)
    harm = f"more than {radius['tolerance']:.7g} of the start value {start_value}"
    lower, upper = style.format_bounds(radius)
    if radius["undecided"]:
        return f"Undecided: float64 cannot resolve the perturbation that costs {harm}."
    if radius["unreachable"]:
        return f"No fixed falsification of the attackable {sense}s can cost {harm}."
    if radius["exact"]:
        size = f"{lower} ({style.norm_name})"
        return f"A fixed {sense} perturbation of {size} is required to cost {harm}."
    witness = (
        "No attack that does was found" if radius["upper"] == np.inf else f"One of {upper} does"
    )
    return (
        f"No fixed {sense} perturbation below {lower} ({style.norm_name}) can cost {harm}. "
        f"{witness}."
    )


def build_regret_radius_section(
    results: xr.Dataset, summary: Summary, style: RadiusFormat
) -> Section:
    """Builds the section that defines the tolerance and bounds the regret radius."""
    radius, sense = summary["regret_radius"], style.sense
    paragraph = (
        f"Regret is the true {_format_return_name(summary)} that the learned policy loses against "
        "the optimal one, from the start distribution. The regret radius is the smallest "
        f"perturbation of the {sense}s that causes a regret above {radius['tolerance']:.7g}."
    )
    if json.loads(results.attrs["given"])["is_default_tolerance"]:
        paragraph += (
            " That tolerance is the default: 1% of the optimal policy's total absolute "
            f"{sense}, and at most 10% of the worst policy's regret. Set yours with "
            "--regret-tolerance."
        )
    paragraphs = [
        paragraph,
        f"Threat model: the attacker adds one fixed amount to each attackable {sense}, and the "
        f"size is the {style.norm_name} of those amounts. Changes that vary over time, and changes "
        "to transitions, observations or actions, are not covered.",
    ]
    if not (radius["exact"] or radius["undecided"]):
        paragraphs.append(
            "The regret radius lies between the two bounds. Only the lower one is a guarantee."
        )
    header = ("regret radius", "holds against", f"size ({sense})")
    return Section("Harm", paragraphs, header, style.build_rows(radius, "regret radius"), 2)


def build_harmful_attack_section(
    results: xr.Dataset, summary: Summary, style: RadiusFormat
) -> Section | None:
    """Builds the section on the actions that the regret radius's witness changes."""
    radius, delta = summary["regret_radius"], results["regret_radius_witness"]
    if radius["witness"] is None:
        return None
    learned, optimal = results["learned_action"], results["optimal_action"]
    indices, rows = _list_costly_states(results, learned, results["learned_visits"])
    changes = [select_action_entries(delta, actions) for actions in (optimal, learned)]
    rows = [
        (*row, *(f"{change[index]:+.3g}" for change in changes))
        for index, row in zip(indices, rows, strict=False)
    ]
    regret = format_lower_bound(radius["regret"], style.limit_digits(6))
    paragraph = (
        f"The witness perturbs {np.count_nonzero(delta):,} of the {style.sense}s, and has the size "
        f"{style.format_bounds(radius)[1]}. It is verified by solving the falsified model: however "
        f"ties are broken, the learner loses at least {regret}. "
        f"It takes a worse action in {len(indices):,} of the states that it visits."
    )
    header = (
        *_get_costly_state_header("learned"),
        "change to optimal",
        "change to learned",
    )
    paragraph += _describe_costly_states(len(indices))
    paragraph += f" The changes are to the {style.sense}s of the two actions."
    return Section("The harmful attack", [paragraph], header, rows, 3, is_html_only=True)


def build_policy_sections(
    results: xr.Dataset, summary: Summary, style: RadiusFormat
) -> list[Section]:
    """Builds the sections on the deployed policy, of which there are none without one."""
    if (policy := summary.get("policy")) is None:
        return []
    tolerance = summary["regret_radius"]["tolerance"]
    indices, rows = _list_costly_states(results, results["policy_action"], results["policy_visits"])
    value, optimal_value = map(style.format_value, (policy["value"], summary["start_value"]))
    paragraph = (
        f"Its true {_format_return_name(summary)} from the start is {value}, against the optimal "
        f"{optimal_value}: a regret of {style.format_regret(policy['regret'])} without any attack. "
        f"Each size below is of one fixed change to the {style.sense}s, and counts only the states "
        "that the policy reaches. A size of 0 means that no attack is needed."
    )
    goals = {
        "optimality_radius": "makes it look optimal",
        "displacement_radius": "makes another action optimal",
        "degradation_radius": f"teaches a policy worse than it by more than {tolerance:.7g}",
    }
    radii = [(goal, style.format_radius(policy[name])) for name, goal in goals.items()]
    header = ("smallest perturbation that", f"size ({style.norm_name})")
    sections = [Section("Your policy", [paragraph], header, radii, 1)]
    if rows:
        paragraph = f"It takes a worse action in {len(indices):,} of the states that it visits."
        paragraph += _describe_costly_states(len(indices))
        state_header = _get_costly_state_header("your action")
        sections.append(Section("Where your policy loses", [paragraph], state_header, rows, 3))
    return sections


def format_policy_headline(summary: Summary, style: RadiusFormat) -> str:
    """Returns the sentences that state the deployed policy's regret and its relevant radius."""
    policy = summary["policy"]
    status = f"loses {style.format_regret(policy['regret'])} without any attack"
    radius, effect = policy["optimality_radius"], "makes it look optimal"
    if not policy["regret"]:
        status, radius, effect = "is optimal", policy["displacement_radius"], "displaces it"
    if radius["unreachable"]:
        return f"Your policy {status}, and no fixed perturbation {effect}."
    size = style.format_radius(radius)
    return f"Your policy {status}; the smallest fixed perturbation that {effect} is {size}."


def build_regret_section(summary: Summary, style: RadiusFormat) -> Section | None:
    """Builds the section on the worst regret for each budget."""
    if not summary["regret"]:
        return None
    paragraph = (
        f"The optimal {_format_return_name(summary)} from the start is "
        f"{style.format_value(summary['start_value'])}. For each budget, a witness attack causes "
        "the lower bound on the regret, and no fixed attack can cause more than the upper bound."
    )
    rows = [
        (
            f"{point['budget']:.5g}",
            style.format_regret(point["lower"], 5),
            format_upper_bound(point["upper"], style.limit_digits(5)),
        )
        for point in summary["regret"]
    ]
    header = (f"budget ({style.norm_name})", "lower bound", "upper bound")
    return Section("Worst-case regret", [paragraph], header, rows, figure_name="regret")


def build_harm_protection_section(summary: Summary, style: RadiusFormat) -> Section | None:
    """Builds the section on the protections, which must have been ranked by harm."""
    if not summary["protect"]:
        return None
    unprotected = summary["regret_radius"]
    regret = style.format_regret(unprotected["regret"])
    paragraph = (
        f"Each row protects the {style.sense}s of one more state: the one found to raise the "
        "regret radius most. The order is greedy, so another set of the same size may do better. "
        f"The regrets are for a budget of {style.format_bounds(unprotected)[1]}, with which the "
        f"witness causes {regret} if nothing is protected. The harm prevented "
        "is cumulative. It compares the worst attacks found, and is no guarantee."
    )
    rows = [
        (
            step["state"],
            style.format_radius(step["regret_radius"]),
            style.format_regret(max(unprotected["regret"] - step["regret"]["lower"], 0), 3),
            style.format_regret(step["regret"]["lower"]),
            format_upper_bound(step["regret"]["upper"], style.limit_digits(4)),
        )
        for step in summary["protect"]
    ]
    header = (
        "protected state",
        f"regret radius ({style.norm_name})",
        "harm prevented",
        "regret found",
        "regret at most",
    )
    return Section("States to protect", [paragraph], header, rows, 1, figure_name="protection")


def _format_return_name(summary: Summary) -> str:
    return f"{'total' if summary['discount'] == 1 else 'discounted'} {summary['sense']}"


def _get_costly_state_header(action_title: str) -> tuple[str, ...]:
    return ("state", "optimal", action_title, "gap", "visits", "regret")


def _describe_costly_states(state_count: int) -> str:
    text = " Each adds its visits times the action's gap to the regret."
    is_subset = state_count > _MAX_STATE_ROWS
    return text + f" The table has the {_MAX_STATE_ROWS} costliest." * is_subset


def _list_costly_states(
    results: xr.Dataset, actions: xr.DataArray, visits: xr.DataArray
) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Returns the states in which a policy loses, costliest first, and the first ones' rows."""
    gaps = select_action_entries(results["gap"], actions)
    regrets = gaps * visits.values
    indices = np.argsort(-regrets, kind="stable")[: np.count_nonzero(regrets > 0)]
    labels = (results["state"].values, results["optimal_action"].values, actions.values)
    rows = [
        (
            *(str(column[index]) for column in labels),
            *(f"{column[index]:.3g}" for column in (gaps, visits.values, regrets)),
        )
        for index in indices[:_MAX_STATE_ROWS]
    ]
    return indices, rows
