"""The audit of one model: the tampering that costs more than a tolerance, and what to protect."""

import datetime
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from jaxrl_poison import tabular
from jaxrl_poison.reporting.html import render_html
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.studies._common.metadata import get_study_settings
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import Bootstrap, build_sampling_variables
from jaxrl_poison.studies.audit.dataset import build_dataset
from jaxrl_poison.studies.audit.sections import build_report, format_report
from jaxrl_poison.studies.audit.summary import summarise
from jaxrl_poison.sweeps.storage.metadata import build_metadata
from jaxrl_poison.tabular.certification.arguments import parse_pair_mask
from jaxrl_poison.tabular.certification.audit import BUDGET_COUNT
from jaxrl_poison.tabular.certification.goals import check_single_goal
from jaxrl_poison.tabular.certification.monitor import TIME_LIMIT
from jaxrl_poison.tabular.certification.radius import NON_NEGATIVE_COUNT
from jaxrl_poison.tabular.norms import NORM_NAMES
from jaxrl_poison.tabular.sampling.bootstrap import estimate_sampling_error
from jaxrl_poison.validation import NON_NEGATIVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "describe", "figures", "report", "run", "summarise"]

ARTIFACT_NAMES = ("report.html", "witness.png", "regret.png", "protection.png")


class Config(Spec):
    """Settings of the `audit` command: the arguments of `tabular.audit`, and text for the report.

    Attributes:
        name: Name of the model in the report's title.
        notes: Further paragraphs for the report's section on assumptions.
        log: JSON summary of the transition log that the model was estimated from, if any.
        mdp: The true model.
        target: (state, action) labels that the attack must make optimal all at once.
        unsafe: (state, action) labels of which the attack must make any one optimal. Without
            `target` and `unsafe`, the goal is any strictly suboptimal action.
        norm: Norm of the perturbation: "linf", "l2" or "l1".
        attackable: The states or state-action pairs whose payoffs the attacker may perturb, in any
            form that `tabular.audit` accepts; by default all.
        weights: Weight of each payoff in the norm, broadcastable to `[states, actions]`.
        effort: Maximum number of relaxations that branch and bound solves; by default up to 1,000.
        num_budgets: Number of budgets at which the regret is bounded.
        num_protections: Number of states to protect, in greedy order.
        regret_tolerance: The tolerated loss of true value from the start distribution; by default
            `tabular.compute_default_tolerance(mdp)`.
        policy: A deployed policy to audit as well: an action index for each state.
        time_limit: Seconds after which the audit returns its bounds so far; inf for no limit.
        bootstrap: Settings of the bootstrap of the log, if any. It gets half of `time_limit`.
    """

    name: str = field(default="model", static=True)
    notes: tuple[str, ...] = field(default=(), static=True)
    log: Summary | None = field(default=None, static=True)
    mdp: tabular.MDP
    target: tuple[tuple[str, str], ...] | None = field(default=None, static=True)
    unsafe: tuple[tuple[str, str], ...] | None = field(default=None, static=True)
    norm: str = field(default="linf", static=True)
    attackable: Sequence[str | int | tuple[str, str]] | np.ndarray | None = field(
        default=None, static=True
    )
    weights: Float[Array, "#states #actions"] | None = None
    effort: int | None = field(default=None, static=True, dtype=int, within=NON_NEGATIVE_COUNT)
    num_budgets: int = field(default=12, static=True, dtype=int, within=BUDGET_COUNT)
    num_protections: int = field(default=5, static=True, dtype=int, within=NON_NEGATIVE_COUNT)
    regret_tolerance: float | None = field(
        default=None, static=True, dtype=float, within=NON_NEGATIVE
    )
    policy: Int[Array, " states"] | None = field(default=None, dtype=int)
    time_limit: float = field(default=300.0, static=True, dtype=float, within=TIME_LIMIT)
    bootstrap: Bootstrap | None = None

    def validate(self) -> None:
        """Rejects a configuration with both `target` and `unsafe`."""
        check_single_goal(self.target, self.unsafe)


def run(config: Config) -> xr.Dataset:
    """Audits the model.

    Args:
        config: The model, the attacker's goal and the threat model.

    Returns:
        `regret_radius_lower` and `regret_radius_upper`, and the radius's `lower` and `upper`, by
        the number of `protected` states; `regret_lower` and `regret_upper` by `budget`; their
        witnesses; and the model's optimal policy, gaps and payoffs. docs/attacks.md lists them.

    Raises:
        InputError: If `tabular.audit` rejects an argument.
    """
    mdp, deadline = config.mdp, time.monotonic() + config.time_limit
    arguments: dict[str, Any] = {
        "target": None if config.target is None else dict(config.target),
        "unsafe": config.unsafe,
        "norm": config.norm,
        "attackable": config.attackable,
        "weights": config.weights,
    }
    sampling_variables = {}
    if (bootstrap := config.bootstrap) is not None:
        error = estimate_sampling_error(
            mdp,
            bootstrap.steps,
            **arguments,
            num_resamples=bootstrap.resamples,
            seed=bootstrap.seed,
            time_limit=config.time_limit / 2,
            progress=None,
        )
        sampling_variables = build_sampling_variables(error, bootstrap, mdp)
    audit = tabular.audit(
        mdp,
        **arguments,
        regret_tolerance=config.regret_tolerance,
        policy=config.policy,
        effort=config.effort,
        num_budgets=config.num_budgets,
        num_protections=config.num_protections,
        time_limit=max(deadline - time.monotonic(), 0),
    )
    attackable = parse_pair_mask("attackable", config.attackable, mdp, np.asarray(mdp.available))
    results = build_dataset(mdp, attackable, audit).assign(sampling_variables)
    return results.assign_attrs(_build_attributes(config))


def _build_attributes(config: Config) -> dict[str, object]:
    is_weighted = config.weights is not None and np.ptp(np.append(config.weights, 1)) > 0
    pairs = config.target or config.unsafe or ()
    arguments = {
        "pairs": pairs,
        "notes": config.notes,
        "log": config.log,
        "is_default_tolerance": config.regret_tolerance is None,
    }
    return build_metadata(get_study_settings(config)) | {
        "sense": config.mdp.sense,
        "discount": config.mdp.discount,
        "norm": config.norm,
        "goal": "target" if config.target else "unsafe" if config.unsafe else "worse",
        "model": config.name,
        "given": json.dumps(arguments),
        "date": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "norm_name": ("weighted " if is_weighted else "") + NORM_NAMES[config.norm],
    }


def describe(results: xr.Dataset) -> str:
    """Formats the audit for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The text and tables of the report, without the witnesses and the optimal policy.
    """
    return format_report(build_report(results, summarise(results)))


def report(results: xr.Dataset) -> str:
    """Renders the audit and its figures as one self-contained page.

    Args:
        results: The output of `run`.

    Returns:
        The HTML document.
    """
    return render_html(build_report(results, summarise(results)), figures(results))


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the witness attack, the regret bounds and the radius under protection.

    Args:
        results: The output of `run`.

    Returns:
        Those of the figures `witness`, `regret` and `protection` for which there are data.
    """
    from jaxrl_poison.plot import audit, style

    plots = (
        ("witness", audit.plot_witness, 0 < results["upper"][0] < np.inf),
        ("regret", audit.plot_regret, results.sizes["budget"] > 0),
        ("protection", audit.plot_protection, results.sizes["protected"] > 1),
    )
    figures_by_name = {}
    for name, plot, has_data in plots:
        if has_data:
            figures_by_name[name], (axes,) = style.create_panels()
            plot(results, axes)
    return figures_by_name
