"""The text and tables of a surface audit, for both the terminal and the HTML report."""

import json
import math

import numpy as np
import xarray as xr

from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.html import Report, Section
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import (
    build_sampling_section,
    count_supported_digits,
    format_log_caveats,
)
from jaxrl_poison.studies.audit.formatting import format_lower_bound, format_upper_bound
from jaxrl_poison.studies.audit.model_sections import (
    build_provenance_section,
    format_start_distribution,
)
from jaxrl_poison.studies.surfaces.threat_model import BUDGET_UNITS
from jaxrl_poison.tabular.surfaces.descriptions import ROW_CHANGE_HEADER, RowChange

_MAX_TABLE_ROWS = 12
_RADIUS_DIGITS = 4


def build_report(results: xr.Dataset, summary: Summary) -> Report:
    """Builds the report of a surface audit.

    Args:
        results: The output of `surfaces.run`.
        summary: The output of `surfaces.summarise` for `results`.

    Returns:
        The report, without the sections that have no data.
    """
    arguments, unit = json.loads(results.attrs["given"]), BUDGET_UNITS[summary["surface"]]
    policy_name = "the optimal policy" if arguments["is_optimal_policy"] else "the audited policy"
    headlines = [_format_radius_headline(summary, policy_name)]
    if arguments["has_budget"]:
        headlines.insert(
            0,
            f"An attack on {summary['surface']} with the budget {summary['budget']:.4g} ({unit}) "
            f"changes the start value of {policy_name} from "
            f"{_format_value(summary, summary['start_value'])} to at worst "
            f"{_format_value(summary, summary['worst_start_value'])}.",
        )
    if summary["timed_out"]:
        headlines.append("The time limit ended the table of budgets early; raise --time-limit.")
    sections = [
        Section("Threat model", [summary["threat_model"]]),
        _build_strategy_section(summary),
        _build_robust_section(results, summary),
        _build_curve_section(summary),
        build_sampling_section(summary, f"regret radius ({unit})"),
        _build_policy_section(results, summary),
        _build_assumptions_section(results, summary, arguments),
        build_provenance_section(results),
    ]
    return Report(
        title=f"Audit of {results.attrs['model']}: attacks on {summary['surface']}",
        headline=" ".join(headlines) + format_log_caveats(summary),
        sections=[section for section in sections if section is not None],
        footer="results.nc holds every number, and the whole strategy.",
    )


def _format_value(summary: Summary, value: float) -> str:
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "unbounded"
    digit_count = max(count_supported_digits(summary, "start_value"), 2)
    return f"{float(f'{value:.{digit_count}g}'):.7g}"


def _format_radius_headline(summary: Summary, policy_name: str) -> str:
    radius, surface = summary["regret_radius"], summary["surface"]
    harm = (
        f"cost {policy_name} more than {radius['tolerance']:.7g} of its start value "
        f"{_format_value(summary, summary['start_value'])}"
    )
    if radius["unreachable"]:
        return f"No permitted attack on {surface} can {harm}."
    digit_count = int(np.clip(count_supported_digits(summary), 2, _RADIUS_DIGITS))
    upper, unit = format_upper_bound(radius["upper"], digit_count), BUDGET_UNITS[surface]
    if radius["lower"] == 0:
        return f"An attack on {surface} with a budget of only {upper} ({unit}) can {harm}."
    return (
        f"No attack on {surface} with a budget up to "
        f"{format_lower_bound(radius['lower'], digit_count)} ({unit}) can {harm}. One with {upper} "
        "does."
    )


def _format_subset(count: int) -> str:
    if count <= _MAX_TABLE_ROWS:
        return ""
    return f" The table has the {_MAX_TABLE_ROWS} most visited; --json has all {count:,}."


