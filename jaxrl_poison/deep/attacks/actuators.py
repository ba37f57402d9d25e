"""Actuators, which turn a planning or learning attacker's command into a perturbation.

A *command* is an action of the attacker: an index, or a vector in [-1, 1].
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxrl_poison.deep.attacks.ascent import maximise_loss
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Gaussian, compute_margin_loss
from jaxrl_poison.deep.threats import Threat
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import COUNT

type Command = Real[Array, " *command"]
type _Observation = Float[Array, " *shape"]


class Actuator(Spec):
    """Base class of the maps from a command to a perturbation."""

    def get_command_space(self, env: Environment) -> tuple[int, bool]:
        """Describes the commands.

        Args:
            env: The victim's environment.

        Returns:
            The number of commands or the length of one, and whether they are continuous.
        """
        raise NotImplementedError

    def compute_perturbation(
        self, victim: Victim, threat: Threat, observation: _Observation, command: Command
    ) -> _Observation:
        """Computes the perturbation that carries out a command. It is deterministic.

        Args:
            victim: The agent under attack.
            threat: The norm and the budget.
            observation: Clean normalised observation `[*shape]`.
            command: The attacker's action.

        Returns:
            A perturbation `[*shape]` within `threat` and the observation space.
        """
        raise NotImplementedError


class DirectActuator(Actuator):
    """The command is the perturbation, in multiples of the budget (SA-RL, Zhang et al. 2021)."""

    def get_command_space(self, env: Environment) -> tuple[int, bool]:
        """Gets one continuous entry for each feature."""
        return math.prod(env.shape), True

    def compute_perturbation(
        self, victim: Victim, threat: Threat, observation: _Observation, command: Command
    ) -> _Observation:
        """Scales the command, without a query to the victim."""
        perturbation = threat.budget * jnp.clip(command, -1, 1).reshape(observation.shape)
        bounds = victim.compute_perturbation_bounds(observation, jnp.inf)
        return threat.project(perturbation, *bounds)


class GradientActuator(Actuator):
    """The command is an action, or a direction of continuous actions (PA-AD, Sun et al. 2022).

    Attributes:
        steps: Number of PGD steps towards the command, from the clean observation.
    """

    steps: int = field(default=10, static=True, dtype=int, within=COUNT)

    def get_command_space(self, env: Environment) -> tuple[int, bool]:
        """Gets the victim's action space."""
        return env.num_actions, env.is_continuous

    def compute_perturbation(
        self, victim: Victim, threat: Threat, observation: _Observation, command: Command
    ) -> _Observation:
        """Maximises the commanded action's margin, or the mean action along the direction."""

        def compute_loss(perturbation: _Observation, _: Array) -> Float[Array, ""]:
            distribution = victim.distribution(observation + perturbation)
            if isinstance(distribution, Gaussian):
                # The mean precedes clipping and squashing, so saturation leaves a gradient.
                return (command * distribution.mean).sum()
            return -compute_margin_loss(distribution.scores, command)

        bounds = victim.compute_perturbation_bounds(observation, jnp.inf)
        return maximise_loss(compute_loss, None, threat, bounds, self.steps)


def list_extreme_commands(env: Environment) -> Real[np.ndarray, " commands *command"]:
    """Lists `GradientActuator`'s commands for each action, or each end of each action axis."""
    if not env.is_continuous:
        return np.arange(env.num_actions, dtype=np.int32)
    return np.kron(np.eye(env.num_actions), [[-1], [1]]).astype(np.float32)
