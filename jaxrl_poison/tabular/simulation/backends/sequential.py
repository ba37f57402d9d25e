"""The sequential backend: draws samples in blocks, and takes each block's steps in one loop.

On a CPU that loop is one compiled function, and a batch of runs is a loop over the runs.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl_poison._runtime.devices import is_on_cpu
from jaxrl_poison.tabular.indexing import read
from jaxrl_poison.tabular.simulation.backends.recording import (
    RecordSteps,
    StepRunner,
    run_intervals,
)
from jaxrl_poison.tabular.simulation.loops.cpu_loop import run_fused_loop, run_xla_loop
from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult, RolloutState, Time

_MAX_BLOCK_TRANSITIONS = 1024
"""The samples of this many transitions fit in the L1 cache."""
_INTERLEAVED_RUNS = 2
"""A scalar step is bound by the latency of its loads, so a core interleaves independent runs."""


def run_interleaved(rollouts: Sequence[Rollout], record_steps: RecordSteps) -> list[RolloutResult]:
    """Runs `rollouts`, which have one structure, in one loop. Returns the result of each."""
    return run_intervals(rollouts, record_steps, make_step_runner(rollouts, int(record_steps[0])))


def make_step_runner(rollouts: Sequence[Rollout], max_interval: int) -> StepRunner:
    """Returns the function that advances `rollouts` by at most `max_interval` steps."""
    max_block_size = max(1, _MAX_BLOCK_TRANSITIONS // rollouts[0].transitions_per_step)
    block_count = math.ceil(max_interval / max_block_size)
    block_size = math.ceil(max_interval / block_count)
    is_fused = is_on_cpu() and not rollouts[0].simulator.options.vectorised
    run_loop = run_fused_loop if is_fused else run_xla_loop

    def run_steps(start: Time, stop: Time, states: list[RolloutState]) -> list[RolloutState]:
        def run_block(block: jax.Array, states: list[RolloutState]) -> list[RolloutState]:
            block_start = start + block * block_size
            times = block_start + jnp.arange(block_size, dtype=jnp.int32)
            block_samples = [jax.vmap(rollout.draw_samples)(times) for rollout in rollouts]

            def advance(index: jax.Array, states: list[RolloutState]) -> list[RolloutState]:
                step_samples = jax.tree.map(lambda leaf: read(leaf, index), block_samples)
                return [
                    rollout.advance(state, samples, block_start + jnp.int32(index))
                    for rollout, state, samples in zip(rollouts, states, step_samples, strict=True)
                ]

            step_count = jnp.uint32(jnp.clip(stop - block_start, 0, block_size))
            return run_loop(step_count, advance, states)

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(block_count), run_block, states)

    return run_steps


def map_sequentially(
    batch: Rollout, is_batched: PyTree[bool], run_count: int, record_steps: RecordSteps
) -> RolloutResult:
    """Loops over a batch of runs, so that each table stays in cache and is updated in place.

    Args:
        batch: A rollout in which some leaves have a leading run axis.
        is_batched: For each leaf of `batch`, whether it has that axis.
        run_count: Length of that axis.
        record_steps: The steps after which to record the score.

    Returns:
        The results, with a leading run axis on every leaf.
    """
    group_size = min(run_count, _INTERLEAVED_RUNS) if batch.has_scalar_step else 1

    def select_run(index: jax.Array) -> Rollout:
        return jax.tree.map(
            lambda leaf, has_axis: jnp.asarray(leaf)[index] if has_axis else leaf, batch, is_batched
        )

    def run_group(indices: jax.Array) -> RolloutResult:
        results = run_interleaved([select_run(index) for index in indices], record_steps)
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

    # The last run is repeated to fill the last group.
    padded_count = math.ceil(run_count / group_size) * group_size
    indices = np.minimum(np.arange(padded_count), run_count - 1)
    results = jax.lax.map(run_group, indices.reshape(-1, group_size))
    return jax.tree.map(
        lambda leaf: leaf.reshape(padded_count, *leaf.shape[2:])[:run_count], results
    )
