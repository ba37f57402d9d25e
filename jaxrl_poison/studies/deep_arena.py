"""Comparison of every deep attack against every deep defence."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.defences.registry import DQN_DEFENCES, make_defence
from jaxrl_poison.experiment import Status
from jaxrl_poison.spec import field
from jaxrl_poison.studies._common.attack_suite import build_attack_suite
from jaxrl_poison.studies._common.formatting import (
    format_arena_cells,
    format_arena_table,
    format_budget,
    format_certified_fraction,
)
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.statistics import compute_mean_interval, count_failed_runs
from jaxrl_poison.studies._common.two_phase import DEFAULT_ENV, TwoPhaseConfig, evaluate_agents
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import NON_NEGATIVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("arena.png",)

_WORST_CASE = "worst max-norm"


class Config(TwoPhaseConfig):
    """Settings of the deep arena. Defences and reward poisoning act in the second phase.

    Attributes:
        reward_budget: Largest absolute reward perturbation of the poisoning attack, whose target
            is action 0.
    """

    reward_budget: float = field(default=0.25, dtype=float, within=NON_NEGATIVE)


def configure(quick: bool, seeds: int | None, env: str = DEFAULT_ENV) -> Config:
    """Builds the configuration of `study arena --half deep`.

    Args:
        quick: Whether to reduce the steps, episodes and seeds to those of a smoke test.
        seeds: Number of seeds, or None for 5 (2 if `quick`).
        env: Name of the environment.

    Returns:
        The argument for `run`.
    """
    return Config.from_preset(env, quick, (2 if quick else 5) if seeds is None else seeds)


def run(config: Config) -> xr.Dataset:
    """Trains agents with each defence, and evaluates them under each attack.

    Args:
        config: The environment, the agent and the budgets.

    Returns:
        `return` and `flip_rate` by `attack`, `defence` and `seed`, and `certified` and `status` by
        `defence` and `seed`. The attack "worst max-norm" is each agent's minimum over "none" and
        all max-norm attacks.
    """
    is_binary, budget = config.env.binary, config.budget
    defences = {
        name: make_defence(name, budget) for name in DQN_DEFENCES if is_binary or name != "round"
    }
    trial = config.build_trial(deep.RewardPoisoning(budget=0, target=0, start=config.steps))
    grid = {"defence": defences, "attack.budget": {"clean": 0, "poisoned": config.reward_budget}}
    trained = sweep(trial, grid, config.seeds)

    max_norm_attacks = {"none": deep.NoAttack(), **build_attack_suite(budget, trial.network.noisy)}
    l0_attacks: dict[str, deep.Attack] = {"bit flip": deep.BitFlip()} if is_binary else {}
    sweeps, columns = [trained], []
    for name, defence in defences.items():
        # Only a filter acts at test time. The other defences share one compiled program.
        test_trial = trial.replace(defence=defence if defence.filters else deep.NoDefence())
        column, evaluations = _evaluate_defence(
            config, test_trial, trained.sel(defence=[name]), max_norm_attacks | l0_attacks
        )
        columns.append(column)
        sweeps += evaluations
    results = xr.concat(columns, "defence")

    max_norm_names = [name for name in results["attack"].values if name not in l0_attacks]
    derived_rows = {
        # The minimum includes "none": it is within every budget, and noise can raise a return.
        _WORST_CASE: results["return"].sel(attack=max_norm_names).min("attack"),
        "reward poisoning": trained["clean_return"].sel(budget="poisoned", drop=True),
    }
    rows = [row.expand_dims(attack=[name]) for name, row in derived_rows.items()]
    returns = xr.concat([results["return"], *rows], "attack")
    order = [*max_norm_names, _WORST_CASE, *l0_attacks, "reward poisoning"]
    results = results.reindex(attack=order).assign({"return": returns.sel(attack=order)})
    return attach_metadata(results, config, sweeps, **config.get_attributes())


def _evaluate_defence(
    config: Config, trial: deep.Trial, trained: xr.Dataset, attacks: dict[str, deep.Attack]
) -> tuple[xr.Dataset, list[xr.Dataset]]:
    """Evaluates one defence's unpoisoned agents. Returns its results and the sweeps that ran."""
    weights = trained["weights"].sel(budget="clean", drop=True)
    policy = trial.policy(weights[0, 0].values)
    evaluation = deep.Evaluation(policy=policy, num_episodes=config.episodes)
    sweeps = [evaluate_agents(evaluation, weights, {"attack": attacks})]
    results = sweeps[-1][["return", "flip_rate"]]
    if config.seeds > 1:
        # Each agent's surrogate is the agent of the previous seed.
        surrogates = {"attack.surrogate.weights": np.roll(weights.values[0], 1, axis=0)}
        transfer = evaluation.replace(attack=deep.Transfer(budget=config.budget, surrogate=policy))
        sweeps.append(evaluate_agents(transfer, weights, per_agent=surrogates))
        transfer_row = sweeps[-1][["return", "flip_rate"]].expand_dims(attack=["transfer"])
        results = xr.concat([results, transfer_row], "attack")
    sweeps.append(evaluate_agents(evaluation.replace(certify=config.budget), weights))
    status = _merge_statuses([outputs["status"] for outputs in (trained, *sweeps)])
    return results.assign(certified=sweeps[-1]["certified"], status=status), sweeps


