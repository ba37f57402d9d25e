"""Defences that change the observations on which an agent acts and trains."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.observation import FGSM
from jaxrl_poison.deep.defences.base import Defence
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.spec import field
from jaxrl_poison.validation import NON_NEGATIVE, PROBABILITY


class Round(Defence):
    """A filter that rounds binary observations.

    It removes every perturbation of L-infinity norm below 0.5, and no bit flip.
    """

    monotone = True

    def check(self, env: Environment) -> None:
        """Checks that the observations of `env` are binary."""
        env.check_binary("use sa-dqn or radial")

    def filter(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Rounds each entry to the nearest integer."""
        return jnp.round(observation)


class AdversarialTraining(Defence):
    """Training on observations perturbed by `FGSM` (Behzadan and Munir 2017).

    Attributes:
        budget: FGSM's L-infinity radius, as a multiple of `env.unit`.
        probability: Probability that a step is perturbed.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    probability: float = field(default=0.4, dtype=float, within=PROBABILITY)

    def rehearsal(self) -> Attack:
        """Builds `FGSM` with this budget and probability."""
        return FGSM(budget=self.budget, probability=self.probability)
