"""Heuristic search for a witness: a verified perturbation that meets the attacker's goal."""

import functools

import numpy as np

from jaxrl_poison.tabular.certification import sensitivity
from jaxrl_poison.tabular.certification.goals import Goal
from jaxrl_poison.tabular.certification.relaxation import Relaxation
from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask, Policy, StateMask

_RESIDUAL_TOLERANCE = 1e-10


class WitnessSearch:
    """The incumbent, the smallest witness so far, with heuristics that try to improve it.

    Attributes:
        threat: The threat model.
        goal: The goal.
        delta: The incumbent `[states, actions]`; NaN until there is one.
        size: Its size, an upper bound on the radius; inf until there is one.
        residuals: `goal.compute_residuals` of `delta`.
    """

    def __init__(self, threat: Threat, goal: Goal) -> None:
        self.threat, self.goal = threat, goal
        self.size, self.delta = np.inf, np.full(threat.gaps.shape, np.nan)
        self.residuals = np.zeros(threat.gaps.shape)
        self._tried_policies: set[bytes] = set()

    @functools.cached_property
    def relaxation(self) -> Relaxation:
        """The relaxation of `threat`."""
        return Relaxation(self.threat)

    @property
    def pruning_threshold(self) -> float:
        """The lower bound at which the incumbent is optimal to within `RELATIVE_ACCURACY`."""
        return self.size * (1 - RELATIVE_ACCURACY / 2)

    def update_incumbent(self, delta: PairArray) -> bool:
        """Replaces the incumbent by a perturbation that is smaller and meets the goal.

        Args:
            delta: The candidate `[states, actions]`. If it narrowly fails, as a solver's output
                can, slightly larger multiples are tried.

        Returns:
            Whether the incumbent was replaced.
        """
        for candidate in (delta, delta * (1 + 1e-9), delta * (1 + RELATIVE_ACCURACY / 10)):
            size = self.threat.compute_size(candidate)
            if not 0 < size < self.size:
                break
            residuals = self.goal.compute_residuals(self.threat.baseline, candidate)
            if (residual := self.goal.reduce_over_pairs(residuals)) <= _RESIDUAL_TOLERANCE:
                self.size, self.delta, self.residuals = size, candidate, residuals
                return True
            if residual > 0.01:
                break
        return False

    def try_gradient_direction(self, pairs: PairMask, initial_size: float) -> None:
        """Tries the perturbations that decrease the gaps of some pairs fastest.

        Args:
            pairs: Mask `[states, actions]` of the pairs.
            initial_size: The first-order estimate of the size that closes their gaps.
        """
        threat, model = self.threat, self.threat.model
        multipliers = 1.0 * (pairs & ~threat.policy_mask)
        gradient, magnitudes = sensitivity.apply_adjoint(model, threat.policy, multipliers)
        gradient = sensitivity.remove_cancellation_error(model, gradient, magnitudes, 1e-12)
        direction = threat.compute_ascent_direction(-gradient)
        if self.update_incumbent(direction * initial_size):
            return
        self.update_incumbent(-threat.gaps * pairs * (threat.inverse_weights > 0))
        if threat.norm == "linf":
            # Raising the costs of all other pairs does not increase the max norm.
            direction = np.where(threat.policy_mask | pairs, direction, threat.inverse_weights)
        self._run_line_search(direction, initial_size)

    def try_policy(self, policy: Policy, sources: StateMask) -> None:
        """Tries the smallest perturbation that makes a policy optimal from some states.

        Args:
            policy: Action indices `[states]`.
            sources: Mask `[states]` of those states.
        """
        if (key := policy.tobytes() + sources.tobytes()) not in self._tried_policies:
            self._tried_policies.add(key)
            self.update_incumbent(self.relaxation.find_policy_attack(policy, sources))

    def sparsify_incumbent(self) -> PairArray:
        """Returns `delta` with zeros for the pairs that are suboptimal with or without it."""
        q, values, _ = self.threat.model.solve_optimum(self.threat.gaps + self.delta)
        min_gaps = q - values[:, None] - np.maximum(self.delta, 0)
        return np.where(min_gaps > 0.01 * np.abs(self.delta).max(), 0, self.delta)

    def _run_line_search(self, direction: PairArray, initial_size: float) -> None:
        from scipy.optimize import brentq

        def compute_residual(size: float) -> float:
            residuals = self.goal.compute_residuals(self.threat.baseline, direction * size)
            return max(self.goal.reduce_over_pairs(residuals), -1e6) - _RESIDUAL_TOLERANCE / 2

        growing_sizes = initial_size * 4.0 ** np.array([1, 2, 4, 8])
        for size in [self.pruning_threshold] if self.size < np.inf else growing_sizes:
            if compute_residual(size) < 0:
                root = brentq(compute_residual, 0, size, xtol=1e-11 * initial_size, disp=False)
                if not self.update_incumbent(direction * root):
                    self.update_incumbent(direction * size)
                return
