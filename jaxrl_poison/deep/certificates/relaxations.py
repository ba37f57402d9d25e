"""Linear bounds on elementwise layers.

A slope is a heuristic choice. The intercept is then the extremum of `layer(z) - slope * z` over
the interval, so a line is a valid bound whatever its slope.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrl_poison.deep.networks.sequential import Clip, ElementwiseLayer, Relu, Rescale, Tanh

_TANGENT_ITERATIONS = 3

type _Features = Float[Array, " *features"]


class Line(NamedTuple):
    """The function `slope * z + intercept` for each feature."""

    slope: _Features
    intercept: _Features


def compute_bounding_lines(
    layer: ElementwiseLayer, low: _Features, high: _Features
) -> tuple[Line, Line]:
    """Returns a lower and an upper line for `layer` on `[low, high]`, up to rounding error."""
    lower_slope, upper_slope = _select_slopes(layer, low, high)
    return (
        Line(lower_slope, _compute_critical_intercepts(layer, lower_slope, low, high).min(0)),
        Line(upper_slope, _compute_critical_intercepts(layer, upper_slope, low, high).max(0)),
    )


def _select_slopes(
    layer: ElementwiseLayer, low: _Features, high: _Features
) -> tuple[_Features, _Features]:
    """Returns the slopes of the lower and upper lines (Zhang et al. 2018)."""
    match layer:
        case Relu():
            return jnp.float32(high > -low), _compute_chord_slope(layer, low, high)
        case Tanh():
            return _select_upper_tanh_slope(-high, -low), _select_upper_tanh_slope(low, high)
        case Clip():
            slope = _compute_chord_slope(layer, low, high)
        case Rescale():
            slope = jnp.broadcast_to(jnp.float32(layer.scale), low.shape)
    return slope, slope


def _select_upper_tanh_slope(low: _Features, high: _Features) -> _Features:
    """Returns the slope of the concave envelope of tanh at the midpoint of the interval."""
    # The envelope is the steepest chord from `low`, and after its endpoint tanh itself.
    endpoint = high
    for _ in range(_TANGENT_ITERATIONS):
        slope = _compute_chord_slope(Tanh(), low, endpoint)
        endpoint = jnp.clip(_invert_tanh_derivative(slope), low, high)
    midpoint = (low + high) / 2
    is_tangent = (low >= 0) | (midpoint > endpoint)
    return jnp.where(is_tangent, 1 - jnp.tanh(midpoint) ** 2, slope)


def _compute_chord_slope(layer: ElementwiseLayer, low: _Features, high: _Features) -> _Features:
    start, end = layer(jnp.stack([low, high]))
    return jnp.where(high > low, jnp.clip((end - start) / (high - low), 0, 1), 0)


def _invert_tanh_derivative(slope: _Features) -> _Features:
    """Returns the non-negative point at which the derivative of tanh is `slope`."""
    return jnp.log1p(jnp.sqrt(jnp.maximum(1 - slope, 0))) - jnp.log(jnp.maximum(slope, 0)) / 2


def _compute_critical_intercepts(
    layer: ElementwiseLayer, slope: _Features, low: _Features, high: _Features
) -> Float[Array, " points *features"]:
    """Evaluates `layer(z) - slope * z` at every point of the interval that can be an extremum."""
    critical_points: list[ArrayLike]
    match layer:
        case Relu():
            critical_points = [0.0]
        case Tanh():
            tangent_point = _invert_tanh_derivative(slope)
            critical_points = [-tangent_point, tangent_point]
        case Clip():
            critical_points = [layer.low, layer.high]
        case Rescale():
            critical_points = []
    interior = (jnp.broadcast_to(jnp.float32(point), low.shape) for point in critical_points)
    points = jnp.stack([low, high, *(jnp.clip(point, low, high) for point in interior)])
    return layer(points) - slope[None] * points
