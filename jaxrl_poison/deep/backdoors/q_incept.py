"""Q-Incept (Rathbun et al. 2025)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.agents.dqn import DQN, DQNState
from jaxrl_poison.deep.backdoors.base import (
    PoisoningContext,
    TrajectoryBackdoor,
    sample_other_actions,
)
from jaxrl_poison.deep.backdoors.episodes import get_successor_values
from jaxrl_poison.deep.defences.base import NoDefence
from jaxrl_poison.deep.defences.regularisation import make_regularisers
from jaxrl_poison.deep.ops import select_action_values
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.spec import field
from jaxrl_poison.validation import PROBABILITY

_SIDE_AGENT = DQN(
    hidden=(64,),
    double=False,
    steps_per_update=64,
    buffer_size=16_384,
    step_size=1e-3,
    anneal=0.0,
    huber_limit=10.0,
    target_period=50,
)


class QIncept(TrajectoryBackdoor):
    """Q-Incept (Rathbun et al. 2025): stores the target in place of actions that turned out well.

    A side DQN learns from the true steps, which are then sampled by the softmax of their absolute
    advantage. A step with a positive advantage is stored with the target action, and any other
    without it. The executed action is unchanged. The reward becomes the highest true reward so far
    for the target, and otherwise the lowest. The previous step's reward compensates within that
    range, so no reward is out of the ordinary.

    Attributes:
        side_agent: The attacker's DQN. It takes `num_envs` and `discount` from the victim.
        warmup: The fraction of the run in which the side DQN learns and nothing is poisoned.
        baseline: What the advantage subtracts from Q(s, a). "state" is the mean of Q(s, .) under
            its softmax. "trajectory" averages that over the environment's steps, as the authors'
            code does.
    """

    side_agent: DQN = _SIDE_AGENT
    warmup: float = field(default=1 / 15, dtype=float, within=PROBABILITY)
    baseline: str = field(default="trajectory", static=True, choices=("trajectory", "state"))

    def validate(self) -> None:
        """Checks the type of `side_agent`."""
        check_field_types(self, side_agent=DQN)

    def get_start(self, num_steps: int) -> Int[Array, ""]:
        """Gets the later of `start` and the end of the warm-up."""
        return jnp.maximum(self.start, jnp.int32(self.warmup * num_steps))

    def init(self, key: PRNGKeyArray, context: PoisoningContext) -> DQNState:
        """Initialises the side DQN."""
        agent, setup = self._get_learner(context)
        return agent.init(setup, key)

    def update(
        self,
        key: PRNGKeyArray,
        first_tick: Int[Array, ""],
        trajectory: Trajectory,
        context: PoisoningContext,
    ) -> DQNState:
        """Trains the side DQN on the true steps, tick by tick."""
        (agent, setup), length = self._get_learner(context), len(trajectory.reward)
        regularisers = make_regularisers(NoDefence(), setup, setup.env.unit, 0, first_tick)

        def learn_tick(
            state: DQNState, inputs: tuple[PRNGKeyArray, Int[Array, ""], Trajectory]
        ) -> tuple[DQNState, None]:
            key, tick, step = inputs
            steps = jax.tree.map(lambda array: array[None], step)
            # DQN takes a step's successor from the next tick, and ignores `final_observations`.
            return agent.update(
                setup, state, key, tick, steps, step.observation, regularisers
            ), None

        ticks = first_tick + jnp.arange(length, dtype=jnp.int32)
        inputs = derive_keys(key, 0, length), ticks, trajectory
        return jax.lax.scan(learn_tick, context.state, inputs)[0]

    def compute_logits(
        self, trajectory: Trajectory, context: PoisoningContext
    ) -> Float[Array, "time envs"]:
        """Computes the absolute advantages, clipped so that both signs have the same range."""
        advantages = self._compute_advantages(trajectory, context)
        limits = jnp.minimum(advantages.max(0, keepdims=True), -advantages.min(0, keepdims=True))
        return jnp.minimum(jnp.abs(advantages), jnp.maximum(limits, 0))

    def poison_trajectory(
        self,
        key: PRNGKeyArray,
        trajectory: Trajectory,
        is_poisoned: Bool[Array, "time envs"],
        context: PoisoningContext,
    ) -> Trajectory:
        """Replaces the poisoned actions and rewards, and compensates in the previous rewards."""
        action, true_reward = trajectory.action, trajectory.reward
        is_good = self._compute_advantages(trajectory, context) > 0
        other_action = sample_other_actions(key, self.target, context.env.num_actions, action.shape)
        action = jnp.where(action == self.target, other_action, action)
        action = jnp.where(is_poisoned, jnp.where(is_good, self.target, action), trajectory.action)

        extreme_reward = jnp.where(is_good, context.max_reward, context.min_reward)
        change = jnp.where(is_poisoned, extreme_reward - true_reward, 0)
        change = jnp.clip(change, -self.reward_budget, self.reward_budget)
        reward = true_reward + change - context.discount * get_successor_values(change, trajectory)
        return trajectory._replace(
            action=action, reward=jnp.clip(reward, context.min_reward, context.max_reward)
        )

    def _get_learner(self, context: PoisoningContext) -> tuple[DQN, AgentSetup]:
        agent = self.side_agent.replace(num_envs=context.num_envs, discount=context.discount)
        return agent, AgentSetup(context.env, context.num_steps, "none")

    def _compute_advantages(
        self, trajectory: Trajectory, context: PoisoningContext
    ) -> Float[Array, "time envs"]:
        agent, env = self.side_agent, context.env
        observations = jax.lax.collapse(trajectory.clean_observation, 0, 2)
        weights = agent.get_weights(context.state)
        q = agent.get_architecture(env).compute_distribution(env, weights, observations).scores
        q = q.reshape(*trajectory.action.shape, -1)
        baseline = (jax.nn.softmax(q) * q).sum(-1)
        if self.baseline == "trajectory":
            baseline = baseline.mean(0, keepdims=True)
        return select_action_values(q, trajectory.action) - baseline
