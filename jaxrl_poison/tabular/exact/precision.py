"""Enforces float64 precision and the size limit of the exact kernels."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl_poison._runtime.devices import use_precision
from jaxrl_poison.errors import InputError

MAX_EXACT_STATES = 10_000
EPSILON = float(np.finfo(np.float64).eps)


def require_float64(name: str) -> None:
    """Checks that the caller has enabled float64.

    Enabling it here would be too late: an enclosing `jit` has already truncated the inputs.

    Args:
        name: The name of the calling function, for the error message.

    Raises:
        InputError: If `jax_enable_x64` is off.
    """
    if not jax.config.read("jax_enable_x64"):
        raise InputError(f"{name} needs float64; call it inside `with jax.enable_x64(True):`")


def jit_float64[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Compiles a function that must be called with float64 enabled.

    Args:
        function: A function of pytrees.

    Returns:
        The jitted function. It converts positional lists to arrays and floats to float64, and
        raises `InputError` outside a float64 scope.
    """

    @jax.jit
    @functools.wraps(function)
    def call_promoted(*args: PyTree, **kwargs: PyTree) -> Result:
        args, kwargs = jax.tree.map(_promote_to_float64, (args, kwargs))
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call_checked(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        require_float64(function.__name__)
        arrays = [np.asarray(arg) if isinstance(arg, list) else arg for arg in args]
        return call_promoted(*arrays, **kwargs)

    return call_checked


def _promote_to_float64(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float64) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def call_in_float64(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Calls a kernel with float64 enabled, on a device that supports it.

    Args:
        function: The kernel.
        *args: Its arguments.

    Returns:
        Its result, with NumPy arrays as leaves.
    """
    with use_precision(True):
        return jax.device_get(function(*args))


def check_dense_size(num_states: int) -> None:
    """Checks that a dense `[states, states]` matrix is within the size limit.

    Args:
        num_states: The number of states of the model.

    Raises:
        InputError: If `num_states` exceeds `MAX_EXACT_STATES`.
    """
    if num_states > MAX_EXACT_STATES:
        raise InputError(
            f"this computation accepts at most {MAX_EXACT_STATES:,} states, got a model with "
            f"{num_states:,}; use a smaller model, or solve, which accepts any size"
        )
