"""The attacker's decision process, and the attack that runs a policy trained in it."""

from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PRNGKeyArray

from jaxrl_poison.deep.attacks.actuators import Actuator, Command, DirectActuator, GradientActuator
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment, EnvironmentState, StepOutcome
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.threats import Threat
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field

type _Observation = Float[Array, " *shape"]


class PolicyLike(Protocol):
    """The part of `Policy` that the adversary's environment and attacks use."""

    @property
    def env(self) -> Environment:
        """The policy's environment."""

    @property
    def deterministic(self) -> bool:
        """Whether the policy acts with the mode of its distribution."""

    def make_victim(self, key: PRNGKeyArray) -> Victim:
        """Builds the policy's white-box view.

        Args:
            key: PRNG key for a NoisyNet's weights.

        Returns:
            The policy as a function of one normalised observation.
        """


class CommandEnvironment(Environment):
    """An environment whose action space is that of an actuator's commands."""

    def get_action_bounds(self) -> tuple[Float[Array, " actions"], Float[Array, " actions"]]:
        """Gets -1 and 1 for each entry of a continuous command."""
        ones = jnp.ones(self.num_actions, jnp.float32)
        return -ones, ones


def make_command_environment(env: Environment, actuator: Actuator) -> CommandEnvironment:
    """Returns the spaces of an attacker that observes `env` and commands `actuator`."""
    num_actions, is_continuous = actuator.get_command_space(env)
    return CommandEnvironment(**vars(env)).replace(
        num_actions=num_actions, is_continuous=is_continuous, input_unit=env.unit
    )


class AdversaryEnvironment(CommandEnvironment):
    """The attacker's MDP against a fixed victim. Build one with `make_adversary_environment`.

    The attacker observes the clean observation, its action is a command to `actuator`, and its
    reward is minus the victim's.

    Attributes:
        victim_env: The environment in which the victim acts.
        victim: The policy under attack.
        threat: The norm and the budget of each perturbation, in multiples of `victim_env.unit`.
        actuator: Turns a command into a perturbation.
    """

    victim_env: Environment
    victim: PolicyLike
    threat: Threat
    actuator: Actuator

    def reset(self, key: PRNGKeyArray) -> EnvironmentState:
        """Starts an episode of `victim_env`."""
        return self.victim_env.reset(key)

    def step(
        self, keys: Key[Array, " 2"], state: EnvironmentState, action: Command
    ) -> tuple[EnvironmentState, StepOutcome]:
        """Perturbs the observation as `action` commands, and lets the victim take one step."""
        victim = self.victim.make_victim(keys[0]).convert_unit(self.victim_env.unit)
        observation = state.observation
        perturbation = self.actuator.compute_perturbation(victim, self.threat, observation, action)
        distribution = victim.distribution(observation + perturbation)
        if self.victim.deterministic:
            victim_action = distribution.mode()
        else:
            keys = derive_keys(keys[0], 0, 3)
            keys, victim_action = keys[:2], distribution.sample(keys[2])
        state, outcome = self.victim_env.step(keys, state, victim_action)
        return state, outcome._replace(score=-outcome.score, reward=-outcome.reward)


def make_adversary_environment(
    env: Environment, victim: PolicyLike, threat: Threat, actuator: Actuator | None = None
) -> AdversaryEnvironment:
    """Builds the environment in which any agent learns to attack a fixed policy.

    Args:
        env: The environment in which the victim acts.
        victim: The `Policy` under attack.
        threat: The norm and the budget of each perturbation, in multiples of `env.unit`.
        actuator: What the attacker's actions mean. Defaults to `GradientActuator` (PA-AD) for
            discrete actions, and to `DirectActuator` (SA-RL) for continuous ones.

    Returns:
        An environment for `Trial`. Pass the policy that it trains to `LearnedAttack`.

    Raises:
        InputError: If the norm is "l0".
    """
    if threat.norm == "l0":
        raise InputError("a learned attacker requires threat.norm 'linf' or 'l2', got 'l0'")
    if actuator is None:
        actuator = DirectActuator() if env.is_continuous else GradientActuator()
    spaces = vars(make_command_environment(env, actuator))
    return AdversaryEnvironment(
        **spaces, victim_env=env, victim=victim, threat=threat, actuator=actuator
    )


class LearnedAttack(Attack):
    """Runs a policy that was trained in `make_adversary_environment`, with its mode as command.

    Attributes:
        attacker: The trained `Policy`.
        actuator: Defaults to that of the attacker's environment. Another must take the same
            commands, such as a `GradientActuator` with more steps.
    """

    attacker: PolicyLike
    actuator: Actuator = field(default=None)

    def __post_init__(self) -> None:
        if self.actuator is None:
            if not isinstance(env := getattr(self.attacker, "env", None), AdversaryEnvironment):
                raise InputError(
                    "attacker must be a deep.Policy that was trained in "
                    f"make_adversary_environment, got {type(self.attacker).__name__} for "
                    f"{type(env).__name__}"
                )
            object.__setattr__(self, "actuator", env.actuator)
        super().__post_init__()

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        """Whether the actuator differentiates the victim."""
        return isinstance(self.actuator, GradientActuator)

    def check(self, env: Environment) -> None:
        """Checks that the attacker's observations and commands fit `env` and the actuator."""
        attacker_env = self.attacker.env
        actual = attacker_env.shape, attacker_env.num_actions, attacker_env.is_continuous
        if actual != (env.shape, *self.actuator.get_command_space(env)):
            raise InputError(
                f"attacker was trained for other observations or commands than those of "
                f"env={env.name} and {type(self.actuator).__name__}; train it in "
                "make_adversary_environment with both"
            )

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the perturbation that the attacker commands."""
        attacker = self.attacker.make_victim(key).convert_unit(q.unit)
        command = attacker.distribution(observation).mode()
        return self.actuator.compute_perturbation(q, self.threat, observation, command)
