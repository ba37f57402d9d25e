"""A uniform replay buffer with n-step returns.

The buffer is a ring with one row for each environment and tick. A transition's successor is the
same environment's row of the next tick, so each observation is stored once.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped, UInt32

from jaxrl_poison.deep.buffers.codecs import BinaryCodec, Column, ObservationCodec, ObservationPair
from jaxrl_poison.deep.rng import materialise

type BufferState = dict[str, Shaped[Array, "rows width"]]
"""The arrays of a buffer, by column name."""


class Transition(NamedTuple):
    """One step of every environment.

    Attributes:
        observations: The observations that the agent acted on.
        action: The chosen action.
        reward: The reward, after any perturbation.
        continues: False after a termination.
        is_valid: False for the padding step that follows a truncation.
    """

    observations: ObservationPair
    action: Int[Array, " envs"]
    reward: Float[Array, " envs"]
    continues: Bool[Array, " envs"]
    is_valid: Bool[Array, " envs"]


class Batch(NamedTuple):
    """A minibatch of n-step transitions.

    Attributes:
        observation: `[batch, *shape]` normalised observations.
        action: `[batch]` actions taken.
        reward: `[batch]` discounted sum of the rewards up to `successor`.
        discount: `[batch]` factor of the successor's value; 0 after a termination.
        weight: `[batch]` weights of the losses. They sum to 1, and are 0 for padding steps.
        successor: `[batch, *shape]` normalised observations to bootstrap from.
    """

    observation: Float[Array, " batch *shape"]
    action: Int[Array, " batch"]
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    weight: Float[Array, " batch"]
    successor: Float[Array, " batch *shape"]


class ReplayBuffer:
    """The static layout of a replay buffer. The caller carries its `BufferState`.

    Args:
        codec: Storage format of the observations.
        capacity: Number of transitions to sample from; rounded up to whole ticks.
        num_envs: Number of transitions in each tick.
        return_steps: Number of rewards that are summed before bootstrapping.
        replay_keeps: Which of a transition's observations are sampled as perturbed: "both", "state"
            for the first only, or "none".
    """

    def __init__(
        self,
        codec: ObservationCodec,
        capacity: int,
        num_envs: int,
        return_steps: int,
        replay_keeps: str,
    ) -> None:
        self._codec, self._num_envs, self._return_steps = codec, num_envs, return_steps
        self._is_observation_perturbed = replay_keeps != "none"
        self._is_successor_perturbed = replay_keeps == "both"
        self._capacity = math.ceil(capacity / num_envs) * num_envs
        self._row_count = self._capacity + (return_steps + codec.history_length) * num_envs
        self._columns = codec.get_columns(
            clean=not self._is_successor_perturbed, perturbed=self._is_observation_perturbed
        )
        # Action, reward, continues and is_valid share a row, so that one gather reads them all.
        self._columns["scalars"] = Column(4, jnp.float32)

    def init(self) -> BufferState:
        """Returns an empty buffer."""
        return {
            name: jnp.zeros((self._row_count, width), dtype)
            for name, (width, dtype) in self._columns.items()
        }

    def convert(self, state: BufferState) -> BufferState:
        """Returns in this buffer's format a state that is in it already, or in `BinaryCodec`'s."""
        if state.keys() == self._columns.keys():
            return state
        decode = functools.partial(
            BinaryCodec(self._codec.shape).decode, lambda name, _: state[name]
        )
        observations = ObservationPair(decode(perturbed=False), decode(perturbed=True))
        rows = state | self._codec.encode(observations)
        return {name: rows[name].reshape(self._row_count, -1) for name in self._columns}

    def add(self, state: BufferState, tick: Int[Array, ""], transition: Transition) -> BufferState:
        """Returns the buffer with `transition` stored in the rows of `tick`."""
        observations, *scalars = transition
        if not self._is_observation_perturbed:
            observations = observations._replace(perturbed=observations.clean)
        rows = self._codec.encode(observations)
        rows["scalars"] = jnp.stack(scalars, -1, dtype=jnp.float32)
        first_row = jnp.uint32(tick * self._num_envs % self._row_count)
        return {
            name: jax.lax.dynamic_update_slice_in_dim(
                column, rows[name].reshape(self._num_envs, -1), first_row, 0
            )
            for name, column in state.items()
        }

    def sample(
        self,
        state: BufferState,
        tick: Int[Array, ""],
        key: PRNGKeyArray,
        batch_size: int,
        discount: float,
    ) -> Batch:
        """Samples uniformly from the transitions whose successors are stored.

        Args:
            state: The buffer.
            tick: The last tick that was added. It must be at least `return_steps`.
            key: PRNG key for the row indices.
            batch_size: Number of transitions.
            discount: Discount factor of one step.

        Returns:
            The transitions, with n-step returns.
        """
        complete_count = jnp.uint32((tick + 1 - self._return_steps) * self._num_envs)
        bits = materialise(lambda key: jax.random.bits(key, (batch_size,), jnp.uint32), key)
        # The modulo bias is at most capacity / 2**32.
        ages = bits % jnp.minimum(complete_count, self._capacity)
        rows = successor_rows = (complete_count - 1 - ages) % self._row_count
        action, _, _, is_valid = _gather_rows(state["scalars"], rows).T

        n_step_return = jnp.zeros(batch_size, jnp.float32)
        n_step_discount = jnp.ones(batch_size, jnp.float32)
        for _ in range(self._return_steps):
            # A padding row holds the final observation of a truncated episode: the sum stops there.
            _, reward, continues, advances = _gather_rows(state["scalars"], successor_rows).T
            n_step_return += n_step_discount * advances * reward
            n_step_discount *= jnp.where(advances, discount * continues, 1)
            successor_rows += jnp.uint32(advances) * self._num_envs
            successor_rows %= self._row_count
        return Batch(
            observation=self.read_observations(state, rows, self._is_observation_perturbed),
            action=jnp.int32(action),
            reward=n_step_return,
            discount=n_step_discount,
            weight=is_valid / jnp.maximum(is_valid.sum(), 1),
            successor=self.read_observations(state, successor_rows, self._is_successor_perturbed),
        )

    def read_observations(
        self, state: BufferState, rows: UInt32[Array, " batch"], perturbed: bool
    ) -> Float[Array, " batch *shape"]:
        """Returns the clean or the perturbed observations of `rows`."""

        def read_column(name: str, age: int) -> Shaped[Array, "batch width"]:
            offset = self._row_count - age * self._num_envs
            return _gather_rows(state[name], (rows + offset) % self._row_count if age else rows)

        return self._codec.decode(read_column, perturbed=perturbed)


def _gather_rows(
    column: Shaped[Array, "rows width"], rows: UInt32[Array, " batch"]
) -> Shaped[Array, "batch width"]:
    return column.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
