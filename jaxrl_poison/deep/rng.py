"""PRNG keys and sampling, in the form that a CPU runs fastest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Key, PRNGKeyArray, UInt32

from jaxrl_poison._runtime import internals
from jaxrl_poison._runtime.backends import get_backend, mark_backend
from jaxrl_poison._runtime.devices import is_on_cpu
from jaxrl_poison.deep.philox import define_philox


def make_philox_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Samples a Philox key from `key`. Threefry, JAX's default, is a slow loop on a CPU."""
    return _wrap_key_data(jax.random.bits(key, (2,), jnp.uint32))


def materialise(sample_fn: Callable[..., Array], *inputs: ArrayLike) -> Array:
    """Computes `sample_fn(*inputs)` once, where XLA would fuse a copy into each consumer.

    This relies on an experimental XLA attribute. Without it, a run is slower and has equal results.

    Args:
        sample_fn: A function that generates or transforms random samples.
        *inputs: Its arguments.

    Returns:
        The result of `sample_fn`.
    """
    if mismatch := internals.get_version_mismatch():
        if jax.local_device_count() > 1:
            mismatch += ", so Threefry replaces Philox and each seed gives other random numbers"
        with mark_backend("reference", mismatch):
            return sample_fn(*inputs)
    # On a GPU the attribute makes a training tick six times slower.
    if get_backend() == "reference" or not is_on_cpu():
        return sample_fn(*inputs)
    with mark_backend("cpu-rng"):
        samples = jax.jit(sample_fn)(*inputs)
    return internals.set_xla_metadata(samples, inlineable="false")


def derive_keys(key: PRNGKeyArray, index: Int[ArrayLike, ""], count: int) -> Key[Array, " count"]:
    """Returns `count` Philox keys that depend only on `key` and `index`."""

    def sample_key_data(key: PRNGKeyArray, index: Int[Array, ""]) -> UInt32[Array, "count 2"]:
        return jax.random.bits(jax.random.fold_in(key, index), (count, 2), jnp.uint32)

    return _wrap_key_data(materialise(sample_key_data, key, index))


def _wrap_key_data(key_data: UInt32[Array, " *shape 2"]) -> Key[Array, " *shape"]:
    if internals.get_version_mismatch() is None:
        impl: Any = define_philox()  # JAX does not export the type of a PRNG implementation.
    else:  # JAX's Philox generates the same bits, but does not compile inside `shard_map`.
        impl = "philox4x32" if jax.local_device_count() == 1 else "threefry2x32"
    return jax.random.wrap_key_data(key_data, impl=impl)
