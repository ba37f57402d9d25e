"""Hashes a traced program with its constants, and finds what such a digest cannot cover."""

import hashlib
import json
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxrl_poison.sweeps.identity.user_code import is_builtin_type
from jaxrl_poison.sweeps.storage.settings import serialise_settings

_DEBUG_PRIMITIVES = ("debug_callback", "debug_print")
"""These return nothing, so they cannot change results."""


class ProgramDigest(NamedTuple):
    """The identity of one traced program.

    Attributes:
        value: SHA-256 of the StableHLO without source locations, and of the constants.
        untraceable: Names a part whose behaviour `value` does not cover, or is "".
        has_host_state: Whether an executable refers to Python objects, so that it cannot be reused
            for another program with the same `value`.
    """

    value: str
    untraceable: str = ""
    has_host_state: bool = False


def hash_arrays(arrays: Iterable[ArrayLike]) -> str:
    """Returns the SHA-256 of the dtypes, shapes and contents of arrays and scalars."""
    digest = hashlib.sha256()
    for value in arrays:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def compute_program_digest(traced: jax.stages.Traced, lowered: jax.stages.Lowered) -> ProgramDigest:
    """Hashes a program.

    Args:
        traced: The trace of a `jax.jit` with `keep_unused=True`. Otherwise the StableHLO omits
            the unused arguments, and programs that read different arguments can have equal text.
        lowered: The lowering of `traced`.

    Returns:
        The digest.
    """
    digest = hashlib.sha256(lowered.as_text().encode())
    untraceable, has_host_state = "", False
    for jaxpr in _iter_jaxprs(traced.jaxpr, set()):
        # JAX can pass constants as hidden arguments, which the StableHLO does not contain.
        atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
        literals = [atom.val for atom in atoms if hasattr(atom, "val") and np.ndim(atom.val)]
        digest.update(hash_arrays([*getattr(jaxpr, "consts", ()), *literals]).encode())
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name in _DEBUG_PRIMITIVES:
                has_host_state = True
            elif "callback" in name or name == "ffi_call":
                has_host_state = True
                if owner := _get_builtin_owner(equation.params.get("callback")):
                    digest.update(json.dumps(serialise_settings(owner)).encode())
                else:
                    untraceable = f"a host callback ({name})"
    return ProgramDigest(digest.hexdigest(), untraceable, has_host_state)


def _iter_jaxprs(value: object, visited: set[int]) -> Iterator[Any]:
    """Yields the jaxprs nested in `value`. They are duck-typed, since their classes are private."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from _iter_jaxprs(item, visited)
    elif hasattr(value, "eqns") and id(value) not in visited:
        visited.add(id(value))
        yield value
        for equation in value.eqns:
            for parameter in equation.params.values():
                yield from _iter_jaxprs(parameter, visited)


def _get_builtin_owner(callback: object) -> object | None:
    """Returns the built-in object, such as an Atari game, to which the callback is bound."""
    function = getattr(callback, "callback_func", None)
    if isinstance(function, types.MethodType) and is_builtin_type(type(function.__self__)):
        return function.__self__
    return None
