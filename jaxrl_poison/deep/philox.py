"""Philox 4x32 (Salmon et al. 2011) as a JAX PRNG, bit-equal to JAX's "philox4x32".

JAX's implementation uses the operation mulhi, which XLA fails to compile inside `shard_map`.
"""

import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Integer, UInt, UInt32

from jaxrl_poison._runtime import internals

_ROUND_COUNT = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)

type _KeyData = UInt32[Array, " 2"]
type _Words = UInt32[Array, " *shape"]


def _multiply_wide(words: _Words, multiplier: int) -> tuple[_Words, _Words]:
    """Returns the high and low 32 bits of the 64-bit product."""
    with jax.enable_x64(True):
        product = words.astype(jnp.uint64) * np.uint64(multiplier)
        return (product >> np.uint64(32)).astype(jnp.uint32), product.astype(jnp.uint32)


@functools.partial(jax.jit, static_argnums=2)
def _encrypt_counter(key: _KeyData, counter: _Words, word_index: int) -> list[_Words]:
    """Returns the four output words for a block that is `counter` at `word_index`, and else 0."""
    words = [counter * np.uint32(index == word_index) for index in range(4)]
    for round_index in range(_ROUND_COUNT):
        key_0, key_1 = (
            key[index] + np.uint32(round_index * increment % 2**32)
            for index, increment in enumerate(_KEY_INCREMENTS)
        )
        high_0, low_0 = _multiply_wide(words[0], _MULTIPLIERS[0])
        high_1, low_1 = _multiply_wide(words[2], _MULTIPLIERS[1])
        words = [high_1 ^ words[1] ^ key_0, low_1, high_0 ^ words[3] ^ key_1, low_0]
    return words


def _make_counters(shape: tuple[int, ...]) -> _Words:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _fold_in(key: _KeyData, data: Integer[ArrayLike, " *shape"]) -> UInt32[Array, " *shape 2"]:
    return jnp.stack(_encrypt_counter(key, jnp.uint32(data), 3)[:2], -1)


def _generate_bits(key: _KeyData, bit_width: int, shape: tuple[int, ...]) -> UInt[Array, " *shape"]:
    words = _encrypt_counter(key, _make_counters(shape), 1)
    if bit_width == 64:
        return jnp.uint64(words[0]) << 32 | jnp.uint64(words[1])
    return functools.reduce(jnp.bitwise_xor, words).astype(f"uint{bit_width}")


def _seed_key(seed: Integer[Array, ""]) -> _KeyData:
    return _fold_in(jnp.zeros(2, jnp.uint32), seed)


def _split_key(key: _KeyData, shape: tuple[int, ...]) -> UInt32[Array, " *shape 2"]:
    return _fold_in(key, _make_counters(shape))


@functools.cache
def define_philox() -> Hashable:
    """Returns the PRNG, for the argument `impl` of `jax.random`. Requires a tested JAX version."""
    return internals.define_prng_impl(
        key_shape=(2,),
        seed=_seed_key,
        split=_split_key,
        random_bits=_generate_bits,
        fold_in=_fold_in,
        name="jaxrl_poison_philox",
        tag="philox",
    )
