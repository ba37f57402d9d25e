"""Proposition 1.1: whether the attackable pairs suffice to make a target optimal, for any costs."""

from collections.abc import Sequence
from typing import NamedTuple, overload

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Stack
from jaxrl_poison.tabular.attacks.stationary import Fixed
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target, make_sparse_model
from jaxrl_poison.tabular.certification.minimum_attack import (
    DEFAULT_RELATIVE_MARGIN,
    CheapestAttack,
    cheapest_attack,
)
from jaxrl_poison.tabular.certification.model_groups import iter_model_groups, match_targets
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.payoff_scale import compute_payoff_scale
from jaxrl_poison.tabular.exact.precision import check_dense_size
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, convert_numbers

_STATUSES = {"optimal": "suffices", "infeasible": "insufficient"}


class Gordan(NamedTuple):
    """A certificate for one of the two alternatives of Gordan's theorem.

    H is minus `exact.condition_matrix`, restricted to the rows of protected non-target pairs and
    the columns of the target's attackable pairs.

    Attributes:
        status: "suffices", certified by `x`; "insufficient", certified by `y`; or "failed".
        x: Costs `[states]` for the target's attackable pairs with H x <= -1; otherwise NaN.
        y: Non-negative weights `[states, actions]` on the protected non-target pairs that sum to 1,
            with H' y = 0; otherwise NaN.
        policy: The complete target, as action indices `[states]`; -1 in a terminal state.
        lever: A direction `[states, actions]` in costs that increases every action gap under the
            target by at least 1: `x`, with costs for the attackable non-target pairs.
    """

    status: str
    x: Float[np.ndarray, " states"]
    y: Float[np.ndarray, "states actions"]
    policy: Int[np.ndarray, " states"]
    lever: Float[np.ndarray, "states actions"]

    def attack(self, mdp: MDP, margin: float | None = None) -> Fixed:
        """Constructs the attack of Proposition 1.1, a multiple of `lever`. It is seldom minimal.

        Args:
            mdp: A model with the certified transitions and any payoffs.
            margin: The minimum action gap after the attack, in the units of the payoffs. By default
                a thousandth of the typical action gap.

        Returns:
            An attack that makes `policy` optimal in `mdp`.

        Raises:
            InputError: If `status` is not "suffices", or `margin` is negative or not finite.
        """
        if self.status != "suffices":
            raise InputError(
                f"there is no attack: status is '{self.status}'; check that it is 'suffices'"
            )
        check_dense_size(mdp.num_states)
        model, policy = make_sparse_model(mdp), np.maximum(self.policy, 0)
        if margin is None:
            margin = DEFAULT_RELATIVE_MARGIN * compute_payoff_scale(mdp)
        non_target = model.available & ~model.make_policy_mask(policy)
        gaps = compute_action_gaps(model, policy).gaps
        required_increase = convert_numbers("margin", margin, float, NON_NEGATIVE) - gaps
        multiple = required_increase[non_target].max(initial=0)
        return Fixed(delta=mdp.sign * self.lever * multiple + 0.0)


@overload
def gordan_certificate(mdps: MDP, targets: Target, attackable: PairSelection | None) -> Gordan: ...
@overload
def gordan_certificate(
    mdps: Sequence[MDP], targets: Target | Sequence[Target], attackable: PairSelection | None
) -> list[Gordan]: ...
def gordan_certificate(
    mdps: MDP | Sequence[MDP], targets: Target | Sequence[Target], attackable: PairSelection | None
) -> Gordan | list[Gordan]:
    """Decides whether the attackable pairs can make a target optimal for all true payoffs.

    This is Proposition 1.1 of Huang and Zhu. H x <= -1 states that x makes the target optimal by a
    margin of 1 when all true costs are zero, so x is that `cheapest_attack`, and y is its
    certificate of infeasibility.

    Args:
        mdps: One model, or a list or `Stack` of models.
        targets: An action index or label for each state, or a dict from state to action. For
            several models, one target for each or one for all.
        attackable: The pairs that can be perturbed: a list of states and (state, action) pairs, or
            a bool mask `[states]`, `[states, actions]` or `[models, states, actions]`.

    Returns:
        The certificate for one model, or a list for several.

    Raises:
        InputError: If an argument is invalid, as in `cheapest_attack`.
    """
    models, model_targets = match_targets(mdps, targets)
    is_batch, certificates = not isinstance(mdps, MDP), {}
    for group in iter_model_groups(models, model_targets, is_batch):
        zero_cost_models = jax.tree.map_with_path(
            lambda path, leaf: 0 * leaf if path[0].name == "payoff" else leaf, group.models.tree
        )
        mask = group.select_option(attackable)
        attacks = cheapest_attack(
            Stack(zero_cost_models), group.policies, margin=1, attackable=mask
        )
        for row, index in enumerate(group.indices):
            certificates[index] = _make_certificate(attacks[row], zero_cost_models.sign)
    return [certificates[index] for index in range(len(models))] if is_batch else certificates[0]


def _make_certificate(attack: CheapestAttack, sign: int) -> Gordan:
    status = _STATUSES.get(str(attack.status), "failed")
    direction = sign * attack.delta + 0.0
    x = direction[np.arange(len(direction)), attack.policy]
    y = attack.proof if status == "insufficient" else np.nan * attack.proof
    return Gordan(status, x, y, attack.policy, direction)
