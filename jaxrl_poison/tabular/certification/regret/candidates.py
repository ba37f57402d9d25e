"""Verifies the regret of a perturbation, and proposes perturbations that may cause more."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.certification.relaxation import Relaxation
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairArray, Policy, StateArray

_MAX_NEIGHBOURS = 3
_MIN_WITNESS_GAP = 1e-11
"""A witness excludes an action only by a gap of this fraction of the two Q-values' terms."""


class LearnedPolicy(NamedTuple):
    """The optimal policy of a falsified model that has the least true regret.

    Attributes:
        policy: Action indices `[states]`.
        regret: Its regret from the start distribution.
        state_regrets: Its regret from each state, `[states]`.
        falsified_gaps: The gaps `[states, actions]` of the falsified model.
    """

    policy: Policy
    regret: float
    state_regrets: StateArray
    falsified_gaps: PairArray


def solve_falsified(threat: Threat, delta: PairArray) -> LearnedPolicy:
    """Solves a falsified model, and breaks its ties and near ties against the attacker.

    Args:
        threat: The threat model.
        delta: The perturbation `[states, actions]` of the costs.

    Returns:
        The policy, whose regret every learner of an optimal policy incurs at least.
    """
    model, costs = threat.model, threat.gaps + delta
    q, values, policy = model.solve_optimum(costs)
    magnitudes = model.apply_backup(np.abs(costs), model.evaluate_policy(np.abs(costs), policy))
    magnitudes += magnitudes[model.states, policy][:, None]
    tolerance = max(_MIN_WITNESS_GAP, threat.baseline.relative_error) * magnitudes
    falsified_gaps = q - values[:, None]
    falsified_gaps *= model.available & (falsified_gaps > tolerance)
    _, regrets, policy = model.solve_optimum(threat.gaps, model.available & (falsified_gaps <= 0))
    return LearnedPolicy(policy, float(threat.baseline.start @ regrets), regrets, falsified_gaps)


class CandidateGenerator:
    """Proposes directions of attack, and solves each policy's program at most once."""

    def __init__(self, threat: Threat) -> None:
        self._threat = threat
        self._relaxation = Relaxation(threat) if threat.model.is_small else None
        self._policy_attacks: dict[bytes, PairArray] = {}

    def iter_directions(self, policy: Policy) -> Iterator[PairArray]:
        """Yields perturbations `[states, actions]` that favour `policy` over the baseline."""
        threat, model, start = self._threat, self._threat.model, self._threat.baseline.start
        gradient = threat.baseline.visits - model.compute_pair_visits(policy, start)
        yield threat.compute_ascent_direction(gradient)
        if threat.norm == "linf":
            # Raising the costs of all other pairs does not increase the max norm.
            gradient = np.where(model.make_policy_mask(policy), gradient, 1)
            yield threat.compute_ascent_direction(gradient)
        if self._relaxation is not None:
            if (key := policy.tobytes()) not in self._policy_attacks:
                self._policy_attacks[key] = self._relaxation.find_policy_attack(policy, start > 0)
            yield self._policy_attacks[key]

    def iter_neighbours(self, learned: LearnedPolicy, size: float) -> Iterator[Policy]:
        """Yields the policy that `size` teaches with one action changed, most harmful first."""
        threat, model = self._threat, self._threat.model
        policy, _, regrets, falsified_gaps = learned
        visits = model.compute_state_visits(policy, threat.baseline.start)
        regret_increase = model.apply_backup(threat.gaps, regrets) - regrets[:, None]
        regret_increase *= visits[:, None] * (model.available & ~model.make_policy_mask(policy))
        lipschitz = np.maximum(threat.local_lipschitz, threat.inverse_weights.max())
        priorities = (regret_increase / (falsified_gaps / lipschitz + 0.01 * size) ** 2).ravel()
        for pair in np.argsort(-priorities)[: _MAX_NEIGHBOURS if model.is_small else 1]:
            if priorities[pair] > 0:
                state, action = divmod(pair, model.mdp.num_actions)
                yield np.where(model.states == state, action, policy)
