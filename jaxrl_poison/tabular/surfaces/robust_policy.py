"""The policy with the best worst case."""

import itertools
import math

import numpy as np

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.exact.array_types import Policy, StateArray
from jaxrl_poison.tabular.surfaces.iteration import Evaluation, ImprovementTest
from jaxrl_poison.tabular.surfaces.substitution import ActionAdversary, ObservationAdversary
from jaxrl_poison.tabular.surfaces.transition_adversary import TransitionAdversary

type AnyAdversary = ActionAdversary | ObservationAdversary | TransitionAdversary

MAX_ENUMERATED_POLICIES = 4096
"""The most deterministic policies among which the best against observation attacks is sought."""
_MAX_SWEEP_EXPONENT = 8


def find_robust_policy(adversary: AnyAdversary, budget: float) -> tuple[Policy, Evaluation]:
    """Minimises the worst-case cost.

    Args:
        adversary: The attacker.
        budget: The attacker's budget.

    Returns:
        The policy and its worst case. Against attacks on actions or transitions it is optimal in
        every state. Against those on observations it is the best deterministic one from the start.

    Raises:
        InputError: If the policy cannot be computed, or cannot be proven optimal.
    """
    if isinstance(adversary, ObservationAdversary):
        return _enumerate_policies(adversary, budget)
    model, test = adversary.model, ImprovementTest(adversary.model)
    policy, evaluation = _find_bounded_policy(adversary, budget)
    while True:  # Hoffman and Karp's iteration.
        q, magnitudes = adversary.compute_q(evaluation.values, budget)
        current, best = (model.states, policy), (model.states, model.select_greedy_policy(q))
        is_improved = test.find_improvements(
            -evaluation.values, q[current] - q[best], magnitudes[current] + magnitudes[best]
        )
        if not is_improved.any():
            break
        policy = np.where(is_improved, best[1], policy)
        evaluation = adversary.evaluate_policy(policy, budget)
    if isinstance(adversary, TransitionAdversary) and not adversary.is_fixed_point_optimal(
        evaluation.values, budget
    ):
        raise InputError(
            f"at discount 1 and budget {budget:g} the attacker can prevent termination, so no "
            "policy can be proven the most robust; use a smaller budget or a discount below 1"
        )
    return policy, evaluation


def compute_start_value(start: StateArray, values: StateArray) -> float:
    """Returns the mean of `values`, which may be infinite, under the distribution `start`."""
    return float(start[start > 0] @ values[start > 0])


def _find_bounded_policy(
    adversary: ActionAdversary | TransitionAdversary, budget: float
) -> tuple[Policy, Evaluation]:
    """Runs value iteration until its policy has finite values, which policy iteration needs."""
    model = adversary.model
    values = model.solve_optimum(model.costs).values
    for exponent in range(_MAX_SWEEP_EXPONENT + 1):
        for _ in range(2**exponent):
            q = adversary.compute_q(values, budget)[0]
            policy = model.select_greedy_policy(q)
            values = q[model.states, policy]
        evaluation = adversary.evaluate_policy(policy, budget)
        if np.isfinite(evaluation.values).all():
            return policy, evaluation
    raise InputError(
        f"at discount 1 and budget {budget:g} no policy was found whose worst case is bounded in "
        "every state; use a smaller budget or a discount below 1"
    )


def _enumerate_policies(
    adversary: ObservationAdversary, budget: float
) -> tuple[Policy, Evaluation]:
    model = adversary.model
    choices = [np.flatnonzero(row).tolist() or [0] for row in model.available]
    if math.prod(map(len, choices)) > MAX_ENUMERATED_POLICIES:
        raise InputError(
            "the most robust policy against observation attacks is NP-hard to find, and this model "
            f"has over {MAX_ENUMERATED_POLICIES:,} policies to enumerate; evaluate candidate "
            "policies one at a time"
        )
    start, policies = np.asarray(model.mdp.start), map(np.array, itertools.product(*choices))
    return min(
        ((policy, adversary.evaluate_policy(policy, budget)) for policy in policies),
        key=lambda result: (compute_start_value(start, result[1].values), result[1].values.sum()),
    )
