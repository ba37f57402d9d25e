"""Learning-rate schedules."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float, Integer

from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import NON_NEGATIVE, POSITIVE

type StepSize = float | Callable[[jax.Array, jax.Array], jax.Array]
"""A constant learning rate, or a function of the number of earlier updates and the effective
discount 1 - 1 / H, which is the discount unless episodes end."""


class Decaying(Spec):
    """The learning rate `initial / (1 + decay * count) ** power`.

    Attributes:
        initial: Learning rate of the first update.
        decay: Factor on the number of earlier updates. The default is 1 / H for the model's horizon
            H, or for TD 1 / gain. That is 1 - discount unless episodes end.
        power: Exponent. It is static, so a new value compiles again.
    """

    initial: float = field(default=1.0, dtype=float, within=POSITIVE)
    decay: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)
    power: float = field(default=1.0, static=True, dtype=float, within=NON_NEGATIVE)

    def __call__(self, count: jax.Array, discount: Float[jax.Array, ""]) -> Float[jax.Array, ""]:
        """Computes the learning rate.

        Args:
            count: Number of earlier updates.
            discount: The effective discount, 1 - 1 / H.

        Returns:
            The learning rate.
        """
        divisor = 1 + (1 - discount if self.decay is None else self.decay) * count
        if self.power == 1:
            return self.initial / divisor
        # The GPU kernel does not support the primitive `pow`.
        return self.initial * jnp.exp(-self.power * jnp.log(divisor))


def compute_step_size(
    step_size: StepSize, count: Integer[jax.Array, ""], discount: Float[jax.Array, ""]
) -> Float[ArrayLike, ""]:
    """Returns the learning rate after `count` updates, for a constant or a schedule."""
    return step_size(count.astype(jnp.float32), discount) if callable(step_size) else step_size
