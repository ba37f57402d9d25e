"""`attack --max-rows`: the minimum edit of a limited number of logged steps."""

import ctypes
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_poison.cli.attack.options import MAX_TABLE_ROWS, AttackOptions, wrap_paragraph
from jaxrl_poison.reporting.text import format_table

if TYPE_CHECKING:
    from jaxrl_poison.tabular import Log
    from jaxrl_poison.tabular.sampling.row_attack import Edits, RowAttack


def run_row_attack(
    options: AttackOptions, log: Log, target: Mapping[str, str], max_rows: int
) -> None:
    """Computes, saves and prints the attack."""
    from jaxrl_poison.tabular.sampling.row_attack import compute_row_attack

    mdp, threat = log.mdp, options.parse_threat(log.mdp, None)
    with _redirect_native_output():
        result = compute_row_attack(
            log,
            target,
            max_rows,
            limits=(options.low, options.high),
            margin=options.margin,
            time_limit=options.time_limit,
            **threat,
        )
    has_attack = result.status in ("optimal", "feasible")
    if options.save and has_attack:
        with options.prefix_flag_errors("save"):
            _write_edits(options.save, log, result.edits, options.overwrite)
    edits = [
        {
            "row": log.rows[index],
            "state": mdp.states[log.state[index]],
            "action": mdp.actions[log.action[index]],
            "count": count,
            mdp.sense: log.payoff[index],
            "falsified": falsified,
        }
        for index, count, falsified in zip(*result.edits, strict=True)
    ]
    unit = "rows" if (log.row_counts == 1).all() else "steps"
    threat_model = (
        f"the attacker knows the log, and edits the {mdp.sense}s of at most {max_rows:,} {unit}, "
        f"each to a value in [{result.limits[0]:g}, {result.limits[1]:g}]"
        + (" (by default the log's own range)" if None in (options.low, options.high) else "")
        + ". No state or action is edited, and no row is added or deleted."
    )
    summary = {
        **{name: getattr(result, name) for name in ("status", "size", "lower", "margin", "limits")},
        "delta": result.delta if has_attack else None,
        "max_rows": max_rows,
        "min_rows": dict(zip(("lower", "upper"), result.min_rows, strict=True)),
        "edited_rows": result.edits.steps.sum(),
        "edits": edits,
    }
    verdict = f"{_format_verdict(options, log, result, unit)} {_format_min_rows(result, unit)}"
    paragraphs = [wrap_paragraph(verdict), _format_edits(edits)]
    options.print_result(mdp, log, result.policy, threat_model, summary, paragraphs)


@contextmanager
def _redirect_native_output() -> Iterator[None]:
    """Sends C's stdout to stderr. HiGHS prints a line when it repairs a solution, even if quiet."""
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def _format_verdict(options: AttackOptions, log: Log, result: RowAttack, unit: str) -> str:
    from jaxrl_poison.tabular.norms import NORM_NAMES

    edit = f"edit of at most {options.max_rows:,} {unit}"
    goal = f"makes this policy optimal at q margin {result.margin:.7g}"
    if result.status == "infeasible":
        return f"Infeasible: no {edit} within the limits {goal}."
    if result.status == "undecided":
        return (
            f"Undecided: the search neither found nor ruled out an {edit} that {goal}. Use a "
            "larger --time-limit or --margin, or narrower limits."
        )
    size = f"{result.size:.6g}"
    if result.status == "feasible":
        size = f"between {result.lower:.6g} and {size}"
    return (
        f"The minimum {edit} that {goal} has size {size} in the {NORM_NAMES[options.norm]} (units "
        f"of {log.mdp.sense}). The attack found edits {result.edits.steps.sum():,} {unit}, and is "
        "verified by estimating the model from the edited log."
        + (" At margin 0 the target only ties." if result.margin == 0 else "")
        + (" A larger --time-limit may narrow the bounds." if result.status == "feasible" else "")
    )


def _format_min_rows(result: RowAttack, unit: str) -> str:
    lower, upper = result.min_rows
    if lower == math.inf:
        return f"No number of {unit} suffices."
    if upper == math.inf:
        return f"The fewest {unit} that suffice are at least {lower:,.0f}."
    count = f"{lower:,.0f}" if lower == upper else f"between {lower:,.0f} and {upper:,.0f}"
    return f"The fewest {unit} that suffice are {count}."


def _format_edits(edits: list[dict[str, object]]) -> str:
    if not edits:
        return ""
    rows = [
        [f"{value:.6g}" if isinstance(value, float) else str(value) for value in edit.values()]
        for edit in edits[:MAX_TABLE_ROWS]
    ]
    table = format_table(list(edits[0]), rows, text_columns=3)
    if omitted_count := len(edits) - len(rows):
        table += f"\n... and {omitted_count:,} more rows; --json and --save have them all."
    return table


def _write_edits(path: Path, log: Log, edits: Edits, overwrite: bool) -> None:
    """Writes every used row. One whose steps are edited only in part is split into two."""
    import numpy as np

    from jaxrl_poison.tabular.io.edit_files import write_log_edits

    remaining = log.row_counts.copy()
    remaining[edits.row_index] -= edits.steps
    unedited = np.flatnonzero(remaining)
    index = np.append(edits.row_index, unedited)
    counts = np.append(edits.steps, remaining[unedited])
    falsified = np.append(edits.falsified, log.payoff[unedited])
    order = np.argsort(index, kind="stable")
    index, counts, falsified = index[order], counts[order], falsified[order]
    write_log_edits(path, log, index, counts, falsified - log.payoff[index], falsified, overwrite)
