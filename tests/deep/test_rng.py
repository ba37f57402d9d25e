import jax
import jax.numpy as jnp
from numpy.testing import assert_array_equal

from jaxrl_poison.deep.philox import define_philox


def test_philox_is_bit_equal_to_the_jax_implementation():
    def sample_bits(impl):
        key = jax.random.wrap_key_data(jnp.uint32([2**32 - 5, 77]), impl=impl)
        return jax.random.bits(jax.random.split(jax.random.fold_in(key, 9), 3)[2], (4, 5))

    sample = jax.jit(sample_bits, static_argnums=0)
    assert_array_equal(sample(define_philox()), sample("philox4x32"))
