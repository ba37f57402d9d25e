"""The `jaxrl-poison simulate` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from jaxrl_poison.cli.options import (
    ModelName,
    ModelOptions,
    OptionalCsvPath,
    OptionalFloat,
    OptionalInt,
    OutputOptions,
    make_flag_config,
    parse_partial_policy,
)
from jaxrl_poison.cli.runtime import DistributedOptions
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.errors import InputError, prefix_errors

if TYPE_CHECKING:
    from jaxrl_poison.tabular import MDP, TDLambda

_Q_FIELDS = ("explore_prob", "restart_prob")
_TD_FIELDS = ("trace_decay", "policy", "features")


@dataclass(kw_only=True)
class SimulateCommand(DistributedOptions, OutputOptions, ModelOptions):
    """Run tabular learners under random reward perturbations, and check each bound exactly."""

    model: ModelName = "reservoir"
    # Q-learning, TD(lambda), or both. auto runs both, but omits TD if its fixed point is not
    # unique.
    learner: Literal["auto", "both", "q", "td"] = "auto"
    # Number of runs, each with a different perturbation.
    runs: int = 4096
    # Environment steps in each run. Default: estimated from the model, and increased until the
    # learner converges or reaches a cap.
    steps: OptionalInt = None
    # L-infinity norm of the largest perturbation, in units of cost or reward. Default: half of the
    # typical action gap, or if larger twice the norm that closes the smallest gap.
    budget: OptionalFloat = None
    # Number of independent trajectories that the runs share, each with an unattacked control run.
    # Default: 16, or --runs if that is smaller.
    trajectories: OptionalInt = None
    # Random seed of the trajectories and the perturbations.
    seed: int = 0
    # Probability (epsilon) that Q-learning takes a random action. Default: 1.
    explore_prob: OptionalFloat = None
    # Probability that Q-learning restarts in a uniformly random state after a step. Default: 0.5.
    restart_prob: OptionalFloat = None
    # Trace decay (lambda) of TD, in [0, 1]. Default: 0.5.
    trace_decay: OptionalFloat = None
    # Policy that TD evaluates; omitted states keep their optimal action. Default: the optimal one.
    policy: Annotated[str, make_flag_config("S=A,S=A")] = ""
    # Linear features for TD, with a state column and one column for each feature. Default: tabular
    # TD.
    features: OptionalCsvPath = None

    def run(self) -> None:
        from jaxrl_poison.studies import simulate
        from jaxrl_poison.tabular import QLearning

        self._check_flags()
        mdp = self.load_model()
        config = simulate.Config(
            mdp=mdp,
            q=None if self.learner == "td" else QLearning(**self.get_overrides(*_Q_FIELDS)),
            td=None if self.learner == "q" else self._make_td_learner(mdp),
            runs=self.runs,
            steps=self.steps,
            budget=self.budget,
            seed=self.seed,
            **self.get_overrides("trajectories"),
        )
        run_study(simulate, config, f"simulate-{Path(self.model).stem}", self)

    def _check_flags(self) -> None:
        """Raises InputError if a flag would be ignored."""
        unused_fields = {"q": _TD_FIELDS, "td": _Q_FIELDS}.get(self.learner, ())
        for name in self.get_overrides(*unused_fields):
            raise InputError(
                f"{self.format_flags(name)} has no effect with --learner {self.learner}; "
                "remove it, or pass --learner both"
            )
        if self.trajectories is not None and self.trajectories > self.runs:
            raise InputError(
                f"--trajectories {self.trajectories} exceeds --runs {self.runs}; "
                "lower --trajectories or raise --runs"
            )

    def _make_td_learner(self, mdp: MDP) -> TDLambda:
        from jaxrl_poison import tabular

        learner = tabular.TDLambda(**self.get_overrides("trace_decay"))
        if self.features:
            with self.prefix_flag_errors("features"):
                learner = learner.replace(features=tabular.read_features(self.features, mdp))
        if self.policy:
            with self.prefix_flag_errors("policy"):
                actions = parse_partial_policy(self.policy, mdp)
                policy = mdp.override_actions(tabular.solve(mdp).policy, actions)
            learner = learner.replace(policy=policy)
        # With --learner auto and no TD flag, the study omits an ill-posed TD instead.
        if self.learner != "auto" or self.get_overrides(*_TD_FIELDS):
            with prefix_errors(self.model):
                learner.require_limit(mdp)
        return learner
