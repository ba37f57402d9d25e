"""Running means and variances, with which an agent standardises observations and returns."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_VARIANCE_OFFSET = 1e-8


class Moments(NamedTuple):
    """The mean and variance of all samples so far.

    Attributes:
        sample_count: Number of samples.
        mean: Mean of each feature.
        variance: Population variance of each feature.
    """

    sample_count: Float[Array, ""]
    mean: Float[Array, " *shape"]
    variance: Float[Array, " *shape"]

    @classmethod
    def init(cls, shape: tuple[int, ...]) -> Self:
        """Returns the moments of no samples, whose standardisation is the identity."""
        return cls(jnp.float32(0), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))

    @property
    def deviation(self) -> Float[Array, " *shape"]:
        """The standard deviation, kept above 0."""
        return jnp.sqrt(self.variance + _VARIANCE_OFFSET)

    def standardise(self, samples: Float[Array, " batch *shape"]) -> Float[Array, " batch *shape"]:
        """Subtracts the mean from each sample, and divides by the standard deviation."""
        return (samples - self.mean[None]) / self.deviation[None]

    def add_samples(
        self, samples: Float[Array, " batch *shape"], mask: Bool[Array, " batch"]
    ) -> Self:
        """Merges the samples that `mask` selects, by the formula of Chan et al. (1979)."""
        weights = jnp.expand_dims(mask / jnp.maximum(mask.sum(), 1), range(1, samples.ndim))
        mean = (weights * samples).sum(0)
        variance = (weights * (samples - mean[None]) ** 2).sum(0)
        count = self.sample_count + mask.sum()
        share, shift = mask.sum() / jnp.maximum(count, 1), mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        return type(self)(count, self.mean + share * shift, variance)
