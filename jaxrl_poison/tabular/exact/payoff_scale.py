"""A scale for default margins and budgets that is robust to payoff offsets and large penalties."""

import numpy as np
from jaxtyping import Bool, Float

from jaxrl_poison.tabular.exact.gap_refinement import compute_action_gaps
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.mdp import MDP

PROHIBITIVE_RATIO = 1e4
"""An action gap this many times the typical payoff or gap marks a forbidden action."""


def _compute_lower_median(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Reduces the last axis over the entries in `mask`; infinite where there is none."""
    sorted_values = np.sort(np.where(mask, values, np.inf), axis=-1)
    median_index = np.maximum(mask.sum(-1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(sorted_values, median_index, -1)[..., 0]


def compute_scale_from_gaps(
    gaps: Float[np.ndarray, "*models states actions"],
    payoffs: Float[np.ndarray, "*models states actions"],
    available: Bool[np.ndarray, "*models states actions"],
) -> Float[np.ndarray, "*models"]:
    """Computes `compute_payoff_scale` for models that are already solved.

    Args:
        gaps: Optimal action gaps `[..., states, actions]`; exactly 0 under a tie.
        payoffs: Expected payoffs `[..., states, actions]`.
        available: Mask `[..., states, actions]` of available pairs.

    Returns:
        Positive scales `[...]`.
    """
    smallest_gaps = np.where(available & (gaps > 0), gaps, np.inf).min(-1)
    gaps, payoffs, available = (
        table.reshape(*table.shape[:-2], -1) for table in (gaps, payoffs, available)
    )
    nonzero = available & (payoffs != 0)
    magnitude = np.minimum(
        _compute_lower_median(np.abs(payoffs), nonzero),
        _compute_lower_median(np.abs(payoffs), nonzero & (gaps == 0)),
    )
    deviations = np.abs(payoffs - _compute_lower_median(payoffs, available)[..., None])
    penalty_threshold = PROHIBITIVE_RATIO * magnitude[..., None]
    candidates = [
        _compute_lower_median(smallest_gaps, smallest_gaps < penalty_threshold),
        _compute_lower_median(smallest_gaps, smallest_gaps < np.inf),
        _compute_lower_median(
            deviations, (deviations > 0) & (deviations < penalty_threshold) & available
        ),
        magnitude,
    ]
    return np.select([candidate < np.inf for candidate in candidates], candidates, 1.0)


def compute_payoff_scale(mdp: MDP) -> float:
    """Computes the typical action gap: the lower median over states of their smallest positive gap.

    Prohibitive gaps count only if there is no other. A model with no positive gap gets the median
    absolute deviation of its payoffs, else their magnitude, else 1.

    Args:
        mdp: The model.

    Returns:
        A positive number in the units of the payoffs.
    """
    model = SparseModel(mdp)
    gaps = compute_action_gaps(model).gaps
    return float(compute_scale_from_gaps(gaps, model.costs, model.available))
