"""Affine layers whose weights and linear map are separate, so that intervals can pass through."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl_poison.deep.networks.sequential import convolve

NOISE_SCALE = 0.5
"""Initial sigma times the square root of the fan-in (Fortunato et al. 2018)."""

type KernelAndBias = tuple[Float[Array, " *inputs outputs"], Float[Array, " outputs"]]
type _Images = Float[Array, "batch height width channels"]
type _Filters = Float[Array, "size size inputs outputs"]


class Dense(nnx.Module):
    """A dense layer, optionally with factorised Gaussian noise (Fortunato et al. 2018).

    Attributes:
        noise_size: Number of noise samples that one forward pass takes; 0 without noise.
    """

    def __init__(self, input_size: int, output_size: int, noisy: bool, rngs: nnx.Rngs) -> None:
        self.kernel = _init_uniform(rngs, input_size, (input_size, output_size))
        self.bias = _init_uniform(rngs, input_size, (output_size,))
        self.noise_size = input_size + output_size if noisy else 0
        if noisy:
            sigma = NOISE_SCALE / math.sqrt(input_size)
            self.kernel_sigma = nnx.Param(jnp.full((input_size, output_size), sigma, jnp.float32))
            self.bias_sigma = nnx.Param(jnp.full(output_size, sigma, jnp.float32))

    def compute_weights(self, noise: Float[Array, " noise_size"] | None) -> KernelAndBias:
        """Returns the kernel and bias for `noise`, or their means if it is None."""
        kernel, bias = self.kernel[...], self.bias[...]
        if noise is None or not self.noise_size:
            return kernel, bias
        input_noise, output_noise = jnp.split(noise, [len(kernel)])
        kernel += self.kernel_sigma[...] * input_noise[:, None] * output_noise[None, :]
        return kernel, bias + self.bias_sigma[...] * output_noise

    def apply_kernel(
        self, inputs: Float[Array, " batch *features"], kernel: Float[Array, "inputs outputs"]
    ) -> Float[Array, "batch outputs"]:
        """Multiplies the flattened inputs by `kernel`."""
        return inputs.reshape(len(inputs), -1) @ kernel


class Convolution(nnx.Module):
    """An unpadded, noiseless convolution over `[batch, height, width, channels]`."""

    noise_size = 0

    def __init__(
        self, input_channels: int, output_channels: int, size: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        fan_in = size * size * input_channels
        self.kernel = _init_uniform(rngs, fan_in, (size, size, input_channels, output_channels))
        self.bias = _init_uniform(rngs, fan_in, (output_channels,))
        self.stride = stride

    def compute_weights(self, noise: Float[Array, " 0"] | None) -> KernelAndBias:
        """Returns the kernel and bias."""
        return self.kernel[...], self.bias[...]

    def apply_kernel(self, inputs: _Images, kernel: _Filters) -> _Images:
        """Convolves the inputs with `kernel`."""
        return convolve(inputs, kernel, self.stride)


def _init_uniform(rngs: nnx.Rngs, fan_in: int, shape: tuple[int, ...]) -> nnx.Param:
    limit = fan_in**-0.5
    return nnx.Param(jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit))
