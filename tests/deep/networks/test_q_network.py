import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.testing import assert_allclose
from support.reference_networks import (
    BREAKOUT_OBSERVATIONS,
    compute_reference_q,
    make_convolutional_policy,
)

from jaxrl_poison import deep
from jaxrl_poison.deep.networks.sequential import convolve


@jax.default_matmul_precision("highest")
def test_both_convolution_implementations_match_scipy():
    policy, images = make_convolutional_policy(), BREAKOUT_OBSERVATIONS
    assert_allclose(policy.q_values(images), compute_reference_q(policy, images), atol=1e-4)
    kernel = policy.parameters["layers.0.kernel"]
    layouts = ("NHWC", "HWIO", "NHWC")
    native = jax.lax.conv_general_dilated(
        images, kernel, (2, 2), "VALID", dimension_numbers=layouts
    )
    assert_allclose(convolve(images, kernel, 2), native, atol=1e-5)


@jax.default_matmul_precision("highest")
def test_noise_is_factorised_with_the_published_scale():
    network = deep.QNetwork((4,), 3, nnx.Rngs(0), hidden=(), noisy=True)
    inputs = jnp.vstack([jnp.eye(4), jnp.zeros(4)])
    keys = jax.random.split(jax.random.key(0), 20_000)
    noise = jax.vmap(lambda key: network(inputs, key) - network(inputs))(keys)
    kernel_noise, bias_noise = noise[:, :4] - noise[:, 4:], noise[:, 4]
    assert np.linalg.svd(noise[0], compute_uv=False)[1] < 1e-6
    # For a standard normal x, the square of sign(x) sqrt|x| has the mean sqrt(2 / pi).
    assert_allclose((bias_noise**2).mean(), 0.25**2 * np.sqrt(2 / np.pi), rtol=0.03)
    assert_allclose((kernel_noise**2).mean(), 0.25**2 * 2 / np.pi, rtol=0.03)
