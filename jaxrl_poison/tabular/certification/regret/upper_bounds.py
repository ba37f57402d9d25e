"""Certified upper bounds on the regret that one budget can cause.

A learned policy takes only teachable pairs. It is also at least as good as the baseline in the
falsified model, so with m and m* the two occupancy measures, its regret is at most the budget times
the dual norm of m - m*. Each bound here overestimates that norm by a function that is linear in m,
and maximises a Lagrangian over the policies, so it is valid for any multiplier.
"""

from collections.abc import Iterator

import numpy as np

from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy

_MULTIPLIERS = (1, 0.5, 0.25, 1.5, 3, 10)


def iter_upper_bounds(
    threat: Threat, budget: float, allowed: PairMask
) -> Iterator[tuple[float, Policy]]:
    """Computes upper bounds on the regret, the cheapest first, until the time limit.

    Args:
        threat: The threat model.
        budget: The maximum size, which may be infinite.
        allowed: Mask of the pairs that the learned policy may take, with one in every state.

    Yields:
        At least one bound, each with the policy that attains it.
    """
    bound, worst_policy = maximise_return(threat, threat.gaps, allowed)
    yield bound, worst_policy
    if budget == np.inf or bound == 0 or threat.monitor.should_stop():
        return
    if threat.norm == "l1":
        yield budget * _bound_max_norm(threat, allowed), worst_policy
    elif threat.norm == "l2":
        yield from _iter_l2_bounds(threat, budget, allowed, bound)
    model = threat.model
    # Per unit of size, each entry bounds the norm by a term for each step plus a constant.
    norm_bounds = (
        (threat.local_lipschitz, 0),
        (threat.inverse_weights, (threat.baseline.visits * threat.inverse_weights).sum()),
    )
    for step_terms, constant in norm_bounds:
        for multiplier in _MULTIPLIERS if model.is_small else _MULTIPLIERS[:1]:
            if threat.monitor.should_stop():
                return
            rewards = (1 - multiplier) * threat.gaps + multiplier * budget * step_terms
            yield maximise_return(threat, rewards, allowed, multiplier * budget * constant)


def maximise_return(
    threat: Threat, rewards: PairArray, allowed: PairMask, offset: float = 0
) -> tuple[float, Policy]:
    """Maximises the expected discounted sum of rewards from the start distribution.

    Args:
        threat: The threat model.
        rewards: One-step rewards `[states, actions]`.
        allowed: Mask of the pairs that a policy may take.
        offset: A constant that is added to the return.

    Returns:
        The maximum, rounded up by the tolerance of policy iteration, and a policy that attains it.
    """
    solution = threat.model.solve_optimum(-rewards, allowed)
    start, error = threat.baseline.start, 4 * threat.baseline.relative_error
    rounding = error * (abs(offset) + start @ np.abs(solution.values))
    return float(offset - start @ solution.values + rounding), solution.policy


def _bound_max_norm(threat: Threat, allowed: PairMask) -> float:
    """Bounds the weighted max norm of m - m*, each entry of m being at most `max_visits`."""
    visits, max_visits = threat.baseline.visits, threat.baseline.max_visits[:, None]
    differences = np.maximum(visits, (max_visits - visits) * allowed)
    return float((differences * threat.inverse_weights).max())


def _iter_l2_bounds(
    threat: Threat, budget: float, allowed: PairMask, max_regret: float
) -> Iterator[tuple[float, Policy]]:
    """Bounds each squared entry of m - m* by its chord from 0 to `max_visits`.

    If the chords sum to c(m), then regret**2 <= c(m), and so for any slope b >= 0,
    regret**2 - b regret is at most the maximum over the policies of c(m) - b regret(m).
    """
    visits, max_visits = threat.baseline.visits, threat.baseline.max_visits[:, None]
    squared_weights: PairArray = (budget * threat.inverse_weights) ** 2
    step_terms = squared_weights * (max_visits - 2 * visits)
    constant = float((squared_weights * visits**2).sum())
    for fraction in (0, 0.5, 0.9):
        slope = fraction * max_regret
        maximum, policy = maximise_return(
            threat, step_terms - slope * threat.gaps, allowed, constant
        )
        bound = slope / 2 + max(slope**2 / 4 + maximum, 0) ** 0.5
        max_regret = min(max_regret, bound)
        yield bound, policy
