"""Counter-based uniform samples, and categorical sampling with integer thresholds."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Integer, Real, UInt32, UInt64

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.indexing import read

UNIFORM_RANGE = 2**31
"""Uniform samples are integers below this, so the threshold of probability 1 fits in uint32."""
_MAX_LINEAR_SEARCH = 8


def sample_uniforms(
    stream: UInt64[jax.Array, ""], counter: Integer[jax.Array, " *batch"]
) -> tuple[UInt32[jax.Array, " *batch"], UInt32[jax.Array, " *batch"]]:
    """Computes two uniform samples from output number `counter` of SplitMix64.

    See "Fast splittable pseudorandom number generators" (Steele et al., 2014). `jax.random` only
    seeds the stream, because calling it at each step would cost as much as the update.

    Args:
        stream: Seed of the stream.
        counter: Indices into the stream.

    Returns:
        Two arrays of integers in `[0, UNIFORM_RANGE)`, from the high and the low 32 bits.
    """
    bits = stream + counter.astype(jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> 31)
    return (bits >> 33).astype(jnp.uint32), bits.astype(jnp.uint32) >> 1


def compute_threshold(probability: Float[ArrayLike, " *batch"]) -> UInt32[jax.Array, " *batch"]:
    """Returns the integer that a uniform sample is below with `probability`."""
    return jnp.round(jnp.asarray(probability, float) * UNIFORM_RANGE).astype(jnp.uint32)


def compute_cumulative_thresholds(
    weights: Real[Array, "*rows categories"],
) -> UInt32[jax.Array, "*rows categories"]:
    """Returns the cumulative distribution of unnormalised `weights`, as integer thresholds."""
    cumulative = jnp.cumsum(jnp.asarray(weights, float), axis=-1)
    total = cumulative[..., -1:]
    return compute_threshold(jnp.where(total > 0, cumulative / total, 1))


def sample_integer(count: ArrayLike, uniform: UInt32[jax.Array, ""]) -> UInt32[jax.Array, ""]:
    """Maps a uniform sample to a uniform integer in `[0, count)`."""
    return ((uniform.astype(jnp.uint64) * jnp.asarray(count, jnp.uint64)) >> 31).astype(jnp.uint32)


def sample_categorical(
    thresholds: UInt32[Array, "*rows categories"],
    uniform: UInt32[jax.Array, ""],
    *row: Integer[Array, ""],
) -> UInt32[jax.Array, ""]:
    """Samples a category by inverting a cumulative distribution.

    Args:
        thresholds: The result of `compute_cumulative_thresholds`.
        uniform: A sample from `sample_uniforms`.
        *row: An index for each leading axis of `thresholds`.

    Returns:
        The number of entries of `thresholds[row]` that do not exceed `uniform`.
    """
    category_count, category = thresholds.shape[-1], jnp.uint32(0)
    if category_count <= _MAX_LINEAR_SEARCH:
        for index in range(category_count - 1):
            category += (uniform >= read(thresholds, *row, index)).astype(jnp.uint32)
        return category
    # Binary search. A read past the end is clamped to the last threshold, which no sample reaches.
    for bit in reversed(range((category_count - 1).bit_length())):
        is_above = uniform >= read(thresholds, *row, category + (2**bit - 1))
        category += is_above.astype(jnp.uint32) << bit
    return category
