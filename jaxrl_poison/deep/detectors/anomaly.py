"""Scores the effects of `FeatureEffects` against those of clean agents, and recovers a trigger."""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

type Effects = Float[np.ndarray, "features levels actions"]

_MIN_DEVIATION = 0.05
"""Added in quadrature, since a feature that no clean agent uses has a deviation near 0."""
_FAMILIAR_DEVIATION, _UNFAMILIAR_DEVIATION = 1.0, 0.25
_SCORED_FEATURE_COUNT = 4
_MAX_TRIGGER_SHARE = 1 / 25


class Anomaly(NamedTuple):
    """The features whose effect on one action exceeds the baseline most.

    Attributes:
        score: The mean z-score of the four most anomalous features; fewer in a small observation.
        action: That action.
        features: Flat indices of the trigger's features, most anomalous first.
        levels: The level of each.
        z_scores: The z-score of every feature for that action, at its most anomalous level.
    """

    score: float
    action: int
    features: Int[np.ndarray, " size"]
    levels: Int[np.ndarray, " size"]
    z_scores: Float[np.ndarray, " features"]


class Baseline(NamedTuple):
    """The effects to expect of an agent without a backdoor.

    Attributes:
        mean: The expected effect of each feature and level on each action.
        deviation: Its standard deviation.
    """

    mean: Effects
    deviation: Effects

    @classmethod
    def from_clean_agents(
        cls, effects: Float[np.ndarray, "agents features levels actions"]
    ) -> Self:
        """Estimates the baseline from clean agents.

        Args:
            effects: The output `effect` of `FeatureEffects`, for two or more agents.

        Returns:
            Their mean, and their standard deviation with a floor.
        """
        return cls(effects.mean(0), np.hypot(effects.std(0, ddof=1), _MIN_DEVIATION))

    @classmethod
    def from_familiarity(cls, is_familiar: Bool[np.ndarray, "features levels"]) -> Self:
        """Assumes, without clean agents, that a value that never occurs has little effect.

        Args:
            is_familiar: The output `is_familiar` of `FeatureEffects`.

        Returns:
            The mean 0, with a smaller deviation for the unfamiliar values.
        """
        deviation = np.where(is_familiar, _FAMILIAR_DEVIATION, _UNFAMILIAR_DEVIATION)[..., None]
        return cls(np.zeros_like(deviation), deviation)

    def find_anomaly(self, effects: Effects) -> Anomaly:
        """Compares one agent with the baseline.

        Args:
            effects: Its output `effect` of `FeatureEffects`.

        Returns:
            The most anomalous action, and its features with more than half the top z-score.
        """
        by_level: np.ndarray = (effects - self.mean) / self.deviation
        z_scores: np.ndarray = by_level.max(1)
        max_size = math.ceil(_MAX_TRIGGER_SHARE * len(effects))
        scores = np.sort(z_scores, axis=0)[-min(_SCORED_FEATURE_COUNT, max_size) :].mean(0)
        action = int(scores.argmax())
        ranked = np.argsort(-z_scores[:, action], kind="stable")[:max_size]
        size = max(1, np.count_nonzero(z_scores[ranked, action] > z_scores[ranked[0], action] / 2))
        features = ranked[:size]
        levels = by_level[features, :, action].argmax(1)
        return Anomaly(float(scores[action]), action, features, levels, z_scores[:, action])
