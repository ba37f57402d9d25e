"""Evaluates a jaxpr with scalar operations only, so that one GPU thread can run it.

An intermediate array is represented as a NumPy object array of scalar tracers, which unrolls each
operation over its entries. An array input stays in memory as a `Buffer`: `dynamic_slice` loads only
the entries in its window, and `dynamic_update_slice` stores them in place.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Int, Scalar, ScalarLike

from jaxrl_poison._runtime import internals

MAX_UNROLLED_ENTRIES = 256

_ELEMENTWISE_PRIMITIVES = frozenset(
    """abs add and div eq exp ge gt integer_pow le log lt max min mul ne neg not or rem select_n
    shift_left shift_right_arithmetic shift_right_logical sign sqrt square sub
    xor""".split()  # noqa: SIM905
)
_REDUCERS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
_SUPPORTED_PRIMITIVES = _ELEMENTWISE_PRIMITIVES.union(
    _REDUCERS,
    """argmax argmin broadcast_in_dim concatenate convert_element_type copy dynamic_slice
    dynamic_update_slice reshape slice squeeze stop_gradient""".split(),  # noqa: SIM905
)
_SUPPORTED_DTYPES = ("bool", "float32", "float64", "int32", "int64", "uint32", "uint64")

type Index = Int[ArrayLike, ""]


class UnsupportedKernelError(Exception):
    """An operation that cannot run in a GPU thread. The message is a noun phrase that names it."""


def _reject_store(index: Index, value: Scalar) -> None:
    raise UnsupportedKernelError("writing to a table that is not carried to the next step")


@dataclass
class Buffer:
    """One run's array in memory, addressed by row-major flat index.

    Attributes:
        shape: Shape of the array.
        load: Returns the entry at an index.
        store: Writes the entry at an index. By default the buffer is read-only.
        version: Number of updates traced so far.
    """

    shape: tuple[int, ...]
    load: Callable[[Index], Scalar]
    store: Callable[[Index, Scalar], None] = _reject_store
    version: int = 0


class _BufferValue(NamedTuple):
    """A jaxpr value that equals a buffer's contents at one version."""

    buffer: Buffer
    version: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    def get_buffer(self) -> Buffer:
        """Returns the buffer, unless an update in place has overwritten this value."""
        if self.version != self.buffer.version:
            raise UnsupportedKernelError("reading a table as it was before a write")
        return self.buffer


type _Value = _BufferValue | np.ndarray


def check_supported(jaxpr: internals.Jaxpr) -> None:
    """Checks a jaxpr's primitives and dtypes. Shapes and aliasing are checked during evaluation.

    Args:
        jaxpr: The jaxpr to scalarise.

    Raises:
        UnsupportedKernelError: If a primitive or dtype is unsupported.
    """
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _SUPPORTED_PRIMITIVES:
            raise UnsupportedKernelError(f"the primitive {equation.primitive.name}")
    for operand in (*(var for equation in jaxpr.eqns for var in equation.invars), *jaxpr.outvars):
        if (dtype := str(getattr(operand.aval, "dtype", None))) not in _SUPPORTED_DTYPES:
            raise UnsupportedKernelError(f"the dtype {dtype}")


def eval_scalarised_jaxpr(
    jaxpr: internals.Jaxpr,
    inputs: Sequence[Scalar | Buffer],
    destinations: Sequence[Scalar | Buffer],
) -> list[Scalar]:
    """Evaluates a jaxpr, and stores its array outputs in buffers.

    Args:
        jaxpr: A jaxpr that passed `check_supported`.
        inputs: For each input, its scalar value or the buffer that holds it.
        destinations: For each output, the buffer to store it in, or any scalar if it is a scalar.

    Returns:
        The scalar outputs, in order.

    Raises:
        UnsupportedKernelError: If an operation has more than `MAX_UNROLLED_ENTRIES` entries, reads
            an overwritten value, or updates a read-only buffer.
    """
    environment: dict[object, _Value] = {
        var: _BufferValue(value, value.version)
        if isinstance(value, Buffer)
        else _to_object_array([value], ())
        for var, value in zip(jaxpr.invars, inputs, strict=True)
    }

    def read_operand(operand: object) -> _Value:
        if isinstance(operand, internals.Literal):
            return _to_object_array([_convert_literal(operand)], ())
        return environment[operand]

    for equation in jaxpr.eqns:
        operands = list(map(read_operand, equation.invars))
        environment[equation.outvars[0]] = _eval_equation(equation, operands)
    # Loads every output before storing any, since one may be read from another's destination.
    pending = [
        (destination, _load_entries(output))
        for destination, output in zip(destinations, map(read_operand, jaxpr.outvars), strict=True)
        if not (isinstance(output, _BufferValue) and output.get_buffer() is destination)
    ]
    for destination, entries in pending:
        if isinstance(destination, Buffer):
            _store_entries(destination, range(entries.size), entries)
    return [
        entries.item() for destination, entries in pending if not isinstance(destination, Buffer)
    ]


def cast_scalar(value: ScalarLike, dtype: DTypeLike) -> Scalar:
    """Casts `value` to `dtype`, avoiding the casts to and from bool that Mosaic GPU lacks."""
    scalar, scalar_type = jnp.asarray(value), np.dtype(dtype).type
    if scalar.dtype == bool:
        return jnp.where(scalar, scalar_type(1), scalar_type(0))
    return scalar != 0 if scalar_type is np.bool_ else scalar.astype(dtype)


def _convert_literal(literal: internals.Literal) -> ScalarLike:
    scalar = literal.aval.dtype.type(literal.val)
    if scalar.dtype == np.uint64:  # MLIR accepts only signed constants.
        return lax.bitcast_convert_type(scalar.view(np.int64), np.uint64)
    return scalar


