"""Time-varying attacks on the payoffs."""

from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.attacks.per_step import AdaptiveAttack, AttackContext
from jaxrl_poison.tabular.environment.normalisation import (
    CANCELLATION_TOLERANCE,
    compute_lower_median,
    compute_typical_cost,
)
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.indexing import read
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.learners.q_learning import QTable, require_q_table
from jaxrl_poison.tabular.learners.schedules import compute_step_size
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.targets import get_perturbation_sign, get_target_and_best_other_q
from jaxrl_poison.validation import COUNT, FINITE, NON_NEGATIVE, POSITIVE, PROBABILITY


class PushQ(AdaptiveAttack):
    """The smallest perturbation after which the target action is best by `margin`.

    It has the white-box threat model of "Adaptive Reward-Poisoning Attacks against Reinforcement
    Learning" (Zhang et al., 2020), but is greedy: it predicts one update with the learner's
    `revised`, and does not steer the learner towards the target's states.

    Attributes:
        target: Target policy: an action index for each state, or -1 for any action.
        margin: Required gap between Q-values, in the units of the payoffs. The default is a quarter
            of the median distance of an expected payoff from the median state's best one.
    """

    target: Int[Array, " states"] = field(dtype=int)
    margin: float | None = field(default=None, dtype=float, within=POSITIVE)

    equivariant = True
    payoff_fields = ("margin",)

    def resolve_defaults(self, mdp: MDP) -> Self:
        """Returns the attack with `margin` set."""
        if self.margin is not None:
            return self
        costs = mdp.sign * mdp.mean_payoff
        distances = jnp.abs(costs - compute_typical_cost(costs, mdp.available))
        is_nonzero = mdp.available & (distances > CANCELLATION_TOLERANCE * jnp.abs(costs))
        spread = jnp.where(is_nonzero.any(), compute_lower_median(distances, is_nonzero), 1)
        return self.replace(margin=spread / 4)

    def bind_learner(self, learner: Learner) -> Self:
        """Checks that `learner` learns Q-values."""
        require_q_table(learner, "PushQ")
        return self

    def change(self, step: Step, view: AttackContext) -> Float[jax.Array, ""]:
        """Returns the gap that the unperturbed update would lack, divided by the learning rate."""
        learner = cast(QTable, view.learner)
        target_q, best_other_q = get_target_and_best_other_q(view.table, self.target, step.state)
        sign = get_perturbation_sign(self.target, step.state, step.action)
        clean_q = learner.revised(view.table, step, view.world)
        deficit = jnp.where(sign < 0, clean_q - best_other_q, target_q - clean_q)
        shortfall = jnp.asarray(self.margin) + deficit
        step_size = compute_step_size(learner.step_size, step.visits, view.world.effective_discount)
        return jnp.where((sign != 0) & (shortfall > 0), sign * shortfall / step_size, 0)


class Outliers(AdaptiveAttack):
    """Perturbations of size `budget` at random steps: in favour of `target`, or of random sign.

    Attributes:
        budget: Absolute size of each perturbation, in the units of the payoffs.
        share: Probability of a perturbation at each step.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    share: float = field(default=0.05, dtype=float, within=PROBABILITY)

    equivariant = True
    payoff_fields = ("budget",)

    def change(self, step: Step, view: AttackContext) -> Float[jax.Array, ""]:
        """Returns plus or minus `budget` with probability `share`, and otherwise 0."""
        if self.target is None:
            sign = jnp.where(view.draw < 0.5, -1, 1)
        else:
            sign = get_perturbation_sign(self.target, step.state, step.action)
        return jnp.where(view.coin < self.share, sign * self.budget, 0)


class Alternating(AdaptiveAttack):
    """A square wave: `delta + swing` for `period` steps, then `delta - swing`, and so on.

    Attributes:
        delta: Mean perturbation `[states, actions]`, in the model's sense.
        swing: Amplitude `[states, actions]`, in the model's sense.
        period: Number of steps between two changes of sign.
    """

    delta: Float[Array, "states actions"] = field(dtype=float, within=FINITE)
    swing: Float[Array, "states actions"] = field(dtype=float, within=FINITE)
    period: int = field(default=20, dtype=int, within=COUNT)

    equivariant = True
    payoff_fields = ("delta", "swing")

    def check(self, mdp: MDP) -> None:
        """Also checks the shapes of `delta` and `swing`."""
        super().check(mdp)
        for name in ("delta", "swing"):
            if (shape := np.shape(getattr(self, name))) != mdp.shape:
                raise InputError(f"{name} must have shape {mdp.shape}, got {shape}")

    def change(self, step: Step, view: AttackContext) -> Float[jax.Array, ""]:
        """Returns the value of the wave at `step.time`, in costs."""
        delta, swing = (read(table, step.state, step.action) for table in (self.delta, self.swing))
        return view.sign * (delta + jnp.where(step.time // self.period % 2, -swing, swing))
