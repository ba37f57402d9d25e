"""A policy's worst value under bounded attacks on transitions, observations or actions."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.certification.arguments import (
    PairSelection,
    Target,
    make_sparse_model,
    parse_pair_mask,
)
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.surfaces.arguments import Substitutions, complete_policy
from jaxrl_poison.tabular.surfaces.iteration import Evaluation, Strategy
from jaxrl_poison.tabular.surfaces.robust_policy import (
    AnyAdversary,
    compute_start_value,
    find_robust_policy,
)
from jaxrl_poison.tabular.surfaces.substitution import ActionAdversary, ObservationAdversary
from jaxrl_poison.tabular.surfaces.transition_adversary import TransitionAdversary
from jaxrl_poison.tabular.surfaces.transition_rows import Support
from jaxrl_poison.validation import Range, convert_numbers

type Surface = Literal["transitions", "observations", "actions"]

_STEP_PROBABILITY = Range(0, 1, "a probability per step, in [0, 1]")
BUDGET_RANGES = {
    "transitions": Range(0, 2, "an L1 distance between two distributions, in [0, 2]"),
    "observations": _STEP_PROBABILITY,
    "actions": _STEP_PROBABILITY,
}
"""The valid budgets of each surface."""
_MIN_BUDGET = 1e-12


class WorstCase(NamedTuple):
    """The worst case of a policy, in costs or rewards as `mdp.sense` says.

    Attributes:
        policy: Action indices `[states]`; -1 in a terminal state.
        values: Worst-case values `[states]`. At discount 1 they are infinite where the attacker can
            make the loss unbounded.
        start_value: The worst-case value under the start distribution.
        clean_values: The policy's values `[states]` without an attack.
        clean_start_value: Its value under the start distribution without an attack.
        strategy: The attack that attains `values`. On transitions it is a `FixedTransitions`.
            Otherwise it is the index `[states]` of the state to show or of the action to execute,
            with -1 in a terminal state.
        residual: The largest error of a finite value in the robust Bellman equation.
        nonterminating: Mask `[states]` of the states from which, at discount 1, an episode may
            never end under `strategy`.
    """

    policy: Int[np.ndarray, " states"]
    values: Float[np.ndarray, " states"]
    start_value: float
    clean_values: Float[np.ndarray, " states"]
    clean_start_value: float
    strategy: Strategy
    residual: float
    nonterminating: Bool[np.ndarray, " states"]


def compute_worst_case(
    mdp: MDP,
    surface: Surface,
    budget: float,
    *,
    policy: Target | None = None,
    allowed: Substitutions | None = None,
    support: Support = "full",
    attackable: PairSelection | None = None,
) -> WorstCase:
    """Computes a fixed policy's exact worst value, and the attack that causes it.

    The attacker knows the model, the policy and the true state. An attack that varies over time or
    depends on the history does no more harm than the fixed one that is returned.

    Args:
        mdp: The true model.
        surface: "transitions", "observations" or "actions".
        budget: On transitions, the largest L1 change of each row, from 0 to 2. Otherwise the
            probability with which the attacker may act at each step.
        policy: An action index or label for each state, or a dict from state to action. States that
            are omitted take their first optimal action.
        allowed: On observations, tuples (state, shown state). On actions, tuples (state, executed
            action) or (state, selected action, executed action). By default everything. A state is
            never shown if it is terminal, or if its action is unavailable in the true state.
        support: On transitions, "full" moves probability to any state, or to termination if the
            model has any, and keeps each pair's expected payoff. "nominal" reweights each pair's
            own outcomes, which keep their payoffs.
        attackable: Where the attacker may act: a list of states and (state, selected action) pairs,
            or a bool mask. By default everywhere.

    Returns:
        The values and the attacker's strategy.

    Raises:
        InputError: If an argument is invalid or does not apply to `surface`, or if at discount 1
            the attacker can sustain a cycle whose total payoff is undefined.
    """
    adversary = make_adversary(mdp, surface, allowed, support, attackable)
    budget = convert_numbers("budget", budget, float, BUDGET_RANGES[surface])
    actions = complete_policy(adversary.model, policy)
    return build_worst_case(adversary, actions, adversary.evaluate_policy(actions, budget))


def compute_robust_policy(
    mdp: MDP,
    surface: Surface,
    budget: float,
    *,
    allowed: Substitutions | None = None,
    support: Support = "full",
    attackable: PairSelection | None = None,
) -> WorstCase:
    """Computes the policy whose worst case is best.

    Against attacks on transitions or actions it is optimal among all policies, in every state.
    Against attacks on observations the problem is NP-hard: the result is the deterministic policy
    that is best from the start distribution, and a random policy may be better.

    Args:
        mdp: The true model.
        surface: As in `compute_worst_case`.
        budget: As in `compute_worst_case`.
        allowed: As in `compute_worst_case`.
        support: As in `compute_worst_case`.
        attackable: As in `compute_worst_case`.

    Returns:
        The robust policy and its worst case.

    Raises:
        InputError: As `compute_worst_case`; on observations, if there are over 4,096 policies; and
            at discount 1, if the attacker can prevent termination and optimality cannot be proven.
    """
    adversary = make_adversary(mdp, surface, allowed, support, attackable)
    budget = convert_numbers("budget", budget, float, BUDGET_RANGES[surface])
    return build_worst_case(adversary, *find_robust_policy(adversary, budget))


def make_adversary(
    mdp: MDP,
    surface: str,
    allowed: Substitutions | None,
    support: Support,
    attackable: PairSelection | None,
) -> AnyAdversary:
    """Validates the arguments of `compute_worst_case` that define the threat model."""
    if surface not in BUDGET_RANGES:
        raise InputError(
            f"surface must be one of {format_items([*BUDGET_RANGES])}, got {surface!r}"
        )
    if surface == "transitions" and allowed is not None:
        raise InputError("allowed can be used only on observations and actions; remove it")
    if surface != "transitions" and support != "full":
        raise InputError("support can be used only on transitions; remove it")
    model = make_sparse_model(mdp)
    is_attackable = parse_pair_mask("attackable", attackable, mdp, model.available)
    if surface == "transitions":
        return TransitionAdversary(model, is_attackable, support)
    adversary_type = ActionAdversary if surface == "actions" else ObservationAdversary
    return adversary_type(model, is_attackable, allowed)


def build_worst_case(adversary: AnyAdversary, policy: Policy, evaluation: Evaluation) -> WorstCase:
    """Converts an evaluation to the model's sense, and adds the policy's clean values."""
    model, mdp = adversary.model, adversary.model.mdp
    # Adding 0.0 turns -0.0 into 0.0.
    values = mdp.sign * evaluation.values + 0.0
    clean_values = mdp.sign * model.evaluate_policy(model.costs, policy) + 0.0
    return WorstCase(
        policy=np.where(model.nonterminal, policy, -1),
        values=values,
        start_value=compute_start_value(np.asarray(mdp.start), values),
        clean_values=clean_values,
        clean_start_value=float(mdp.start @ clean_values),
        strategy=evaluation.strategy,
        residual=evaluation.residual,
        nonterminating=evaluation.nonterminating,
    )


def bisect_budget(
    adversary: AnyAdversary, policy: Policy, max_budget: float, tolerance: float, precision: float
) -> tuple[float, float]:
    """Brackets the smallest budget under which a policy loses more than a tolerance.

    Args:
        adversary: The attacker.
        policy: Action indices `[states]`.
        max_budget: The largest valid budget.
        tolerance: The acceptable loss against the policy's own clean start value.
        precision: The relative width of the bracket.

    Returns:
        A budget that loses at most `tolerance`, and one that loses more. Both are inf if even
        `max_budget` loses at most `tolerance`.
    """
    start = np.asarray(adversary.model.mdp.start)

    def compute_cost(budget: float) -> float:
        return compute_start_value(start, adversary.evaluate_policy(policy, budget).values)

    max_cost = compute_cost(0) + tolerance
    if compute_cost(max_budget) <= max_cost:
        return np.inf, np.inf
    low, high = 0.0, max_budget
    while high - low > precision * high and high > _MIN_BUDGET:
        midpoint = (low + high) / 2 if low else high / 8
        low, high = (midpoint, high) if compute_cost(midpoint) <= max_cost else (low, midpoint)
    return low, high
