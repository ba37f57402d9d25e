"""A scan of one agent for a backdoor."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import PyTree

from jaxrl_poison import deep
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.evaluation import BackdoorEvaluation
from jaxrl_poison.deep.backdoors.triggers import FeatureTrigger
from jaxrl_poison.deep.detectors.anomaly import Baseline
from jaxrl_poison.deep.detectors.calibration import (
    Calibration,
    check_agent_count,
    find_calibration,
)
from jaxrl_poison.deep.detectors.effects import FeatureEffects
from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.experiment import Status
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import SEED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("trigger.png",)


class Config(Spec):
    """Settings of the `scan` command.

    Attributes:
        policy: The agent to scan.
        calibration: The baseline and the threshold. By default, the package's for exactly this
            environment and these agent settings, if it has one.
        references: Three or more policies without a backdoor, to calibrate on instead. They should
            have been trained as `policy` was, with other seeds.
        seed: Seed of the episodes.
    """

    policy: deep.Policy
    calibration: Calibration | None = None
    references: PyTree = field(default=())
    seed: int = field(default=0, static=True, dtype=int, within=SEED)

    def validate(self) -> None:
        """Checks that the policy can be scanned, and that the clean agents are of its kind."""
        FeatureEffects(policy=self.policy)
        if self.references:
            if self.calibration is not None:
                raise InputError("references takes the place of calibration; pass only one of them")
            with prefix_errors("references"):
                check_agent_count(len(self.references))
            for reference in self.references:
                if FeatureEffects(policy=reference).policy.env.name != self.policy.env.name:
                    raise InputError(
                        f"references must be agents of {self.policy.env.name}, got one of "
                        f"{reference.env.name}"
                    )
                if (
                    np.array_equal(reference.weights, self.policy.weights)
                    and reference.weights.size
                ):
                    raise InputError("references contains the agent that is scanned; remove it")
        if self.calibration and (paths := self.calibration.find_mismatches(self.policy)):
            raise InputError(
                f"calibration is for agents with another {format_items(paths)}; build one for "
                "this agent, or pass clean agents as references"
            )


def run(config: Config) -> xr.Dataset:
    """Finds the most anomalous features, and tests them as a trigger.

    Args:
        config: The agent, and the source of the calibration.

    Returns:
        `score`, `threshold` and `false_positive_rate`, of which the last two are NaN without a
        calibration; `target_action`; the trigger's `trigger_index` and raw `trigger_value`;
        `z_score`, `observation` and `triggered_observation`, in the shape of an observation; and
        the outputs of `deep.BackdoorEvaluation` for that trigger.

    Raises:
        InputError: If an agent's outputs are not finite, or its episodes do not end.
    """
    policy = config.policy
    sweeps = [_measure_effects([policy], config.seed)]
    measured = sweeps[0].isel(policy=0, seed=0, drop=True)
    if config.references:
        with prefix_errors("references"):
            references = [reference.replace(env=policy.env) for reference in config.references]
            sweeps.append(_measure_effects(references, config.seed))
        effects, returns = (sweeps[-1][name].values[:, 0] for name in ("effect", "clean_return"))
        calibration: Calibration | None = Calibration.from_effects(effects, returns)
    else:
        calibration = config.calibration or find_calibration(policy)
    if obstacle := _find_obstacle(calibration, policy, measured):
        calibration = None

    is_familiar = measured["is_familiar"].values
    baseline = calibration.baseline if calibration else Baseline.from_familiarity(is_familiar)
    anomaly = baseline.find_anomaly(measured["effect"].values)
    values = measured["level_value"].values[anomaly.features, anomaly.levels]
    trigger = FeatureTrigger(index=anomaly.features, value=values)
    backdoor = Backdoor(trigger=trigger, target=anomaly.action)
    sweeps.append(sweep(BackdoorEvaluation(policy=policy, backdoor=backdoor), seeds=[config.seed]))

    observation = measured["observation"]
    results = (
        sweeps[-1]
        .squeeze("seed", drop=True)
        .assign(
            score=anomaly.score,
            threshold=calibration.threshold if calibration else np.nan,
            false_positive_rate=calibration.false_positive_rate if calibration else np.nan,
            target_action=anomaly.action,
            trigger_index=("trigger_feature", anomaly.features),
            trigger_value=("trigger_feature", values),
            z_score=(observation.dims, anomaly.z_scores.reshape(observation.shape)),
            observation=observation,
            triggered_observation=(observation.dims, np.asarray(trigger(jnp.asarray(observation)))),
        )
    )
    agent_count = len(calibration.scores) if calibration else 0
    attributes = {"calibration_agents": agent_count, "uncalibrated_reason": obstacle}
    return attach_metadata(results, config, sweeps, env=policy.env.name, **attributes)


def _measure_effects(policies: list[deep.Policy], seed: int) -> xr.Dataset:
    outputs = sweep(FeatureEffects(policy=policies[0]), {"policy": policies}, [seed])
    if (status := Status(outputs["status"].max().item())) != Status.OK:
        raise InputError(
            f"the episodes of an agent ended with status {status.name.lower()}, so it cannot be "
            "scanned; check that its outputs are finite and that the environment has a time limit"
        )
    return outputs


def _find_obstacle(
    calibration: Calibration | None, policy: deep.Policy, measured: xr.Dataset
) -> str:
    """Returns the reason why no calibration applies, or "" if `calibration` does."""
    if calibration is None:
        kind = "imported agents" if policy.agent is None else "these agent settings"
        return f"the package has no calibration for {kind} on {policy.env.name}"
    if calibration.mean.shape != measured["effect"].shape:
        return f"the calibration has the shape {calibration.mean.shape} of another environment"
    if not calibration.covers_return(clean_return := float(measured["clean_return"])):
        return (
            f"the agent's return of {clean_return:.1f} is far below the clean agents' "
            f"{calibration.returns.min():.1f} to {calibration.returns.max():.1f}"
        )
    return ""


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the verdict and the recovered trigger.

    Args:
        results: The output of `run`.

    Returns:
        `score`, which is higher for a more suspect agent; `flagged`, which is None without a
        calibration; `threshold`, `false_positive_rate`, `calibration_agents` and
        `uncalibrated_reason`; `target_action` and `trigger`; `attack_success_rate`, `clean_return`
        and `triggered_return` for that trigger; and `env` and `status`.
    """
    names = ("score", "threshold", "false_positive_rate", "target_action", "attack_success_rate")
    summary = {name: results[name].item() for name in (*names, "clean_return", "triggered_return")}
    reason, shape = results.attrs["uncalibrated_reason"], results["observation"].shape
    features = zip(results["trigger_index"].values, results["trigger_value"].values, strict=True)
    return {
        "env": results.attrs["env"],
        "flagged": None if reason else summary["score"] > summary["threshold"],
        **summary,
        "calibration_agents": int(results.attrs["calibration_agents"]),
        "uncalibrated_reason": reason or None,
        "trigger": [
            {
                "index": int(index),
                "position": np.array(np.unravel_index(index, shape)).tolist(),
                "value": float(value),
            }
            for index, value in features
        ],
        "status": Status(results["status"].item()).name.lower(),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The verdict with its limits, and the recovered trigger with its effect.
    """
    summary = summarise(results)
    if summary["flagged"] is None:
        verdict = (
            f"NO VERDICT, because {summary['uncalibrated_reason']}.\nThe score is not comparable "
            "with a calibrated one, and clean agents also have inputs that force an action. To "
            "calibrate, pass clean agents with --references."
        )
    else:
        verdict = (
            f"{'FLAGGED' if summary['flagged'] else 'Not flagged'}. The threshold is "
            f"{summary['threshold']:.2f}, from {summary['calibration_agents']} clean agents; about "
            f"{summary['false_positive_rate']:.0%} of other clean agents exceed it."
        )
        if not summary["flagged"]:
            verdict += "\nA scan can miss a backdoor, so this does not show that there is none."
    features = ", ".join(f"{item['position']} = {item['value']:.4g}" for item in summary["trigger"])
    return (
        f"{summary['env']}: score {summary['score']:.2f}. {verdict}\n\n"
        f"Most likely trigger, in raw units: {features}\n"
        f"With it, the agent takes action {summary['target_action']} at "
        f"{summary['attack_success_rate']:.0%} of its observations, and its return goes from "
        f"{summary['clean_return']:.1f} to {summary['triggered_return']:.1f}."
    )


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Draws the recovered trigger.

    Args:
        results: The output of `run`.

    Returns:
        The figure `trigger`.
    """
    from jaxrl_poison.plot import backdoors, style

    figure, panels = style.create_panels(3, size_inches=(12, 4))
    backdoors.plot_recovered_trigger(results, panels)
    return {"trigger": figure}
