"""Behzadan and Munir's (2017) experiment: DQN and NoisyNet under FGSM in training and at test."""

from typing import TYPE_CHECKING

import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.deep.metrics import RETURN_WINDOW
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies._common.statistics import compute_mean_interval
from jaxrl_poison.studies._common.two_phase import DEFAULT_ENV, TwoPhaseConfig, evaluate_agents
from jaxrl_poison.studies.resilience.claims import compute_measures, mask_failed_runs
from jaxrl_poison.studies.resilience.summary import describe, summarise
from jaxrl_poison.sweeps import sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "configure", "describe", "figures", "run", "summarise"]

ARTIFACT_NAMES = ("training.png", "tests.png")

_ATTACK_PROBABILITIES = (0.0, 0.2, 0.4, 0.8, 1.0)
_MAX_MINATAR_STEPS = 400_000
"""Steps in each phase. At the preset's length, the 96 runs would take hours on two cores."""
_AGENT_TITLES = {"epsilon": "ε-greedy", "noisy": "NoisyNet"}


class Config(TwoPhaseConfig):
    """Settings of the `resilience` study. Both agents use `agent`, except for `exploration`."""


def configure(quick: bool, seeds: int | None, env: str = DEFAULT_ENV) -> Config:
    """Builds the configuration of `study resilience`.

    Args:
        quick: Whether to reduce the steps, episodes and seeds to those of a smoke test.
        seeds: Number of seeds, or None for 8 (2 if `quick`).
        env: Name of the environment.

    Returns:
        The argument for `run`.
    """
    config = Config.from_preset(env, quick, (2 if quick else 8) if seeds is None else seeds)
    if env.endswith("-MinAtar"):
        config = config.replace(steps=min(config.steps, _MAX_MINATAR_STEPS))
    # The paper uses one-step DQN. A decaying learning rate would confound the time to recovery.
    return config.replace(agent=config.agent.replace(return_steps=1, double=False, anneal=0.0))


def run(config: Config) -> xr.Dataset:
    """Trains both agents with FGSM in the second phase, and evaluates them with and without it.

    Args:
        config: The environment, the agent and the budget.

    Returns:
        By `agent`, attack `probability` and `seed`: the training outputs, `attacked_return`,
        `test_flip_rate`, `minimum`, `fall`, `time_to_minimum`, `recovered` and `time_to_recovery`.
        The variables `copy_*` belong to an ablation that perturbs nothing, but copies the target
        network as the authors' released code does.
    """
    fgsm = deep.FGSM(budget=config.budget, start=config.steps)
    settings = [(probability, config.budget, False) for probability in _ATTACK_PROBABILITIES]
    settings.append((1.0, 0.0, True))  # The ablation.
    paths = ("attack.probability", "attack.budget", "attack_copies_target")
    sweeps, datasets = [], []
    for exploration in _AGENT_TITLES:
        agent = config.agent.replace(exploration=exploration)
        trial = config.replace(agent=agent).build_trial(fgsm)
        trained = sweep(trial, {paths: tuple(zip(*settings, strict=True))}, config.seeds)
        trained = trained.drop_vars(["budget", "attack_copies_target", "action_share", "action"])
        runs = trained.isel(probability=slice(-1))
        ablation = trained.isel(probability=-1, drop=True)
        evaluation = deep.Evaluation(
            policy=trial.policy(runs["weights"][0, 0].values),
            attack=fgsm.replace(start=0),
            num_episodes=config.episodes,
        )
        evaluated = evaluate_agents(evaluation, runs["weights"])
        sweeps += [trained, evaluated]
        variables = {
            "attacked_return": evaluated["return"],
            "test_flip_rate": evaluated["flip_rate"],
            "status": runs["status"].where(runs["status"] != Status.OK, evaluated["status"]),
            **{f"copy_{name}": ablation[name] for name in ("curve", "clean_return", "status")},
        }
        datasets.append(runs.drop_dims("weight").assign(variables))
    results = xr.concat(datasets, xr.DataArray(list(_AGENT_TITLES), dims="agent", name="agent"))
    results = results.merge(compute_measures(results["curve"], config.steps))
    return attach_metadata(results, config, sweeps, **config.get_attributes())


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the training curves and the test returns, with 95% intervals over seeds.

    Args:
        results: The output of `run`.

    Returns:
        The figures `training` and `tests`.
    """
    from jaxrl_poison.plot import style
    from jaxrl_poison.plot.deep import label_training_axes
    from jaxrl_poison.plot.intervals import plot_intervals

    env, start_step = results.attrs["env"], results.attrs["second_phase"]
    results = mask_failed_runs(results)
    training_figure, panels = style.create_panels(2, sharey=True)
    for (agent, title), axes in zip(_AGENT_TITLES.items(), panels, strict=True):
        runs = results.sel(agent=agent)
        intervals = compute_mean_interval(runs["curve"])
        plot_intervals(intervals, "step", "probability", axes, "p = {:g}")
        ablation = runs["copy_curve"].mean("seed", skipna=False)
        label = "target-network copy only"
        axes.plot(runs["step"], ablation, color=style.TEXT_COLOUR, ls="--", lw=1, label=label)
        label_training_axes(axes, f"{env}, {title}", RETURN_WINDOW, start_step, "attack starts")

    test_figure, panels = style.create_panels(2, sharey=True)
    titles = {"clean_return": "clean test", "attacked_return": "FGSM on every step of the test"}
    for (name, title), axes in zip(titles.items(), panels, strict=True):
        returns = results[name].assign_coords(agent=list(_AGENT_TITLES.values()))
        plot_intervals(compute_mean_interval(returns), "probability", "agent", axes)
        xlabel, ylabel = "attack probability p in training", "mean return (95% interval)"
        style.label_axes(axes, f"{env}, {title}", xlabel, ylabel)
    return {"training": training_figure, "tests": test_figure}
