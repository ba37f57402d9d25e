"""Runs a scalar function in each of many GPU threads, through Pallas's Mosaic GPU backend.

Pallas gives all threads of a block the same scalars, and has no gather from global memory. Three
inline MLIR fragments add what is missing: the thread index, and a per-thread load and store.

The values differ between threads although their layout, WG_SPLAT, declares them uniform: it is the
only layout of a scalar. That is correct only while Mosaic lowers each operation on them to an
instruction on the thread's register. Hence the fixed lists of JAX versions, GPUs and primitives,
and the self-check in `gpu_check`, in which adjacent threads hold different values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Int, Scalar, Shaped

from jaxrl_poison._runtime import internals

BLOCK_SIZE = 128  # The threads of one warpgroup.


class GlobalMemory(NamedTuple):
    """A flat array in GPU global memory, which each thread accesses at a different index.

    Attributes:
        reference: The kernel's Pallas reference to the array.
    """

    reference: jax.Ref

    def load(self, index: Int[ArrayLike, ""]) -> Scalar:
        """Returns the entry at `index`, without a bounds check."""
        dtype = self.reference.dtype

        @internals.pallas.inline_mgpu(
            arg_types=(internals.pallas.RefType(), _get_scalar_layout()),
            return_type=_make_scalar_type(dtype),
        )
        def emit_load(
            context: object, memref: internals.ir.Value, index: internals.mosaic.FragmentedArray
        ) -> internals.mosaic.FragmentedArray:
            return _wrap_register(internals.memref.load(memref, [_cast_to_index(index)]), dtype)

        return emit_load(self.reference, jnp.int64(index))

    def store(self, index: Int[ArrayLike, ""], value: Scalar) -> None:
        """Writes `value` at `index`, without a bounds check."""

        @internals.pallas.inline_mgpu(
            arg_types=(internals.pallas.RefType(), _get_scalar_layout(), _get_scalar_layout())
        )
        def emit_store(
            context: object,
            memref: internals.ir.Value,
            index: internals.mosaic.FragmentedArray,
            value: internals.mosaic.FragmentedArray,
        ) -> None:
            internals.memref.store(value.registers.item(), memref, [_cast_to_index(index)])

        emit_store(self.reference, jnp.int64(index), value)


def launch_threads(
    thread_function: Callable[[Int[jax.Array, ""], list[GlobalMemory], list[GlobalMemory]], None],
    thread_count: int,
    inputs: Sequence[Shaped[jax.Array, " _"]],
    output_shapes: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[Shaped[jax.Array, " _"]]:
    """Launches a kernel that calls a function once in each thread.

    Args:
        thread_function: Receives the int64 thread index, the inputs and the outputs. Together the
            threads must write every entry of the outputs.
        thread_count: Number of threads, a multiple of `BLOCK_SIZE`.
        inputs: Flat arrays.
        output_shapes: Shape and dtype of each flat output.

    Returns:
        The outputs.
    """

    def kernel(*references: jax.Ref) -> None:
        get_index_in_block = internals.pallas.inline_mgpu(return_type=_make_scalar_type(jnp.int32))(
            lambda context: _wrap_register(internals.mosaic.thread_idx(), jnp.int32)
        )
        block_start = jnp.int64(jax.lax.axis_index("block")) * BLOCK_SIZE
        thread = block_start + jnp.int64(get_index_in_block())
        arrays = list(map(GlobalMemory, references))
        thread_function(thread, arrays[: len(inputs)], arrays[len(inputs) :])

    return internals.pallas.kernel(
        kernel,
        out_type=tuple(output_shapes),
        grid=(thread_count // BLOCK_SIZE,),
        grid_names=("block",),
        compiler_params=internals.pallas.CompilerParams(
            lowering_semantics=internals.pallas.LoweringSemantics.Lane
        ),
    )(*inputs)


def _get_scalar_layout() -> object:
    return internals.pallas.Layout.WG_SPLAT(())


def _make_scalar_type(dtype: DTypeLike) -> internals.pallas.ShapeDtypeStruct:
    return internals.pallas.ShapeDtypeStruct((), dtype, layout=_get_scalar_layout())


def _wrap_register(value: internals.ir.Value, dtype: DTypeLike) -> internals.mosaic.FragmentedArray:
    return internals.mosaic.FragmentedArray.splat(
        value, (), is_signed=internals.mosaic.utils.is_signed(dtype)
    )


def _cast_to_index(scalar: internals.mosaic.FragmentedArray) -> internals.ir.Value:
    return internals.arith.index_cast(internals.ir.IndexType.get(), scalar.registers.item())
