"""`Network`: a Flax NNX module as pure functions of a dictionary of weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrl_poison._runtime.devices import highest_matmul_precision, network_matmul_precision
from jaxrl_poison._runtime.tracing import fresh_traces, get_trace_token
from jaxrl_poison.deep.networks.q_network import Bounds, QNetwork, get_stored_name
from jaxrl_poison.deep.validation import check_shape
from jaxrl_poison.errors import InputError

_BUILDER_REMEDY = (
    "pass a function of (observation shape, number of actions, rngs) that builds a flax.nnx.Module"
)

type Weights = dict[str, Float[Array, " *dims"]]
"""A network's parameters by name, such as "layers.0.kernel"."""
type NetworkBuilder = Callable[[tuple[int, ...], int, nnx.Rngs], nnx.Module]
"""A function from the observation shape, the number of actions and `rngs` to a module."""


class Network:
    """A Flax module as pure functions of its weights.

    Args:
        build_fn: Builds the module.
        shape: Shape of one observation.
        num_actions: Number of Q-values.
        noisy: Whether the module takes a PRNG key that samples its weights.
        name_fn: Maps a parameter's dotted attribute path to its name.

    Attributes:
        shapes: Shape and dtype of each parameter, by name.
        module_type: The module's class.
        has_bounds: Whether the module has a method `bounds`.

    Raises:
        InputError: If the module has state other than parameters, or the wrong signature or output.
    """

    def __init__(
        self,
        build_fn: NetworkBuilder,
        shape: tuple[int, ...],
        num_actions: int,
        noisy: bool,
        name_fn: Callable[[str], str] = str,
    ) -> None:
        self._build_fn = functools.partial(build_fn, shape, num_actions)
        self._num_actions, self._name_fn, self.noisy = num_actions, name_fn, noisy
        module = nnx.eval_shape(lambda: self._build_module(nnx.Rngs(0)))
        self.module_type, self.has_bounds = type(module), hasattr(module, "bounds")
        self._graph, state = nnx.split(module)
        if nnx.filter_state(state, nnx.Not(nnx.Param)):
            raise InputError(
                f"network {self.module_type.__name__} has state other than nnx.Param; remove batch "
                "normalisation and dropout"
            )
        self._structure = jax.tree.structure(state)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = self._index_by_name(state)
        # Checks the output's shape.
        jax.eval_shape(self, self.shapes, jax.ShapeDtypeStruct((2, *shape), jnp.float32))
        if (
            noisy
            and len(inspect.signature(self._merge_module(self.shapes).__call__).parameters) < 2
        ):
            raise InputError(
                "exploration='noisy' passes a PRNG key to the network, but "
                f"{self.module_type.__name__} takes none; add a second parameter to its __call__, "
                "or use exploration='epsilon'"
            )

    @property
    def size(self) -> int:
        """The number of scalar parameters."""
        return sum(shape.size for shape in self.shapes.values())

    def init(self, key: PRNGKeyArray) -> Weights:
        """Samples initial weights.

        Args:
            key: PRNG key for the module's `rngs`.

        Returns:
            The parameters by name.
        """
        return self._index_by_name(nnx.state(self._build_fn(nnx.Rngs(key))))

    def __call__(
        self,
        weights: Weights,
        inputs: Float[Array, " batch *shape"],
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch actions"]:
        """Computes Q-values.

        Args:
            weights: The parameters by name.
            inputs: Normalised observations `[batch, *shape]`.
            key: Samples a noisy network's weights. None uses the mean weights.

        Returns:
            Q-values `[batch, actions]`.

        Raises:
            InputError: If the module returns another shape.
        """
        with network_matmul_precision():
            q = self._merge_module(weights)(inputs, *self._get_key_arguments(key))
        check_shape(f"network {self.module_type.__name__}", q, (len(inputs), self._num_actions))
        return q

    def compute_bounds(
        self,
        weights: Weights,
        low: Float[Array, " batch *shape"],
        high: Float[Array, " batch *shape"],
        key: PRNGKeyArray | None = None,
    ) -> Bounds:
        """Bounds the Q-values over boxes of inputs, with the module's method `bounds`.

        Args:
            weights: The parameters by name.
            low: Lower corners `[batch, *shape]`.
            high: Upper corners `[batch, *shape]`.
            key: Samples a noisy network's weights. None uses the mean weights.

        Returns:
            Bounds on each Q-value and on each difference of two.

        Raises:
            InputError: If the module returns other shapes than those of `Bounds`.
        """
        module = self._merge_module(weights)
        with highest_matmul_precision():
            bounds = Bounds(*module.bounds(low, high, *self._get_key_arguments(key)))
        q_shape = len(low), self._num_actions
        expected_shapes = q_shape, q_shape, (*q_shape, self._num_actions)
        for name, bound, shape in zip(Bounds._fields, bounds, expected_shapes, strict=True):
            check_shape(f"{self.module_type.__name__}.bounds ({name})", bound, shape)
        return bounds

    def flatten(self, weights: Weights) -> Float[Array, " size"]:
        """Concatenates the parameters in the order of their names.

        Args:
            weights: The parameters by name.

        Returns:
            A vector `[size]`.
        """
        return ravel_pytree(weights)[0]

    def unflatten(self, vector: Float[ArrayLike, " size"]) -> Weights:
        """Inverts `flatten`.

        Args:
            vector: The concatenated parameters `[size]`.

        Returns:
            The parameters by name.
        """
        return self._unravel_fn(jnp.asarray(vector))

    @functools.cached_property
    def _unravel_fn(self) -> Callable[[Array], Weights]:
        # A Partial is a pytree, so eval_shape can return it without allocating any weights.
        shapes = jax.tree.map(lambda leaf: leaf.update(dtype=jnp.float32), self.shapes)
        return jax.eval_shape(lambda tree: jax.tree_util.Partial(ravel_pytree(tree)[1]), shapes)

    def _build_module(self, rngs: nnx.Rngs) -> nnx.Module:
        module = self._build_fn(rngs)
        if not isinstance(module, nnx.Module):
            raise InputError(f"network returned {type(module).__name__}; {_BUILDER_REMEDY}")
        return module

    def _merge_module[Leaf](self, weights: dict[str, Leaf]) -> Any:
        """Returns the user's module with `weights`. Its methods are not known statically."""
        leaves = [weights[name] for name in self.shapes]
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))

    def _index_by_name(self, state: nnx.State) -> dict[str, Any]:
        return {
            self._name_fn(jax.tree_util.keystr(path[:-1], simple=True, separator=".")): leaf
            for path, leaf in jax.tree.leaves_with_path(state)
        }

    def _get_key_arguments(self, key: PRNGKeyArray | None) -> tuple[PRNGKeyArray, ...]:
        return (key,) if self.noisy and key is not None else ()


