"""Selects the state whose protection most increases the regret radius."""

import numpy as np

from jaxrl_poison.tabular.certification.regret.radius import RegretRadius, compute_regret_interval
from jaxrl_poison.tabular.certification.regret.witness_search import RegretWitnessSearch
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import Indices

_MAX_EXHAUSTIVE_STATES = 12
"""Up to this many states, every state is a candidate, and is evaluated until it is ruled out."""
_CANDIDATE_COUNT = 4


def select_protection(
    threat: Threat, regret_radius: RegretRadius, max_nodes: int
) -> tuple[int, Threat, RegretRadius]:
    """Compares candidate states by the smallest harmful attack that their protection leaves.

    A quick witness bounds each candidate's regret radius from above. So a full search is needed
    only for the candidates whose bound exceeds the best result so far.

    Args:
        threat: The threat model.
        regret_radius: Its regret radius, which must have a witness.
        max_nodes: The maximum number of branch-and-bound nodes for each candidate.

    Returns:
        The index of the state, the threat with it protected, and the regret radius of that threat.
    """
    is_exhaustive = threat.model.num_states <= _MAX_EXHAUSTIVE_STATES
    states = _rank_states(threat, regret_radius)[: None if is_exhaustive else _CANDIDATE_COUNT]
    searches: dict[int, RegretWitnessSearch] = {}
    for state in states.tolist():
        search = RegretWitnessSearch(threat.protect_state(state), regret_radius.tolerance)
        search.try_direction(threat.model.mdp.sign * regret_radius.witness)
        if threat.model.is_small:
            search.try_policy(np.maximum(regret_radius.policy, 0))
        searches[state] = search
        if threat.monitor.should_stop():
            break

    best = None
    for state in sorted(searches, key=lambda state: -searches[state].size):
        search = searches[state]
        if best is None or search.size > best[2].upper * (1 + RELATIVE_ACCURACY):
            result = compute_regret_interval(search, max_nodes, regret_radius.lower)
            if best is None or result.upper > best[2].upper * (1 + RELATIVE_ACCURACY):
                best = state, search.threat, result
        if not is_exhaustive or threat.monitor.should_stop():
            break
    assert best is not None  # A witness perturbs some state, which is a candidate.
    return best


def adopt_witness(threat: Threat, radius: RegretRadius, next_radius: RegretRadius) -> RegretRadius:
    """Restarts the search from the witness of a more protected threat, if that is smaller.

    Args:
        threat: The threat model.
        radius: Its regret radius.
        next_radius: The regret radius with one more state protected.

    Returns:
        The regret radius of `threat`, with the smallest witness that is known or found.
    """
    if radius.exact or next_radius.upper >= radius.upper:
        return radius
    search = RegretWitnessSearch(threat, radius.tolerance)
    search.try_direction(threat.model.mdp.sign * next_radius.witness)
    restarted = compute_regret_interval(search, 0, radius.lower)
    is_improved = restarted.upper < next_radius.upper
    return restarted if is_improved else next_radius._replace(lower=radius.lower)


def _rank_states(threat: Threat, regret_radius: RegretRadius) -> Indices:
    """Orders the attackable states by how much the witness favours its policy in each."""
    model, baseline = threat.model, threat.baseline
    visits = model.make_policy_mask(regret_radius.policy) * regret_radius.visits[:, None]
    gains = (model.mdp.sign * regret_radius.witness * (baseline.visits - visits)).sum(-1)
    states = np.flatnonzero(threat.inverse_weights.any(-1))
    return states[np.argsort(-gains[states], kind="stable")]
