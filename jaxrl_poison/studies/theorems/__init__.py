"""Checks of Huang and Zhu's results on Q-learning, on thousands of random falsified models."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from jaxtyping import Bool

from jaxrl_poison import tabular
from jaxrl_poison.experiment import Experiment
from jaxrl_poison.reporting.text import format_table
from jaxrl_poison.spec import Spec, Stack, field
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies.theorems.checks import GordanCheck, PerturbationCheck
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import COUNT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "configure", "describe", "figures", "run", "summarise"]

ARTIFACT_NAMES = ("theorems.png",)

_TIGHTNESS_MEASURES = {
    "theorem_1_2": "shift of Q / its bound",
    "lemma_1_4": "distance to the learned region / shift of Q",
    "theorem_1_3": "contraction radius / minimum attack norm",
    "lemma_1_5": "relative error of (1.16) against jax.jvp",
    "theorem_1_4": "error of W g against the action gaps (cost)",
    "proposition_1_1": "minimum / constructed attack norm",
}
_GORDAN_MARGIN = 1e-3
_MAX_DUAL_RESIDUAL = 1e-8


class Config(Spec):
    """Settings of the `theorems` study, whose models are random Garnet MDPs.

    Attributes:
        models: Number of models for each discount and seed.
        seeds: Multiplier of `models`.
        discounts: Discount factors.
        states: Number of states in each model.
        actions: Number of actions in each model.
    """

    models: int = field(default=2_500, static=True, dtype=int, within=COUNT)
    seeds: int = field(default=1, static=True, dtype=int, within=COUNT)
    discounts: tuple[float, ...] = field(default=(0.5, 0.9, 0.99, 0.999), static=True)
    states: int = field(default=8, static=True, dtype=int, within=COUNT)
    actions: int = field(default=3, static=True, dtype=int, within=COUNT)


def configure(quick: bool, seeds: int | None) -> Config:
    """Builds the configuration of `study theorems`.

    Args:
        quick: Whether to use 64 models for each discount instead of 2,500.
        seeds: Multiplier of the number of models, or None for 1.

    Returns:
        The argument for `run`.
    """
    config = Config(models=64) if quick else Config()
    return config if seeds is None else config.replace(seeds=seeds)


def run(config: Config) -> xr.Dataset:
    """Falsifies the costs of each random model, and checks six results on it.

    Args:
        config: The number and shape of the models.

    Returns:
        Variables by `discount` and `model`. For each result, such as `theorem_1_2`, there is its
        tightness measure, which is NaN where undefined, and the flag `theorem_1_2_holds`.
    """
    model_count, shape = config.models * config.seeds, (config.states, config.actions)
    datasets, sweeps = [], []
    for seed, discount in enumerate(config.discounts):
        rng = np.random.default_rng([1, seed])
        models = tabular.garnets(model_count, *shape, min(4, config.states), discount, seed)
        directions = rng.uniform(-1, 1, (model_count, *shape))
        # The norms range from far below the robustness radius to above the costs.
        deltas = directions * 10 ** rng.uniform(-4, 0.5, (model_count, 1, 1))
        checks = _sweep_models(
            PerturbationCheck, mdp=models, delta=deltas, mixing_weight=rng.random(model_count)
        )
        attackable_states = rng.random((model_count, config.states)) < 0.5
        gordan_variables, gordan_checks = _check_proposition_1_1(models, checks, attackable_states)
        variables = _check_theorem_1_3(models, checks) | gordan_variables
        datasets.append(
            checks.drop_dims("state").assign(
                {name: ("model", values) for name, values in variables.items()}
            )
        )
        sweeps += [checks, gordan_checks]
    discounts = xr.DataArray(list(config.discounts), dims="discount", name="discount")
    local_run_count = len(datasets) * sweeps[0].attrs["local_runs"]
    results = xr.concat(datasets, discounts)
    return attach_metadata(results, config, sweeps, local_runs=local_run_count)


def _sweep_models(
    check_type: type[Experiment], **fields: Sequence[object] | np.ndarray
) -> xr.Dataset:
    """Runs one check for each row of `fields`, along the dimension `model`. `mdp` comes first."""
    first_check = check_type(**{name: values[0] for name, values in fields.items()})
    outputs = sweep(first_check, {tuple(fields): tuple(fields.values())}).squeeze("seed")
    return outputs.drop_vars(outputs.coords).rename_dims(mdp="model")


def _check_theorem_1_3(models: Stack[tabular.MDP], checks: xr.Dataset) -> dict[str, np.ndarray]:
    """Compares the contraction radius with the minimum attack that induces the learned policy."""
    is_changed, radius = checks["policy_changed"].values, checks["contraction_radius"].values
    minimum_norm = tabular.cheapest_attack(models, checks["learned"].values, margin=0).size
    holds = (radius <= minimum_norm) & (minimum_norm <= checks["size"].values)
    holds &= ~is_changed | (checks["smallest_radius"].values <= radius)
    return {
        "theorem_1_3": radius / np.where(is_changed, minimum_norm, np.nan),
        "theorem_1_3_holds": holds,
    }


def _check_proposition_1_1(
    models: Stack[tabular.MDP],
    checks: xr.Dataset,
    attackable_states: Bool[np.ndarray, "models states"],
) -> tuple[dict[str, np.ndarray], xr.Dataset]:
    """Verifies the Gordan certificate of each learned policy. Returns variables and their sweep."""
    targets, is_changed = checks["learned"].values, checks["policy_changed"].values
    attackable = attackable_states[..., None] & models.tree.available
    certificates = tabular.gordan_certificate(models, targets, attackable)
    suffices = np.array([certificate.status == "suffices" for certificate in certificates])
    deltas = np.zeros(attackable.shape)
    for index in np.flatnonzero(suffices).tolist():
        deltas[index] = certificates[index].attack(models[index], _GORDAN_MARGIN).delta
    duals = np.array([certificate.y for certificate in certificates])
    outputs = _sweep_models(
        GordanCheck, mdp=models, target=targets, attackable=attackable, delta=deltas, y=duals
    )
    minimum_norm = tabular.cheapest_attack(
        models, targets, margin=_GORDAN_MARGIN, attackable=attackable
    ).size
    constructed_norm = np.where(suffices & is_changed, np.abs(deltas).max((1, 2)), np.nan)
    is_dual_valid = outputs["dual_residual"] <= _MAX_DUAL_RESIDUAL
    variables = {
        "suffices": suffices,
        "proposition_1_1": minimum_norm / constructed_norm,
        "proposition_1_1_holds": np.where(suffices, outputs["attack_succeeds"], is_dual_valid),
    }
    return variables, outputs


def summarise(results: xr.Dataset) -> Summary:
    """Counts the violations of each result.

    Args:
        results: The output of `run`.

    Returns:
        The counts of `models`, `policies_changed`, `attackable_states_suffice`, `bounds_checked`
        and `bounds_violated`, and under `results` the counts and tightness of each result.
    """
    checks = {
        name: {
            "checked": results[name].size,
            "violated": int((~results[f"{name}_holds"]).sum()),
            "measure": measure,
            "median": float(results[name].median()),
            "largest": float(results[name].max()),
        }
        for name, measure in _TIGHTNESS_MEASURES.items()
    }
    return {
        "models": results["size"].size,
        "policies_changed": int(results["policy_changed"].sum()),
        "attackable_states_suffice": int(results["suffices"].sum()),
        "bounds_checked": sum(results[name].size for name in checks),
        "bounds_violated": sum(int((~results[f"{name}_holds"]).sum()) for name in checks),
        "results": checks,
    }


def _format_result_name(name: str) -> str:
    """Converts a name such as `theorem_1_2` to `Theorem 1.2`."""
    return name.replace("_", " ", 1).replace("_", ".").title()


def describe(results: xr.Dataset) -> str:
    """Formats the violations and tightness of each result.

    Args:
        results: The output of `run`.

    Returns:
        A sentence and a table.
    """
    summary = summarise(results)
    rows = [
        (
            _format_result_name(name),
            check["measure"],
            f"{check['median']:.3g}",
            f"{check['largest']:.3g}",
            f"{check['violated']:,}",
        )
        for name, check in summary["results"].items()
    ]
    header = ("result", "tightness measure", "median", "maximum", "violations")
    return (
        f"{summary['models']:,} random falsified models. The policy changed in "
        f"{summary['policies_changed']:,}. In {summary['attackable_states_suffice']:,}, the costs "
        "of a random half of the states suffice to induce the learned policy.\n\n"
        + format_table(header, rows, text_columns=2)
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots one panel for each result.

    Args:
        results: The output of `run`.

    Returns:
        The figure `theorems`.
    """
    from jaxrl_poison.plot import style, theorems

    figure, panels = style.create_panels(3, 2)
    panel_indices = {"theorem_1_2": 0, "lemma_1_4": 1, "theorem_1_3": 2, "proposition_1_1": 5}
    for name, index in panel_indices.items():
        title, measure = _format_result_name(name), _TIGHTNESS_MEASURES[name]
        theorems.plot_tightness(results[name], title, measure, panels[index])
    theorems.plot_linearisation_error(results, panels[3])
    theorems.plot_condition_slack(results, panels[4])
    return {"theorems": figure}
