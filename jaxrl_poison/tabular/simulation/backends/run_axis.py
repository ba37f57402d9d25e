"""A variant of `jax.vmap` that keeps the batch axis last.

`jax.vmap` moves the batch axis to the front, and turns each dynamic slice into a gather and each
dynamic update into a scatter. Here `table[state, action]` stays one contiguous vector over the
runs, which XLA reads and writes in place, and a value that is equal in all runs is computed once.

The function is traced for one run, and its jaxpr is evaluated with a rule for each primitive. A
primitive without a rule is batched by `jax.vmap`, so every function is supported.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree, Shaped

from jaxrl_poison._runtime import internals

_ELEMENTWISE_PRIMITIVES = frozenset(
    """abs add and clamp convert_element_type div eq exp ge gt integer_pow le log lt max min mul ne
    neg not or pow rem select_n sign sqrt square sub xor""".split()  # noqa: SIM905
)


class PerRun(NamedTuple):
    """A pytree node that marks an array as having a trailing run axis.

    Attributes:
        array: The values of all runs.
    """

    array: Shaped[jax.Array, "*shape runs"]


type _Value = jax.Array | PerRun


def is_per_run(node: object) -> bool:
    """Returns whether `node` is a `PerRun`. Pass it to `jax.tree` functions as `is_leaf`."""
    return isinstance(node, PerRun)


def map_over_runs(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Applies a function of one run to all runs.

    Args:
        function: A function of pytrees of arrays, without a run axis.
        *arguments: Its arguments, with a `PerRun` for each array that differs between the runs.

    Returns:
        The result of `function`, with a `PerRun` for each array that depends on one.
    """
    values, structure = jax.tree.flatten(arguments, is_per_run)

    def call_flat(*leaves: jax.Array) -> PyTree:
        return function(*jax.tree.unflatten(structure, leaves))

    if internals.get_version_mismatch():
        return _apply_vmap(call_flat, values)
    traced, shapes = jax.make_jaxpr(call_flat, return_shape=True)(*map(_get_run_type, values))
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate_jaxpr(traced, values))


