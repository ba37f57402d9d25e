"""Runs an entire loop in one Pallas kernel, with one GPU thread for each run of a batch.

An XLA loop would launch several kernels in every iteration. Here the body is traced for one run and
scalarised, and a `custom_vmap` rule turns each enclosing `vmap` into more threads of the same
kernel. A thread holds the carry's scalars in registers, and updates its arrays in global memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Int, Scalar

from jaxrl_poison._runtime import internals
from jaxrl_poison._runtime.backends import mark_backend
from jaxrl_poison.tabular.simulation.loops import gpu_primitives
from jaxrl_poison.tabular.simulation.loops.gpu_primitives import BLOCK_SIZE, GlobalMemory
from jaxrl_poison.tabular.simulation.loops.jaxpr_scalariser import (
    Buffer,
    Index,
    cast_scalar,
    check_supported,
    eval_scalarised_jaxpr,
)
from jaxrl_poison.tabular.simulation.loops.loop_invariants import trace_loop_body


class _Kernel(NamedTuple):
    """The static description of a launch, whose operands are `(count, *invariants, *carry)`.

    Attributes:
        step: Computes the next carry from `(*invariants, index, *carry)`.
        coalesced: Whether the run axis is the last in memory instead of the first.
        batch_rank: Number of leading run axes of every operand. An axis has length 1 in an operand
            that the runs share.
    """

    step: internals.Jaxpr
    coalesced: bool
    batch_rank: int = 0


def run_gpu_loop[Carry](
    count: Int[ArrayLike, ""],
    body: Callable[[Int[jax.Array, ""], Carry], Carry],
    carry: Carry,
    coalesced: bool,
) -> Carry:
    """Computes `jax.lax.fori_loop(0, count, body, carry)` in a GPU kernel. Needs 64-bit types.

    Args:
        count: Number of iterations.
        body: Computes the next carry of one run from an int32 index and the current carry.
        carry: Pytree of arrays, the initial state of one run.
        coalesced: Whether to store each entry contiguously for all runs. This is faster if adjacent
            runs access the same entries. Otherwise each run's array is contiguous.

    Returns:
        The final carry.

    Raises:
        UnsupportedKernelError: If `body` cannot be scalarised.
    """
    leaves, structure = jax.tree.flatten(carry)
    constants, prologue, step = trace_loop_body(body, jnp.int32(0), carry)
    check_supported(step)
    invariants = internals.eval_jaxpr(prologue, [], *constants)
    with mark_backend("gpu-kernel"):
        leaves = _make_launcher(_Kernel(step, coalesced))(jnp.int32(count), *invariants, *leaves)
    return jax.tree.unflatten(structure, leaves)


def _make_launcher(kernel: _Kernel) -> Callable[..., list[jax.Array]]:
    """Returns a function that launches `kernel`, and that `vmap` gives one more run axis."""
    launch = jax.custom_batching.custom_vmap(lambda *operands: _launch_kernel(kernel, operands))

    @launch.def_vmap
    def launch_batch(
        axis_size: int, in_batched: Sequence[bool], *operands: jax.Array
    ) -> tuple[list[jax.Array], list[bool]]:
        expanded = [
            operand if is_batched else operand[None]
            for operand, is_batched in zip(operands, in_batched, strict=True)
        ]
        outputs = _make_launcher(kernel._replace(batch_rank=kernel.batch_rank + 1))(*expanded)
        return outputs, [True] * len(outputs)

    return launch


def _launch_kernel(kernel: _Kernel, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the final carry's leaves, each of shape `[*batch_shape, *leaf_shape]`."""
    rank, carry = kernel.batch_rank, operands[-len(kernel.step.outvars) :]
    batch_shape = np.broadcast_shapes(*(operand.shape[:rank] for operand in operands))
    run_count = math.prod(batch_shape)
    thread_count = -(-run_count // BLOCK_SIZE) * BLOCK_SIZE

    def run_thread(
        thread: Int[jax.Array, ""], inputs: Sequence[GlobalMemory], outputs: Sequence[GlobalMemory]
    ) -> None:
        # Padding threads repeat the last run, and write to padding rows.
        run = jnp.minimum(thread, run_count - 1)
        sources: list[Scalar | Buffer] = []
        for memory, operand in zip(inputs, operands, strict=True):
            row = _compute_row_index(run, batch_shape, operand.shape[:rank])
            buffer = _make_buffer(kernel, memory, operand, row, math.prod(operand.shape[:rank]))
            sources.append(Buffer(buffer.shape, buffer.load) if buffer.shape else buffer.load(0))
        destinations = [
            _make_buffer(kernel, memory, leaf, thread, thread_count)
            for memory, leaf in zip(outputs, carry, strict=True)
        ]
        _run_scalar_loop(kernel.step, sources, destinations)

    def flatten_operand(operand: jax.Array) -> jax.Array:
        rows = operand.astype(_get_storage_dtype(operand))
        rows = rows.reshape(math.prod(operand.shape[:rank]), -1)
        return (rows.T if kernel.coalesced else rows).ravel()

    def unflatten_output(output: jax.Array, leaf: jax.Array) -> jax.Array:
        if kernel.coalesced:
            rows = output.reshape(-1, thread_count).T
        else:
            rows = output.reshape(thread_count, -1)
        return rows[:run_count].reshape(*batch_shape, *leaf.shape[rank:]).astype(leaf.dtype)

    output_shapes = [
        jax.ShapeDtypeStruct(
            (thread_count * math.prod(leaf.shape[rank:]),), _get_storage_dtype(leaf)
        )
        for leaf in carry
    ]
    outputs = gpu_primitives.launch_threads(
        run_thread, thread_count, list(map(flatten_operand, operands)), output_shapes
    )
    return list(map(unflatten_output, outputs, carry, strict=True))


def _run_scalar_loop(
    step: internals.Jaxpr, sources: Sequence[Scalar | Buffer], destinations: Sequence[Buffer]
) -> None:
    """Runs one thread's loop on the operands `sources`, and stores its carry in `destinations`."""
    count, *invariants = sources[: -len(destinations)]
    initial_carry = sources[-len(destinations) :]
    for source, destination in zip(initial_carry, destinations, strict=True):
        if isinstance(source, Buffer):
            copy_entry = functools.partial(_copy_entry, source, destination)
            jax.lax.fori_loop(0, math.prod(destination.shape), copy_entry, None)

    def run_step(index: Int[jax.Array, ""], scalars: list[Scalar]) -> list[Scalar]:
        remaining = iter(scalars)
        carry = [buffer if buffer.shape else next(remaining) for buffer in destinations]
        return eval_scalarised_jaxpr(step, [*invariants, index, *carry], carry)

    scalars = [source for source in initial_carry if not isinstance(source, Buffer)]
    scalars = jax.lax.fori_loop(jnp.int32(0), count, run_step, scalars)
    scalar_buffers = [buffer for buffer in destinations if not buffer.shape]
    for buffer, scalar in zip(scalar_buffers, scalars, strict=True):
        buffer.store(0, scalar)


def _copy_entry(source: Buffer, destination: Buffer, index: Index, carry: None) -> None:
    destination.store(index, source.load(index))


def _make_buffer(
    kernel: _Kernel, memory: GlobalMemory, operand: jax.Array, row: Index, row_count: int
) -> Buffer:
    """Returns a view of one of the `row_count` runs in `memory`, which holds `operand`'s values."""
    shape = operand.shape[kernel.batch_rank :]
    offset, stride = (row, row_count) if kernel.coalesced else (row * math.prod(shape), 1)

    def load(index: Index) -> Scalar:
        return cast_scalar(memory.load(offset + jnp.int64(index) * stride), operand.dtype)

    def store(index: Index, value: Scalar) -> None:
        address = offset + jnp.int64(index) * stride
        memory.store(address, cast_scalar(value, _get_storage_dtype(operand)))

    return Buffer(shape, load, store)


def _compute_row_index(
    run: Int[jax.Array, ""], batch_shape: tuple[int, ...], operand_batch_shape: tuple[int, ...]
) -> Index:
    """Maps a flat index in `batch_shape` to one in a shape that broadcasts to it."""
    row: int | jax.Array = 0
    for axis, length in enumerate(operand_batch_shape):
        if length > 1:
            quotient = jax.lax.div(run, jnp.int64(math.prod(batch_shape[axis + 1 :])))
            row = row * length + jax.lax.rem(quotient, jnp.int64(length))
    return row


def _get_storage_dtype(array: jax.Array) -> DTypeLike:
    return jnp.int32 if array.dtype == bool else array.dtype
