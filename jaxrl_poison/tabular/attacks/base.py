"""The fields and methods that all tabular attacks have."""

import math
from typing import Self

import numpy as np
from jaxtyping import Bool

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import BUDGET


class AttackBase(Spec):
    """Base class of stationary and per-step attacks. The trial enforces both fields.

    Attributes:
        budget: Bound on the size of the perturbation (epsilon), in the units of the payoffs.
        attackable: Mask `[states]` or `[states, actions]` of the pairs that may be perturbed. By
            default all may be.
    """

    budget: float = field(default=math.inf, dtype=float, within=BUDGET)
    attackable: Bool[Array, " states *actions"] | None = field(default=None, dtype=bool)

    def bind_learner(self, learner: Learner) -> Self:
        """Specialises the attack to the trial's learner.

        Args:
            learner: The learner under attack.

        Returns:
            The attack that the trial applies.

        Raises:
            InputError: If the attack does not support this learner.
        """
        return self

    def check(self, mdp: MDP) -> None:
        """Checks on the host that the attack's fields fit a model.

        Args:
            mdp: The true model.

        Raises:
            InputError: If a field does not fit.
        """
        if self.attackable is None:
            return
        if (shape := np.shape(self.attackable)) not in (mdp.shape[:1], mdp.shape):
            raise InputError(
                f"attackable must be a mask of shape {mdp.shape[:1]} or {mdp.shape}, got {shape}"
            )

    def get_mask(self, mdp: MDP) -> Bool[Array, "states actions"]:
        """Combines `attackable` with the available actions.

        Args:
            mdp: The true model.

        Returns:
            The mask `[states, actions]` of the pairs that may be perturbed.
        """
        if self.attackable is None:
            return mdp.available
        return mdp.available & self.attackable.reshape(mdp.num_states, -1)
