"""Upper bounds on float32 rounding error, which make interval bounds sound.

A sum of `n` products, evaluated in any order, differs from its exact value by at most
`n u / (1 - n u)` times the sum of the products' magnitudes, where `u` is the unit roundoff.
Terms that are exactly zero add no error.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

UNIT_ROUNDOFF = 2.0**-24
UNDERFLOW_FLOOR = 2.0**-100
"""Added to each magnitude, so that the relative bound also covers subnormals flushed to zero."""
ELEMENTWISE_ROUNDINGS = 16
"""An upper bound on the roundings of one layer, or of one input, outside its sums of products."""


def compute_rounding_allowance(
    magnitude: Float[Array, " *shape"], term_count: Float[Array, " *#shape"] | int
) -> Float[Array, " *shape"]:
    """Bounds the combined rounding error of a forward pass and of its interval bounds.

    Args:
        magnitude: Sum of the magnitudes of the terms, as computed in float32.
        term_count: Number of nonzero terms. Broadcasts against `magnitude`.

    Returns:
        The allowance, with the shape of `magnitude`. It is infinite if `term_count` is too large
        for the bound to hold.
    """
    relative = (2.0 * term_count + ELEMENTWISE_ROUNDINGS) * UNIT_ROUNDOFF
    # The factor 2 in the denominator covers the rounding of `magnitude` itself.
    return relative / jnp.maximum(1 - 2 * relative, 0) * (magnitude + UNDERFLOW_FLOOR)
