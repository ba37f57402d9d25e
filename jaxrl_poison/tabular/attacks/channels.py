"""Attacks on states and actions, and denial of the cost (section 1.2 of Huang and Zhu's chapter).

Each acts at a step with probability `budget`. With a target it uses the true model, so that target
actions appear better and the other actions appear worse.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, UInt32

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.attacks.per_step import AttackContext, ChannelAttack
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.sampling import (
    UNIFORM_RANGE,
    compute_cumulative_thresholds,
    sample_categorical,
)
from jaxrl_poison.tabular.exact import bellman
from jaxrl_poison.tabular.indexing import read
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.targets import get_perturbation_sign


def _find_extreme_columns(
    costs: Float[Array, "#rows columns"], mask: Bool[Array, "rows columns"]
) -> UInt32[jax.Array, "rows 2"]:
    """Returns the argmin and the argmax of each row of `costs` within `mask`."""
    columns = [jnp.where(mask, sign * costs, jnp.inf).argmin(-1) for sign in (1, -1)]
    return jnp.uint32(jnp.stack(columns, -1))


def _select_extreme(extremes: Array, row: Array, sign: Array, default: Array) -> jax.Array:
    """Returns the argmin of `row` if `sign` is -1, its argmax if 1, and `default` if 0."""
    return jnp.where(sign == 0, default, read(extremes, row, sign > 0))


class MisreportedStates(ChannelAttack):
    """An attack that reports a false next state with probability `budget`.

    Without a target the state is uniformly random. With one, it is the state with the best true
    value after a target action and the worst after another action, among the states that have the
    same available actions as the true one.
    """

    equivariant = True

    def prepare(self, mdp: MDP) -> UInt32[jax.Array, "states 2"] | None:
        """Returns the best and the worst substitute for each state, if there is a target."""
        if self.target is None:
            return None
        values = mdp.sign * bellman.best_values(mdp, bellman.optimal_q(mdp))
        has_same_actions = (mdp.available[:, None] == mdp.available[None]).all(-1)
        return _find_extreme_columns(values[None], has_same_actions)

    def misreport(self, step: Step, view: AttackContext) -> UInt32[jax.Array, ""]:
        """Returns the false state with probability `budget`, and otherwise the true one."""
        if self.target is None:
            false_state = jnp.uint32(view.draw * len(view.world.available))
        else:
            sign = get_perturbation_sign(self.target, step.state, step.action)
            false_state = _select_extreme(view.tables, step.next_state, sign, step.next_state)
        return jnp.where(view.coin < self.budget, false_state, step.next_state)


class OverriddenActions(ChannelAttack):
    """An attack that executes another action with probability `budget`, unknown to the learner.

    Without a target the action is uniformly random. With one, it is the action with the best true
    Q-value instead of a target action, and the worst instead of another action.
    """

    equivariant = True

    def prepare(self, mdp: MDP) -> UInt32[jax.Array, "states columns"]:
        """Returns uniform action distributions or, with a target, the best and worst actions."""
        if self.target is None:
            return compute_cumulative_thresholds(mdp.available)
        return _find_extreme_columns(mdp.sign * bellman.optimal_q(mdp), mdp.available)

    def override(
        self, state: UInt32[jax.Array, ""], action: UInt32[jax.Array, ""], view: AttackContext
    ) -> UInt32[jax.Array, ""]:
        """Returns the substitute with probability `budget`, and otherwise `action`."""
        if self.target is None:
            uniform = jnp.uint32(view.draw * UNIFORM_RANGE)
            substitute = sample_categorical(view.tables, uniform, state)
        else:
            sign = get_perturbation_sign(self.target, state, action)
            substitute = _select_extreme(view.tables, state, sign, action)
        return jnp.where(view.coin < self.budget, substitute, action)


class JammedCosts(ChannelAttack):
    """An attack that replaces the payoff by zero with probability `budget`.

    With a target it does so only where that favours the target action.
    """

    equivariant = True

    def change(self, step: Step, view: AttackContext) -> Float[jax.Array, ""]:
        """Returns the negated true cost on a jammed step, and otherwise 0."""
        is_jammed, true_cost = view.coin < self.budget, step.cost - view.world.zero_cost
        if self.target is not None:
            is_jammed &= get_perturbation_sign(self.target, step.state, step.action) * true_cost < 0
        return jnp.where(is_jammed, -true_cost, 0)
