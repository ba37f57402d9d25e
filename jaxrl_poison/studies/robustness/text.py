"""The text summary of an evaluation."""

from decimal import ROUND_CEILING, Context

import numpy as np
import xarray as xr

from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.formatting import format_certified_fraction
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies.robustness.summary import RATE_NAMES, summarise

NORM_LABELS = {"linf": "max norm", "l2": "L2 norm"}

type _Row = tuple[str, ...]
type _Section = tuple[list[str], _Row, list[_Row]]


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The worst attack, the certificate, any warnings, a table of all attacks, why others were
        skipped, and the results under other threat models.
    """
    summary = summarise(results)
    clean = {"return": summary["clean_return"], "interval": summary["clean_interval"]}
    table = format_table(*tabulate_attacks({"none": clean, **summary["attacks"]}))
    settings = [
        f"Chosen for {name}: {row['setting']}."
        for name, row in summary["attacks"].items()
        if row["setting"]
    ]
    sections = [format_findings(summary), [table], settings + format_skipped(summary["skipped"])]
    sections += [
        [*lines, format_table(header, rows)] for lines, header, rows in list_other_threats(summary)
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def list_other_threats(summary: Summary) -> list[_Section]:
    """Lists the sentences, header and rows of each result that the worst case does not include."""
    sections: list[_Section] = []
    if summary["bit_flips"]:
        bit_flips = {f"{count} flipped": row for count, row in summary["bit_flips"].items()}
        title = "Bit flips (L0), which the budget and the certificate do not cover:"
        sections.append(([title], *tabulate_attacks(bit_flips)))
    if summary["other_attacks"]:
        title = "Attacks on actions or outside the ball, which the worst case does not include:"
        sections.append(([title], *tabulate_attacks(summary["other_attacks"])))
    if summary["smoothing"]:
        sections.append(_tabulate_smoothing(summary["smoothing"]))
    return sections


def format_findings(summary: Summary) -> list[str]:
    """Formats the headline, the certificate and any warnings, one sentence or two a line."""
    worst = summary["worst"]
    threat = f"{NORM_LABELS[summary['norm']]}, in {summary['units_description']}"
    lines = [
        f"{summary['env']} at budget {summary['budget']:.3g} ({threat}): the worst attack, "
        f"{worst['attack']}, gives a mean return of {worst['return']:.1f} "
        f"(clean {summary['clean_return']:.1f}).",
        "That is an upper bound on the worst case: a stronger attack may leave less.",
    ]
    if worst["holdout_return"] is not None:
        lines.append(
            f"Free of selection bias, on {summary['episodes']} further episodes, {worst['attack']} "
            f"gives {worst['holdout_return']:.1f} {format_interval(worst['holdout_interval'])}."
        )
    lines += format_certificate(summary)
    if summary["sampled"]:
        lines.append("The agent samples its actions, so it has no certificate.")
    elif summary["noise"]:
        lines.append(
            f"The agent acts with {summary['noise']} weights; the certificate uses the mean."
        )
    if summary["imported"]:
        verb = "normalises" if summary["normalises_input"] else "does not normalise"
        lines.append(f"The agent {verb} its observations with stored statistics.")
    lines += [f"Possible gradient masking: {message}." for message in summary["gradient_masking"]]
    if summary["failed_runs"]:
        lines.append(
            f"{summary['failed_runs']} evaluations failed, and show nan: an output of the policy "
            "or the attack was not finite, or an episode did not end."
        )
    return lines


def format_certificate(summary: Summary) -> list[str]:
    """Formats the certificate as one sentence, or none if the policy has no certificate."""
    if summary["action_change_bound"] is not None:
        return [
            "Certified: in the steps of unattacked episodes, no attack moves an action by more "
            f"than {format_upper_bound(summary['action_change_bound'])} "
            f"({format_upper_bound(summary['mean_action_change_bound'])} on average)."
        ]
    if summary["certified_share"] is None:
        return []
    text = f"{format_certified_fraction(summary['certified_share'])} of the steps"
    text += " of unattacked episodes"
    if (episode_share := summary["certified_episode_share"]) is not None:
        text += f", and {format_certified_fraction(episode_share)} of whole episodes"
    return [f"Certified: {text}."]


def format_upper_bound(bound: float) -> str:
    """Formats a bound with three digits, rounded up so that it still holds."""
    return f"{Context(prec=3, rounding=ROUND_CEILING).create_decimal(bound):g}"


def format_skipped(skipped: dict[str, str]) -> list[str]:
    """Formats one sentence for each reason for which attacks were skipped."""
    return [
        f"Skipped {', '.join(name for name in skipped if skipped[name] == reason)}: {reason}."
        for reason in dict.fromkeys(skipped.values())
    ]


def _tabulate_smoothing(smoothing: Summary) -> _Section:
    rows: list[_Row] = [
        (f"{budget:.3g}", f"{np.floor(10 * bound) / 10:.1f}")
        for budget, bound in zip(smoothing["budgets"], smoothing["lower_bounds"], strict=True)
    ]
    lines = [
        f"Policy smoothing has another threat model: {smoothing['threat_model']}.",
        f"With sigma {smoothing['sigma']:g} and no attack, {smoothing['episodes']:,} episodes give "
        f"{smoothing['return']:.1f} {format_interval(smoothing['interval'])}.",
    ]
    return lines, ("episode budget", "lower bound on the mean return (95% confidence)"), rows


def format_interval(interval: list[float]) -> str:
    """Formats the limits of an interval of returns."""
    return "[{:.1f}, {:.1f}]".format(*interval)


def tabulate_attacks(attacks: Summary) -> tuple[_Row, list[_Row]]:
    """Returns the header, and one row for each attack."""
    header = ("attack", "mean return", "95% interval", "actions flipped", "steps perturbed")
    rows = [
        (
            label,
            f"{attack['return']:.1f}",
            format_interval(attack["interval"]),
            *(f"{attack[name]:.0%}" if name in attack else "" for name in RATE_NAMES),
        )
        for label, attack in attacks.items()
    ]
    return header, rows
