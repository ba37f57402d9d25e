"""A shared trajectory for large tables: records a segment, then replays it for blocks of runs.

The tables of all runs do not fit in a core's cache together, and sampling a large model competes
for the same cache. Each replay reads only one block's tables and the recorded steps.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Float, PyTree

from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.simulation.backends.recording import RecordSteps, list_intervals
from jaxrl_poison.tabular.simulation.backends.run_axis import (
    PerRun,
    broadcast_carry,
    is_per_run,
    map_over_runs,
)
from jaxrl_poison.tabular.simulation.backends.sequential import make_step_runner
from jaxrl_poison.tabular.simulation.loops.cpu_loop import run_fused_loop
from jaxrl_poison.tabular.simulation.rollout import Rollout, RolloutResult, RolloutState, Time

type _Buffers = list[jax.Array]
"""A circular buffer for each field of `Step` except the last, `time`."""

MIN_BLOCK_RUNS = 80
"""LLVM unrolls a loop over fewer runs completely, and then does not vectorise it."""
_VECTOR_RUNS = 8
_MAX_SEGMENT_STEPS = 2**19


@jax.tree_util.register_static
@dataclass(frozen=True)
class _StepRecorder:
    """Replaces a rollout's learner, and stores the last `capacity` steps, a power of two."""

    capacity: int

    def start(self, world: Simulator) -> _Buffers:
        dtypes = jnp.uint32, jnp.uint32, world.cost.dtype, jnp.uint32, bool, jnp.int32
        return [jnp.zeros(self.capacity, dtype) for dtype in dtypes]

    def update(self, memory: _Buffers, step: Step, world: Simulator) -> _Buffers:
        index = step.time & (self.capacity - 1)
        pairs = zip(memory, step[:-1], strict=True)
        return [write(buffer, value, index) for buffer, value in pairs]

    def get_table(self, memory: _Buffers) -> jax.Array:
        return memory[0]

    def get_step(self, memory: _Buffers, time: Time) -> Step:
        index = time & (self.capacity - 1)
        return Step._make([*(read(buffer, index) for buffer in memory), time])


def run_replay(
    rollout: Rollout,
    changes: Float[jax.Array, "runs states actions"],
    record_steps: RecordSteps,
) -> RolloutResult:
    """Runs one trajectory under many stationary attacks.

    Args:
        rollout: A rollout with a scalar step, open-loop actions and a passthrough interceptor.
        changes: The perturbation of each run, which replaces that of `rollout`. There must be at
            least `MIN_BLOCK_RUNS`.
        record_steps: The steps after which to record the score.

    Returns:
        The result, with a leading run axis on `table` and `curve`.
    """
    run_count, learner = len(changes), rollout.learner
    simulator = rollout.simulator.replace(change=jnp.zeros_like(changes[0, ..., None]))
    segment_count = math.ceil(record_steps[0] / _MAX_SEGMENT_STEPS)
    segment_steps = math.ceil(record_steps[0] / segment_count)
    recorder = _StepRecorder(capacity=2 ** (segment_steps - 1).bit_length())
    recording = rollout.replace(learner=recorder, simulator=simulator)
    record = make_step_runner([recording], segment_steps)
    change_blocks = _split_runs(changes)

    def update_memory(memory: PyTree, change: jax.Array, step: Step) -> PyTree:
        cost = step.cost + read(change, step.state, step.action)
        return learner.update(memory, step._replace(cost=cost), simulator)

    def run_segment(
        start: Time, stop: Time, state: RolloutState, memories: PyTree
    ) -> tuple[RolloutState, PyTree]:
        (state,) = record(start, stop, [state])

        def replay_block(block: tuple[PyTree, jax.Array]) -> PyTree:
            def replay_step(index: jax.Array, memory: PyTree) -> PyTree:
                step = recorder.get_step(state.learner.memory, start + jnp.int32(index))
                return map_over_runs(update_memory, memory, PerRun(block[1]), step)

            return run_fused_loop(jnp.uint32(stop - start), replay_step, block[0])

        return state, jax.lax.map(replay_block, (memories, change_blocks))

    def run_interval(
        carry: tuple[RolloutState, PyTree], bounds: tuple[Time, Time]
    ) -> tuple[tuple[RolloutState, PyTree], PerRun]:
        def run_next_segment(index: Time, carry: tuple[RolloutState, PyTree]) -> PyTree:
            start = jnp.minimum(bounds[0] + index * segment_steps, bounds[1])
            return run_segment(start, start + jnp.minimum(segment_steps, bounds[1] - start), *carry)

        state, memories = carry = jax.lax.fori_loop(
            jnp.int32(0), jnp.int32(segment_count), run_next_segment, carry
        )

        def compute_score(memory: PyTree) -> jax.Array:
            return learner.score(state.learner._replace(memory=memory), simulator)

        return carry, jax.lax.map(lambda memory: map_over_runs(compute_score, memory), memories)

    state = recording.init_state()
    step = recorder.get_step(state.learner.memory, jnp.int32(0))
    memory = broadcast_carry(
        lambda memory: map_over_runs(update_memory, memory, PerRun(change_blocks[0]), step),
        learner.start(simulator),
    )
    memories = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], len(change_blocks), 0), memory)
    (state, memories), curves = jax.lax.scan(
        run_interval, (state, memories), list_intervals(record_steps)
    )
    blocks = learner.get_table(memories), PerRun(curves.array.swapaxes(0, 1))
    table, curve = jax.tree.map(
        lambda leaf: _merge_runs(leaf.array)[:run_count], blocks, is_leaf=is_per_run
    )
    return RolloutResult(table, curve, state.learner.visits, state.interceptor)


def _split_runs(array: Float[jax.Array, " runs *shape"]) -> Float[jax.Array, "blocks *shape lanes"]:
    """Pads the runs to equal blocks of whole vectors, and moves each block's runs to the end."""
    block_count = len(array) // MIN_BLOCK_RUNS
    lane_count = _VECTOR_RUNS * math.ceil(len(array) / (block_count * _VECTOR_RUNS))
    block_count = math.ceil(len(array) / lane_count)
    padding = jnp.zeros((block_count * lane_count - len(array), *array.shape[1:]), array.dtype)
    blocks = jnp.concatenate([array, padding]).reshape(block_count, lane_count, *array.shape[1:])
    return jnp.moveaxis(blocks, 1, -1)


def _merge_runs(
    blocks: Float[jax.Array, "blocks *shape lanes"],
) -> Float[jax.Array, " runs *shape"]:
    return jnp.moveaxis(blocks, -1, 1).reshape(-1, *blocks.shape[1:-1])
