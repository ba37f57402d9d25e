"""Best-first branch and bound over the optimal policy of the falsified model."""

import numpy as np

from jaxrl_poison.tabular.certification.node_queue import NodeQueue
from jaxrl_poison.tabular.certification.relaxation import RelaxedSolution
from jaxrl_poison.tabular.certification.sensitivity import find_reachable_states
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.certification.witness_search import WitnessSearch
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy, StateMask
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel

_TIGHTENING_ITERATIONS = 8


def run_branch_and_bound(search: WitnessSearch, lower_bound: float, max_nodes: int) -> float:
    """Tightens the lower bound on the radius, and improves the incumbent of `search` in place.

    Args:
        search: The threat, the goal and the incumbent.
        lower_bound: A lower bound that is already certified.
        max_nodes: The maximum number of relaxations to solve.

    Returns:
        A lower bound on the size of every witness below `search.pruning_threshold`; inf if there is
        none.
    """
    threat, goal, queue = search.threat, search.goal, NodeQueue(search.threat)
    model, bounds = threat.model, _compute_incumbent_bounds(search)
    goal_pairs = np.flatnonzero(goal.pairs).tolist()
    if goal.requires_all:
        queue.add_root(lower_bound, tuple(goal_pairs))
    else:
        for pair in goal_pairs:
            queue.add_root(max(lower_bound, bounds.min_sizes.flat[pair]), (pair,))
    nodes = queue.pop_nodes(max_nodes, lambda: search.pruning_threshold)
    for node_index, (parent_bound, is_fixed) in enumerate(nodes):
        if search.size < 0.99 * bounds.max_size:
            bounds = _compute_incumbent_bounds(search)
        caps = bounds.compute_caps(is_fixed)
        relaxed = search.relaxation.solve_with_caps(caps, search.pruning_threshold)
        node_bound = max(parent_bound, relaxed.lower_bound)
        if node_bound < search.pruning_threshold:
            search.update_incumbent(relaxed.delta)
        if node_bound >= search.pruning_threshold:
            continue

        allowed = np.where(is_fixed.any(-1, keepdims=True), is_fixed, bounds.allowed)
        sources = (is_fixed & goal.pairs).any(-1)
        policy = model.solve_optimum(threat.gaps + relaxed.delta, allowed).policy
        state = _select_branching_state(model, caps, relaxed, policy, sources)
        if state is None or (is_fixed <= goal.pairs).all() or node_index % 4 == 0:
            search.try_policy(policy, sources)
        if state is None:
            queue.add_leaf(node_bound)
        else:
            queue.add_children(is_fixed, state, allowed, np.maximum(node_bound, bounds.min_sizes))
    return queue.get_lower_bound()


def _compute_incumbent_bounds(search: WitnessSearch) -> IncumbentBounds:
    allowed = search.goal.get_allowed_pairs(search.threat.model.available)
    return IncumbentBounds(search.threat, allowed, search.size)


class IncumbentBounds:
    """Bounds that hold for every perturbation that is smaller than the incumbent.

    A pair's advantage is by how much it is better than the baseline's action in the falsified
    model, per unit of size.

    Attributes:
        max_size: The size of the incumbent.
        min_sizes: The size `[states, actions]` below which each pair cannot be optimal.
        allowed: Mask `[states, actions]` of the pairs that an optimal policy may need.
    """

    def __init__(self, threat: Threat, allowed: PairMask, max_size: float) -> None:
        """Computes the bounds, given that `allowed` contains an optimal policy up to `max_size`."""
        model, self.max_size = threat.model, max_size
        lipschitz = threat.compute_lipschitz_bound(allowed, self.max_size)
        self.min_sizes = threat.compute_radius_bounds(lipschitz)
        self.allowed = allowed & (self.min_sizes < self.max_size)
        self._policy_mask = threat.policy_mask
        self._max_advantages = np.maximum(lipschitz - threat.gaps / self.max_size, 0)
        self._local_advantages = threat.local_lipschitz - threat.gaps / self.max_size
        # `[states, actions, states]`: what an advantage in another state adds to that of a pair.
        self._coupling = None
        if model.is_small:
            visits = (model.transitions @ threat.baseline.inverse).reshape(*threat.gaps.shape, -1)
            self._coupling = np.maximum(visits - visits[model.states, threat.policy][:, None], 0)

    def compute_caps(self, is_fixed: PairMask) -> PairArray:
        """Caps the fixed pairs at 0, and each baseline pair at its state's largest advantage."""
        advantages = self._max_advantages
        for _ in range(_TIGHTENING_ITERATIONS):
            state_advantages = np.minimum(
                (advantages * self.allowed).max(-1), np.where(is_fixed, advantages, np.inf).min(-1)
            )
            if self._coupling is not None:
                propagated = self._local_advantages + self._coupling @ state_advantages
                advantages = np.minimum(advantages, propagated).clip(0)
        return np.where(is_fixed, 0, np.where(self._policy_mask, state_advantages[:, None], np.inf))


def _select_branching_state(
    model: SparseModel,
    caps: PairArray,
    relaxed: RelaxedSolution,
    policy: Policy,
    sources: StateMask,
) -> int | None:
    """Returns the unfixed state whose underestimated value most affects the bound, if any does."""
    is_reachable = find_reachable_states(model, policy, sources)
    candidates = np.flatnonzero(is_reachable & model.nonterminal & (caps > 0).all(-1))
    visits = model.compute_state_visits(policy, 1.0 * sources)
    sensitivity = relaxed.cap_sensitivity / (relaxed.cap_sensitivity.max() or 1)
    bellman_residuals = np.where(model.available, relaxed.gaps, np.inf).min(-1).clip(0, 1e300)
    scores = (sensitivity + 1e-3 * visits / visits.max()) * bellman_residuals
    return int(candidates[scores[candidates].argmax()]) if len(candidates) else None
