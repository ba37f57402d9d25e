"""Potential-based cost shaping in double-double arithmetic, on the host."""

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.exact.array_types import PairArray, StateArray
from jaxrl_poison.tabular.mdp import MDP

_SPLITTER = 2.0**27 + 1


def _add_exactly(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rounded sum and its rounding error (Knuth's two-sum)."""
    total = left + right
    right_part = total - left
    return total, (left - (total - right_part)) + (right - right_part)


def _split_significand(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two numbers of at most 26 significant bits whose sum is `value` (Veltkamp)."""
    scaled = _SPLITTER * value
    high = scaled - (scaled - value)
    return high, value - high


def _multiply_exactly(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rounded product and its rounding error (Dekker's two-product)."""
    product = left * right
    (left_high, left_low), (right_high, right_low) = map(_split_significand, (left, right))
    error = (left_high * right_high - product) + left_high * right_low + left_low * right_high
    return product, error + left_low * right_low


def shape_costs(
    mdp: MDP, costs: Float[np.ndarray, "states actions #outcomes"], potential: StateArray
) -> PairArray:
    """Computes E[cost + discount * potential(next state) - potential(state)] for each pair.

    Shaping changes no action gap (Ng et al. 1999). With approximate values as the potential the
    terms nearly cancel, so they are summed to about 32 digits and rounded once. Taking the
    expectation last makes the result insensitive to probabilities that sum to 1 only to rounding.

    Args:
        mdp: The transitions and the discount.
        costs: Costs `[states, actions, outcomes]`, or `[states, actions, 1]`.
        potential: Potential `[states]`. It is 0 after a termination.

    Returns:
        Shaped costs `[states, actions]`; 0 for an unavailable pair.
    """
    pairs = np.nonzero(mdp.available)
    successor, probability, terminates, costs = (
        np.asarray(table)[pairs]
        for table in (mdp.successor, mdp.probability, mdp.terminates, costs)
    )
    discounted = _multiply_exactly(np.asarray(mdp.discount, float), potential)
    next_high, next_low = (np.where(terminates, 0, part[successor]) for part in discounted)
    difference, difference_error = _add_exactly(next_high, -potential[pairs[0], None])
    term, term_error = _add_exactly(difference, costs)
    high, low = _multiply_exactly(probability, term)
    error = (low + probability * (next_low + difference_error + term_error)).sum(-1)
    while (term_count := high.shape[-1]) > 1:
        half = term_count // 2
        total, low = _add_exactly(high[..., :half], high[..., half : 2 * half])
        high, error = np.concatenate([total, high[..., 2 * half :]], -1), error + low.sum(-1)
    shaped = np.zeros(mdp.shape)
    shaped[pairs] = high[:, 0] + error
    return shaped
