"""The audit of one policy under attacks on transitions, observations or actions."""

import datetime
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import xarray as xr
from jaxtyping import Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.reporting.html import render_html
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.studies._common.metadata import get_study_settings
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import Bootstrap, build_sampling_variables
from jaxrl_poison.studies.audit.sections import format_report
from jaxrl_poison.studies.surfaces import dataset
from jaxrl_poison.studies.surfaces.sections import build_report
from jaxrl_poison.studies.surfaces.summary import summarise
from jaxrl_poison.studies.surfaces.threat_model import BUDGET_UNITS, describe_threat_model
from jaxrl_poison.sweeps.storage.metadata import build_metadata
from jaxrl_poison.tabular.certification.audit import BUDGET_COUNT
from jaxrl_poison.tabular.certification.monitor import TIME_LIMIT, start_monitor
from jaxrl_poison.tabular.certification.regret.radius import compute_default_tolerance
from jaxrl_poison.tabular.exact.precision import MAX_EXACT_STATES
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.sampling.bootstrap import run_bootstrap
from jaxrl_poison.tabular.surfaces.arguments import complete_policy
from jaxrl_poison.tabular.surfaces.robust_policy import AnyAdversary
from jaxrl_poison.tabular.surfaces.worst_case import BUDGET_RANGES, bisect_budget, make_adversary
from jaxrl_poison.validation import NON_NEGATIVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "describe", "figures", "report", "run", "summarise"]

ARTIFACT_NAMES = ("report.html", "worst-case.png")

_RADIUS_PRECISION = 1e-4
_RESAMPLE_PRECISION = 0.02
_MIN_RELATIVE_BUDGET = 1e-4


class Config(Spec):
    """Settings of `audit --surface`.

    Attributes:
        name: Name of the model in the report's title.
        notes: Further paragraphs for the report's section on assumptions.
        log: JSON summary of the transition log that the model was estimated from, if any.
        bootstrap: Settings of the bootstrap of that log, if any.
        mdp: The true model.
        surface: "transitions", "observations" or "actions".
        policy: The audited policy: an action index for each state. By default an optimal one.
        budget: The budget, as in `tabular.compute_worst_case`, at which the attacker's strategy and
            the robust policy are reported. By default 1 with `allowed`, and otherwise the regret
            radius, or the largest budget if there is no such radius.
        allowed: Indices `[rows, columns]` of the permitted substitutions; by default all.
        support: Where an attack on transitions may move probability: "full" or "nominal".
        attackable: The states or state-action pairs where the attacker may act; by default all.
        regret_tolerance: The tolerated loss of the policy's start value; by default
            `tabular.compute_default_tolerance(mdp)`.
        num_budgets: Number of budgets on the curve of worst-case values.
        time_limit: Seconds after which the curve and the bootstrap stop; inf for no limit.
    """

    name: str = field(default="model", static=True)
    notes: tuple[str, ...] = field(default=(), static=True)
    log: Summary | None = field(default=None, static=True)
    bootstrap: Bootstrap | None = None
    mdp: MDP
    surface: str = field(static=True, choices=tuple(BUDGET_RANGES))
    policy: Int[Array, " states"] | None = field(default=None, dtype=int)
    budget: float | None = field(default=None, static=True, dtype=float)
    allowed: Int[np.ndarray, "rows columns"] | None = field(default=None, dtype=int)
    support: Literal["full", "nominal"] = field(default="full", static=True)
    attackable: Sequence[str | int | tuple[str, str]] | None = field(default=None, static=True)
    regret_tolerance: float | None = field(
        default=None, static=True, dtype=float, within=NON_NEGATIVE
    )
    num_budgets: int = field(default=12, static=True, dtype=int, within=BUDGET_COUNT)
    time_limit: float = field(default=300.0, static=True, dtype=float, within=TIME_LIMIT)

    def validate(self) -> None:
        """Checks that `budget` is in the range of `surface`, and that a tolerance is known."""
        if self.regret_tolerance is None and self.mdp.num_states > MAX_EXACT_STATES:
            raise InputError(
                f"the default tolerance needs at most {MAX_EXACT_STATES:,} states, got "
                f"{self.mdp.num_states:,}; pass --regret-tolerance"
            )
        if self.budget is not None:
            BUDGET_RANGES[self.surface].check("budget", self.budget)


