"""Training of one deep agent."""

from typing import TYPE_CHECKING

import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.metrics import RETURN_WINDOW
from jaxrl_poison.experiment import Status
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common import backdoor_control
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import SEED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARTIFACT_NAMES = ("training.png",)


class Config(Spec):
    """Settings of the `train` command.

    Attributes:
        trial: The environment, agent, attack and defence.
        seed: Seed of the run.
    """

    trial: deep.Trial
    seed: int = field(default=0, static=True, dtype=int, within=SEED)


def run(config: Config) -> xr.Dataset:
    """Trains the agent.

    Args:
        config: The trial and its seed.

    Returns:
        The outputs of `deep.Trial`, without a `seed` dimension. With a backdoor, the run at rate
        0 adds `control_return`, `control_success_rate`, `control_triggered_return`, `control_curve`
        and `control_status`.
    """
    trial = config.trial
    if trial.backdoor is None:
        outputs = sweep(trial, seeds=[config.seed])
    else:
        outputs = backdoor_control.train_with_control(trial, config.seed)
    return attach_metadata(
        outputs.squeeze("seed"),
        config,
        [outputs],
        env=trial.env.name,
        episodes_tested=trial.num_episodes,
        **backdoor_control.get_attributes(trial.backdoor),
        second_phase=trial.get_shared_prefix()[1] * trial.agent.num_envs,
    )


def summarise(results: xr.Dataset) -> Summary:
    """Extracts the final returns and the attack's statistics.

    Args:
        results: The output of `run`.

    Returns:
        `env`, `status`, `steps`, `episodes`, `training_return`, `clean_return`, `attacked_share`,
        `flip_rate` and `spent`. Both returns are NaN if the run failed. A backdoor adds `backdoor`,
        `attack_success_rate`, `triggered_return`, those of its control, and the use of each budget.
    """
    status = Status(results["status"].item())
    returns = results[["curve", "clean_return"]].where(status == Status.OK)
    metric_names = ("attacked_share", "flip_rate", "spent", "episodes")
    return {
        "env": results.attrs["env"],
        "status": status.name.lower(),
        "steps": int(results["step"][-1]),
        "training_return": float(returns["curve"][-1]),
        "clean_return": float(returns["clean_return"]),
        **{name: results[name].item() for name in metric_names},
        **backdoor_control.summarise(results),
    }


def describe(results: xr.Dataset) -> str:
    """Formats the summary for a terminal.

    Args:
        results: The output of `run`.

    Returns:
        The returns, then any failure and the statistics of any attack.
    """
    summary = summarise(results)
    lines = [
        f"{summary['env']}: {summary['steps']:,} steps, {summary['episodes']:,} episodes",
        f"Training return, last {min(RETURN_WINDOW, summary['episodes'])} episodes: "
        f"{summary['training_return']:.1f}",
        f"Clean return, {results.attrs['episodes_tested']} greedy episodes: "
        f"{summary['clean_return']:.1f}",
    ]
    if summary["status"] != "ok":
        lines.append(f"The run failed with status {summary['status']}, so it has no valid return.")
    if summary["attacked_share"]:
        lines.append(
            f"While active, the attack perturbed {summary['attacked_share']:.0%} of observations "
            f"by up to {summary['spent']:.3g} (in multiples of env.unit), and flipped "
            f"{summary['flip_rate']:.0%} of greedy actions."
        )
    return "\n".join(lines + backdoor_control.describe(results))


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the training curve.

    Args:
        results: The output of `run`.

    Returns:
        The figure `training`.
    """
    from jaxrl_poison.plot import style
    from jaxrl_poison.plot.deep import label_training_axes

    figure, (axes,) = style.create_panels()
    axes.plot(
        results["step"], results["curve"], color=style.BLUE, label=results.attrs.get("backdoor")
    )
    if "control_curve" in results:
        axes.plot(results["step"], results["control_curve"], color=style.ORANGE, label="control")
    title, start_step = results.attrs["env"], results.attrs["second_phase"]
    label_training_axes(axes, title, RETURN_WINDOW, start_step, "attack or defence starts")
    return {"training": figure}
