"""A Spec's constructor accepts None and functions only where a field allows them."""

from collections.abc import Callable
from typing import Any

import pytest
from support.experiments import Coefficients

import jaxrl_poison as jp


class Options(jp.Spec):
    count: int = 1
    rate: Any = jp.field(default=0.5, dtype=float)
    limit: Any = jp.field(default=None, dtype=float)
    part: Coefficients | None = Coefficients()
    payload: Any = 0
    schedule: float | Callable[[int], float] = jp.field(default=0.5, dtype=float)


def test_optional_and_callable_fields_accept_none_and_functions():
    options = Options(limit=None, part=None, payload=None, schedule=abs)
    assert (options.limit, options.part, options.payload, options.schedule) == (None,) * 3 + (abs,)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", None, "count of Options is not optional"),
        ("rate", None, "rate of Options is not optional"),
        ("rate", abs, "rate must be a number"),
        ("limit", Coefficients(), "limit must be a number or an array, got Coefficients"),
        ("schedule", Coefficients(), "schedule must be a number"),
    ],
)
def test_other_fields_reject_none_functions_and_specs(name, value, message):
    with pytest.raises(jp.InputError, match=message):
        Options(**{name: value})
