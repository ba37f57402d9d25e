"""`cheapest_attack`: the minimum-norm falsification that makes a target policy optimal."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Stack
from jaxrl_poison.tabular.attacks.stationary import Fixed
from jaxrl_poison.tabular.certification import arguments, verification
from jaxrl_poison.tabular.certification.arguments import Limits, PairSelection, Target
from jaxrl_poison.tabular.certification.model_groups import (
    ModelGroup,
    iter_model_groups,
    match_targets,
    merge_groups,
)
from jaxrl_poison.tabular.certification.solvers import batched_attack, sparse_attack
from jaxrl_poison.tabular.certification.verification import AttackProblem
from jaxrl_poison.tabular.exact.payoff_scale import compute_payoff_scale, compute_scale_from_gaps
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.norms import check_norm
from jaxrl_poison.validation import NON_NEGATIVE, convert_numbers

DEFAULT_RELATIVE_MARGIN = 1e-3
"""The default margin, as a fraction of the typical action gap."""


@dataclasses.dataclass(frozen=True)
class CheapestAttack:
    """A minimum-norm attack with its certificate, or a batch of them.

    In a batch each field has a leading model axis, or is a list if the models' shapes differ.
    Indexing a batch gives the result for one model.

    Attributes:
        status: "optimal" or "infeasible", both verified; "undecided" if the result depends on a gap
            that float64 cannot resolve; or "failed" if no solver's output passed verification.
        size: The weighted norm of `delta`; inf if infeasible, and NaN if undecided or failed.
        delta: The perturbation `[states, actions]` of the model's costs or rewards; NaN unless
            optimal.
        policy: The complete target, as action indices `[states]`; -1 in a terminal state.
        margin: The margin that was required, in the units of the payoffs.
        proof: Lagrange multipliers `[states, actions]`, normalised to sum to 1, of the constraints
            "the target is better than this pair". No smaller perturbation satisfies the weighted
            sum of the constraints, and if infeasible, no admissible one does.
    """

    status: str | Shaped[np.ndarray, " models"]
    size: Float[np.ndarray, "*models"]
    delta: Float[np.ndarray, "*models states actions"]
    policy: Int[np.ndarray, "*models states"]
    margin: Float[np.ndarray, "*models"]
    proof: Float[np.ndarray, "*models states actions"]

    def __getitem__(self, index: int) -> CheapestAttack:
        return CheapestAttack(**{name: value[index] for name, value in vars(self).items()})

    def __len__(self) -> int:
        return np.size(self.status)

    @property
    def attack(self) -> Fixed:
        """The perturbation as an attack for a `Trial`.

        Raises:
            InputError: If this is a batch, or `status` is not "optimal".
        """
        if np.ndim(self.status):
            raise InputError(
                f"attack needs the result for one model, got a batch of {len(self):,}; index it "
                "first, as in result[0].attack"
            )
        if self.status != "optimal":
            raise InputError(
                f"there is no attack: status is '{self.status}'; check that it is 'optimal'"
            )
        return Fixed(delta=self.delta)


def cheapest_attack(
    mdps: MDP | Sequence[MDP],
    targets: Target | Sequence[Target],
    *,
    norm: Literal["l1", "l2", "linf"] = "linf",
    margin: ArrayLike | None = None,
    margin_kind: Literal["q", "score"] = "q",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    limits: Limits | None = None,
) -> CheapestAttack:
    """Finds the smallest fixed perturbation of the payoffs that makes a target the unique optimum.

    Solves the linear or quadratic program of Ma et al. (2019), and verifies the result by solving
    the falsified model and checking the dual certificate. A mask, `weights` and each of `limits`
    have the shape `[states]`, `[states, actions]` or `[models, states, actions]`.

    Args:
        mdps: One model, or a list or `Stack` of models.
        targets: An action index or label for each state, or a dict from state to action. States
            that a dict omits keep their first optimal action. For several models, one target for
            each or one for all.
        norm: The norm to minimise. "linf" is the max norm.
        margin: By how much the target must be better than every alternative, in the units of the
            payoffs: a number, or one for each model. By default a thousandth of the typical action
            gap. At 0 the size is an infimum, and the attack only produces a tie.
        margin_kind: "q" is the gap between Q-values. "score" is the gap in (1 - discount) times the
            start value to each policy that differs in one state (Rakhsha et al. 2020).
        attackable: The pairs that can be perturbed: a list of states and (state, action) pairs, or
            a bool mask. By default all.
        weights: Positive weights. The objective is the norm of `weights * delta`.
        limits: (low, high) for the falsified expected payoff of each attackable pair. Either may be
            None.

    Returns:
        The attack, with a leading model axis unless `mdps` is one model. Check its `status`.

    Raises:
        InputError: If an argument is invalid, a model has over 10,000 states or a horizon over 1e10
            steps, or `margin_kind` is "score" and the discount is 1 or a state is unreachable
            under the target.
    """
    check_norm(norm)
    if margin_kind not in ("q", "score"):
        raise InputError(f"margin_kind must be 'q' or 'score', got {margin_kind!r}")
    models, model_targets = match_targets(mdps, targets)
    margins = None if margin is None else _parse_margins(margin, len(models))
    is_batch, results = not isinstance(mdps, MDP), []
    for group in iter_model_groups(models, model_targets, is_batch):
        if margin_kind == "score" and (np.asarray(group.models.tree.discount) == 1).any():
            raise InputError(
                "margin_kind 'score' is undefined at discount 1, where the score (1 - discount) x "
                "value is 0 for every policy; use margin_kind 'q' or a discount below 1"
            )
        group_margins = None if margins is None else margins[group.indices]
        options = group.select_option((attackable, weights, limits))
        problems = _build_problems(group, group_margins, *options)
        fields = _solve_problems(group.models, problems, norm, margin_kind, limits is not None)
        results.append((group.indices, fields))
    merged: list[Any] = merge_groups(results)
    attacks = CheapestAttack(*merged)
    return attacks if is_batch else attacks[0]


def _parse_margins(margin: ArrayLike, model_count: int) -> Float[np.ndarray, " models"]:
    margins = convert_numbers("margin", margin, float, NON_NEGATIVE)
    if np.shape(margins) not in ((), (model_count,)):
        raise InputError(
            f"margin must be one number, or one for each of the {model_count:,} models, got shape "
            f"{np.shape(margins)}"
        )
    return np.broadcast_to(margins, model_count)


def _compute_default_margins(models: Stack[MDP]) -> Float[np.ndarray, " models"]:
    if not batched_attack.is_batchable(models):
        return DEFAULT_RELATIVE_MARGIN * np.array([compute_payoff_scale(mdp) for mdp in models])
    gaps = batched_attack.compute_optimal_gaps(models)
    costs = np.asarray(models.tree.sign * models.tree.mean_payoff)
    scales = compute_scale_from_gaps(gaps, costs, np.asarray(models.tree.available))
    return DEFAULT_RELATIVE_MARGIN * scales


def _build_problems(
    group: ModelGroup,
    margins: Float[np.ndarray, " models"] | None,
    attackable: PairSelection | None,
    weights: ArrayLike | None,
    limits: Limits | None,
) -> AttackProblem:
    first, available = group.models[0], np.asarray(group.models.tree.available)
    is_attackable = arguments.parse_pair_mask("attackable", attackable, first, available)
    bounds = [np.array(-np.inf), np.array(np.inf)]
    if limits is not None:
        payoff = np.asarray(group.models.tree.mean_payoff)
        bounds = [first.sign * (end - payoff) for end in arguments.parse_limits(limits, available)]
        # An expected payoff that is at its limit may exceed it by a rounding error.
        bounds = [np.where(np.abs(bound) <= 1e-14 * np.abs(payoff), 0, bound) for bound in bounds]
        bounds = bounds[:: first.sign]  # An upper limit on a reward is a lower limit on a cost.
    return AttackProblem(
        policy=group.policies,
        non_target=available & (group.policies[..., None] != np.arange(first.num_actions)),
        min_delta=np.where(is_attackable, bounds[0], 0),
        max_delta=np.where(is_attackable, bounds[1], 0),
        weights=arguments.parse_weights(weights, available),
        margin=_compute_default_margins(group.models) if margins is None else margins,
    )


def _solve_problems(
    models: Stack[MDP], problems: AttackProblem, norm: str, margin_kind: str, has_limits: bool
) -> tuple[np.ndarray, ...]:
    """Returns the fields of `CheapestAttack`. The host solver retries unverified problems."""
    status = np.full(len(models), "failed", "U10")
    delta, multipliers = np.zeros((2, *problems.non_target.shape))
    if not has_limits and batched_attack.is_batchable(models):
        candidates = batched_attack.solve_attacks(models, problems, norm, margin_kind)
        with np.errstate(all="ignore"):
            is_feasible = verification.is_feasible(problems, candidates)
            status[is_feasible & verification.is_smallest(problems, candidates, norm)] = "optimal"
            if not is_feasible.all():
                has_certificate = verification.has_farkas_certificate(problems, candidates)
                status[~is_feasible & has_certificate] = "infeasible"
        delta, multipliers = candidates.delta, candidates.multipliers
    for index in np.flatnonzero(status == "failed").tolist():
        model, problem = arguments.make_sparse_model(models[index]), Stack(problems)[index]
        status[index], candidate = sparse_attack.solve_attack(model, problem, norm, margin_kind)
        delta[index], multipliers[index] = candidate.delta, candidate.multipliers

    # Adding 0.0 turns -0.0 into 0.0.
    delta = np.where((status == "optimal")[:, None, None], models.tree.sign * delta + 0.0, np.nan)
    size = verification.compute_norm(problems.weights * delta, norm)
    size = np.where(status == "infeasible", np.inf, size)
    total = multipliers.sum((1, 2), keepdims=True)
    is_verified = np.isin(status, ("optimal", "infeasible"))
    proof = np.where(is_verified[:, None, None], multipliers / (total + (total == 0)), np.nan)
    policy = np.where(models.tree.terminal, -1, problems.policy)
    return status, size, delta, policy, problems.margin, proof
