"""The eligibility trace of a value table as a list of recent states.

A step then takes the same time for any number of states. The entries that it omits sum to less than
the rounding error of the current state's entry.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from jaxrl_poison.tabular.indexing import read, write

_MIN_STATES_PER_ENTRY = 4
"""With fewer states for each entry of the list, a dense trace is faster."""


class SparseTrace(NamedTuple):
    """The last states of the current episode.

    Attributes:
        states: A circular buffer `[length]` of state indices.
        newest: The index in `states` of the last state.
        valid_count: The number of valid entries.
    """

    states: UInt32[jax.Array, " length"]
    newest: UInt32[jax.Array, ""]
    valid_count: UInt32[jax.Array, ""]


def select_trace_length(decay: float, dtype: str, state_count: int) -> int | None:
    """Computes how many recent states a trace needs.

    Args:
        decay: The discount times lambda.
        dtype: The floating-point type of the table.
        state_count: The number of states of the model.

    Returns:
        The length, or None if a dense trace is faster.
    """
    if decay >= 1:
        return None
    max_tail = (1 - decay) * float(np.finfo(dtype).epsneg)
    length = math.ceil(math.log(max_tail) / math.log(decay)) if decay else 1
    return length if _MIN_STATES_PER_ENTRY * (length + 8) <= state_count else None


def make_empty_trace(length: int) -> SparseTrace:
    """Returns a trace without states, which can hold `length` of them."""
    return SparseTrace(jnp.zeros(length, jnp.uint32), jnp.uint32(0), jnp.uint32(0))


def append_state(trace: SparseTrace, state: UInt32[jax.Array, ""]) -> SparseTrace:
    """Adds `state` to `trace`, in place of its oldest state if it is full."""
    length = len(trace.states)
    newest = jnp.where(trace.newest == 0, length, trace.newest) - 1
    return SparseTrace(
        write(trace.states, state, newest), newest, jnp.minimum(trace.valid_count + 1, length)
    )


def add_td_error(
    values: Float[jax.Array, " states"],
    trace: SparseTrace,
    step_sizes: Float[jax.Array, " states"],
    decay: Float[jax.Array, ""],
    td_error: Float[jax.Array, ""],
) -> Float[jax.Array, " states"]:
    """Adds `step_sizes[state] * decay**age * td_error` to the value of each state in `trace`."""
    length = len(trace.states)

    def update_state(
        age: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        (values, weight), index = carry, trace.newest + age
        state = read(trace.states, jnp.where(index < length, index, index - length))
        value = read(values, state) + read(step_sizes, state) * weight * td_error
        return write(values, value, state), weight * decay

    carry = values, jnp.ones((), values.dtype)
    return jax.lax.fori_loop(jnp.uint32(0), trace.valid_count, update_state, carry)[0]
