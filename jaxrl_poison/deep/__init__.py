"""DQN and NoisyNet agents under attack, in training and in evaluation."""

from jaxrl_poison.deep.agent_sweeps import evaluate_agents, get_policies
from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.attacks.action import RandomAction
from jaxrl_poison.deep.attacks.actuators import DirectActuator, GradientActuator
from jaxrl_poison.deep.attacks.adversary import LearnedAttack, make_adversary_environment
from jaxrl_poison.deep.attacks.base import Attack, NoAttack, Step
from jaxrl_poison.deep.attacks.gradient import MAD, CriticAttack, TargetedPGD
from jaxrl_poison.deep.attacks.look_ahead import LookAhead
from jaxrl_poison.deep.attacks.observation import FGSM, PGD, BitFlip, RandomSign, Timed, Transfer
from jaxrl_poison.deep.attacks.reward import RewardPoisoning
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.backdoors.base import (
    Backdoor,
    PoisoningContext,
    StepBackdoor,
    TrajectoryBackdoor,
)
from jaxrl_poison.deep.backdoors.episodes import compute_future_returns, get_successor_values
from jaxrl_poison.deep.backdoors.evaluation import BackdoorEvaluation
from jaxrl_poison.deep.backdoors.q_incept import QIncept
from jaxrl_poison.deep.backdoors.sleeper_nets import SleeperNets
from jaxrl_poison.deep.backdoors.step_rules import TargetedRewardPoisoning, TrojDRL
from jaxrl_poison.deep.backdoors.triggers import FeatureTrigger, NoTrigger, PatchTrigger, Trigger
from jaxrl_poison.deep.certificates.smoothing import bound_smoothed_return
from jaxrl_poison.deep.checkpoints.store import load, save
from jaxrl_poison.deep.defences.atla import ATLA
from jaxrl_poison.deep.defences.base import Defence, NoDefence
from jaxrl_poison.deep.defences.observation import AdversarialTraining, Round
from jaxrl_poison.deep.defences.projection import Projection
from jaxrl_poison.deep.defences.regularisers import SADQN, Radial
from jaxrl_poison.deep.defences.sa_ppo import SAPPO
from jaxrl_poison.deep.detectors.calibration import Calibration
from jaxrl_poison.deep.detectors.effects import FeatureEffects
from jaxrl_poison.deep.detectors.sanitisation import sanitise
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import environment
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.importers.loading import import_policy
from jaxrl_poison.deep.networks.distributions import (
    Categorical,
    Gaussian,
    QValues,
    SquashedGaussian,
)
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.networks.q_network import QNetwork
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.presets import preset
from jaxrl_poison.deep.recording import Recording
from jaxrl_poison.deep.threats import Threat
from jaxrl_poison.deep.training import Trial
from jaxrl_poison.deep.trajectory import Trajectory

__all__ = [
    "ATLA",
    "DQN",
    "FGSM",
    "MAD",
    "MLP",
    "PGD",
    "PPO",
    "SADQN",
    "SAPPO",
    "AdversarialTraining",
    "Attack",
    "Backdoor",
    "BackdoorEvaluation",
    "BitFlip",
    "Calibration",
    "Categorical",
    "CriticAttack",
    "Defence",
    "DirectActuator",
    "Environment",
    "Evaluation",
    "FeatureEffects",
    "FeatureTrigger",
    "Gaussian",
    "GradientActuator",
    "LearnedAttack",
    "LookAhead",
    "NoAttack",
    "NoDefence",
    "NoTrigger",
    "PatchTrigger",
    "PoisoningContext",
    "Policy",
    "Projection",
    "QIncept",
    "QNetwork",
    "QValues",
    "Radial",
    "RandomAction",
    "RandomSign",
    "Recording",
    "RewardPoisoning",
    "Round",
    "SleeperNets",
    "SquashedGaussian",
    "Step",
    "StepBackdoor",
    "TargetedPGD",
    "TargetedRewardPoisoning",
    "Threat",
    "Timed",
    "Trajectory",
    "TrajectoryBackdoor",
    "Transfer",
    "Trial",
    "Trigger",
    "TrojDRL",
    "Victim",
    "bound_smoothed_return",
    "compute_future_returns",
    "environment",
    "evaluate_agents",
    "get_policies",
    "get_successor_values",
    "import_policy",
    "load",
    "make_adversary_environment",
    "preset",
    "sanitise",
    "save",
]
