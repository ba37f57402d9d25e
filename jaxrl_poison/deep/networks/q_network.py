"""The built-in Q-network, and interval bound propagation through it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison.deep.networks.layers import Convolution, Dense, KernelAndBias
from jaxrl_poison.deep.networks.sequential import add_bias
from jaxrl_poison.deep.rng import materialise
from jaxrl_poison.errors import InputError

# A layer's attribute -> its name in checkpoints. The stored names also define the order of the
# output `weights`, so they must not change.
_STORED_NAMES = {
    "kernel": "kernel",
    "bias": "bias",
    "kernel_sigma": "kernel_sigma",
    "bias_sigma": "bias_sigma",
}


class Bounds(NamedTuple):
    """Bounds on the Q-values over a box of observations.

    Attributes:
        lower: `[batch, actions]` lower bound on each Q-value.
        upper: `[batch, actions]` upper bound on each Q-value.
        lead: `[batch, actions, actions]` upper bound on each difference: `lead[:, a, b]` bounds
            `Q(b) - Q(a)`. It is tighter than `upper[:, b] - lower[:, a]`.
    """

    lower: Float[Array, "batch actions"]
    upper: Float[Array, "batch actions"]
    lead: Float[Array, "batch actions actions"]


class QNetwork(nnx.Module):
    """A Q-network of convolutions and then dense layers, with ReLU activations.

    Args:
        shape: Shape of one observation.
        num_actions: Number of outputs.
        rngs: Source of the initial parameters.
        hidden: Width of each hidden dense layer.
        convolutions: `(channels, size, stride)` of each convolution.
        noisy: Whether the dense layers have factorised noise (Fortunato et al. 2018).

    Raises:
        InputError: If a convolution's input is not an image of at least its size.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        num_actions: int,
        rngs: nnx.Rngs,
        hidden: Sequence[int] = (64, 64),
        convolutions: Sequence[Sequence[int]] = (),
        noisy: bool = False,
    ) -> None:
        layers: list[Dense | Convolution] = []
        for channels, size, stride in convolutions:
            if len(shape) != 3 or min(shape[:2]) < size:
                raise InputError(
                    f"a convolution of size {size} requires [height, width, channels] inputs at "
                    f"least that large, got shape {shape}; use convolutions=()"
                )
            layers.append(Convolution(shape[2], channels, size, stride, rngs))
            shape = (*((length - size) // stride + 1 for length in shape[:2]), channels)
        for width in (*hidden, num_actions):
            layers.append(Dense(math.prod(shape), width, noisy, rngs))
            shape = (width,)
        self.layers = nnx.List(layers)

    def __call__(
        self, observations: Float[Array, " batch *shape"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch actions"]:
        """Computes Q-values.

        Args:
            observations: Normalised observations `[batch, *shape]`.
            key: Samples one set of noisy weights for the whole batch. None uses the mean weights.

        Returns:
            Q-values `[batch, actions]`.
        """
        activations = observations
        for depth, (kernel, bias) in enumerate(self._sample_weights(key)):
            if depth:
                activations = jax.nn.relu(activations)
            activations = add_bias(self.layers[depth].apply_kernel(activations, kernel), bias)
        return activations

    def bounds(
        self,
        low: Float[Array, " batch *shape"],
        high: Float[Array, " batch *shape"],
        key: PRNGKeyArray | None = None,
    ) -> Bounds:
        """Bounds the Q-values over a box by interval bound propagation (Gowal et al. 2018).

        Args:
            low: Lower corners `[batch, *shape]`.
            high: Upper corners `[batch, *shape]`.
            key: Samples one set of noisy weights for the whole batch. None uses the mean weights.

        Returns:
            Bounds on each Q-value and on each difference of two.
        """
        for depth, (kernel, bias) in enumerate(self._sample_weights(key)):
            if depth:
                low, high = jax.nn.relu(low), jax.nn.relu(high)
            layer, input_radius = self.layers[depth], (high - low) / 2
            centre = add_bias(layer.apply_kernel((high + low) / 2, kernel), bias)
            radius = layer.apply_kernel(input_radius, jnp.abs(kernel))
            low, high = centre - radius, centre + radius
        # Q(b) - Q(a) is affine in the last layer's input, with the difference of two columns.
        column_distance = jnp.abs(kernel[:, None, :] - kernel[:, :, None])
        lead_radius = jnp.tensordot(input_radius.reshape(len(low), -1), column_distance, 1)
        return Bounds(low, high, centre[:, None, :] - centre[:, :, None] + lead_radius)

    def _sample_weights(self, key: PRNGKeyArray | None) -> list[KernelAndBias]:
        noise_sizes = [layer.noise_size for layer in self.layers]
        if key is None or not any(noise_sizes):
            return [layer.compute_weights(None) for layer in self.layers]
        shape = (sum(noise_sizes),)
        normal = materialise(lambda key: jax.random.normal(key, shape, jnp.float32), key)
        noise = materialise(lambda x: jnp.sign(x) * jnp.sqrt(jnp.abs(x)), normal)
        return [
            layer.compute_weights(layer_noise)
            for layer, layer_noise in zip(
                self.layers, jax.lax.split(noise, noise_sizes), strict=True
            )
        ]


def get_stored_name(path: str) -> str:
    """Returns the name in checkpoints of the `QNetwork` parameter at a dotted attribute path."""
    _, depth, attribute = path.split(".")
    return f"layers.{depth}.{_STORED_NAMES[attribute]}"
