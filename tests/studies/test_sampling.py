import math

import pytest

from jaxrl_poison.studies._common.sampling import count_supported_digits


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        (0, 0.002, 1),
        (16.89, 17.21, 3),
        (-17.21, -16.89, 3),
        (-0.3, 0.3, 1),
        (1.000001, 1.000001, 7),
        (1, 1 + 1e-12, 7),
        (1, math.inf, 2),
        (math.nan, math.nan, 2),
    ],
)
def test_digits_end_at_the_first_digit_of_the_error(lower, upper, expected):
    summary = {"sampling": {"radius": {"lower": lower, "upper": upper}}}
    assert count_supported_digits(summary) == expected
