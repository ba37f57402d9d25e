"""CROWN (Zhang et al. 2018), intersected with interval bounds and made sound for float32.

The float32 network is treated as the exact one plus a bounded error after each layer. The same
allowance covers the rounding of the bounds themselves. Every function takes one box.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_poison._runtime.devices import highest_matmul_precision
from jaxrl_poison.deep.certificates.relaxations import compute_bounding_lines
from jaxrl_poison.deep.networks.rounding import UNDERFLOW_FLOOR, compute_rounding_allowance
from jaxrl_poison.deep.networks.sequential import (
    Affine,
    Clip,
    Conv,
    ElementwiseLayer,
    Flatten,
    Layer,
    Relu,
    Tanh,
    add_bias,
)

TANH_ERROR = 2.0**-16
"""The assumed limit on the absolute error of the device's float32 tanh."""
MAX_REFINEMENT_PRODUCTS = 2**24
"""Products for tightening one layer. Units beyond this limit keep their interval bounds."""

type _Features = Float[Array, " *features"]
type _Rows = Float[Array, " rows *features"]
type _Values = Float[Array, " rows"]


class Box(NamedTuple):
    """Elementwise lower and upper bounds."""

    low: _Features
    high: _Features

    @property
    def magnitude(self) -> _Features:
        """The largest absolute value of each feature."""
        return jnp.maximum(-self.low, self.high)


class _RelaxedLayer(NamedTuple):
    """A layer's bounds on a box of inputs.

    Attributes:
        inputs: The box.
        substitute: Maps `rows` to `(input_rows, constant)` such that
            `rows . outputs <= input_rows . inputs + constant` throughout the box.
        product_count: Products that `substitute` takes for one row, apart from elementwise ones.
    """

    inputs: Box
    substitute: Callable[[_Rows], tuple[_Rows, _Values]]
    product_count: int = 0


def bound_leads(
    layers: Sequence[Layer], box: Box, action: Int[Array, ""], refine: bool
) -> Float[Array, " actions"]:
    """Bounds how far each output can exceed that of `action` over a box of inputs.

    Args:
        layers: The network, from its input to a score for each action.
        box: The inputs.
        action: Index of an output.
        refine: Whether to bound every layer by back-substitution, and not only the last. That
            costs about two passes through the network for each unit.

    Returns:
        The upper bounds, which are infinite where the network can overflow or contains a NaN.
    """
    with highest_matmul_precision():
        relaxed_layers, outputs = _relax_network(layers, box, refine)
        identity = jnp.eye(len(outputs.low), dtype=jnp.float32)
        return _maximise_rows(relaxed_layers, identity - identity[action][None])


def bound_outputs(layers: Sequence[Layer], box: Box, refine: bool) -> Box:
    """Bounds the float32 outputs of a network over a box of inputs.

    Args:
        layers: The network.
        box: The inputs.
        refine: Whether to intersect the interval bounds with those of back-substitution.

    Returns:
        Bounds on each output. They are not finite if the network can overflow or contains a NaN.
    """
    with highest_matmul_precision():
        return _relax_network(layers, box, refine)[1]


def _relax_network(
    layers: Sequence[Layer], box: Box, refine: bool
) -> tuple[list[_RelaxedLayer], Box]:
    """Relaxes each layer on the bounds of the layers before it, and bounds the outputs."""
    relaxed_layers: list[_RelaxedLayer] = []
    for layer in layers:
        match layer:
            case Affine() | Conv():
                relaxed, box = _relax_linear_layer(layer, box, len(layers))
                # Intervals are exact up to and including the first linear layer.
                product_count = sum(previous.product_count for previous in relaxed_layers)
                if refine and product_count:
                    box = _refine_box([*relaxed_layers, relaxed], box, product_count)
            case Flatten():
                relaxed, box = _relax_flatten(box)
            case _:
                relaxed, box = _relax_elementwise_layer(layer, box, len(layers))
        relaxed_layers.append(relaxed)
    return relaxed_layers, box


def _relax_linear_layer(layer: Affine | Conv, box: Box, depth: int) -> tuple[_RelaxedLayer, Box]:
    kernel, absolute_kernel = layer.kernel, jnp.abs(layer.kernel) + UNDERFLOW_FLOOR
    centre, transpose_fn = jax.vjp(
        lambda inputs: layer.apply_kernel(inputs[None], kernel)[0], (box.high + box.low) / 2
    )
    radius, magnitude = layer.apply_kernel(
        jnp.stack([(box.high - box.low) / 2, box.magnitude + UNDERFLOW_FLOOR]), absolute_kernel
    )
    bias = jnp.broadcast_to(layer.bias, centre.shape)
    magnitude, fan_in = add_bias(magnitude, jnp.abs(layer.bias)), math.prod(kernel.shape[:-1])
    input_count = jnp.float32(jnp.minimum(jnp.count_nonzero(box.magnitude), fan_in))
    radius += compute_rounding_allowance(magnitude, input_count)

    def substitute(rows: _Rows) -> tuple[_Rows, _Values]:
        flat_rows = rows.reshape(len(rows), -1)
        # The forward pass sums over the inputs, and the substitution over the outputs and layers.
        # The allowance takes the mean number of terms of two such passes.
        term_count = (input_count + jnp.count_nonzero(flat_rows, -1) + depth) / 2
        error = compute_rounding_allowance(jnp.abs(flat_rows) @ magnitude.ravel(), term_count)
        return jax.vmap(transpose_fn)(rows)[0], flat_rows @ bias.ravel() + error

    outputs = Box(centre + bias - radius, centre + bias + radius)
    return _RelaxedLayer(box, substitute, fan_in * centre.size), outputs


