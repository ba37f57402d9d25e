"""`Poisoner`: the hooks through which the training loop calls a backdoor."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.backdoors.base import Backdoor, PoisoningContext
from jaxrl_poison.deep.backdoors.enforcement.usage import BudgetUsage, count_steps
from jaxrl_poison.deep.backdoors.triggering import apply_trigger, compute_success_rate
from jaxrl_poison.deep.backdoors.triggers import NoTrigger
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.deep.validation import check_shape

type Mask = Bool[Array, " *steps"]
type Observations = Float[Array, " *dims"]
type Tick = Int[Array, ""]

_MAX_QUERY_COUNT = 128


class PoisonerState(NamedTuple):
    """The part of a training run's carry that belongs to its backdoor.

    Attributes:
        usage: The use of the budgets.
        is_paused: Whether the victim's latest success rate has reached `Backdoor.pause_at`.
        rule: The state that `TrajectoryBackdoor.init` defines.
        window: For an agent with a replay buffer, the true steps that await their edit.
    """

    usage: BudgetUsage
    is_paused: Bool[Array, ""]
    rule: PyTree = None
    window: Trajectory | None = None


class Poisoner:
    """The hooks, in the order in which the loop calls them. This class, for no backdoor, is inert.

    Each takes the state that `init` defines, which is a `PoisonerState` with a backdoor.
    """

    def init(self) -> PyTree:
        """Returns the state before the first tick."""
        return None

    def poison_observations(
        self, state: PyTree, tick: Tick, observations: Observations, is_valid: Mask
    ) -> tuple[PyTree, Observations, Mask]:
        """Returns the state, the observations `[envs, *shape]` to act on, and the poisoned mask."""
        return state, observations, jnp.zeros_like(is_valid)

    def override_actions(
        self, state: PyTree, tick: Tick, actions: Array, is_poisoned: Mask
    ) -> tuple[Array, Mask]:
        """Returns the actions `[envs]` to execute and to store, and the mask of changed ones."""
        return actions, jnp.zeros_like(is_poisoned)

    def poison_step(
        self, state: PyTree, step: Trajectory, is_poisoned: Mask, is_action_changed: Mask
    ) -> tuple[PyTree, Trajectory]:
        """Returns the state, and `step`, which has no time axis, with the rewards to store."""
        return state, step

    def poison_rollout(
        self, state: PyTree, first_tick: Tick, trajectory: Trajectory
    ) -> tuple[PyTree, Trajectory]:
        """Returns the state, and the trajectory that `Agent.update` receives."""
        return state, trajectory

    def finish_iteration(
        self, state: PyTree, tick: Tick, trajectory: Trajectory, agent_state: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Returns the state and the agent's, after `Agent.update` has used `trajectory`."""
        return state, agent_state


@dataclasses.dataclass(frozen=True, eq=False)
class BackdoorPoisoner[BackdoorT: Backdoor](Poisoner):
    """The enforcement that is common to both kinds of backdoor.

    Attributes:
        backdoor: The backdoor.
        agent: The victim's settings.
        setup: The constants of the run.
        key: A Philox key that no other component uses.
    """

    backdoor: BackdoorT
    agent: DQN | PPO
    setup: AgentSetup
    key: PRNGKeyArray

    def init(self) -> PoisonerState:
        """Returns the unused budgets."""
        return PoisonerState(BudgetUsage.init(), jnp.array(False))

    def finish_iteration(
        self, state: PoisonerState, tick: Tick, trajectory: Trajectory, agent_state: PyTree
    ) -> tuple[PoisonerState, PyTree]:
        """Queries the victim on some of the trajectory's observations, to decide on a pause."""
        if self.backdoor.pause_at is None:
            return state, agent_state
        env, weights = self.setup.env, self.agent.get_weights(agent_state)
        stride = math.ceil(trajectory.reward.size / _MAX_QUERY_COUNT)
        observations = jax.lax.collapse(trajectory.observation[::stride], 0, 2)
        policy_fn = functools.partial(
            self.agent.get_architecture(env).compute_distribution, env, weights
        )
        success_rate = compute_success_rate(self.backdoor, env, policy_fn, observations, True)
        return state._replace(is_paused=success_rate >= self.backdoor.pause_at), agent_state

    def _make_context(self, state: PoisonerState) -> PoisoningContext:
        return PoisoningContext(
            env=self.setup.env,
            num_envs=self.agent.num_envs,
            num_steps=self.setup.num_steps,
            discount=self.agent.discount,
            min_reward=state.usage.min_reward,
            max_reward=state.usage.max_reward,
            state=state.rule,
        )

    def _is_active(self, tick: Int[Array, " *ticks"]) -> Bool[Array, " *ticks"]:
        return tick * self.agent.num_envs >= self.backdoor.get_start(self.setup.num_steps)

    def _trigger_observations(
        self, usage: BudgetUsage, observations: Observations, is_poisoned: Mask
    ) -> tuple[BudgetUsage, Observations]:
        env = self.setup.env
        batch = observations.reshape(-1, *env.shape)
        triggered, sizes = apply_trigger(self.backdoor, env, batch)
        size = jnp.maximum(usage.trigger_size, jnp.where(is_poisoned.ravel(), sizes, 0).max())
        triggered = jnp.where(is_poisoned.reshape(-1, *[1] * len(env.shape)), triggered, batch)
        return usage._replace(trigger_size=size), triggered.reshape(observations.shape)

    def _limit_actions(self, actions: Array, proposed: Array, is_poisoned: Mask) -> Array:
        proposed = jnp.clip(jnp.int32(proposed), 0, self.setup.env.num_actions - 1)
        return jnp.where(is_poisoned, proposed, actions)

    def _record_steps(
        self, usage: BudgetUsage, is_poisoned: Mask, is_action_changed: Mask, is_edited: Mask
    ) -> BudgetUsage:
        """Counts the poisoned steps: without a trigger, only those that led to a change."""
        if isinstance(self.backdoor.trigger, NoTrigger):
            is_poisoned &= is_action_changed | is_edited
        return usage._replace(
            poisoned_count=usage.poisoned_count + count_steps(is_poisoned),
            changed_action_count=usage.changed_action_count + count_steps(is_action_changed),
        )

    def _check_result(self, method: str, array: Array, shape: tuple[int, ...]) -> Array:
        check_shape(f"{type(self.backdoor).__name__}.{method}", array, shape)
        return jnp.asarray(array)