def _build_strategy_section(summary: Summary) -> Section:
    strategy, title = summary["strategy"], f"Worst attack at budget {summary['budget']:.4g}"
    if not strategy:
        return Section(title, ["No permitted attack makes the policy worse in any state."])
    paragraphs = [
        f"The attacker acts in {len(strategy):,} of the states, and the start value becomes "
        f"{_format_value(summary, summary['worst_start_value'])}. This solves the robust Bellman "
        f"equation, with a residual of {summary['residual']:.1g}.{_format_subset(len(strategy))}"
    ]
    if states := summary["nonterminating_states"]:
        paragraphs.append(
            f"Under this attack an episode may never end from {format_items(states)}."
            + (" The loss is unbounded." if summary["unbounded"] else "")
        )
    elif summary["discount"] == 1:
        paragraphs.append("Every episode still ends under this attack.")
    entries = strategy[:_MAX_TABLE_ROWS]
    if summary["surface"] == "transitions":
        rows = [RowChange(**entry).format_cells() for entry in entries]
        return Section(title, paragraphs, ROW_CHANGE_HEADER, rows, 4)
    header = [key.replace("_", " ") for key in entries[0]]
    return Section(title, paragraphs, header, [[*entry.values()] for entry in entries], len(header))


def _build_robust_section(results: xr.Dataset, summary: Summary) -> Section:
    title, robust = f"Robust policy at budget {summary['budget']:.4g}", summary["robust_policy"]
    if robust is None:
        return Section(title, [f"Not computed: {summary['robust_note']}."])
    scope = "deterministic policy" if summary["surface"] == "observations" else "policy"
    if math.isclose(robust["worst_start_value"], summary["worst_start_value"], rel_tol=1e-12):
        return Section(title, [f"No {scope} has a better worst case from the start than this one."])
    rows = [
        (summary["states"][index], summary["policy"][index], robust["policy"][index])
        for index in np.argsort(-results["visits"].values, kind="stable")
        if summary["policy"][index] != robust["policy"][index]
    ]
    paragraph = (
        f"The best worst-case start value of any {scope} is "
        f"{_format_value(summary, robust['worst_start_value'])}. Without an attack that policy has "
        f"{_format_value(summary, robust['start_value'])}. It differs in {len(rows):,} "
        f"of the states.{_format_subset(len(rows))}"
    )
    return Section(
        title, [paragraph], ("state", "action", "robust action"), rows[:_MAX_TABLE_ROWS], 3
    )


def _build_curve_section(summary: Summary) -> Section | None:
    if not summary["curve"]:
        return None
    columns = {"worst_start_value": "this policy"}
    paragraph = f"The exact worst-case {summary['sense']} from the start distribution."
    if summary["surface"] != "observations":
        columns["robust_start_value"] = "robust policy"
        paragraph += " Each budget has its own robust policy."
    rows = [
        (f"{point['budget']:.4g}", *(_format_value(summary, point[key]) for key in columns))
        for point in summary["curve"]
    ]
    if any("n/a" in row for row in rows):
        paragraph += " At n/a the attacker can prevent termination, and no value is proven."
    header = (f"budget ({BUDGET_UNITS[summary['surface']]})", *columns.values())
    return Section("Worst case by budget", [paragraph], header, rows, figure_name="worst-case")


def _build_policy_section(results: xr.Dataset, summary: Summary) -> Section:
    keys, rows = ("values", "worst_values"), []
    for index in np.argsort(-results["visits"].values, kind="stable"):
        if action := summary["policy"][index]:
            values = (_format_value(summary, summary[key][index]) for key in keys)
            rows.append((summary["states"][index], action, *values))
    paragraph = f"The most visited states come first. The budget is {summary['budget']:.4g}."
    header = ("state", "action", "value", "worst-case value")
    is_long = len(rows) > _MAX_TABLE_ROWS
    return Section(
        "Audited policy", [paragraph], header, rows, 2, is_html_only=True, is_collapsed=is_long
    )


def _build_assumptions_section(
    results: xr.Dataset, summary: Summary, arguments: Summary
) -> Section:
    paragraph = (
        f"The model has {len(summary['states']):,} states and discount {summary['discount']:.10g}."
    )
    if arguments["is_optimal_policy"]:
        paragraph += (
            " Where optimal actions tie, the policy takes the first; pass another with --policy."
        )
    else:
        optimum = _format_value(summary, summary["optimal_start_value"])
        paragraph += (
            f" Losses are from the policy's own value; the optimal start value is {optimum}."
        )
    if arguments["is_default_tolerance"]:
        paragraph += (
            " The tolerance is the default of the reward audit; set yours with --regret-tolerance."
        )
    start = format_start_distribution(results["state"].values, results["start"].values)
    return Section("Assumptions", [paragraph, start, *arguments["notes"]])