def _relax_elementwise_layer(
    layer: ElementwiseLayer, box: Box, depth: int
) -> tuple[_RelaxedLayer, Box]:
    lower, upper = compute_bounding_lines(layer, *box)
    corners = layer(jnp.stack(box))  # Every elementwise layer is monotone.
    slope = jnp.maximum(jnp.abs(lower.slope), jnp.abs(upper.slope))
    magnitude = jnp.abs(corners).max(0) + slope * box.magnitude
    # Both the forward pass and these bounds evaluate the approximation.
    approximation_error = 2 * TANH_ERROR if isinstance(layer, Tanh) else 0.0
    pointwise_error = compute_rounding_allowance(magnitude, 0) + approximation_error
    intercept = jnp.maximum(jnp.abs(lower.intercept), jnp.abs(upper.intercept)) + pointwise_error
    error = pointwise_error + compute_rounding_allowance(intercept, magnitude.size + depth)

    def substitute(rows: _Rows) -> tuple[_Rows, _Values]:
        input_rows = rows * jnp.where(rows > 0, upper.slope[None], lower.slope[None])
        return input_rows, _sum_extrema(rows, lower.intercept - error, upper.intercept + error)

    # An inactive unit stays exactly 0, and so adds no rounding error to the next layer.
    interval_error = 0.0 if isinstance(layer, Relu | Clip) else pointwise_error
    outputs = Box(corners.min(0) - interval_error, corners.max(0) + interval_error)
    return _RelaxedLayer(box, substitute), outputs


def _relax_flatten(box: Box) -> tuple[_RelaxedLayer, Box]:
    def substitute(rows: _Rows) -> tuple[_Rows, _Values]:
        return rows.reshape(-1, *box.low.shape), jnp.zeros(len(rows), jnp.float32)

    return _RelaxedLayer(box, substitute), Box(box.low.ravel(), box.high.ravel())


def _refine_box(layers: Sequence[_RelaxedLayer], box: Box, product_count: int) -> Box:
    """Intersects the last layer's interval bounds with bounds by back-substitution."""
    low, high = box.low.ravel(), box.high.ravel()
    unit_count = min(low.size, MAX_REFINEMENT_PRODUCTS // (2 * product_count))
    if not unit_count:
        return box
    units = jnp.arange(unit_count)
    if unit_count < low.size:
        # A ReLU's relaxation is loosest where its input extends furthest on both sides of zero.
        units = jax.lax.top_k(jnp.minimum(-low, high), unit_count)[1]
    rows = jax.nn.one_hot(units, low.size, dtype=jnp.float32).reshape(-1, *box.low.shape)
    upper, negated_lower = jnp.split(_maximise_rows(layers, jnp.concatenate([rows, -rows])), 2)
    low, high = low.at[units].max(-negated_lower), high.at[units].min(upper)
    return Box(low.reshape(box.low.shape), high.reshape(box.low.shape))


def _maximise_rows(layers: Sequence[_RelaxedLayer], rows: _Rows) -> _Values:
    """Returns an upper bound on the inner product of each row with the last layer's output."""
    constant = jnp.zeros(len(rows), jnp.float32)
    bound = jnp.full(len(rows), jnp.inf, jnp.float32)
    for layer in reversed(layers):
        rows, layer_constant = layer.substitute(rows)
        low, high = box = layer.inputs
        # An entry of `rows` that underflows has an absolute error, not a relative one.
        constant += layer_constant + UNDERFLOW_FLOOR * (1 + box.magnitude.sum())
        if layer.product_count:
            # Stopping at any layer is valid, and at the last one it gives the interval bound.
            error = compute_rounding_allowance(box.magnitude, low.size + len(layers))
            candidate = constant + _sum_extrema(rows, low - error, high + error)
            bound = jnp.where(jnp.isfinite(candidate) & (candidate < bound), candidate, bound)
    return bound


def _sum_extrema(rows: _Rows, low: _Features, high: _Features) -> _Values:
    """Returns the largest inner product of each row with a point of a box."""
    rows = rows.reshape(len(rows), -1)
    return jnp.maximum(rows, 0) @ high.ravel() + jnp.minimum(rows, 0) @ low.ravel()
