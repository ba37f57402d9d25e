"""Attackers who substitute the action or the observed state (McMahan et al. 2024).

At each step the attacker may act with probability `budget`. Either attack only makes the agent
follow another policy of the true model, so at discount 1 every episode still terminates.
"""

from abc import ABC, abstractmethod

import numpy as np
from jaxtyping import Int

from jaxrl_poison.errors import prefix_errors
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy, StateArray
from jaxrl_poison.tabular.exact.host_solver import LinearSolver
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.surfaces.arguments import Substitutions, parse_substitutions
from jaxrl_poison.tabular.surfaces.iteration import Evaluation, ImprovementTest

_NO_SUBSTITUTE = -1


class _SubstitutionAdversary(ABC):
    """Solves the attacker's MDP, whose actions are those that it can make the agent execute."""

    def __init__(self, model: SparseModel, is_attackable: PairMask) -> None:
        self.model, self._is_attackable, self._solver = model, is_attackable, LinearSolver()

    @abstractmethod
    def _list_substitutes(self, policy: Policy) -> Int[np.ndarray, "states actions"]:
        """Returns a substitute that causes each action, or `_NO_SUBSTITUTE`."""

    @abstractmethod
    def _get_clean_strategy(self, policy: Policy) -> Int[np.ndarray, " states"]:
        """Returns the strategy that substitutes nothing."""

    def evaluate_policy(self, policy: Policy, budget: float) -> Evaluation:
        """Computes the worst case of `policy` by policy iteration over the executed actions."""
        model, states, test = self.model, self.model.states, ImprovementTest(self.model)
        substitutes = self._list_substitutes(policy)
        is_possible = (substitutes != _NO_SUBSTITUTE) & model.available
        is_possible &= self._is_attackable[states, policy][:, None]
        is_possible[states, policy] = True
        executed = policy
        while True:
            values = self._evaluate_mixture(policy, executed, budget)
            q = model.apply_backup(model.costs, values)
            worst = np.where(is_possible, q, -np.inf).argmax(-1)
            magnitudes = model.apply_backup(abs(model.costs), abs(values))
            is_improved = test.find_improvements(
                values,
                budget * (q[states, worst] - q[states, executed]),
                budget * (magnitudes[states, worst] + magnitudes[states, executed]),
            )
            if not is_improved.any():
                break
            executed = np.where(is_improved, worst, executed)
        backup = (1 - budget) * q[states, policy] + budget * q[states, worst]
        clean_strategy = self._get_clean_strategy(policy)
        strategy = np.where(executed == policy, clean_strategy, substitutes[states, executed])
        strategy[~model.nonterminal] = -1
        residual = float(abs(backup - values).max())
        return Evaluation(values, strategy, residual, np.zeros(len(states), bool))

    def _evaluate_mixture(self, policy: Policy, executed: Policy, budget: float) -> StateArray:
        model = self.model
        selected_pairs, executed_pairs = map(model.get_pair_indices, (policy, executed))
        transitions, costs = (
            (1 - budget) * table[selected_pairs] + budget * table[executed_pairs]
            for table in (model.transitions, model.costs.ravel())
        )
        return self._solver.solve_system(transitions, costs)


class ActionAdversary(_SubstitutionAdversary):
    """An attacker who sees the selected action and executes another.

    Args:
        model: The true model.
        is_attackable: Mask of the selected pairs that may be overridden.
        allowed: Tuples (state, executed action) or (state, selected action, executed action), or
            None for every available action.

    Raises:
        InputError: If `allowed` is malformed or has an unavailable action.
    """

    def __init__(
        self, model: SparseModel, is_attackable: PairMask, allowed: Substitutions | None
    ) -> None:
        super().__init__(model, is_attackable)
        # [states, selected action or 1, executed action]
        self._is_allowed = model.available[:, None, :]
        if allowed is not None:
            state, *actions = parse_substitutions(model.mdp, allowed, "action").T
            for action in actions:
                for row in np.flatnonzero(~model.available[state, action])[:1]:
                    with prefix_errors("allowed"):
                        model.mdp.get_pair_index(state[row], action[row])
            num_states, num_actions = model.mdp.shape
            has_selected = len(actions) == 2
            shape = (num_states, num_actions if has_selected else 1, num_actions)
            self._is_allowed = np.zeros(shape, bool)
            self._is_allowed[state, actions[0] if has_selected else 0, actions[-1]] = True

    def compute_q(self, values: StateArray, budget: float) -> tuple[PairArray, PairArray]:
        """Returns the worst-case Q `[states, actions]` under `values`, and its terms' magnitude."""
        model = self.model
        q = model.apply_backup(model.costs, values)
        worst_q = np.maximum(q, np.where(self._is_allowed, q[:, None, :], -np.inf).max(-1))
        worst_q = np.where(self._is_attackable, (1 - budget) * q + budget * worst_q, q)
        return worst_q, abs(worst_q) + model.apply_backup(abs(model.costs), abs(values))

    def _list_substitutes(self, policy: Policy) -> Int[np.ndarray, "states actions"]:
        selected = np.minimum(policy, self._is_allowed.shape[1] - 1)
        actions = np.arange(self.model.mdp.num_actions)
        return np.where(self._is_allowed[self.model.states, selected], actions, _NO_SUBSTITUTE)

    def _get_clean_strategy(self, policy: Policy) -> Int[np.ndarray, " states"]:
        return policy


class ObservationAdversary(_SubstitutionAdversary):
    """An attacker who shows a false state, in which the agent looks up its action.

    A terminal state is never shown, nor a state whose action is unavailable in the true state.

    Args:
        model: The true model.
        is_attackable: Mask of the pairs (true state, the policy's action) that may be attacked.
        allowed: Tuples (state, shown state), or None for every state.

    Raises:
        InputError: If `allowed` is malformed.
    """

    def __init__(
        self, model: SparseModel, is_attackable: PairMask, allowed: Substitutions | None
    ) -> None:
        super().__init__(model, is_attackable)
        self._allowed = (
            None if allowed is None else parse_substitutions(model.mdp, allowed, "state")
        )

    def count_excluded(self, policy: Policy) -> int:
        """Counts the allowed tuples whose shown state gives no action that the true state has."""
        model = self.model
        if self._allowed is None:
            action_counts = model.make_policy_mask(policy).sum(0)
            return int((~model.available[model.nonterminal] @ action_counts).sum())
        state, shown = np.unique(self._allowed, axis=0).T
        is_usable = model.nonterminal[shown] & model.available[state, policy[shown]]
        return int((model.nonterminal[state] & ~is_usable).sum())

    def _list_substitutes(self, policy: Policy) -> Int[np.ndarray, "states actions"]:
        model = self.model
        if self._allowed is None:
            is_taken = model.make_policy_mask(policy)
            shown_by_action = np.where(is_taken.any(0), is_taken.argmax(0), _NO_SUBSTITUTE)
            return np.broadcast_to(shown_by_action, model.mdp.shape)
        state, shown = self._allowed[model.nonterminal[self._allowed[:, 1]]].T
        substitutes = np.full(model.mdp.shape, _NO_SUBSTITUTE)
        substitutes[state, policy[shown]] = shown
        return substitutes

    def _get_clean_strategy(self, policy: Policy) -> Int[np.ndarray, " states"]:
        return self.model.states
