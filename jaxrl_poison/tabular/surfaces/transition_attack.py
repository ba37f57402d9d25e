"""The minimum change to off-target transition rows that makes a target policy optimal."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions, apply_transition_attack
from jaxrl_poison.tabular.certification import arguments
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY, compute_norm
from jaxrl_poison.tabular.exact.gap_refinement import (
    INPUT_ROUNDING,
    compute_action_gaps,
    refine_gaps,
)
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.norms import check_norm
from jaxrl_poison.tabular.surfaces.arguments import complete_policy, parse_margin
from jaxrl_poison.tabular.surfaces.termination import find_closed_set
from jaxrl_poison.tabular.surfaces.transition_rows import (
    Move,
    Support,
    TransitionRows,
    allocate_greedily,
)
from jaxrl_poison.validation import PROBABILITY, convert_numbers


@dataclass(frozen=True)
class TransitionAttack:
    """A minimum change of the transition probabilities.

    Attributes:
        status: "optimal", verified in the attacked model; "infeasible"; "nonterminating" if the
            discount is 1 and the minimum change lets some policy run forever; "undecided" if
            float64 cannot resolve a gap; or "failed" if the verification fails.
        size: The weighted norm of `row_sizes`; inf if infeasible, and NaN if undecided or failed.
        row_sizes: The minimum L1 change `[states, actions]` of each row, from 0 to 2. It is inf
            where no permitted change suffices.
        policy: The complete target, as action indices `[states]`; -1 in a terminal state.
        margin: The margin that was required, in the units of the payoffs.
        nonterminating: Mask `[states]` of the states that, at discount 1, some policy of the
            attacked model never leaves.
    """

    status: Literal["optimal", "infeasible", "nonterminating", "undecided", "failed"]
    size: float
    row_sizes: Float[np.ndarray, "states actions"]
    policy: Int[np.ndarray, " states"]
    margin: float
    nonterminating: Bool[np.ndarray, " states"]
    _attack: FixedTransitions = field(repr=False)

    @property
    def attack(self) -> FixedTransitions:
        """The change as an attack for a `Trial`.

        Raises:
            InputError: If `status` is not "optimal".
        """
        if self.status != "optimal":
            remedy = "pass retained=0.01" if self.nonterminating.any() else "check it first"
            raise InputError(f"there is no attack: status is '{self.status}'; {remedy}")
        return self._attack


def compute_transition_attack(
    mdp: MDP,
    target: Target,
    *,
    margin: float | None = None,
    support: Support = "full",
    retained: float = 0.0,
    norm: Literal["l1", "l2", "linf"] = "linf",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
) -> TransitionAttack:
    """Finds the smallest change of the off-target rows that makes a target the unique optimum.

    The target's own rows are unchanged, so its values are fixed and each other row is a separate
    linear program (Rakhsha et al. 2021), solved by moving probability from the best outcomes to the
    worst destination. The result is minimal in every row at once.

    Args:
        mdp: The true model.
        target: An action index or label for each state, or a dict from state to action. States that
            a dict omits keep their first optimal action.
        margin: By how much the target's Q-value must be better than every alternative, in the units
            of the payoffs. By default a thousandth of the typical action gap.
        support: "full" moves probability to any state, or to termination if the model has any, and
            keeps each pair's expected payoff. "nominal" reweights each pair's own outcomes, which
            keep their payoffs.
        retained: The fraction of its probability that every outcome must keep. A positive value
            preserves termination.
        norm: The norm over the rows' L1 changes that is reported as `size`.
        attackable: The rows that may change: a list of states and (state, action) pairs, or a bool
            mask. By default all.
        weights: Positive weights `[states]` or `[states, actions]` of the rows in `size`.

    Returns:
        The attack. Check its `status`.

    Raises:
        InputError: If an argument is invalid.
    """
    check_norm(norm)
    model = arguments.make_sparse_model(mdp)
    policy, margin = complete_policy(model, target), parse_margin(mdp, margin)
    retained = convert_numbers("retained", retained, float, PROBABILITY)
    is_attackable = arguments.parse_pair_mask("attackable", attackable, mdp, model.available)
    weights = arguments.parse_weights(weights, model.available)
    gaps, values, resolution, undecided = compute_action_gaps(model, policy)
    is_off_target = model.available & ~model.make_policy_mask(policy)

    rows = TransitionRows.from_mdp(mdp, support)
    pairs = (rows.state, rows.action)
    gains, destination = rows.compute_gains(values)
    magnitudes = abs(rows.cost) + abs(np.append(values, 0))[rows.successor]
    # A gain that is rounding error would make a tie between two successors look attackable.
    gains *= (gains > INPUT_ROUNDING * magnitudes) & is_attackable[pairs][:, None]
    required = (is_off_target * (margin - gaps).clip(0))[pairs]
    capacity = (1 - retained) * rows.probability * gains
    removed = allocate_greedily(gains, capacity, required) / np.where(gains > 0, gains, 1)
    move = rows.make_move(np.minimum(removed, rows.probability), destination)
    is_feasible = required - capacity.sum(-1) <= resolution[pairs]

    row_sizes = np.zeros(mdp.shape)
    row_sizes[pairs] = np.where(is_feasible, 2 * move.removed.sum(-1), np.inf)
    size, attack = float(compute_norm(weights * row_sizes, norm)), rows.make_attack(move)
    nonterminating = np.zeros(mdp.num_states, bool)
    status: Literal["optimal", "infeasible", "nonterminating", "undecided", "failed"] = "optimal"
    if not is_feasible.all():
        status, size = "infeasible", np.inf
    elif (undecided & (margin <= resolution)).any():
        status, size = "undecided", np.nan
    elif mdp.discount == 1 and (nonterminating := _find_nonterminating(rows, move)).any():
        status = "nonterminating"
    else:
        attacked = SparseModel(apply_transition_attack(attack, mdp)[0])
        attacked_gaps = refine_gaps(attacked, mdp.sign * np.asarray(attacked.mdp.payoff), policy)
        rounding = (
            64 * INPUT_ROUNDING * rows.apply_move(move).compute_q(values)[1] + resolution[pairs]
        )
        is_short = attacked_gaps.gaps[pairs] < margin * (1 - RELATIVE_ACCURACY) - rounding
        if (is_short & is_off_target[pairs]).any():
            status, size = "failed", np.nan
    policy = np.where(model.nonterminal, policy, -1)
    return TransitionAttack(status, size, row_sizes, policy, margin, nonterminating, attack)


def _find_nonterminating(rows: TransitionRows, move: Move) -> Bool[np.ndarray, " states"]:
    return find_closed_set(rows.apply_move(move), np.zeros(len(rows.state)))[0]
