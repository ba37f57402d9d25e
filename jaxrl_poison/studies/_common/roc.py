"""The area under a detector's ROC curve, and its 95% interval."""

import numpy as np
from jaxtyping import Float

_RESAMPLE_COUNT = 10_000
_TAIL_PROBABILITY = 0.025


def compute_auroc(
    negatives: Float[np.ndarray, " *a"], positives: Float[np.ndarray, " *b"]
) -> float:
    """Returns the probability that a positive scores above a negative. A tie counts half."""
    return float(_compare_scores(negatives, positives).mean())


def compute_auroc_interval(
    negatives: Float[np.ndarray, " seeds"], positives: Float[np.ndarray, "seeds variants"]
) -> dict[str, float]:
    """Computes the AUROC and its percentile bootstrap interval.

    The agents of one seed are dependent, so seeds are resampled. A bootstrap has no width if the
    classes are separated, so the interval is widened to the AUROCs that could give such a sample.

    Args:
        negatives: The score of each seed's clean agent.
        positives: The scores of each seed's poisoned agents.

    Returns:
        `mean`, `low` and `high`.
    """
    count = len(negatives)
    wins: np.ndarray = _compare_scores(negatives, positives).mean(-1)
    weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLE_COUNT)
    areas = np.einsum("ri,ij,rj->r", weights, wins, weights, optimize=True) / count**2
    low, high = np.quantile(areas, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    # Disjoint pairs are all ordered with probability AUROC ** count.
    separation_limit = _TAIL_PROBABILITY ** (1 / count)
    return {
        "mean": float(wins.mean()),
        "low": float(min(low, separation_limit)),
        "high": float(max(high, 1 - separation_limit)),
    }


def _compare_scores(negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Returns 1, 1/2 or 0 for each negative and each positive, by which of them is higher."""
    return (1 - np.sign(np.subtract.outer(negatives, positives))) / 2