def run(config: Config) -> xr.Dataset:
    """Audits the policy.

    Args:
        config: The model, the policy and the threat model.

    Returns:
        `regret_radius_lower` and `regret_radius_upper`; at `attack_budget`, the `worst_value`, the
        attacker's `substitute` and the `robust_action` by `state`; and `worst_start_value` and
        `robust_start_value` by `budget`.

    Raises:
        InputError: As `tabular.compute_worst_case`.
    """
    mdp, max_budget, tolerance = (
        config.mdp,
        BUDGET_RANGES[config.surface].high,
        config.regret_tolerance,
    )
    with start_monitor(config.time_limit, config.num_budgets + 2, progress=None) as monitor:
        adversary = _make_adversary(config, mdp)
        policy = complete_policy(adversary.model, config.policy)
        tolerance = compute_default_tolerance(mdp) if tolerance is None else tolerance
        monitor.start_stage("regret radius")
        lower, upper = bisect_budget(adversary, policy, max_budget, tolerance, _RADIUS_PRECISION)
        budget = config.budget
        if budget is None:
            budget = min(upper, max_budget) if config.allowed is None else max_budget
        monitor.start_stage("strategy and robust policy")
        variables = dataset.compute_attack_variables(adversary, policy, budget)
        min_budget = max(min(upper, max_budget) / 4, _MIN_RELATIVE_BUDGET * max_budget)
        budgets = np.geomspace(min_budget, max_budget, config.num_budgets)
        variables |= dataset.compute_curve_variables(adversary, policy, budgets, monitor)
    variables |= {
        "regret_radius_lower": lower,
        "regret_radius_upper": upper,
        "regret_tolerance": tolerance,
        "timed_out": monitor.timed_out,
    }
    if config.bootstrap:
        seconds = monitor.get_remaining_seconds()
        variables |= _resample_radius(config, config.bootstrap, policy, tolerance, seconds)
    arguments = {
        "notes": config.notes,
        "log": config.log,
        "is_default_tolerance": config.regret_tolerance is None,
        "is_optimal_policy": config.policy is None,
        "has_budget": config.budget is not None or config.allowed is not None,
    }
    attributes = {
        **build_metadata(get_study_settings(config)),
        "model": config.name,
        "sense": mdp.sense,
        "discount": mdp.discount,
        "surface": config.surface,
        "budget_unit": BUDGET_UNITS[config.surface],
        "threat_model": describe_threat_model(
            adversary, policy, config.support, config.allowed is not None, config.attackable
        ),
        "given": json.dumps(arguments),
        "date": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }
    return xr.Dataset(variables, {"state": list(mdp.states)}, attributes)


def _make_adversary(config: Config, mdp: MDP) -> AnyAdversary:
    return make_adversary(mdp, config.surface, config.allowed, config.support, config.attackable)


def _resample_radius(
    config: Config,
    bootstrap: Bootstrap,
    policy: Int[np.ndarray, " states"],
    tolerance: float,
    time_limit: float,
) -> dict[str, object]:
    """Bootstraps the regret radius of the audited policy, which stays the same in each resample."""
    max_budget = BUDGET_RANGES[config.surface].high

    def compute_radius(resample: MDP) -> tuple[float, float]:
        adversary = _make_adversary(config, resample)
        return bisect_budget(adversary, policy, max_budget, tolerance, _RESAMPLE_PRECISION)

    error = run_bootstrap(
        config.mdp,
        bootstrap.steps,
        compute_radius,
        is_change_a_success=False,
        num_resamples=bootstrap.resamples,
        seed=bootstrap.seed,
        time_limit=time_limit,
        progress=None,
    )
    return build_sampling_variables(error, bootstrap, config.mdp)


def describe(results: xr.Dataset) -> str:
    """Formats the audit for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The text and tables of the report.
    """
    return format_report(build_report(results, summarise(results)))


def report(results: xr.Dataset) -> str:
    """Renders the audit and its figure as one self-contained page.

    Args:
        results: The output of `run`.

    Returns:
        The HTML document.
    """
    return render_html(build_report(results, summarise(results)), figures(results))


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the worst-case value against the budget.

    Args:
        results: The output of `run`.

    Returns:
        The figure `worst-case`, if the curve has a point.
    """
    from jaxrl_poison.plot import style, surfaces

    if not results.sizes["budget"]:
        return {}
    figure, (axes,) = style.create_panels()
    surfaces.plot_worst_case(results, axes)
    return {"worst-case": figure}