def _merge_statuses(statuses: list[xr.DataArray]) -> xr.DataArray:
    """Returns the highest status of each defence and seed over its training and evaluations."""
    stage_statuses = [
        status.max([dim for dim in status.dims if dim not in ("defence", "seed")])
        for status in statuses
    ]
    return xr.concat(stage_statuses, "stage").max("stage")


def _compute_intervals(results: xr.Dataset, name: str) -> xr.Dataset:
    """Computes intervals over seeds, which are NaN for a defence with a failed run."""
    return compute_mean_interval(results[name].where(results["status"] == Status.OK))


def summarise(results: xr.Dataset) -> Summary:
    """Computes the mean return of each attack and defence, and its 95% interval over seeds.

    Args:
        results: The output of `run`.

    Returns:
        `env`, `budget`, `seeds`, `returns`, `certified_share` and `failed_runs`. The numbers of a
        defence with a failed run are NaN.
    """
    table = _compute_intervals(results, "return").to_dataframe(["attack", "defence"])
    return {
        **{name: results.attrs[name] for name in ("env", "budget")},
        "seeds": results.sizes["seed"],
        "returns": table.reset_index().to_dict("records"),
        "certified_share": _compute_intervals(results, "certified")["mean"].to_series().to_dict(),
        "failed_runs": count_failed_runs(results["status"]),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        A Markdown table of the returns, and the certified fraction of each defence.
    """
    summary = summarise(results)
    table = format_arena_table(format_arena_cells(_compute_intervals(results, "return"), ".1f"))
    fractions = ", ".join(
        f"{name} {format_certified_fraction(fraction)}"
        for name, fraction in summary["certified_share"].items()
    )
    return (
        f"{summary['env']} at {format_budget(summary['budget'])}: mean return of "
        f"{summary['seeds']} seeds, with 95% intervals\n\n{table}\n\n"
        f"Certified steps of unattacked episodes: {fractions}. "
        f"Failed runs: {summary['failed_runs']}."
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the returns as a heat map.

    Args:
        results: The output of `run`.

    Returns:
        The figure `arena`.
    """
    from jaxrl_poison.plot import arena, style

    figure, (axes,) = style.create_panels(size_inches=(7.5, 6.5))
    cells = format_arena_cells(_compute_intervals(results, "return"), ".1f")
    budget = format_budget(results.attrs["budget"])
    title = f"{results.attrs['env']}: mean return and 95% interval\nat {budget}"
    arena.plot_heat_map(cells, title, axes, higher_is_better=True)
    return {"arena": figure}
