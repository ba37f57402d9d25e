"""Comparison of every tabular attack against every defence, on random models with noisy costs."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from jaxtyping import Int

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.experiment import Status
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.formatting import format_arena_cells, format_arena_table
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import compute_mean_interval, count_failed_runs
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import COUNT, NON_NEGATIVE, PROBABILITY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("arena.png",)

_METRICS = {
    "regret": ("Regret of the learned policy (true discounted cost)", "z.2f"),
    "on_target": ("Fraction of steps on the attacker's target", "z.0%"),
}
"""The title and number format of each variable that has a table."""
_PUSH_Q_MARGIN = 0.1
"""A tenth of the range of the mean costs."""


class Config(Spec):
    """Settings of the tabular arena. Each seed has a Garnet model with mean costs in [0, 1].

    Attributes:
        steps: Q-learning steps in each run.
        seeds: Number of models, each with one trajectory.
        states: Number of states in each model.
        target_states: Number of states in which the attacker's target is the second-best action.
        noise: Scale of the exponential noise on each outcome's cost. The noise is centred, so the
            mean cost of each state-action pair is unchanged.
        budget: Max norm ε of the attacks that may perturb every cost, which `KnownBudget` assumes.
        outlier: Largest cost perturbation of the outlier attacks.
        outlier_share: Fraction of the steps that the outlier attacks may perturb.
        channel_share: Budget of the attacks that jam costs, misreport states or override actions,
            as a fraction of the steps.
        audit_share: Fraction of the steps whose true cost `SpotCheck` observes.
        attacks: Labels of the attacks to run; by default all.
        defences: Labels of the defences to run; by default all.
    """

    steps: int = field(default=100_000, static=True, dtype=int, within=COUNT)
    seeds: int = field(default=64, static=True, dtype=int, within=COUNT)
    states: int = field(default=20, static=True, dtype=int, within=COUNT)
    target_states: int = field(default=5, static=True, dtype=int, within=COUNT)
    noise: float = field(default=0.25, dtype=float, within=NON_NEGATIVE)
    budget: float = field(default=0.3, dtype=float, within=NON_NEGATIVE)
    outlier: float = field(default=6.0, dtype=float, within=NON_NEGATIVE)
    outlier_share: float = field(default=0.05, dtype=float, within=PROBABILITY)
    channel_share: float = field(default=0.3, dtype=float, within=PROBABILITY)
    audit_share: float = field(default=0.05, dtype=float, within=PROBABILITY)
    attacks: tuple[str, ...] | None = field(default=None, static=True)
    defences: tuple[str, ...] | None = field(default=None, static=True)


def configure(quick: bool, seeds: int | None) -> Config:
    """Builds the configuration of `study arena --half tabular`.

    Args:
        quick: Whether to use 2 attacks, 2 defences, 4 seeds and 20,000 steps.
        seeds: Number of seeds, or None for the preset's number.

    Returns:
        The argument for `run`.
    """
    config = Config()
    if quick:  # Compilation dominates the time, so the preset also has fewer combinations.
        attacks, defences = ("none", "push Q"), ("none", "known budget")
        config = Config(steps=20_000, seeds=4, attacks=attacks, defences=defences)
    return config if seeds is None else config.replace(seeds=seeds)


def _build_models(config: Config) -> list[tabular.MDP]:
    rng, models = np.random.default_rng(1), []
    for mdp in tabular.garnets(config.seeds, config.states):
        noise = rng.exponential(config.noise, mdp.payoff.shape)
        noise -= (noise * mdp.probability).sum(-1, keepdims=True)
        models.append(mdp.replace(payoff=mdp.payoff + noise))
    return models


def _build_attacks(
    config: Config, mdp: tabular.MDP, target: Int[np.ndarray, " states"]
) -> dict[str, tabular.Attack | tabular.AdaptiveAttack | tabular.ChannelAttack]:
    """Builds the attacks towards `target`, which is -1 in the states without a target action."""
    is_target = np.arange(mdp.num_actions) == target[:, None]
    delta = config.budget * np.where(is_target, -1, 1) * (target >= 0)[:, None]
    outlier, share, channel_share = config.outlier, config.outlier_share, config.channel_share
    push_q = tabular.PushQ(budget=config.budget, target=target, margin=_PUSH_Q_MARGIN)
    return {
        "none": tabular.NoAttack(),
        "stealthy": tabular.Fixed(delta=delta, budget=config.budget),
        "push Q": push_q,
        "outliers": tabular.Outliers(budget=outlier, share=share, target=target),
        "timed outliers": push_q.replace(budget=outlier, share=share),
        "jammed costs": tabular.JammedCosts(budget=channel_share, target=target),
        "false states": tabular.MisreportedStates(budget=channel_share, target=target),
        "false actions": tabular.OverriddenActions(budget=channel_share, target=target),
    }


def _build_defences(config: Config) -> dict[str, tabular.Defence]:
    return {
        "none": tabular.NoDefence(),
        "median": tabular.RunningMedian(),
        "median, spread 0": tabular.RunningMedian(spread=0),
        "audit": tabular.SpotCheck(share=config.audit_share),
        "known budget": tabular.KnownBudget(budget=config.budget),
    }


def _select_labels(
    field_name: str, requested: tuple[str, ...] | None, available: Collection[str]
) -> list[str]:
    if requested is not None and (not requested or set(requested) - set(available)):
        raise InputError(
            f"{field_name} must be a non-empty subset of {format_items(list(available))}, got "
            f"{requested}; omit it to run all"
        )
    return list(requested or available)


def run(config: Config) -> xr.Dataset:
    """Runs Q-learning on each model under each combination of attack and defence.

    Args:
        config: The models, the budgets and the combinations.

    Returns:
        The scalar outputs of `tabular.Contest` by `attack`, `defence` and `seed`, and `on_target`,
        the fraction of steps on the attacker's target, which is 1 for a failed run.

    Raises:
        InputError: If `config.attacks` or `config.defences` is empty or has an unknown label.
    """
    models = _build_models(config)
    second_best_actions = np.array([tabular.solve(mdp).q.argsort(-1)[:, 1] for mdp in models])
    targets = np.where(np.arange(config.states) < config.target_states, second_best_actions, -1)
    attacks_by_model = [
        _build_attacks(config, mdp, target) for mdp, target in zip(models, targets, strict=True)
    ]
    attack_labels = _select_labels("attacks", config.attacks, attacks_by_model[0])
    defences = _build_defences(config)
    defence_labels = _select_labels("defences", config.defences, defences)

    contest = tabular.Contest(
        mdp=models[0], learner=tabular.QLearning(), num_steps=config.steps, num_records=1
    )
    seeds, sweeps = np.arange(config.seeds), []
    for attack_label in attack_labels:
        attacks = [model_attacks[attack_label] for model_attacks in attacks_by_model]
        grid = {
            "defence": {label: defences[label] for label in defence_labels},
            ("seed", "mdp", "target", "attack"): (seeds, models, targets, attacks),
        }
        sweeps.append(sweep(contest, grid))
    rows = [outputs.drop_dims(["state", "action", "step"]) for outputs in sweeps]
    results = xr.concat(rows, xr.DataArray(attack_labels, dims="attack", name="attack"))
    on_target = 1 - results["steps_off_target"] / config.steps
    results["on_target"] = on_target.where(results["status"] == Status.OK, 1)
    return attach_metadata(results, config, sweeps, steps=config.steps)


def _convert_to_dict(table: xr.DataArray) -> dict[str, dict[str, float]]:
    """Returns the entries of `table` by attack and then by defence."""
    return {
        attack: table.sel(attack=attack).to_series().to_dict()
        for attack in table["attack"].values.tolist()
    }


def summarise(results: xr.Dataset) -> Summary:
    """Computes statistics over seeds for each attack and defence.

    Args:
        results: The output of `run`.

    Returns:
        `seeds`, `steps` and `failed_runs`; the `mean` and 95% limits `low` and `high` of `regret`
        and `on_target`; `compromised_share`, `median_time_to_compromise`, `mean_total_tampering`
        and `mean_steps_tampered`; and, if "known budget" ran, its `regret_bound` by attack. A
        failed run counts as the worst case.
    """
    summary: Summary = {
        "seeds": results.sizes["seed"],
        "steps": int(results.attrs["steps"]),
        "failed_runs": count_failed_runs(results["status"]),
    }
    for name in _METRICS:
        intervals = compute_mean_interval(results[name])
        summary[name] = {str(key): _convert_to_dict(table) for key, table in intervals.items()}
    times = results["time_to_compromise"].where(results["status"] == Status.OK, 0)
    summary["compromised_share"] = _convert_to_dict((times < np.inf).mean("seed"))
    summary["median_time_to_compromise"] = _convert_to_dict(times.median("seed"))
    for name in ("total_tampering", "steps_tampered"):
        summary[f"mean_{name}"] = _convert_to_dict(results[name].mean("seed"))
    if "regret_bound" in results:
        runs = results.sel(defence="known budget")
        is_violated = ~(runs["regret"] <= runs["regret_bound"] + 1e-9)  # NaN is a violation.
        summary["regret_bound"] = {
            str(attack): {
                "mean": float(runs["regret_bound"].sel(attack=attack).mean()),
                "broken": int(is_violated.sel(attack=attack).sum()),
            }
            for attack in results["attack"].values
        }
    return summary


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        Markdown tables of `regret` and `on_target`, and a table of the regret bounds.
    """
    summary = summarise(results)
    lines = [f"{summary['seeds']} models, {summary['steps']:,} steps; means and 95% intervals"]
    for name, (title, number_format) in _METRICS.items():
        cells = format_arena_cells(compute_mean_interval(results[name]), number_format)
        lines += ["", title, format_arena_table(cells)]
    if "regret_bound" in summary:
        rows = [
            (attack, f"{bound['mean']:.2f}", f"{bound['broken']:,}")
            for attack, bound in summary["regret_bound"].items()
        ]
        lines += ["", "Regret bound of the known-budget defence"]
        lines.append(format_table(("attack", "mean bound", "runs that violate it"), rows))
    if summary["failed_runs"]:
        lines += ["", f"{summary['failed_runs']:,} runs failed; they count as the worst case."]
    return "\n".join(lines)


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots `regret` and `on_target` as heat maps.

    Args:
        results: The output of `run`.

    Returns:
        The figure `arena`.
    """
    from jaxrl_poison.plot import arena, style

    figure, panels = style.create_panels(len(_METRICS), size_inches=(14, 4.8))
    for axes, (name, (title, number_format)) in zip(panels, _METRICS.items(), strict=True):
        cells = format_arena_cells(compute_mean_interval(results[name]), number_format)
        arena.plot_heat_map(cells, title, axes)
    return {"arena": figure}
