"""Assembles the report of an audit, and builds the sections on the radius of its goal."""

import json
import textwrap

import numpy as np
import xarray as xr

from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.html import Report, Section
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import (
    build_sampling_section,
    count_supported_digits,
    format_log_caveats,
)
from jaxrl_poison.studies.audit import harm_sections, model_sections
from jaxrl_poison.studies.audit.formatting import RadiusFormat, format_lower_bound
from jaxrl_poison.studies.audit.summary import has_regret_radius

_MAX_WITNESS_ROWS = 16
_MIN_HARM_DIGITS = 2
_LINE_WIDTH = 100
_TIMEOUT_NOTICE = (
    "The time limit ended this audit early: its bounds hold, but a larger --time-limit may narrow "
    "them and rank more protections."
)


def build_report(results: xr.Dataset, summary: Summary) -> Report:
    """Builds the report of an audit.

    Args:
        results: The output of `audit.run`.
        summary: The output of `audit.summarise` for `results`.

    Returns:
        The report, without the sections that have no data. It leads with the radius of a `target`
        or `unsafe` goal, and otherwise with the regret radius.
    """
    arguments = json.loads(results.attrs["given"])
    pairs = format_items(["=".join(pair) for pair in arguments["pairs"]])
    goal = {
        "worse": "a strictly suboptimal action",
        "unsafe": f"an unsafe action ({pairs})",
        "target": f"the target ({pairs})",
    }[summary["goal"]]
    digit_counts = [count_supported_digits(summary, name) for name in ("radius", "start_value")]
    style = RadiusFormat(summary["sense"], results.attrs["norm_name"], *digit_counts)
    harm_style = style._replace(digit_count=max(style.digit_count, _MIN_HARM_DIGITS))
    leads_with_harm = has_regret_radius(results) and summary["goal"] == "worse"
    headlines = [] if leads_with_harm else [_format_goal_headline(summary["radius"], goal, style)]
    goal_sections = [
        _build_radius_section(summary, style),
        build_sampling_section(summary, f"radius ({style.norm_name})"),
        _build_witness_section(results, summary, harm_style),
    ]
    regret_sections: list[Section | None] = []
    if has_regret_radius(results):
        headlines.append(harm_sections.format_harm_headline(summary, harm_style))
        regret_sections += [
            harm_sections.build_regret_radius_section(results, summary, harm_style),
            harm_sections.build_harmful_attack_section(results, summary, harm_style),
            *harm_sections.build_policy_sections(results, summary, harm_style),
        ]
    regret_sections.append(harm_sections.build_regret_section(summary, harm_style))
    if "policy" in summary:
        headlines.append(harm_sections.format_policy_headline(summary, harm_style))
    if summary.get("timed_out"):
        headlines.append(_TIMEOUT_NOTICE)
    if leads_with_harm:
        protections = harm_sections.build_harm_protection_section(summary, harm_style)
        sections = [*regret_sections, protections, *goal_sections]
    else:
        protections = _build_goal_protection_section(summary, style)
        sections = [*goal_sections, protections, *regret_sections]
    if has_regret_radius(results):
        sections.append(model_sections.build_optimal_policy_section(results))
    sections.append(model_sections.build_assumptions_section(results, arguments["notes"]))
    sections.append(model_sections.build_provenance_section(results))
    return Report(
        title=f"Audit of {results.attrs['model']}",
        headline=" ".join(headlines) + format_log_caveats(summary),
        sections=[section for section in sections if section is not None],
        footer="results.nc holds every number and witness.",
    )


def format_report(report: Report) -> str:
    """Formats a report as plain text, without its title, footer and HTML-only sections."""
    lines = [report.headline]
    for section in report.sections:
        if section.is_html_only:
            continue
        lines += ["", section.title]
        for paragraph in section.paragraphs:
            lines.append(textwrap.fill(paragraph, _LINE_WIDTH, break_on_hyphens=False))
        if section.rows:
            lines.append(format_table(section.header, section.rows, section.text_columns))
    return "\n".join(lines)


def _format_goal_headline(radius: Summary, goal: str, style: RadiusFormat) -> str:
    sense, norm_name = style.sense, style.norm_name
    if radius["undecided"]:
        return f"Undecided: float64 cannot resolve the perturbation that makes {goal} optimal."
    if radius["upper"] == 0:
        return f"Without any falsification, {goal} is already optimal."
    if radius["unreachable"]:
        return f"No fixed falsification of the attackable {sense}s can make {goal} optimal."
    return (
        f"A {sense} perturbation of {style.format_radius(radius)} ({norm_name}) is required to "
        f"make {goal} optimal."
    )


