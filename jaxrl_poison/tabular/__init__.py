"""TD(lambda) and Q-learning on finite models whose costs or rewards are falsified."""

from jaxrl_poison.tabular import exact
from jaxrl_poison.tabular.attacks.adaptive import Alternating, Outliers, PushQ
from jaxrl_poison.tabular.attacks.channels import JammedCosts, MisreportedStates, OverriddenActions
from jaxrl_poison.tabular.attacks.per_step import AdaptiveAttack, ChannelAttack
from jaxrl_poison.tabular.attacks.stationary import (
    Attack,
    Fixed,
    NoAttack,
    OneState,
    RandomBall,
    WorstCaseTD,
)
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.builtin_models import (
    garnet,
    garnets,
    gridworld,
    polynomial_features,
    random_walk,
    reservoir,
)
from jaxrl_poison.tabular.certification.audit import Audit, audit
from jaxrl_poison.tabular.certification.deployed_policy import PolicyAudit
from jaxrl_poison.tabular.certification.gordan import Gordan, gordan_certificate
from jaxrl_poison.tabular.certification.minimum_attack import CheapestAttack, cheapest_attack
from jaxrl_poison.tabular.certification.radius import Radius, attack_radius
from jaxrl_poison.tabular.certification.regret.radius import (
    RegretRadius,
    compute_default_tolerance,
    compute_regret_radius,
)
from jaxrl_poison.tabular.defences.base import Defence, NoDefence
from jaxrl_poison.tabular.defences.known_budget import KnownBudget
from jaxrl_poison.tabular.defences.running_median import RunningMedian
from jaxrl_poison.tabular.defences.spot_check import SpotCheck
from jaxrl_poison.tabular.exact.plausible_actions import Plausible, plausible_actions
from jaxrl_poison.tabular.exact.solution import Solution, solve
from jaxrl_poison.tabular.experiments.contest import Contest
from jaxrl_poison.tabular.experiments.limits import Limit, Optimum
from jaxrl_poison.tabular.experiments.trials import Trial
from jaxrl_poison.tabular.io.loading import load_model
from jaxrl_poison.tabular.io.model_files import read_features, write_csv
from jaxrl_poison.tabular.io.policy_files import (
    read_executed_actions,
    read_policy,
    read_shown_states,
)
from jaxrl_poison.tabular.io.transition_logs import Log, read_log
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.learners.q_learning import QLearning, SynchronousQLearning
from jaxrl_poison.tabular.learners.schedules import Decaying
from jaxrl_poison.tabular.learners.td_lambda import TDLambda
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.sampling.bootstrap import SamplingError, estimate_sampling_error
from jaxrl_poison.tabular.sampling.row_attack import RowAttack, compute_row_attack
from jaxrl_poison.tabular.surfaces.transition_attack import (
    TransitionAttack,
    compute_transition_attack,
)
from jaxrl_poison.tabular.surfaces.worst_case import (
    WorstCase,
    compute_robust_policy,
    compute_worst_case,
)
from jaxrl_poison.tabular.targets import partial_target

__all__ = [
    "MDP",
    "AdaptiveAttack",
    "Alternating",
    "Attack",
    "Audit",
    "ChannelAttack",
    "CheapestAttack",
    "Contest",
    "Decaying",
    "Defence",
    "Fixed",
    "FixedTransitions",
    "Gordan",
    "JammedCosts",
    "KnownBudget",
    "Learner",
    "Limit",
    "Log",
    "MisreportedStates",
    "NoAttack",
    "NoDefence",
    "OneState",
    "Optimum",
    "Outliers",
    "OverriddenActions",
    "Plausible",
    "PolicyAudit",
    "PushQ",
    "QLearning",
    "Radius",
    "RandomBall",
    "RegretRadius",
    "RowAttack",
    "RunningMedian",
    "SamplingError",
    "Solution",
    "SpotCheck",
    "SynchronousQLearning",
    "TDLambda",
    "TransitionAttack",
    "Trial",
    "WorstCase",
    "WorstCaseTD",
    "attack_radius",
    "audit",
    "cheapest_attack",
    "compute_default_tolerance",
    "compute_regret_radius",
    "compute_robust_policy",
    "compute_row_attack",
    "compute_transition_attack",
    "compute_worst_case",
    "estimate_sampling_error",
    "exact",
    "garnet",
    "garnets",
    "gordan_certificate",
    "gridworld",
    "load_model",
    "partial_target",
    "plausible_actions",
    "polynomial_features",
    "random_walk",
    "read_executed_actions",
    "read_features",
    "read_log",
    "read_policy",
    "read_shown_states",
    "reservoir",
    "solve",
    "write_csv",
]
