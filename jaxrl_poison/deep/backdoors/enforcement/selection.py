"""Checks that a backdoor fits a run, and selects its enforcement."""

from jaxtyping import PRNGKeyArray

from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.backdoors.base import Backdoor, StepBackdoor, TrajectoryBackdoor
from jaxrl_poison.deep.backdoors.enforcement.base import Poisoner
from jaxrl_poison.deep.backdoors.enforcement.steps import StepPoisoner
from jaxrl_poison.deep.backdoors.enforcement.trajectories import ReplayPoisoner, RolloutPoisoner
from jaxrl_poison.deep.backdoors.triggers import NoTrigger
from jaxrl_poison.deep.rng import make_philox_key
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Stream


def check_backdoor(backdoor: Backdoor, setup: AgentSetup) -> None:
    """Raises InputError unless `backdoor` has a rule, fits the environment, and starts in time."""
    if not isinstance(backdoor, StepBackdoor | TrajectoryBackdoor):
        raise InputError(
            "backdoor must be a deep.StepBackdoor or a deep.TrajectoryBackdoor, such as "
            f"deep.SleeperNets(), got {backdoor!r:.60}"
        )
    backdoor.check(setup.env)
    if setup.env.properties.has_frame_stack and not isinstance(backdoor.trigger, NoTrigger):
        raise InputError(
            f"backdoor={type(backdoor).__name__} cannot store a trigger for env={setup.env.name}, "
            "whose replay buffer shares each frame between steps; use Breakout-MinAtar"
        )
    if backdoor.start >= setup.num_steps:
        raise InputError(
            f"backdoor.start={backdoor.start} is too late for the run's {setup.num_steps:,} steps; "
            "reduce it"
        )


def make_poisoner(
    backdoor: Backdoor | None, agent: DQN | PPO, setup: AgentSetup, key: PRNGKeyArray
) -> Poisoner:
    """Builds the hooks of the training loop, for the run with the PRNG key `key`."""
    if backdoor is None:
        return Poisoner()
    key = make_philox_key(Stream.ATTACK.derive_key(key))
    if isinstance(backdoor, TrajectoryBackdoor):
        poisoner_type = ReplayPoisoner if isinstance(agent, DQN) else RolloutPoisoner
        return poisoner_type(backdoor, agent, setup, key)
    assert isinstance(backdoor, StepBackdoor)
    return StepPoisoner(backdoor, agent, setup, key)
