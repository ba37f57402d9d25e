"""The JSON and text summaries of the `resilience` study."""

import xarray as xr

from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.studies._common.formatting import format_budget
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import count_failed_runs
from jaxrl_poison.studies.resilience import claims

_COLUMNS = {
    "minimum": ("min return", ".1f"),
    "time_to_minimum": ("steps to min", ",.0f"),
    "recovered": ("recovered", ".0%"),
    "time_to_recovery": ("steps to recovery", ",.0f"),
    "clean_return": ("clean return", ".1f"),
    "attacked_return": ("FGSM return", ".1f"),
}
"""The title and number format of each variable in the table of means."""


def summarise(results: xr.Dataset) -> Summary:
    """Computes the means over seeds and the verdict on each of the paper's claims.

    Args:
        results: The output of `run`.

    Returns:
        `env`, `budget`, `seeds`, `claims`, `means`, `target_copy_loses_the_score` and
        `failed_runs`. A mean that includes a failed run is NaN.
    """
    results = claims.mask_failed_runs(results)
    means = results[list(_COLUMNS)].mean("seed", skipna=False)
    return {
        **{name: results.attrs[name] for name in ("env", "budget")},
        "seeds": results.sizes["seed"],
        "claims": claims.compute_verdicts(results),
        "means": means.to_dataframe(["agent", "probability"]).reset_index().to_dict("records"),
        "target_copy_loses_the_score": claims.compute_ablation_verdicts(results),
        "failed_runs": count_failed_runs(results["status"], results["copy_status"]),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A table of means, and one line for each verdict.
    """
    summary = summarise(results)
    header = ["agent", "p", *(title for title, _ in _COLUMNS.values())]
    rows = [
        [
            means["agent"],
            f"{means['probability']:g}",
            *(format(means[name], number_format) for name, (_, number_format) in _COLUMNS.items()),
        ]
        for means in summary["means"]
    ]
    lines = [
        f"{summary['env']}, FGSM with probability p at {format_budget(summary['budget'])}, "
        f"means of {summary['seeds']} seeds",
        "",
        format_table(header, rows),
        "",
    ]
    for claim in summary["claims"]:
        verdicts = [part["verdict"] for part in claim["parts"]]
        lines.append(
            f"{claim['number']}. {claim['claim']}: {claim['verdict']} "
            f"({verdicts.count('supported')} for, {verdicts.count('contradicted')} against, "
            f"of {len(verdicts)} parts)"
        )
    lines += [
        f"The released code's target-network copy alone lowers the return of {part['agent']}: "
        f"{part['verdict']} (clean return {part['clean_return']:.1f})"
        for part in summary["target_copy_loses_the_score"]
    ]
    if summary["seeds"] < claims.MIN_SEEDS:
        lines.append(f"A verdict needs at least {claims.MIN_SEEDS} seeds.")
    if summary["failed_runs"]:
        lines.append(
            f"{summary['failed_runs']} runs failed. Each mean that includes one is nan, and each "
            "part that includes one is inconclusive."
        )
    return "\n".join(lines)
