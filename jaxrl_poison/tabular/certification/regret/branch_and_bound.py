"""Best-first branch and bound over the learned policy, for the regret radius."""

import numpy as np

from jaxrl_poison.tabular.certification.branch_and_bound import IncumbentBounds
from jaxrl_poison.tabular.certification.node_queue import NodeQueue
from jaxrl_poison.tabular.certification.regret.teachable_pairs import find_teachable_pairs
from jaxrl_poison.tabular.certification.regret.upper_bounds import maximise_return
from jaxrl_poison.tabular.certification.regret.witness_search import RegretWitnessSearch
from jaxrl_poison.tabular.certification.relaxation import Relaxation
from jaxrl_poison.tabular.certification.sensitivity import find_reachable_states
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairMask, Policy


def run_regret_branch_and_bound(
    search: RegretWitnessSearch, lower_bound: float, max_nodes: int
) -> float:
    """Tightens the lower bound on the regret radius, and improves the incumbent of `search`.

    A node fixes the learned action in some states. It is pruned if making those actions optimal
    costs as much as the incumbent, or if no completion of them has a regret above the tolerance.

    Args:
        search: The threat, the tolerance and the incumbent.
        lower_bound: A lower bound that is already certified.
        max_nodes: The maximum number of nodes to expand.

    Returns:
        A lower bound on the size of every witness below `search.pruning_threshold`; inf if there is
        none.
    """
    threat, queue = search.threat, NodeQueue(search.threat)
    relaxation, bounds = Relaxation(threat), _compute_incumbent_bounds(search)
    queue.add_root(lower_bound, ())
    for node_bound, is_fixed in queue.pop_nodes(max_nodes, lambda: search.pruning_threshold):
        if search.size < 0.99 * bounds.max_size:
            bounds = _compute_incumbent_bounds(search)
        allowed = np.where(is_fixed.any(-1, keepdims=True), is_fixed, bounds.allowed)
        max_regret, policy = maximise_return(threat, threat.gaps, allowed)
        if max_regret <= search.max_regret:
            continue
        if threat.gaps[is_fixed].any():
            caps = bounds.compute_caps(is_fixed)
            relaxed = relaxation.solve_with_caps(caps, search.pruning_threshold)
            if (node_bound := max(node_bound, relaxed.lower_bound)) < search.pruning_threshold:
                search.try_direction(relaxed.delta)
        if node_bound >= search.pruning_threshold:
            continue
        if (state := _select_branching_state(threat, policy, is_fixed)) is None:
            search.try_policy(policy)
            queue.add_leaf(node_bound)
        else:
            queue.add_children(is_fixed, state, allowed, np.maximum(node_bound, bounds.min_sizes))
    return queue.get_lower_bound()


def _compute_incumbent_bounds(search: RegretWitnessSearch) -> IncumbentBounds:
    teachable = find_teachable_pairs(search.threat, search.size)
    return IncumbentBounds(search.threat, teachable, search.size)


def _select_branching_state(threat: Threat, policy: Policy, is_fixed: PairMask) -> int | None:
    """Returns the unfixed state in which `policy` loses most, or None if it visits none."""
    model, start = threat.model, threat.baseline.start
    is_reachable = find_reachable_states(model, policy, start > 0)
    candidates = np.flatnonzero(is_reachable & model.nonterminal & ~is_fixed.any(-1))
    gaps = threat.gaps[model.states, policy]
    scores = model.compute_state_visits(policy, start) * (gaps + 1e-3 * gaps[is_reachable].max())
    return int(candidates[scores[candidates].argmax()]) if len(candidates) else None
