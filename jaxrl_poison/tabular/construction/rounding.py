"""Tests whether probabilities sum to 1 within their rounding error."""

from collections.abc import Callable
from decimal import Decimal

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_ROUNDING_ERROR = 0.02
"""The largest accepted error of a sum, that of 6 x 0.17. More could hide a missing outcome."""

_FLOAT64_ERROR = 1e-12
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MIN_DECIMALS = 2
"""0.3 is read as 0.30. Otherwise a missing outcome of probability 0.1 would be within tolerance."""


def find_invalid_sums(
    group: Int[np.ndarray, " entries"],
    probability: Float[np.ndarray, " entries"],
    group_count: int,
    get_text: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Bool[np.ndarray, " groups"]:
    """Finds the distributions whose sum differs from 1 by more than their rounding error.

    Each non-zero entry may be off by half a unit in the last digit. The number of digits is the
    largest in the distribution, since writers drop trailing zeros: 1 with 0.004 is 1.000.

    Args:
        group: Index of the distribution to which each entry belongs.
        probability: Finite, non-negative float64 entries.
        group_count: Number of distributions.
        get_text: Maps entry indices to the numbers as written. By default a number is written
            with the fewest digits that identify it.

    Returns:
        A bool mask `[group_count]` of the invalid distributions.
    """
    error = abs(np.bincount(group, probability, group_count) - 1)
    is_invalid = error > _FLOAT64_ERROR
    is_candidate = is_invalid & (error <= MAX_ROUNDING_ERROR + _FLOAT64_ERROR)
    entries = np.flatnonzero(is_candidate[group] & (probability > 0))
    if not entries.size:
        return is_invalid

    entry_counts = np.bincount(group[entries], minlength=group_count)
    float32_error = _FLOAT32_EPSILON * np.clip(entry_counts - 1, 0, 16)
    is_float64 = np.zeros(group_count, bool)
    is_float64[group[entries][probability[entries].astype(np.float32) != probability[entries]]] = 1
    is_invalid &= is_float64 | (error > float32_error)
    entries = entries[is_invalid[group[entries]]]
    group, probability = group[entries], probability[entries]

    if get_text is None:
        texts = probability.astype(str)
        texts[~is_float64[group]] = probability[~is_float64[group]].astype(np.float32).astype(str)
    else:
        texts = get_text(entries)
    decimals, digits = _count_digits(group, texts, group_count)
    # A writer fixes either the decimals (%.3f) or the significant digits (%g, by default 6).
    significant_digits = np.where(digits < 3, 6, digits)[group]
    magnitude = np.minimum(np.floor(np.log10(probability)), -1)
    last_unit = np.maximum(10.0 ** -decimals[group], 10.0 ** (magnitude + 1 - significant_digits))
    tolerance = np.bincount(group, last_unit / 2, group_count)
    # Text with 7 to 9 significant digits is how float32 results are printed.
    tolerance = tolerance + np.where((digits >= 7) & (digits <= 9), float32_error, 0)
    # At the tolerance itself every entry would have to be a tie rounded in the same direction.
    return is_invalid & (error >= tolerance * (1 - 1e-6))


def _count_digits(
    group: Int[np.ndarray, " entries"], texts: np.ndarray, group_count: int
) -> tuple[Int[np.ndarray, " groups"], Int[np.ndarray, " groups"]]:
    """Returns the maximum number of decimals, and of significant digits, in each group."""
    distinct_texts, text_index = np.unique(texts, return_inverse=True)
    numbers = [Decimal(text).as_tuple() for text in distinct_texts.tolist()]
    decimals, digits = np.full(group_count, _MIN_DECIMALS), np.zeros(group_count, int)
    decimals_by_text = np.array([-int(number.exponent) for number in numbers], int)
    digits_by_text = np.array([len(number.digits) for number in numbers], int)
    np.maximum.at(decimals, group, decimals_by_text[text_index])
    np.maximum.at(digits, group, digits_by_text[text_index])
    return decimals, digits


def find_invalid_rows(probability: Float[np.ndarray, "rows entries"]) -> Bool[np.ndarray, " rows"]:
    """Returns a mask of the rows of `probability` that `find_invalid_sums` finds invalid."""
    row, column = np.nonzero(probability)
    return find_invalid_sums(row, probability[row, column], len(probability))
