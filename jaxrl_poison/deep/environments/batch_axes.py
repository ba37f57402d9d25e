"""Adapts a host method to `jax.pure_callback` with `vmap_method="broadcast_all"`."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import ArrayLike

type _Method = Callable[..., tuple[np.ndarray, ...]]


def flatten_batch_axes(item_rank: int) -> Callable[[_Method], _Method]:
    """Lets a method whose arguments and results have one batch axis take any number of them.

    Args:
        item_rank: Number of axes of the first argument that follow its batch axes.

    Returns:
        A decorator. The method receives NumPy arrays, and one call serves all nested vmaps.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call_flattened(self: object, *arguments: ArrayLike) -> tuple[np.ndarray, ...]:
            arrays = [np.asarray(argument) for argument in arguments]
            batch_shape = arrays[0].shape[: arrays[0].ndim - item_rank]
            rows = (array.reshape(-1, *array.shape[len(batch_shape) :]) for array in arrays)
            results = method(self, *rows)
            return tuple(result.reshape(batch_shape + result.shape[1:]) for result in results)

        return call_flattened

    return decorate
