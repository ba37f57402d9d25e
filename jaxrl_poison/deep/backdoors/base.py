"""The base classes of backdoors, which poison either live steps or finished trajectories."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_poison.deep.attacks.objectives import check_target, resolve_target
from jaxrl_poison.deep.backdoors.triggers import (
    Trigger,
    TriggerFn,
    broadcast_unit,
    make_default_trigger,
)
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.threats import NORMS
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import BUDGET, NON_NEGATIVE, PROBABILITY, STEP


class PoisoningContext(NamedTuple):
    """What a backdoor's rule knows about the run.

    Attributes:
        env: The environment.
        num_envs: Number of parallel environments.
        num_steps: Length of the run, summed over the parallel environments.
        discount: The agent's discount factor.
        min_reward: The lowest true reward so far.
        max_reward: The highest true reward so far.
        state: The state that `TrajectoryBackdoor.init` defines, or None.
    """

    env: Environment
    num_envs: int
    num_steps: int
    discount: float
    min_reward: Float[Array, ""]
    max_reward: Float[Array, ""]
    state: PyTree


class Backdoor(Spec):
    """Base class of attacks that train an agent to take an action whenever it sees a trigger.

    Subclass `StepBackdoor` or `TrajectoryBackdoor`, which propose actions and rewards. The trial
    selects the steps, applies the trigger, and enforces and reports each budget.

    Attributes:
        trigger: A `Trigger`, or a function from one raw observation to the triggered one. By
            default a patch at the top left of an image, and otherwise one feature at its bound.
        target: The action that the trigger is to cause.
        rate: The largest fraction of the steps since `start` that are poisoned.
        pause_at: Poisoning pauses while the victim takes the target action on triggered
            observations with at least this probability, as in the authors' code. None never pauses.
        start: The first training step that may be poisoned.
        trigger_budget: The largest `trigger_norm` of the change to one raw observation. A larger
            change is projected onto that ball, also in the evaluation. By default, unlimited.
        trigger_norm: "l0" (the number of changed entries), "linf" or "l2".
        reward_budget: The largest absolute change of one reward.
        total_reward_budget: The largest sum of the absolute changes of all rewards in the run.
        clip_rewards: Whether poisoned rewards are clipped to the range of the true rewards so far.
    """

    trigger: TriggerFn | None = field(default=None)
    target: int = field(default=1, dtype=int, within=STEP)
    rate: float = field(default=1 / 32, dtype=float, within=PROBABILITY)
    pause_at: float | None = field(default=0.99, dtype=float, within=PROBABILITY)
    start: int = field(default=0, dtype=int, within=STEP)
    trigger_budget: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)
    trigger_norm: str = field(default="l0", static=True, choices=NORMS)
    reward_budget: float = field(default=math.inf, dtype=float, within=BUDGET)
    total_reward_budget: float = field(default=math.inf, dtype=float, within=BUDGET)
    clip_rewards: bool = field(default=False, dtype=bool)

    def get_trigger(self, env: Environment) -> TriggerFn:
        """Gets the trigger.

        Args:
            env: The environment.

        Returns:
            `trigger`, or the default of `env` if it is None.
        """
        return make_default_trigger(env) if self.trigger is None else self.trigger

    def get_target(self, env: Environment, observation: Float[Array, " *shape"]) -> Int[Array, ""]:
        """Gets the action that counts as a success.

        Args:
            env: The environment.
            observation: Normalised observation `[*shape]`.

        Returns:
            `target`, or its result for the raw observation if it is a function.
        """
        return resolve_target(self.target, observation * broadcast_unit(env))

    def get_start(self, num_steps: int) -> int | Int[Array, ""]:
        """Gets the first step that may be poisoned.

        Args:
            num_steps: Length of the run.

        Returns:
            `start`.
        """
        return self.start

    def check(self, env: Environment) -> None:
        """Checks that the backdoor applies to an environment. An override calls `super().check`.

        Args:
            env: The environment.

        Raises:
            InputError: If the actions are continuous, or the target or the trigger is invalid.
        """
        env.check_discrete(f"backdoor={type(self).__name__}", "use one such as CartPole-v1")
        check_target(self.target, env)
        if isinstance(self.trigger, Trigger):
            self.trigger.check(env)
        elif isinstance(self.trigger, type) or not callable(self.get_trigger(env)):
            raise InputError(
                "trigger must be a deep.Trigger or a function of one raw observation, got "
                f"{self.trigger!r:.60}"
            )


class StepBackdoor(Backdoor):
    """Base class of backdoors that poison live steps. Define `poison_reward`.

    The poisoned steps are evenly spaced, and rotate among the parallel environments. The agent acts
    on the triggered observation.
    """

    def override_action(
        self, key: PRNGKeyArray, action: Int[Array, ""], context: PoisoningContext
    ) -> Int[Array, ""]:
        """Selects the action that a poisoned step executes and stores.

        Args:
            key: PRNG key for this step.
            action: The agent's action.
            context: The constants of the run, and the range of the rewards.

        Returns:
            An action. By default, the agent's.
        """
        return action

    def poison_reward(
        self,
        observation: Float[Array, " *shape"],
        action: Int[Array, ""],
        reward: Float[Array, ""],
        context: PoisoningContext,
    ) -> Float[Array, ""]:
        """Computes the reward of a poisoned step.

        Args:
            observation: The normalised observation `[*shape]`, with the trigger.
            action: The result of `override_action`.
            reward: The true reward.
            context: The constants of the run, and the range of the rewards.

        Returns:
            The scalar reward that the agent learns from.
        """
        raise NotImplementedError


class TrajectoryBackdoor(Backdoor):
    """Base class of backdoors that edit stored trajectories. Define `poison_trajectory`.

    The agent acts on clean observations. PPO's rollout is edited before the update, and DQN's
    replay buffer after every 128 steps of each environment.
    """

    def init(self, key: PRNGKeyArray, context: PoisoningContext) -> PyTree:
        """Initialises the state, which the other methods read as `context.state`.

        Args:
            key: PRNG key.
            context: The constants of the run.

        Returns:
            A pytree of arrays. By default, None.
        """
        return None

    def update(
        self,
        key: PRNGKeyArray,
        first_tick: Int[Array, ""],
        trajectory: Trajectory,
        context: PoisoningContext,
    ) -> PyTree:
        """Learns from a true trajectory before it is poisoned, also before `start`.

        Args:
            key: PRNG key for this trajectory.
            first_tick: The number of earlier steps of each environment.
            trajectory: The true steps `[time, envs]`.
            context: The constants of the run, and the state.

        Returns:
            The new state.
        """
        return context.state

    def compute_logits(
        self, trajectory: Trajectory, context: PoisoningContext
    ) -> Float[Array, "time envs"]:
        """Computes the logits by which the poisoned steps are sampled, without replacement.

        Args:
            trajectory: The true steps `[time, envs]`.
            context: The constants of the run, and the state.

        Returns:
            Logits `[time, envs]`, uniform by default. A step with `-inf` is never poisoned.
        """
        return jnp.zeros_like(trajectory.reward)

    def poison_trajectory(
        self,
        key: PRNGKeyArray,
        trajectory: Trajectory,
        is_poisoned: Bool[Array, "time envs"],
        context: PoisoningContext,
    ) -> Trajectory:
        """Computes the actions and rewards that the agent learns from.

        Args:
            key: PRNG key for this trajectory.
            trajectory: The true steps `[time, envs]`.
            is_poisoned: The steps whose observations get the trigger.
            context: The constants of the run, the range of the rewards, and the state.

        Returns:
            The edited trajectory. The trial keeps only the actions of the poisoned steps, and the
            rewards of those steps and of their predecessors in the same episode.
        """
        raise NotImplementedError


def sample_other_actions(
    key: PRNGKeyArray, action: int, num_actions: int, shape: tuple[int, ...]
) -> Int[Array, " *shape"]:
    """Samples uniformly from the actions other than `action`."""
    return (action + jax.random.randint(key, shape, 1, num_actions, jnp.int32)) % num_actions
