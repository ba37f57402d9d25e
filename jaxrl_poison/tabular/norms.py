"""The norms that measure a perturbation of the payoffs."""

import math

from jaxrl_poison.errors import InputError, format_items

NORMS = {"l1": 1, "l2": 2, "linf": math.inf}
"""The order of each norm, by the name that arguments and flags use."""
NORM_NAMES = {"l1": "l1 norm", "l2": "l2 norm", "linf": "max norm"}
"""The name of each norm in printed output."""


def check_norm(norm: str) -> None:
    """Validates the name of a norm.

    Args:
        norm: The name.

    Raises:
        InputError: If `norm` is not a key of `NORMS`.
    """
    if norm not in NORMS:
        raise InputError(f"norm must be one of {format_items(list(NORMS))}, got {norm!r}")
