"""Learning under many random falsifications of one model, checked against exact limits."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies.simulate.convergence import (
    MAX_ERROR,
    compute_median_error,
    count_learner_failures,
    list_unmet_conditions,
    select_advice,
)
from jaxrl_poison.studies.simulate.reference import Reference
from jaxrl_poison.studies.simulate.step_estimates import compute_max_steps
from jaxrl_poison.studies.simulate.summary import describe, summarise
from jaxrl_poison.studies.simulate.true_model import analyse_true_model
from jaxrl_poison.sweeps import hosts, sweep
from jaxrl_poison.tabular.exact.precision import check_dense_size
from jaxrl_poison.validation import COUNT, NON_NEGATIVE, SEED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["ARTIFACT_NAMES", "Config", "describe", "figures", "run", "summarise"]

ARTIFACT_NAMES = ("bounds.png", "curves.png")

_MAX_RUNS = 10**7
_CHECK_OUTPUTS = ["measured", "bound", "holds", "assumptions_hold"]


class Config(Spec):
    """Settings of the `simulate` command.

    The max norms of the falsifications are evenly spaced from zero to `budget`. Runs are assigned
    to trajectories round-robin.

    Attributes:
        mdp: The true model.
        q: A learner with a Q table, or None.
        td: A TD learner, or None. If it has no unique limit, and neither `policy` nor `features`,
            only `q` runs, and the attribute `td_skipped` gives the reason.
        runs: Number of falsifications.
        steps: Steps in each run. By default they are estimated from the model for each learner,
            and increased until it converges or reaches a cap.
        budget: Largest max norm ε of a falsification; by default half of the typical action gap, or
            if larger twice the norm that closes the smallest gap.
        trajectories: Number of independent trajectories, each with an unattacked control.
        seed: Seed of the trajectories and the falsifications.
    """

    mdp: tabular.MDP
    q: tabular.Learner | None = tabular.QLearning()
    td: tabular.TDLambda | None = tabular.TDLambda()
    runs: int = field(default=4096, static=True, dtype=int, within=COUNT)
    steps: int | None = field(default=None, static=True, dtype=int, within=COUNT)
    budget: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)
    trajectories: int = field(default=16, static=True, dtype=int, within=COUNT)
    seed: int = field(default=0, static=True, dtype=int, within=SEED)

    def validate(self) -> None:
        """Checks the size of the model, the learners and the number of runs."""
        check_dense_size(self.mdp.num_states)
        if self.q is None and self.td is None:
            raise InputError("q and td are both None; pass at least one learner")
        if self.runs > _MAX_RUNS:
            raise InputError(
                f"runs must be at most {_MAX_RUNS:,}, got {self.runs:,}; split them over several "
                "values of seed"
            )


def _select_learners(config: Config) -> tuple[dict[str, tabular.Learner], dict[str, object]]:
    """Returns the learners to run by name, and the attribute that explains a skipped one."""
    candidates = {"q": config.q, "td": config.td}
    learners = {name: learner for name, learner in candidates.items() if learner is not None}
    if config.td is not None:
        config.td.check(config.mdp)
        try:
            config.td.require_limit(config.mdp)
        except InputError as error:
            if config.q is None or config.td.policy is not None or config.td.features is not None:
                raise
            return {"q": config.q}, {"td_skipped": str(error)}
    return learners, {}


def _list_outputs(experiment: tabular.Trial | tabular.Limit) -> list[str]:
    """Returns the outputs of a learner or its limit that `Reference` reads."""
    is_limit, learner = isinstance(experiment, tabular.Limit), experiment.learner
    names = ["score", *_CHECK_OUTPUTS] if is_limit else ["curve", "unvisited"]
    if not isinstance(learner, tabular.TDLambda):
        return [*names, "q", "policy", *(["policy_changed", "regret"] if is_limit else [])]
    names += [] if learner.features is None else ["weights"]
    return [*names, "value", *(["learned", "distribution", "gain"] if is_limit else [])]


def run(config: Config) -> xr.Dataset:
    """Runs each learner under every falsification, and checks the bounds on its exact limits.

    Args:
        config: The model, the learners and the falsifications.

    Returns:
        Each learner's tables, limits and controls by `run` and `trajectory`, and the bounds by
        `check`. If the learners take different numbers of steps, TD's curves are by `td_step`.

    Raises:
        InputError: If the values overflow, or a required TD learner has no unique limit.
    """
    mdp, model = config.mdp, analyse_true_model(config.mdp)
    learners, attributes = _select_learners(config)
    budget = model.select_default_budget() if config.budget is None else config.budget
    control_count = min(config.trajectories, config.runs)
    seeds = np.random.SeedSequence(config.seed).generate_state(control_count)
    # The first draws are the controls, one on each trajectory.
    budgets = np.append(np.zeros(control_count), np.linspace(budget, 0, config.runs)[::-1])
    draws = np.arange(len(budgets))
    run_seeds = seeds[draws % control_count]
    grid = {("attack.draw", "attack.budget", "seed"): (draws, budgets, run_seeds)}
    sweeps: list[xr.Dataset] = []

    def run_sweep(experiment: tabular.Trial | tabular.Limit) -> xr.Dataset:
        # Every sweep has the same `change`, which takes as much memory as the Q tables.
        outputs = _list_outputs(experiment) + ([] if sweeps else ["change", "spent"])
        dataset = sweep(experiment, grid, outputs=outputs)
        sweeps.append(xr.Dataset(attrs=dataset.attrs))
        return dataset.drop_vars(["draw", "budget", "seed"])

    datasets: list[xr.Dataset] = []
    checks = []
    for name, learner in learners.items():
        attack = tabular.RandomBall(budget=budget, surface=True)
        trial = tabular.Trial(mdp=mdp, learner=learner, attack=attack)
        reference = Reference(name, model, run_sweep(trial.limit()), control_count)
        dataset, advice = _run_until_converged(trial, reference, config.steps, run_sweep)
        attributes[f"{name}_advice"] = advice
        if datasets and not datasets[0]["step"].equals(dataset["step"]):
            dataset = dataset.rename(step="td_step")
        datasets.append(dataset)
        limits = reference.select_runs(reference.limit)
        checks.append(limits[_CHECK_OUTPUTS])
        if "change" in limits:
            perturbations = limits[["change", "spent"]].rename(spent="size")
    results = xr.merge(
        [*datasets, xr.concat(checks, "check"), perturbations], compat="no_conflicts", join="exact"
    )
    results = results.assign_coords(
        run=np.arange(config.runs),
        trajectory=np.arange(control_count),
        trajectory_of=("run", np.arange(config.runs) % control_count),
        trajectory_seed=("trajectory", seeds),
    )
    attributes |= {"sense": mdp.sense, "discount": float(mdp.discount), "budget": float(budget)}
    attributes |= {"payoff_scale": model.payoff_scale, "horizon": model.sparse.horizon}
    attributes["local_runs"] = int(hosts.get_local_run_mask(run_seeds)[control_count:].sum())
    # A learning sweep comes first, since its backend is the one to record.
    return attach_metadata(results, config, [*sweeps[1:], sweeps[0]], **attributes)


def _run_until_converged(
    trial: tabular.Trial,
    reference: Reference,
    requested_steps: int | None,
    run_sweep: Callable[[tabular.Trial], xr.Dataset],
) -> tuple[xr.Dataset, str]:
    """Runs one learner, with increasing numbers of steps unless `requested_steps` is set.

    Returns:
        The learner's variables, and the remedy if it has not converged, or else "".
    """
    name, run_count = reference.learner_name, reference.limit.sizes["draw"]
    max_steps = requested_steps or compute_max_steps(trial, run_count, reference.control_count)
    steps = requested_steps or min(reference.estimate_steps(trial.learner), max_steps)
    dtype = reference.select_dtype()
    while True:
        trial = trial.replace(num_steps=steps, dtype=dtype)
        dataset = reference.compare_runs(run_sweep(trial))
        if not list_unmet_conditions(dataset, name):
            return dataset, ""
        advice = select_advice(trial, count_learner_failures(dataset, name) > 0, reference.horizon)
        if steps == max_steps or not advice.more_steps_help:
            return dataset, advice.text
        # Sampling error halves when the steps are multiplied by 4.
        factor = 16 if compute_median_error(dataset, name) > 2 * MAX_ERROR else 4
        steps = min(factor * steps, max_steps)
        del dataset  # Frees the tables of this attempt before the next.


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """Plots the shifts of the exact limits against their bounds, and the learning curves.

    Args:
        results: The output of `run`.

    Returns:
        The figures `bounds` and `curves`, each with one panel for each learner.
    """
    from jaxrl_poison.plot import simulate, style

    learner_names = [name for name in ("q", "td") if f"{name}_curve" in results]
    plots = {"bounds": simulate.plot_limit_shifts, "curves": simulate.plot_learning_curves}
    figures_by_name = {}
    for figure_name, plot in plots.items():
        figures_by_name[figure_name], panels = style.create_panels(len(learner_names))
        for learner_name, axes in zip(learner_names, panels, strict=True):
            plot(results, learner_name, axes)
    return figures_by_name
