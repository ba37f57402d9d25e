"""Formats the numbers of an audit. A bound is rounded in the direction that keeps it valid."""

import decimal
from typing import NamedTuple

import numpy as np

from jaxrl_poison.studies._common.protocol import Summary
from jaxrl_poison.studies._common.sampling import MAX_DIGITS

_MAX_INTERVAL_DIGITS = 4
_NARROW_INTERVAL_RATIO = 1.01


class RadiusFormat(NamedTuple):
    """The unit and the precision of every radius in one report.

    Attributes:
        sense: "cost" or "reward".
        norm_name: The name of the norm, such as "weighted max norm".
        digit_count: The number of significant digits of an exact radius or a regret.
        value_digit_count: The number of significant digits of a value.
    """

    sense: str
    norm_name: str
    digit_count: int = MAX_DIGITS
    value_digit_count: int = MAX_DIGITS

    def limit_digits(self, digit_count: int) -> int:
        """Returns `digit_count`, or fewer if the report's precision is lower."""
        return min(digit_count, self.digit_count)

    def format_value(self, value: float, digit_count: int = MAX_DIGITS) -> str:
        """Formats a value of a policy, with at most `digit_count` significant digits."""
        return format_number(value, min(digit_count, self.value_digit_count))

    def format_regret(self, regret: float, digit_count: int = 4) -> str:
        """Formats a regret or a gap, with at most `digit_count` significant digits."""
        return format_number(regret, self.limit_digits(digit_count))

    def format_bounds(self, radius: Summary) -> tuple[str, str]:
        """Formats the lower and upper bounds of a radius, with fewer digits if they differ."""
        lower, upper, digit_count = radius["lower"], radius["upper"], self.digit_count
        if radius["exact"] and digit_count == MAX_DIGITS:
            return (format_number(lower),) * 2
        if upper > lower * _NARROW_INTERVAL_RATIO:
            digit_count = min(digit_count, _MAX_INTERVAL_DIGITS)
        upper_text = "no witness" if upper == np.inf else format_upper_bound(upper, digit_count)
        return format_lower_bound(lower, digit_count), upper_text

    def format_radius(self, radius: Summary) -> str:
        """Formats a radius as one number, an interval, or a lower bound."""
        lower, upper = self.format_bounds(radius)
        if radius["undecided"]:
            return "undecided"
        if radius["exact"]:
            return lower
        return f"at least {lower}" if radius["upper"] == np.inf else f"between {lower} and {upper}"

    def build_rows(self, radius: Summary, name: str) -> list[tuple[str, str, str]]:
        """Returns table rows of a description, the threat model and a bound."""
        threat_model = f"one fixed change, {self.norm_name}"
        lower, upper = self.format_bounds(radius)
        if radius["exact"]:
            return [(f"exact {name}", threat_model, lower)]
        return [
            ("lower bound (certified)", threat_model, lower),
            ("upper bound (witness)", threat_model, upper),
        ]


def format_number(value: float, digit_count: int = MAX_DIGITS) -> str:
    """Formats `value` to `digit_count` significant digits, and inf as "unlimited"."""
    rounded = float(f"{value:.{digit_count}g}")  # Avoids an exponent in a number such as 120.
    return "unlimited" if value == np.inf else f"{rounded:.{MAX_DIGITS}g}"


def format_lower_bound(value: float, digit_count: int) -> str:
    """Formats `value` rounded down to `digit_count` significant digits."""
    return _format_rounded(value, digit_count, decimal.ROUND_FLOOR)


def format_upper_bound(value: float, digit_count: int) -> str:
    """Formats `value` rounded up to `digit_count` significant digits."""
    return _format_rounded(value, digit_count, decimal.ROUND_CEILING)


def _format_rounded(value: float, digit_count: int, rounding: str) -> str:
    """Rounds in one direction, ignoring the digits after the twelfth."""
    return format_number(
        float(decimal.Context(digit_count, rounding).create_decimal(f"{value:.12g}"))
    )