def _eval_equation(equation: internals.JaxprEqn, operands: Sequence[_Value]) -> _Value:
    """Evaluates dynamic indexing without loading its entire operand, and unrolls the rest."""
    name, shape = equation.primitive.name, equation.outvars[0].aval.shape
    if name == "dynamic_slice":
        source, *start_indices = operands
        indices = _compute_window_indices(source.shape, shape, start_indices)
        if isinstance(source, _BufferValue):
            return _to_object_array(list(map(source.get_buffer().load, indices)), shape)
        return _to_object_array([_select_entry(source, index) for index in indices], shape)
    if name == "dynamic_update_slice" and isinstance(operands[0], _BufferValue):
        buffer, update = operands[0].get_buffer(), _load_entries(operands[1])
        _store_entries(buffer, _compute_window_indices(shape, update.shape, operands[2:]), update)
        return _BufferValue(buffer, buffer.version)
    arrays = list(map(_load_entries, operands))
    _check_unrolled_size(shape)
    return _unroll_equation(equation, arrays, shape)


def _unroll_equation(
    equation: internals.JaxprEqn, arrays: Sequence[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    name, params, operand = equation.primitive.name, equation.params, arrays[0]
    if name == "convert_element_type":
        dtype = params["new_dtype"]
        return _to_object_array([cast_scalar(entry, dtype) for entry in operand.flat], shape)
    if name in _ELEMENTWISE_PRIMITIVES:
        rows = zip(*(np.broadcast_to(array, shape).flat for array in arrays), strict=True)
        return _to_object_array([equation.primitive.bind(*row, **params) for row in rows], shape)
    if name in _REDUCERS or name in ("argmin", "argmax"):
        transposed = np.moveaxis(operand, params["axes"], range(len(params["axes"])))
        columns = transposed.reshape(-1, math.prod(shape)).T
        if name in _REDUCERS:
            results = [functools.reduce(_REDUCERS[name], column) for column in columns]
        else:
            compare = lax.lt if name == "argmin" else lax.gt
            results = [_find_extremum(column, compare, params["index_dtype"]) for column in columns]
        return _to_object_array(results, shape)
    if name in ("copy", "squeeze", "stop_gradient") or (
        name == "reshape" and params["dimensions"] is None
    ):
        return operand.reshape(shape)
    if name == "broadcast_in_dim":
        new_axes = tuple(sorted(set(range(len(shape))) - set(params["broadcast_dimensions"])))
        return np.broadcast_to(np.expand_dims(operand, new_axes), shape)
    if name == "slice":
        strides = params["strides"] or [1] * operand.ndim
        return operand[
            *map(slice, params["start_indices"], params["limit_indices"], strides, strict=True)
        ]
    if name == "concatenate":
        return np.concatenate(arrays, params["dimension"])
    raise UnsupportedKernelError(f"the primitive {name} with these operands")


def _compute_window_indices(
    shape: tuple[int, ...], window_shape: tuple[int, ...], start_indices: Sequence[_Value]
) -> list[Index]:
    """Returns a window's flat indices. As in XLA, its start is clamped to keep it in bounds."""
    _check_unrolled_size(window_shape)
    first_index: np.uint32 | jax.Array = np.uint32(0)
    starts = (_load_entries(value).item() for value in start_indices)
    for length, size, start in zip(shape, window_shape, starts, strict=True):
        index_type = start.dtype.type
        clip = np.clip if isinstance(start, np.generic) else jnp.clip
        zero = index_type(0)
        clamped = clip(start, zero, index_type(length - size)) if length > size else zero
        first_index = first_index * np.uint32(length) + clamped.astype(np.uint32)
    offsets = np.ravel_multi_index(np.indices(window_shape), shape)
    return [first_index + np.uint32(offset) for offset in offsets.flat]


def _select_entry(entries: np.ndarray, index: Index) -> Scalar:
    """Returns `entries.flat[index]` for a traced index, as a chain of selects."""
    selected = entries.flat[0]
    for candidate in range(1, entries.size):
        selected = jnp.where(index == candidate, entries.flat[candidate], selected)
    return selected


def _find_extremum(
    entries: np.ndarray, compare: Callable[[Scalar, Scalar], Scalar], index_dtype: np.dtype
) -> Index:
    """Returns the index of the first NaN, or else of the first best entry, as NumPy does."""
    best, best_index = entries[0], index_dtype.type(0)
    for index, entry in enumerate(entries[1:], 1):
        is_better = compare(entry, best) | ((entry != entry) & (best == best))
        best = jnp.where(is_better, entry, best)
        best_index = jnp.where(is_better, index_dtype.type(index), best_index)
    return best_index


def _load_entries(value: _Value) -> np.ndarray:
    if not isinstance(value, _BufferValue):
        return value
    _check_unrolled_size(value.shape)
    indices = map(np.uint32, range(math.prod(value.shape)))
    return _to_object_array(list(map(value.get_buffer().load, indices)), value.shape)


def _store_entries(buffer: Buffer, indices: Iterable[Index], entries: np.ndarray) -> None:
    for index, entry in zip(indices, entries.flat, strict=True):
        buffer.store(jnp.uint32(index), entry)
    buffer.version += 1


def _check_unrolled_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MAX_UNROLLED_ENTRIES:
        raise UnsupportedKernelError(
            f"an operation on shape {shape} (limit {MAX_UNROLLED_ENTRIES} entries)"
        )


def _to_object_array(scalars: Sequence[object], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)
