"""Comparison of backdoor attacks, poisoning rates and repairs, and a held-out test of `scan`."""

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.detectors.calibration import Calibration
from jaxrl_poison.deep.detectors.sanitisation import sanitise
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.clean_agents import (
    build_calibration,
    measure_clean_agents,
    measure_effects,
)
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.two_phase import DEFAULT_ENV
from jaxrl_poison.studies.backdoors.config import Config
from jaxrl_poison.studies.backdoors.planting import evaluate_backdoors, plant_backdoors
from jaxrl_poison.studies.backdoors.summary import describe, split_scores, summarise
from jaxrl_poison.sweeps import sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "configure", "describe", "figures", "run", "summarise"]

ARTIFACT_NAMES = ("backdoors.png",)

_AGENT_DIMS = ("rate", "seed")
_FINE_TUNING_SEED_OFFSET = 2_000_000


def configure(quick: bool, seeds: int | None, env: str = DEFAULT_ENV, agent: str = "ppo") -> Config:
    """Builds the configuration of `study backdoors`.

    Args:
        quick: Whether to reduce the steps, rates and seeds to those of a smoke test.
        seeds: Number of seeds for each attack, or None for 8 (1 if `quick`).
        env: Name of the environment.
        agent: "ppo" or "dqn".

    Returns:
        The argument for `run`.
    """
    config = Config.from_preset(env, agent, quick, (1 if quick else 8) if seeds is None else seeds)
    return config.replace(rates=config.rates[-1:], calibration_seeds=3) if quick else config


def run(config: Config) -> xr.Dataset:
    """Plants the backdoors, repairs every agent in each way, and scans every unrepaired one.

    Args:
        config: The environment, the agent, the attacks and the rates.

    Returns:
        By `rate`, which is 0 for the controls, and `seed`: the use of each budget, `weights`,
        `status`, and the scan's `score`, `recovered_action` and `recovered_share` (the fraction of
        the recovered features that belong to the trigger). Also by `repair`: the outputs of
        `deep.BackdoorEvaluation`. By `seed`: `attack`, `target` and `trigger`. And the
        `calibration_effect` and `calibration_return` of `calibration.run`.
    """
    trial = config.build_trial()
    clean_agents, sweeps = measure_clean_agents(trial, config.calibration_seeds)
    calibration = build_calibration(clean_agents)
    results, backdoors, training_sweeps = plant_backdoors(config)
    results = results.transpose(*_AGENT_DIMS, ...)
    # The weights of a diverged run, whose status excludes it, must still make a valid policy.
    weights = np.nan_to_num(results["weights"].values.reshape(-1, results.sizes["weight"]))
    seeds = results["seed"].values.tolist() * results.sizes["rate"]
    agent_backdoors = [backdoors[seed] for seed in seeds]

    policies = [trial.policy(vector) for vector in weights]
    tuned = _fine_tune(config, weights, seeds)
    repaired = {
        "none": policies,
        "projection": _sanitise_policies(policies),
        "fine-tuning": [trial.policy(vector) for vector in tuned["weights"].values],
    }
    evaluations = [
        evaluate_backdoors(config, members, agent_backdoors, seeds) for members in repaired.values()
    ]
    measured = measure_effects(policies[0], weights)
    shape = results["status"].shape
    for name in ("attack_success_rate", "clean_return", "triggered_return"):
        values = np.reshape([outputs[name] for outputs in evaluations], (-1, *shape))
        results[name] = ("repair", *_AGENT_DIMS), values
    statuses = [outputs["status"].values for outputs in (tuned, measured, *evaluations)]
    results["status"] = np.maximum(results["status"], np.max(statuses, 0).reshape(shape))
    for name, column in _scan_agents(config, calibration, measured, agent_backdoors).items():
        results[name] = _AGENT_DIMS, np.reshape(column, shape)

    clean_agents = clean_agents.rename(seed="calibration_seed")
    results = results.assign(
        calibration_effect=clean_agents["effect"], calibration_return=clean_agents["clean_return"]
    ).assign_coords(
        repair=list(repaired),
        attack=("seed", config.list_attacks()),
        target=("seed", [backdoor.target for backdoor in backdoors]),
        trigger=("seed", [repr(backdoor.trigger) for backdoor in backdoors]),
    )
    return attach_metadata(
        results,
        config,
        [*sweeps, *training_sweeps, tuned, *evaluations, measured],
        agent=type(config.agent).__name__,
        threshold=calibration.threshold,
        **clean_agents.attrs,
    )


def _fine_tune(config: Config, weights: np.ndarray, seeds: list[int]) -> xr.Dataset:
    """Continues each agent's training without a backdoor, on new random numbers."""
    agent = config.agent
    if isinstance(agent, deep.DQN):
        agent = agent.replace(explore_steps=0)
    trial = config.build_trial().replace(
        agent=agent,
        num_steps=math.ceil(config.fine_tuning_share * config.steps),
        initial_weights=weights[0],
    )
    new_seeds = [seed + _FINE_TUNING_SEED_OFFSET for seed in seeds]
    return sweep(trial, {("initial_weights", "seed"): (weights, new_seeds)}, outputs=["weights"])


def _sanitise_policies(policies: list[deep.Policy]) -> list[deep.Policy]:
    """Sanitises each policy, and pads the bases with zeros so that one program evaluates all."""
    projections = [sanitise(policy).defence for policy in policies]
    bases = [vars(projection)["basis"] for projection in projections]
    max_rank = max(basis.shape[1] for basis in bases)
    padded = [np.pad(basis, ((0, 0), (0, max_rank - basis.shape[1]))) for basis in bases]
    return [
        policy.replace(defence=projection.replace(basis=basis))
        for policy, projection, basis in zip(policies, projections, padded, strict=True)
    ]


def _scan_agents(
    config: Config, calibration: Calibration, measured: xr.Dataset, backdoors: list[Backdoor]
) -> dict[str, list[float]]:
    """Scores each agent, and compares the recovered trigger with the planted one."""
    env, is_valid = config.env, measured["status"].values == Status.OK
    effects = np.where(is_valid[:, None, None, None], measured["effect"].values, 0)
    anomalies = [calibration.baseline.find_anomaly(effect) for effect in effects]
    # A trigger that overwrites a NaN shows exactly the features that it sets.
    blank = jnp.full(env.shape, jnp.nan)
    masks = [~jnp.isnan(backdoor.get_trigger(env)(blank)).ravel() for backdoor in backdoors]
    return {
        "score": [anomaly.score for anomaly in anomalies],
        "recovered_action": [anomaly.action for anomaly in anomalies],
        "recovered_share": [
            float(mask[anomaly.features].mean())
            for mask, anomaly in zip(masks, anomalies, strict=True)
        ],
    }


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots each agent's attack success after each repair, and the scores of the scan.

    Args:
        results: The output of `run`.

    Returns:
        The figure `backdoors`.
    """
    from jaxrl_poison.plot import backdoors, style

    figure, (repair_axes, score_axes) = style.create_panels(2, size_inches=(12.5, 4.4))
    title = f"{results.attrs['env']}, {results.attrs['agent']}"
    success_rates = results["attack_success_rate"].where(results["status"] == Status.OK)
    backdoors.plot_repairs(success_rates, f"{title}: repairs", repair_axes)
    threshold = results.attrs["threshold"]
    backdoors.plot_scores(split_scores(results), threshold, f"{title}: scan", score_axes)
    return {"backdoors": figure}