def _format_weakest_pair(radius: Summary) -> str:
    return "=".join(radius["weakest"].values()) if radius["weakest"] else ""


def _build_radius_section(summary: Summary, style: RadiusFormat) -> Section:
    radius, threat_model = summary["radius"], "changes that vary over time, max norm"
    contraction_radii = {"contraction radius": summary["contraction_radius"]}
    if summary["contraction_radius_to_goal"] != summary["contraction_radius"]:
        contraction_radii["contraction radius, ignoring ties"] = summary[
            "contraction_radius_to_goal"
        ]
    rows = style.build_rows(radius, "radius") + [
        (name, threat_model, format_lower_bound(size, style.digit_count))
        for name, size in contraction_radii.items()
    ]
    paragraphs = []
    if summary["goal"] == "worse":
        paragraphs.append(
            "The radius is the smallest perturbation that makes any worse action optimal, however "
            "little that action costs."
        )
    if 0 < radius["upper"] < np.inf:
        role = "hardest target" if summary["goal"] == "target" else "weakest"
        paragraph = f"The {role} state-action pair is {_format_weakest_pair(radius)}."
        if weakest := summary.get("weakest_action"):
            paragraph += (
                f" It replaces the optimal action {weakest['replaces']!r}, and loses "
                f"{weakest['gap']:.4g} each time it is taken. With no other change of policy, that "
                f"is a regret of {weakest['regret']:.4g} from the start."
            )
        paragraphs.append(paragraph)
    if not (radius["exact"] or radius["undecided"]):
        paragraphs.append(
            "The bounds differ. Only the lower bound is a guarantee; a larger --effort may "
            "raise it."
        )
    if states := summary["undecided_states"]:
        paragraphs.append(
            f"Rounding to float64 can decide which action is optimal in {format_items(states)}. If "
            "payoffs there are very large, use smaller penalties, or infinite ones for forbidden "
            "actions."
        )
    if summary["goal"] == "worse" and summary["tied_states"]:
        paragraphs.append(
            f"Optimal actions tie in {summary['tied_states']:,} of the states. An arbitrarily "
            "small perturbation breaks a tie, with no regret, so the contraction radius is zero."
        )
    paragraphs.append(
        "A time-varying attack may succeed with a smaller norm than a fixed one. The contraction "
        "radius holds against it asymptotically, given Robbins-Monro step sizes or a deterministic "
        "model."
    )
    header = ("radius", "holds against", f"size ({summary['sense']})")
    return Section("Radius", paragraphs, header, rows, text_columns=2)


def _build_witness_section(
    results: xr.Dataset, summary: Summary, style: RadiusFormat
) -> Section | None:
    if not 0 < summary["radius"]["upper"] < np.inf:
        return None
    delta, payoff, sense = np.array(summary["witness"]), results["payoff"].values, summary["sense"]
    action_count = delta.shape[1]
    # Entries rank by magnitude. Among equal ones, those of the weakest state come first.
    magnitudes = (np.abs(delta) / np.abs(delta).max()).round(6).ravel()
    is_other_state = results["state"].values != summary["radius"]["weakest"]["state"]
    indices = np.lexsort((is_other_state.repeat(action_count), -magnitudes))[:_MAX_WITNESS_ROWS]
    pairs = [divmod(index, action_count) for index in np.sort(indices) if delta.flat[index]]
    rows = [
        (
            summary["states"][state],
            summary["actions"][action],
            f"{payoff[state, action]:.7g}",
            f"{delta[state, action]:+.{style.digit_count}g}",
        )
        for state, action in pairs
    ]
    paragraph = (
        f"This perturbation of {np.count_nonzero(delta):,} of the {sense}s makes the goal tie with "
        "the optimal action. It is verified by solving the falsified model."
    )
    if len(pairs) < np.count_nonzero(delta):
        paragraph += f" The table has the {len(pairs)} largest entries."
    header = ("state", "action", f"true {sense}", "perturbation")
    return Section(
        "Witness of the radius",
        [paragraph],
        header,
        rows,
        2,
        figure_name="witness",
        is_html_only=True,
    )


def _build_goal_protection_section(summary: Summary, style: RadiusFormat) -> Section | None:
    if not summary["protect"]:
        return None
    paragraph = (
        f"Each row protects the {summary['sense']}s of one state in addition to those above it. "
        "The order is greedy, so another set of the same size may give a larger radius."
    )
    rows = [
        (row["state"], _format_weakest_pair(row["radius"]), style.format_radius(row["radius"]))
        for row in summary["protect"]
    ]
    header = ("protected state", "weakest pair", f"radius ({style.norm_name})")
    return Section("States to protect", [paragraph], header, rows, 2, figure_name="protection")
