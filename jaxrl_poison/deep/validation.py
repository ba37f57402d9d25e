"""Checks on the components of an experiment, and on the arrays that user code returns."""

from collections.abc import Collection, Mapping

import chex
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Spec


def check_shape(hook_name: str, array: ArrayLike, expected_shape: tuple[int, ...]) -> None:
    """Checks, while tracing, the shape of an array that user code returned.

    Args:
        hook_name: Name of the function that returned `array`, for the error message.
        array: The returned value.
        expected_shape: The required shape.

    Raises:
        InputError: If the shapes differ.
    """
    try:
        chex.assert_shape(jnp.asarray(array), expected_shape)
    except AssertionError:
        raise InputError(
            f"{hook_name} returned shape {jnp.shape(array)}; return shape {expected_shape}"
        ) from None


def check_field_types(spec: Spec, **expected_types: type) -> None:
    """Raises InputError unless each named field of `spec` is an instance of its expected type."""
    for name, expected_type in expected_types.items():
        if not isinstance(value := getattr(spec, name), expected_type):
            raise InputError(f"{name} must be a deep.{expected_type.__name__}, got {value!r:.60}")


def infer_channels(component: Spec, base: type, hooks: Mapping[str, str]) -> frozenset[str]:
    """Returns the channels whose hooks the class of `component` overrides.

    Args:
        component: An attack or a defence.
        base: The class that holds the default hooks.
        hooks: The method name of each channel.

    Returns:
        A subset of the keys of `hooks`.
    """
    return frozenset(
        channel
        for channel, method_name in hooks.items()
        if getattr(type(component), method_name) is not getattr(base, method_name)
    )


def check_channels(component: Spec, channels: Collection[str], supported: Collection[str]) -> None:
    """Raises InputError if `component` declares `channels` that are not all `supported`."""
    if not set(channels) <= set(supported):
        raise InputError(
            f"{type(component).__name__}.active_channels is {channels!r}; declare a set of "
            f"{format_items(list(supported))}"
        )
