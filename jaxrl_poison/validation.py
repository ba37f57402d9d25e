"""Converts numeric arguments on the host, and checks their ranges."""

import math
import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError


class Range(NamedTuple):
    """A closed interval of valid values. NaN is outside every interval.

    Attributes:
        low: Minimum, inclusive.
        high: Maximum, inclusive.
        description: Completes the error message "NAME must be ...".
    """

    low: float
    high: float
    description: str

    def check(self, name: str, value: ArrayLike) -> None:
        """Checks that every entry of `value` is in the interval.

        Args:
            name: Name of the argument or field, for the error message.
            value: Scalar or array of any shape.

        Raises:
            InputError: If an entry is outside the interval.
        """
        array = np.asarray(value)
        if array.size and not self.low <= array.min() <= array.max() <= self.high:
            invalid = array[~((array >= self.low) & (array <= self.high))]
            raise InputError(f"{name} must be {self.description}, got {invalid[0]}")


_MAX_FLOAT = np.finfo(np.float64).max
FINITE = Range(-_MAX_FLOAT, _MAX_FLOAT, "a finite number")
PROBABILITY = Range(0, 1, "in [0, 1]")
DISCOUNT = Range(0, math.nextafter(1, 0), "in [0, 1)")
NON_NEGATIVE = Range(0, _MAX_FLOAT, "finite and at least 0")
POSITIVE = Range(math.ulp(0), _MAX_FLOAT, "finite and above 0")
BUDGET = Range(0, math.inf, "at least 0")
COUNT = Range(1, 2**31 - 2**16, "an integer from 1 to 2,147,418,112")
STEP = Range(0, COUNT.high, "an integer from 0 to 2,147,418,112")
SEED = Range(0, 2**32 - 1, "an integer from 0 to 4,294,967,295")


def convert_numbers(name: str, value: object, dtype: type, within: Range | None = None) -> Any:
    """Converts a scalar or array to `dtype` on the host, and checks its range.

    Args:
        name: Name of the argument or field, for error messages.
        value: Real scalar, array or nested sequence.
        dtype: `float`, `int`, `bool` or a NumPy scalar type.
        within: Interval that must contain every entry.

    Returns:
        A Python scalar if `value` has no axes, and otherwise a NumPy array of the same shape.

    Raises:
        InputError: If `value` is ragged or not real, if conversion to an integer or bool would
            change an entry, or if an entry is outside `within`.
    """
    try:
        original = np.asarray(value)
        with np.errstate(invalid="ignore"):
            converted: np.ndarray = original.astype(dtype, copy=False, casting="unsafe")
    except TypeError, ValueError, OverflowError:
        summary = " ".join(reprlib.repr(value).split())
        raise InputError(
            f"{name} must be a number or a rectangular array of numbers, got {summary}"
        ) from None
    if original.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, got dtype {original.dtype}")
    if converted.dtype.kind != "f" and not np.array_equal(original, converted):
        expected = "true or false" if dtype is bool else f"an integer ({converted.dtype})"
        raise InputError(f"{name} must be {expected}, got {original[original != converted][0]}")
    if within is not None:
        within.check(name, converted)
    return converted if converted.ndim else converted.item()
