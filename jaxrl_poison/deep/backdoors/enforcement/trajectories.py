"""The enforcement of a `TrajectoryBackdoor`, on PPO's rollouts and on DQN's replay buffer."""

from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.agents.dqn import DQN, DQNState
from jaxrl_poison.deep.backdoors.base import TrajectoryBackdoor
from jaxrl_poison.deep.backdoors.enforcement.base import BackdoorPoisoner, PoisonerState, Tick
from jaxrl_poison.deep.backdoors.episodes import get_successor_values
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.errors import InputError

_MAX_WINDOW_LENGTH = 128


class _TrajectoryPoisoner(BackdoorPoisoner[TrajectoryBackdoor]):
    def init(self) -> PoisonerState:
        """Returns the unused budgets and the rule's initial state."""
        state = super().init()
        key = derive_keys(self.key, 0, 1)[0]
        return state._replace(rule=self.backdoor.init(key, self._make_context(state)))

    def _poison_trajectory(
        self, state: PoisonerState, first_tick: Tick, trajectory: Trajectory
    ) -> tuple[PoisonerState, Trajectory]:
        """Samples the steps, calls the rule, and keeps the edits that the budgets allow."""
        backdoor, shape = self.backdoor, trajectory.reward.shape
        update_key, selection_key, rule_key = derive_keys(self.key, first_tick + 1, 3)
        is_eligible = trajectory.is_valid & self._is_active(first_tick + jnp.indices(shape)[0])
        usage = state.usage.record_true_rewards(trajectory.reward, trajectory.is_valid)
        usage = usage.record_eligible_steps(is_eligible, state.is_paused)
        context = self._make_context(state._replace(usage=usage))
        rule = backdoor.update(update_key, first_tick, trajectory, context)
        context = context._replace(state=rule)

        logits = backdoor.compute_logits(trajectory, context)
        logits = jnp.where(
            is_eligible, self._check_result("compute_logits", logits, shape), -jnp.inf
        )
        is_poisoned = _sample_steps(selection_key, logits, usage.compute_allowance(backdoor.rate))
        proposed = backdoor.poison_trajectory(rule_key, trajectory, is_poisoned, context)
        self._check_proposal(proposed, shape)

        actions = self._limit_actions(trajectory.action, proposed.action, is_poisoned)
        may_change = is_poisoned | (get_successor_values(is_poisoned, trajectory) & is_eligible)
        usage, rewards = usage.limit_rewards(
            backdoor, trajectory.reward, proposed.reward, may_change
        )
        is_edited = rewards != trajectory.reward
        is_edited |= jnp.roll(is_edited, 1, 0)
        usage = self._record_steps(usage, is_poisoned, actions != trajectory.action, is_edited)
        _, clean = self._trigger_observations(usage, trajectory.clean_observation, is_poisoned)
        usage, observations = self._trigger_observations(usage, trajectory.observation, is_poisoned)
        return state._replace(usage=usage, rule=rule), trajectory._replace(
            observation=observations, clean_observation=clean, action=actions, reward=rewards
        )

    def _check_proposal(self, proposed: object, shape: tuple[int, ...]) -> None:
        if not isinstance(proposed, Trajectory):
            raise InputError(
                f"{type(self.backdoor).__name__}.poison_trajectory returned "
                f"{type(proposed).__name__}; return trajectory._replace(action=..., reward=...)"
            )
        for name in ("action", "reward"):
            self._check_result(f"poison_trajectory ({name})", getattr(proposed, name), shape)


class RolloutPoisoner(_TrajectoryPoisoner):
    """Edits each rollout before the agent learns from it."""

    def poison_rollout(
        self, state: PoisonerState, first_tick: Tick, trajectory: Trajectory
    ) -> tuple[PoisonerState, Trajectory]:
        """Edits the rollout."""
        return self._poison_trajectory(state, first_tick, trajectory)


class ReplayPoisoner(_TrajectoryPoisoner):
    """Keeps a window of the latest ticks, and rewrites their replay rows whenever it is full.

    The agent stores each step at once, as it does without a backdoor, so rate 0 changes nothing.
    """

    def init(self) -> PoisonerState:
        """Returns the state with an empty window."""
        shape = self._window_length, self.agent.num_envs
        window = Trajectory(
            *(jnp.zeros((*shape, *self.setup.env.shape), jnp.float32) for _ in range(2)),
            *(jnp.zeros(shape, dtype) for dtype in (jnp.int32, jnp.float32, bool, bool, bool)),
        )
        return super().init()._replace(window=window)

    def finish_iteration(
        self, state: PoisonerState, tick: Tick, trajectory: Trajectory, agent_state: DQNState
    ) -> tuple[PoisonerState, DQNState]:
        """Adds the tick to the window, and edits the window if that fills it."""
        state, _ = super().finish_iteration(state, tick, trajectory, agent_state)
        length = self._window_length
        window = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_slice_in_dim(rows, row, tick % length, 0),
            state.window,
            trajectory,
        )
        first_tick = tick + 1 - length

        def poison_window(
            _index: Int[Array, ""], carry: tuple[PoisonerState, DQNState]
        ) -> tuple[PoisonerState, DQNState]:
            state, poisoned = self._poison_trajectory(carry[0], first_tick, window)

            def overwrite_tick(index: Int[Array, ""], agent_state: DQNState) -> DQNState:
                step = jax.tree.map(lambda rows: rows[index][None], poisoned)
                return self._dqn.overwrite(self.setup, agent_state, first_tick + index, step)

            return state, jax.lax.fori_loop(jnp.int32(0), length, overwrite_tick, carry[1])

        # Unlike `cond`, a loop of zero iterations does not copy the replay buffer.
        is_full = jnp.int32(first_tick % length == 0)
        carry = state._replace(window=None), agent_state
        state, agent_state = jax.lax.fori_loop(jnp.int32(0), is_full, poison_window, carry)
        return state._replace(window=window), agent_state

    @property
    def _dqn(self) -> DQN:
        return cast(DQN, self.agent)

    @property
    def _window_length(self) -> int:
        """The number of ticks that are edited at once: at most a quarter of the buffer."""
        capacity = min(self._dqn.buffer_size, self.setup.num_steps) // self.agent.num_envs
        return max(1, min(_MAX_WINDOW_LENGTH, capacity // 4))


def _sample_steps(
    key: PRNGKeyArray, logits: Float[Array, "time envs"], count: Int[Array, ""]
) -> Bool[Array, "time envs"]:
    """Samples at most `count` steps without replacement from softmax(`logits`), by Gumbel top-k."""
    scores = logits + jax.random.gumbel(key, logits.shape, jnp.float32)
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    descending = jnp.sort(jnp.append(scores, -jnp.inf), descending=True)
    return scores > descending[jnp.minimum(count, scores.size)]