def check_network_builder(build_fn: object) -> None:
    """Raises InputError if `build_fn` is a Linen module, a module instance, or not callable."""
    cls = build_fn if isinstance(build_fn, type) else type(build_fn)
    if issubclass(cls, linen.Module):
        raise InputError(f"network is the Linen module {cls.__name__}; {_BUILDER_REMEDY}")
    if isinstance(build_fn, nnx.Module) or not callable(build_fn):
        raise InputError(f"network is an instance of {cls.__name__}; {_BUILDER_REMEDY}")


@functools.lru_cache(maxsize=64)
def get_builtin_network(
    hidden: tuple[int, ...],
    convolutions: tuple[tuple[int, int, int], ...],
    shape: tuple[int, ...],
    num_actions: int,
    noisy: bool,
) -> Network:
    """Returns the cached `Network` for a `QNetwork` with these arguments."""
    build_fn = functools.partial(QNetwork, hidden=hidden, convolutions=convolutions, noisy=noisy)
    return Network(build_fn, shape, num_actions, noisy, get_stored_name)


def get_custom_network(
    build_fn: NetworkBuilder, shape: tuple[int, ...], num_actions: int, noisy: bool
) -> Network:
    """Returns the `Network` for a user's module.

    It is cached for the current trace token only, since user code may be edited between sweeps.
    """
    if (trace_token := get_trace_token()) is not None:
        return _get_cached_network(trace_token, build_fn, shape, num_actions, noisy)
    with fresh_traces():
        return Network(build_fn, shape, num_actions, noisy)


@functools.lru_cache(maxsize=64)
def _get_cached_network(
    trace_token: object,
    build_fn: NetworkBuilder,
    shape: tuple[int, ...],
    num_actions: int,
    noisy: bool,
) -> Network:
    return Network(build_fn, shape, num_actions, noisy)
