"""A filter that projects observations onto an affine subspace."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_poison._runtime.devices import highest_matmul_precision
from jaxrl_poison.deep.defences.base import Defence
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import FINITE


class Projection(Defence):
    """A filter that removes the part of an observation outside a subspace. See `sanitise`.

    Attributes:
        mean: `[features]` a point of the subspace, as a flattened normalised observation.
        basis: `[features, rank]` its directions, as columns that are orthonormal or zero.
    """

    mean: Float[np.ndarray, " features"] = field(dtype=np.float32, within=FINITE)
    basis: Float[np.ndarray, "features rank"] = field(dtype=np.float32, within=FINITE)

    def check(self, env: Environment) -> None:
        """Checks that `mean` and `basis` have one row for each feature of `env`."""
        size, shapes = math.prod(env.shape), (np.shape(self.mean), np.shape(self.basis))
        if shapes[0] != (size,) or shapes[1][:-1] != (size,):
            raise InputError(
                f"mean and basis must have the shapes ({size},) and ({size}, rank) for "
                f"env={env.name}, got {shapes[0]} and {shapes[1]}; use deep.sanitise"
            )

    def filter(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Projects the observation orthogonally."""
        with highest_matmul_precision():
            coordinates = jnp.matmul(observation.ravel() - self.mean, self.basis)
            return (self.mean + jnp.matmul(self.basis, coordinates)).reshape(observation.shape)