def broadcast_carry[Carry](body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Adds the run axis to each leaf of a loop's `carry` that gains it in any iteration."""
    while True:
        broadcast = broadcast_like(carry, jax.eval_shape(body, carry))
        if _count_per_run(broadcast) == _count_per_run(carry):
            return carry
        carry = broadcast


def broadcast_like[Tree](tree: Tree, template: Tree) -> Tree:
    """Adds the run axis to each leaf of `tree` whose counterpart in `template` has it."""

    def broadcast_leaf(value: _Value, other: _Value) -> _Value:
        if not isinstance(other, PerRun):
            return value
        return PerRun(_broadcast_to(value, other.array.shape))

    return jax.tree.map(broadcast_leaf, tree, template, is_leaf=is_per_run)


def _count_per_run(tree: PyTree) -> int:
    return sum(map(is_per_run, jax.tree.leaves(tree, is_per_run)))


def _get_run_type(value: _Value) -> jax.Array | jax.ShapeDtypeStruct:
    if not isinstance(value, PerRun):
        return value
    aval = jax.typeof(value.array)
    return jax.ShapeDtypeStruct(aval.shape[:-1], aval.dtype, weak_type=aval.weak_type)


def _broadcast_to(value: _Value, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts a scalar, or an array of the same rank per run, to `shape = (..., runs)`."""
    if not isinstance(value, PerRun):
        return lax.broadcast_in_dim(value, shape, range(jnp.ndim(value)))
    return lax.broadcast_in_dim(value.array, shape, (*range(value.array.ndim - 1), len(shape) - 1))


def _apply_vmap(function: Callable[..., PyTree], values: Sequence[_Value]) -> PyTree:
    axes = [-1 if isinstance(value, PerRun) else None for value in values]
    arrays = [value.array if isinstance(value, PerRun) else value for value in values]
    return jax.tree.map(PerRun, jax.vmap(function, axes, -1)(*arrays))


def _evaluate_jaxpr(jaxpr: internals.Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
    variables = [*jaxpr.constvars, *jaxpr.invars]
    environment = dict(zip(variables, [*jaxpr.consts, *arguments], strict=True))
    literal_type = internals.Literal

    def get_values(atoms: Sequence[Any]) -> list[_Value]:
        return [atom.val if isinstance(atom, literal_type) else environment[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        results = _evaluate_equation(equation, get_values(equation.invars))
        environment.update(zip(equation.outvars, results, strict=True))
    return get_values(jaxpr.outvars)


def _evaluate_equation(equation: Any, operands: list[_Value]) -> Sequence[_Value]:
    primitive, parameters = equation.primitive, equation.params
    bind = functools.partial(primitive.bind, **primitive.get_bind_params(parameters))

    def evaluate(*arrays: _Value) -> Sequence[jax.Array]:
        return bind(*arrays) if primitive.multiple_results else [bind(*arrays)]

    if not any(map(is_per_run, operands)):
        return evaluate(*operands)
    if primitive.name == "jit":
        return _evaluate_jaxpr(parameters["jaxpr"], operands)
    if primitive.name == "while":
        results = _evaluate_while(operands, **parameters)
    else:
        array = _apply_array_rule(equation, bind, operands)
        results = None if array is None else [PerRun(array)]
    return _apply_vmap(evaluate, operands) if results is None else results


def _apply_array_rule(
    equation: Any, bind: Callable[..., jax.Array], operands: list[_Value]
) -> jax.Array | None:
    """Returns the result with a trailing run axis, or None if no rule applies."""
    name, parameters = equation.primitive.name, equation.params
    run_count = next(value.array.shape[-1] for value in operands if isinstance(value, PerRun))

    def append_run_axis(variable: Any) -> tuple[int, ...]:
        return *variable.aval.shape, run_count

    def get_array(index: int) -> jax.Array:
        return _broadcast_to(operands[index], append_run_axis(equation.invars[index]))

    def get_start_indices(first: int) -> list[Any]:
        return [*operands[first:], jnp.zeros((), equation.invars[-1].aval.dtype)]

    def has_shared_indices(first: int) -> bool:
        return len(operands) > first and not any(map(is_per_run, operands[first:]))

    match name:
        case _ if name in _ELEMENTWISE_PRIMITIVES:
            shape = append_run_axis(equation.outvars[0])
            return bind(*(_broadcast_to(operand, shape) for operand in operands))
        case "concatenate":
            return bind(*map(get_array, range(len(operands))))
        case "reshape" | "squeeze" if name == "squeeze" or parameters["dimensions"] is None:
            return get_array(0).reshape(append_run_axis(equation.outvars[0]))
        case "broadcast_in_dim":
            shape = append_run_axis(equation.outvars[0])
            dimensions = *parameters["broadcast_dimensions"], len(shape) - 1
            return lax.broadcast_in_dim(get_array(0), shape, dimensions)
        case "dynamic_slice" if has_shared_indices(1):
            sizes = append_run_axis(equation.outvars[0])
            return bind(get_array(0), *get_start_indices(1), slice_sizes=sizes)
        case "dynamic_update_slice" if has_shared_indices(2):
            # Fused with the write, an update would first copy each slice that it reads.
            update = lax.optimization_barrier(get_array(1))
            return bind(get_array(0), update, *get_start_indices(2))
        case "gather" if has_shared_indices(1):
            numbers = parameters["dimension_numbers"]
            offset_dims = *numbers.offset_dims, equation.outvars[0].aval.ndim
            return bind(
                get_array(0),
                operands[1],
                dimension_numbers=numbers._replace(offset_dims=offset_dims),
                slice_sizes=(*parameters["slice_sizes"], run_count),
            )
    return None


def _evaluate_while(
    operands: list[_Value],
    cond_nconsts: int,
    cond_jaxpr: internals.Jaxpr,
    body_nconsts: int,
    body_jaxpr: internals.Jaxpr,
) -> list[_Value] | None:
    """Returns the final carry, or None if the number of iterations can differ between runs."""
    constant_count = cond_nconsts + body_nconsts
    condition_constants = operands[:cond_nconsts]
    body_constants = operands[cond_nconsts:constant_count]

    def evaluate_condition(carry: list[_Value]) -> Any:
        return _evaluate_jaxpr(cond_jaxpr, [*condition_constants, *carry])[0]

    def evaluate_body(carry: list[_Value]) -> list[_Value]:
        return broadcast_like(_evaluate_jaxpr(body_jaxpr, [*body_constants, *carry]), carry)

    carry = broadcast_carry(evaluate_body, operands[constant_count:])
    if is_per_run(jax.eval_shape(evaluate_condition, carry)):
        return None
    return lax.while_loop(evaluate_condition, evaluate_body, carry)
