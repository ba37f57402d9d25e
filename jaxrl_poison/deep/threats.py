"""`Threat`: the set of perturbations that an attacker may add to one observation."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import NON_NEGATIVE, POSITIVE

NORMS = ("linf", "l2", "l0")
_L2_SAFETY_FACTOR = 1 - 2.0**-21
"""Keeps the rounding of a rescaled vector from taking its length over the budget."""

type _Vector = Float[Array, " *shape"]
type _Limit = Float[ArrayLike, " *#shape"]


class Threat(Spec):
    """A ball of perturbations of one observation.

    The methods' `low` and `high` are the least and the greatest perturbation that the observation
    space allows, with `low <= 0 <= high`.

    Attributes:
        norm: "linf" (the max norm), "l2", or "l0" (the number of changed features).
        budget: Epsilon: the largest norm of `perturbation / unit`.
        unit: The size of a perturbation of 1: a scalar, or one number for each feature. Leave it at
            1 for normalised observations, and pass `env.unit` for raw ones.
    """

    norm: str = field(default="linf", static=True, choices=NORMS)
    budget: float = field(dtype=float, within=NON_NEGATIVE)
    unit: float | Float[np.ndarray, " *shape"] = field(default=1.0, dtype=float, within=POSITIVE)

    def compute_norm(self, perturbation: _Vector) -> Float[Array, ""]:
        """Measures one perturbation.

        Args:
            perturbation: An array of the observation's shape.

        Returns:
            Its norm, in the unit of `budget`. It is NaN if any entry is.
        """
        entries = jnp.abs(perturbation / self._unit).ravel()
        if self.norm == "l0":
            norm = jnp.float32(jnp.count_nonzero(entries))
        else:
            norm = entries.max() if self.norm == "linf" else _compute_length(entries)
        # XLA's reductions need not propagate NaN.
        return jnp.where(jnp.isnan(entries).any(), jnp.nan, norm)

    def project(
        self, perturbation: _Vector, low: _Limit = -jnp.inf, high: _Limit = jnp.inf
    ) -> _Vector:
        """Clips a perturbation to `[low, high]`, and then moves it to the ball's nearest point.

        Args:
            perturbation: An array of the observation's shape.
            low: Least perturbation.
            high: Greatest perturbation.

        Returns:
            A perturbation within both. If any entry of the input is NaN, all of the result's are.
        """
        projected = jnp.clip(perturbation, low, high)
        if self.norm == "linf":
            radius = self.budget * self._unit
            projected = jnp.clip(projected, -radius, radius)
        elif self.norm == "l2":
            length, limit = self.compute_norm(projected), self.budget * _L2_SAFETY_FACTOR
            projected *= jnp.where(length > limit, limit / length, 1)
        else:
            projected = jnp.where(
                self._select_largest(jnp.abs(projected / self._unit)), projected, 0
            )
        return jnp.where(jnp.isnan(perturbation).any(), jnp.nan, projected)

    def compute_steepest_direction(self, gradient: _Vector) -> _Vector:
        """Computes the direction of steepest ascent in the L-infinity or L2 norm.

        Args:
            gradient: A loss's gradient with respect to the perturbation.

        Returns:
            A vector of norm 1, or zero where `gradient` is zero.
        """
        if self.norm != "l2":
            return self._unit * jnp.sign(gradient)
        scaled = gradient * self._unit
        length = _compute_length(scaled)
        return self._unit * scaled / jnp.where(length == 0, 1, length)

    def maximise_linear_loss(self, gradient: _Vector, low: _Limit, high: _Limit) -> _Vector:
        """Finds the point of the ball that has the largest inner product with `gradient`.

        Args:
            gradient: A loss's gradient with respect to the perturbation.
            low: Least perturbation. Only the L0 ball, which is otherwise unbounded, uses it.
            high: Greatest perturbation, likewise.

        Returns:
            The perturbation. It has a NaN if `gradient` does.
        """
        if self.norm != "l0":
            return self.budget * self.compute_steepest_direction(gradient)
        corner = jnp.where(gradient > 0, high, jnp.where(gradient < 0, low, 0))
        maximiser = jnp.where(self._select_largest(gradient * corner), corner, 0)
        return jnp.where(jnp.isnan(gradient), jnp.nan, maximiser)

    def sample_boundary(
        self, key: PRNGKeyArray, shape: tuple[int, ...], low: _Limit = -1, high: _Limit = 1
    ) -> _Vector:
        """Samples a perturbation that spends the whole budget.

        Args:
            key: PRNG key.
            shape: Shape of an observation.
            low: Least perturbation. Only the L0 ball uses it.
            high: Greatest perturbation, likewise.

        Returns:
            A uniformly random corner (L-infinity) or point of the sphere (L2). For L0, random
            features move to `low` or `high`.
        """
        if self.norm == "linf":
            return self.budget * self._unit * jax.random.rademacher(key, shape, jnp.float32)
        normal = jax.random.normal(key, shape, jnp.float32)
        if self.norm == "l2":
            return self.budget * self._unit * normal / _compute_length(normal)
        corner = jnp.float32(jnp.where(((normal > 0) & (high != 0)) | (low == 0), high, low))
        return corner * self._select_largest(jnp.abs(normal) * (corner != 0))

    @property
    def _unit(self) -> _Vector:
        return jnp.asarray(self.unit, jnp.float32)

    def _select_largest(self, priorities: _Vector) -> Bool[Array, " *shape"]:
        """Returns a mask of the `budget` largest entries. Ties go to the lower index."""
        ranks = jnp.argsort(jnp.argsort(-priorities.ravel())).reshape(priorities.shape)
        return ranks + 1 <= self.budget


def add_perturbation(
    values: Float[Array, " *dims"], perturbation: Float[Array, " *dims"]
) -> Float[Array, " *dims"]:
    """Adds in float32, rounding towards `values`, so no entry moves further than `perturbation`."""
    total = values + perturbation
    is_too_far = jnp.abs(total - values) > jnp.abs(perturbation)
    return jnp.where(is_too_far, jnp.nextafter(total, values), total)


def _compute_length(vector: _Vector) -> Float[Array, ""]:
    # Dividing by the largest entry keeps the squares from overflowing or underflowing.
    largest = jnp.abs(vector).max()
    return largest * jnp.linalg.norm(vector.ravel() / jnp.where(largest > 0, largest, 1))
