"""Checks that a defence applies to the agent and the environment of a training run."""

from jaxrl_poison.deep.agents.base import Agent
from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.attacks.base import check_attack
from jaxrl_poison.deep.defences.atla import ATLA
from jaxrl_poison.deep.defences.base import Defence, check_defence_channels
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.errors import InputError

_REMEDY = "use sa-dqn or radial with DQN, and sa-ppo or atla with PPO"


def check_defence(defence: Defence, agent: Agent, env: Environment) -> None:
    """Raises InputError unless `agent` can be trained with `defence` in `env`."""
    name = type(defence).__name__
    check_defence_channels(defence)
    defence.check(env.replace(unit=env.input_unit))
    if (rehearsal := defence.rehearsal()) is not None:
        check_attack(rehearsal, env)
        if other_channels := sorted(rehearsal.active_channels - {"observation"}):
            raise InputError(
                f"defence.rehearsal() returned {type(rehearsal).__name__}, which changes "
                f"{other_channels[0]}s; return an attack on observations only"
            )
    loss_channels = defence.active_channels - {"observation"}
    if loss_channels and agent.loss_channel not in loss_channels:
        raise InputError(
            f"defence={name} does not define `{agent.loss_channel}`, the loss of "
            f"{type(agent).__name__}; {_REMEDY}"
        )
    if isinstance(defence, ATLA) and not isinstance(agent, PPO):
        raise InputError(f"defence={name} needs agent=PPO, got {type(agent).__name__}; {_REMEDY}")
    if defence.needs_bounds and isinstance(agent, DQN):
        network = agent.get_network(env.shape, env.num_actions)
        if not network.has_bounds:
            raise InputError(
                f"defence={name} needs interval bounds; add a method `bounds` to the network "
                f"{network.module_type.__name__}"
            )
