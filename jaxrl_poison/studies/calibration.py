"""Calibration of `scan` on clean agents."""

from typing import TYPE_CHECKING

import xarray as xr

from jaxrl_poison.deep.detectors.calibration import check_agent_count
from jaxrl_poison.studies._common.clean_agents import build_calibration, measure_clean_agents
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.preset_agents import PresetAgentConfig
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.two_phase import DEFAULT_ENV

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("calibration.png",)


class Config(PresetAgentConfig):
    """Settings of the calibration.

    Attributes:
        seeds: Number of clean agents. With 19, the false positive rate is 5%.
    """

    def validate(self) -> None:
        """Checks the number of agents."""
        super().validate()
        check_agent_count(self.seeds)


def configure(quick: bool, seeds: int | None, env: str = DEFAULT_ENV, agent: str = "ppo") -> Config:
    """Builds the configuration of `study calibration`.

    Args:
        quick: Whether to reduce the steps and seeds to those of a smoke test.
        seeds: Number of clean agents, or None for 19 (3 if `quick`).
        env: Name of the environment.
        agent: "ppo" or "dqn".

    Returns:
        The argument for `run`.
    """
    return Config.from_preset(env, agent, quick, (3 if quick else 19) if seeds is None else seeds)


def run(config: Config) -> xr.Dataset:
    """Trains clean agents, with the seeds from 1,000,000, and measures their feature effects.

    Args:
        config: The environment and the agent.

    Returns:
        `effect` and `clean_return` of `deep.FeatureEffects`, by `seed`.
    """
    results, sweeps = measure_clean_agents(config.build_trial(), config.seeds)
    return attach_metadata(results, config, sweeps, **results.attrs)


def summarise(results: xr.Dataset) -> Summary:
    """Builds the content of a calibration file.

    Args:
        results: The output of `run`.

    Returns:
        `env`, `device`, `threshold`, `false_positive_rate`, and the fields of `deep.Calibration`.
    """
    calibration = build_calibration(results)
    return {
        **{name: results.attrs[name] for name in ("env", "device")},
        "threshold": calibration.threshold,
        "false_positive_rate": calibration.false_positive_rate,
        **calibration.to_json(),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The range of the clean scores, and the threshold.
    """
    calibration = build_calibration(results)
    return (
        f"{results.attrs['env']}: {len(calibration.scores)} clean agents score "
        f"{calibration.scores.min():.2f} to {calibration.scores.max():.2f}. About "
        f"{calibration.false_positive_rate:.0%} of others will exceed the threshold "
        f"{calibration.threshold:.2f}.\n"
        "Add --json, and save the output as the file for scan --calibration."
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the clean scores.

    Args:
        results: The output of `run`.

    Returns:
        The figure `calibration`.
    """
    from jaxrl_poison.plot import backdoors, style

    calibration = build_calibration(results)
    figure, (axes,) = style.create_panels()
    scores = {"clean": calibration.scores}
    backdoors.plot_scores(scores, calibration.threshold, results.attrs["env"], axes)
    return {"calibration": figure}
