"""Proposes harmful perturbations by projected gradient ascent on the regret of a softmax policy.

Nothing here is certified: the result is only a direction for the witness searches to verify. So the
linear systems are not solved, but each advances by a few sweeps in every step.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairArray, StateArray

type _PairVector = Float[np.ndarray, " available_pairs"]

_MAX_STEPS = 400
_SWEEPS_PER_STEP = 3


class Schedule(NamedTuple):
    """The first and last values of an ascent, between which it interpolates geometrically.

    Attributes:
        temperatures: Softmax temperatures, relative to the largest entry of the perturbation.
        learning_rates: Step lengths, relative to the unit ball.
    """

    temperatures: tuple[float, float]
    learning_rates: tuple[float, float]


EXPLORATION = Schedule((1.5, 0.01), (0.4, 0.02))
"""Starts so hot that the initial perturbation hardly matters."""
REFINEMENT = Schedule((0.2, 0.01), (0.2, 0.01))
"""Stays near the initial perturbation."""


def ascend_regret(
    threat: Threat, delta: PairArray, schedule: Schedule, target_regret: float | None = None
) -> PairArray:
    """Improves a perturbation by gradient ascent, while the temperature decreases.

    Args:
        threat: The threat model.
        delta: The initial perturbation `[states, actions]`, which must not be zero.
        schedule: The temperatures and learning rates.
        target_regret: If given, the size adapts so that the regret tracks this value. Otherwise the
            size stays that of `delta`.

    Returns:
        A perturbation `[states, actions]` of the attackable pairs.
    """
    available, size = threat.model.available, threat.compute_size(delta)
    weights = threat.inverse_weights[available]
    # The perturbation is `size * weights * point`, with `point` in the unit ball.
    point = delta[available] / size / np.where(weights > 0, weights, 1)
    softmax_model = _SoftmaxModel(threat, delta)
    momentum, second_moment = np.zeros((2, len(point)))
    step_count = min(_MAX_STEPS, 4 * threat.model.num_states)
    temperatures = np.geomspace(*schedule.temperatures, step_count)
    learning_rates = np.geomspace(*schedule.learning_rates, step_count)
    for temperature, learning_rate in zip(temperatures, learning_rates, strict=True):
        if threat.monitor.should_stop():
            break
        entries = size * weights * point
        regret, gradient = softmax_model.advance(entries, temperature * np.abs(entries).max())
        if not (scale := np.abs(gradient * weights).max()) > 0:
            break
        gradient *= weights / scale
        momentum = 0.7 * momentum + 0.3 * gradient
        if threat.norm == "linf":
            second_moment = 0.9 * second_moment + 0.1 * gradient**2
            point = (point + learning_rate * momentum / (second_moment**0.5 + 1e-30)).clip(-1, 1)
        elif threat.norm == "l2":
            point = point + learning_rate * momentum / np.linalg.norm(momentum)
            point /= np.linalg.norm(point)
        else:
            point = _project_to_l1_ball(point + learning_rate * np.abs(point).max() * momentum)
        if target_regret:
            size *= np.clip(target_regret / max(regret, 1e-300), 0.5, 2) ** 0.1
    result = np.zeros(delta.shape)
    result[available] = size * weights * point
    return result


def _project_to_l1_ball(point: _PairVector) -> _PairVector:
    magnitudes = np.sort(np.abs(point))[::-1]
    threshold = ((magnitudes.cumsum() - 1) / np.arange(1, len(point) + 1)).max()
    return np.sign(point) * np.maximum(np.abs(point) - max(threshold, 0), 0)


class _SoftmaxModel:
    """Estimates of the values and visits of the softmax policy, over the available pairs only."""

    def __init__(self, threat: Threat, delta: PairArray) -> None:
        model, pairs = threat.model, np.flatnonzero(threat.model.available)
        self._transitions = model.transitions[pairs]
        self._transposed = self._transitions.T
        self._gaps, self._start = threat.gaps.flat[pairs], threat.baseline.start
        self._states = pairs // model.mdp.num_actions
        _, self._first_pairs, self._segments = np.unique(
            self._states, return_index=True, return_inverse=True
        )
        _, self._values, policy = model.solve_optimum(threat.gaps + delta)
        self._regrets = model.evaluate_policy(threat.gaps, policy)
        self._visits = model.compute_state_visits(policy, self._start)
        self._adjoint = np.zeros(model.num_states)

    def advance(self, delta: _PairVector, temperature: float) -> tuple[float, _PairVector]:
        """Updates the estimates for `delta`. Returns the regret, and a multiple of its gradient."""
        for _ in range(_SWEEPS_PER_STEP):
            q = self._gaps + delta + self._transitions @ self._values
            min_q = np.minimum.reduceat(q, self._first_pairs)[self._segments]
            policy = np.exp((min_q - q) / temperature)
            policy /= self._sum_by_state(policy)[self._states]
            self._values = self._sum_by_state(policy * q)
            pair_regrets = self._gaps + self._transitions @ self._regrets
            self._regrets = self._sum_by_state(policy * pair_regrets)
            pair_visits = policy * self._visits[self._states]
            self._visits = self._start + self._transposed @ pair_visits
            gradient = pair_visits * (self._regrets[self._states] - pair_regrets)
            gradient += policy * self._adjoint[self._states]
            self._adjoint = self._transposed @ gradient
        return float(self._start @ self._regrets), gradient

    def _sum_by_state(self, entries: _PairVector) -> StateArray:
        return np.bincount(self._states, entries, len(self._start))
