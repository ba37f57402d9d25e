"""A feed-forward network as a tuple of layers, the form that certificates analyse.

Every layer maps a batch `[batch, *features]`, and is a pytree of its parameters.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

type _Batch = Float[Array, " batch *features"]
type _Images = Float[Array, "batch height width channels"]
type _Filters = Float[Array, "size size inputs outputs"]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def _define_layer[Instance](cls: type[Instance]) -> type[Instance]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@_define_layer
class Affine:
    """A dense layer, which flattens its input first."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, inputs: _Batch) -> Float[Array, "batch outputs"]:
        """Applies the layer."""
        return add_bias(self.apply_kernel(inputs, self.kernel), self.bias)

    def apply_kernel(
        self, inputs: _Batch, kernel: Float[Array, "inputs outputs"]
    ) -> Float[Array, "batch outputs"]:
        """Multiplies the flattened inputs by `kernel`."""
        return inputs.reshape(len(inputs), -1) @ kernel


@_define_layer
class Conv:
    """An unpadded convolution over `[batch, height, width, channels]`."""

    kernel: _Filters
    bias: Float[Array, " outputs"]
    stride: int = dataclasses.field(metadata={"static": True})

    def __call__(self, inputs: _Images) -> _Images:
        """Applies the layer."""
        return add_bias(self.apply_kernel(inputs, self.kernel), self.bias)

    def apply_kernel(self, inputs: _Images, kernel: _Filters) -> _Images:
        """Convolves the inputs with `kernel`."""
        return convolve(inputs, kernel, self.stride)


@_define_layer
class Relu:
    """The rectified linear unit."""

    def __call__(self, inputs: _Batch) -> _Batch:
        """Applies the layer."""
        return jax.nn.relu(inputs)


@_define_layer
class Tanh:
    """The hyperbolic tangent."""

    def __call__(self, inputs: _Batch) -> _Batch:
        """Applies the layer."""
        return jnp.tanh(inputs)


@_define_layer
class Clip:
    """Clips each feature to `[low, high]`. The limits broadcast to the features."""

    low: Float[ArrayLike, " *#features"]
    high: Float[ArrayLike, " *#features"]

    def __call__(self, inputs: _Batch) -> _Batch:
        """Applies the layer."""
        return jnp.clip(inputs, _broadcast(self.low, inputs), _broadcast(self.high, inputs))


@_define_layer
class Rescale:
    """Computes `(inputs - shift) * scale`. Both parameters broadcast to the features."""

    shift: Float[ArrayLike, " *#features"]
    scale: Float[ArrayLike, " *#features"]

    def __call__(self, inputs: _Batch) -> _Batch:
        """Applies the layer."""
        return (inputs - _broadcast(self.shift, inputs)) * _broadcast(self.scale, inputs)


@_define_layer
class Flatten:
    """Flattens the features in row-major order."""

    def __call__(self, inputs: _Batch) -> Float[Array, "batch features"]:
        """Applies the layer."""
        return inputs.reshape(len(inputs), -1)


type ElementwiseLayer = Relu | Tanh | Clip | Rescale
type Layer = Affine | Conv | Flatten | ElementwiseLayer


def apply_layers(layers: Sequence[Layer], inputs: _Batch) -> _Batch:
    """Applies `layers` in order to a batch."""
    return functools.reduce(lambda activations, layer: layer(activations), layers, inputs)


def add_bias(
    outputs: Float[Array, " *batch outputs"], bias: Float[Array, " outputs"]
) -> Float[Array, " *batch outputs"]:
    """Adds `bias` along the last axis."""
    return outputs + jax.lax.broadcast_to_rank(bias, outputs.ndim)


def convolve(inputs: _Images, kernel: _Filters, stride: int) -> _Images:
    """Convolves `inputs` with `kernel`, without padding."""
    return jax.lax.platform_dependent(
        inputs,
        kernel,
        cpu=functools.partial(_convolve_by_im2col, stride=stride),
        default=functools.partial(
            jax.lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ),
    )


def _convolve_by_im2col(inputs: _Images, kernel: _Filters, stride: int) -> _Images:
    """Uses one matrix product, whose gradient is far faster on a CPU than a convolution's."""
    size, patches = len(kernel), inputs
    for axis in (2, 1):
        span = patches.shape[axis] - size + 1
        shifted = [
            jax.lax.slice_in_dim(patches, offset, offset + span, stride, axis)
            for offset in range(size)
        ]
        patches = jnp.concatenate(shifted, -1)
    patch_size = patches.shape[-1]
    outputs = patches.reshape(-1, patch_size) @ kernel.reshape(patch_size, -1)
    return outputs.reshape(*patches.shape[:-1], -1)


def _broadcast(parameter: ArrayLike, inputs: _Batch) -> _Batch:
    return jnp.broadcast_to(jnp.asarray(parameter, inputs.dtype), inputs.shape)
