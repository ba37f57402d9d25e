"""The solution of the true model, and what the bounds derive from it whatever the threat."""

import functools
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.certification import arguments, sensitivity
from jaxrl_poison.tabular.exact.array_types import Indices, PairArray, PairMask, Policy, StateArray
from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.payoff_scale import PROHIBITIVE_RATIO, compute_scale_from_gaps
from jaxrl_poison.tabular.exact.precision import EPSILON, check_dense_size
from jaxrl_poison.tabular.mdp import MDP

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_DENSE_ENTRIES = 2**23
"""The limit on the size of a stored array `[pairs, states]`."""
_MAX_VISIT_OPERATIONS = 6e9
_MAX_VISIT_SWEEPS = 500


class Baseline:
    """The solution of the true model, which threats with different protections share.

    Attributes:
        model: The true model.
        start: The start distribution `[states]`.
        values: Optimal values `[states]`, in costs.
        gaps: Non-negative optimal action gaps `[states, actions]`.
        undecided: Mask `[states, actions]` of the gaps that float64 cannot resolve.
        max_undecided_gap: How far rounding of the input can move any of those; 0 without one.
        policy: The baseline policy `[states]`: the first optimal action of each state.
        relative_error: The rounding error of a bound that is computed by linear solves.
    """

    def __init__(self, mdp: MDP) -> None:
        check_dense_size(mdp.num_states)
        self.model, self.start = arguments.make_sparse_model(mdp), np.asarray(mdp.start)
        gaps, self.values, resolution, self.undecided = compute_action_gaps(self.model)
        self.gaps = np.maximum(gaps, 0)
        self.max_undecided_gap = float(resolution[self.undecided].max(initial=0))
        self.policy = self.model.select_greedy_policy(self.gaps)
        self.relative_error = 4 * EPSILON * self.model.horizon

    def compute_visits(self, policy: Policy) -> StateArray:
        """Computes a policy's discounted visits; exactly 0 in terminal and unreachable states."""
        is_reachable = sensitivity.find_reachable_states(self.model, policy, self.start > 0)
        visits = self.model.compute_state_visits(policy, self.start)
        return np.maximum(visits, 0) * (is_reachable & self.model.nonterminal)

    @functools.cached_property
    def visits(self) -> PairArray:
        """The occupancy measure of the baseline policy, from the start distribution."""
        return self.model.make_policy_mask(self.policy) * self.compute_visits(self.policy)[:, None]

    @functools.cached_property
    def ordinary_pairs(self) -> PairMask:
        """The available pairs, without those that a prohibitive penalty forbids."""
        model = self.model
        scale = compute_scale_from_gaps(self.gaps, model.costs, model.available)
        return model.available & (self.gaps <= PROHIBITIVE_RATIO * scale)

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "states states"]:
        """(I - discount P)^-1 for the baseline policy."""
        return sensitivity.compute_inverse_columns(self.model, self.policy, self.model.states)

    @functools.cached_property
    def excess_transitions(self) -> csr_array:
        """The positive part `[pairs, states]` of each pair's transitions minus the policy's."""
        transitions = self.model.sparse_transitions
        policy_rows = np.repeat(self.model.get_pair_indices(self.policy), self.gaps.shape[1])
        return (transitions - transitions[policy_rows]).maximum(0)

    @functools.cached_property
    def closest_sensitivities(self) -> tuple[Indices, Float[np.ndarray, "pairs states"]]:
        """The other pairs with the smallest gaps, as many as fit, and their sensitivities."""
        model = self.model
        pairs = np.flatnonzero(model.available & ~model.make_policy_mask(self.policy))
        pairs = pairs[np.argsort(self.gaps.flat[pairs])[: _MAX_DENSE_ENTRIES // model.num_states]]
        return pairs, sensitivity.compute_sensitivities(
            model, self.policy, pairs, model.states, self.inverse, has_protected_pairs=False
        )

    @functools.cached_property
    def max_visits(self) -> StateArray:
        """An upper bound `[states]` on the discounted visits to each state under any policy.

        It is value iteration for a unit reward in each state, from the baseline's values. The
        Bellman residual times the horizon covers whatever the sweeps leave.
        """
        model, pairs = self.model, np.flatnonzero(self.model.available)
        if len(pairs) * model.num_states > _MAX_DENSE_ENTRIES:
            return np.full(model.num_states, model.horizon)
        transitions, values = model.transitions[pairs], self.inverse.copy()
        states, first_pairs = np.unique(pairs // model.mdp.num_actions, return_index=True)
        sweep_operations = (transitions.size + 10 * len(pairs)) * model.num_states
        for _ in range(
            int(np.clip(_MAX_VISIT_OPERATIONS / sweep_operations, 1, _MAX_VISIT_SWEEPS))
        ):
            # This is 10 times as fast as `np.maximum.reduceat` along the first axis.
            updated = np.array([q.max(0) for q in np.split(transitions @ values, first_pairs[1:])])
            updated[np.arange(len(states)), states] += 1
            remainders = model.horizon * (updated - values[states]).max(0).clip(0)
            values[states] = updated
            if (remainders <= 0.01 * (visits := self.start @ values)).all():
                break
        return np.minimum(visits + remainders, model.horizon) * (1 + 4 * self.relative_error)
