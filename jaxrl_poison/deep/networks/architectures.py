"""`Architecture`: the static description of a policy's network, apart from its weights."""

import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxrl_poison._runtime.tracing import get_trace_token
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Distribution, QValues
from jaxrl_poison.deep.networks.functional import (
    Network,
    NetworkBuilder,
    Weights,
    get_builtin_network,
    get_custom_network,
)
from jaxrl_poison.deep.networks.sequential import Affine, Conv, Layer, Relu
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field

type Shapes = dict[str, tuple[int, ...]]
"""The shape of each parameter, by name."""
type _Inputs = Float[Array, " batch *shape"]

# Outside a sweep a custom network is not cached by its builder, which may be edited. This cache
# keeps it from being rebuilt on each call of `Policy.act`.
_NETWORK_CACHE: WeakKeyDictionary[QArchitecture, tuple[object, Network]] = WeakKeyDictionary()


class Architecture(Spec):
    """Base class of policy networks, as pure functions of a dictionary of weights.

    The *inputs* of every method are observations `[batch, *env.shape]` that have been divided by
    the policy's `input_unit` and have passed the defence's filter.
    """

    @property
    def output_kind(self) -> str:
        """The kind of distribution: "q", "categorical" or "gaussian"."""
        raise NotImplementedError

    @property
    def is_noisy(self) -> bool:
        """Whether the network is a NoisyNet, whose weights a key samples."""
        return False

    @property
    def is_differentiable(self) -> bool:
        """Whether the distribution has a gradient with respect to the inputs."""
        return True

    @property
    def can_sample(self) -> bool:
        """Whether a sampled action can differ from the mode."""
        return self.is_noisy or self.output_kind == "categorical"

    @property
    def has_value(self) -> bool:
        """Whether `compute_value` is defined."""
        return self.output_kind == "q"

    @property
    def has_action_value(self) -> bool:
        """Whether `compute_action_value` is defined. It is for continuous actions only."""
        return False

    @property
    def has_layers(self) -> bool:
        """Whether `get_layers` is defined."""
        return False

    def check(self, env: Environment) -> None:
        """Checks that the network's output fits the action space.

        Args:
            env: The environment.

        Raises:
            InputError: If it does not.
        """
        if env.is_continuous != (self.output_kind == "gaussian"):
            kind = "continuous" if env.is_continuous else "discrete"
            raise InputError(
                f"env={env.name} has {kind} actions, but the policy's output is "
                f"{self.output_kind!r}; pass the environment that it was trained on"
            )

    def get_shapes(self, env: Environment) -> Shapes:
        """Gets the shapes of the parameters.

        Args:
            env: The environment.

        Returns:
            The shapes by name.
        """
        raise NotImplementedError

    def compute_distribution(
        self, env: Environment, weights: Weights, inputs: _Inputs, key: PRNGKeyArray | None = None
    ) -> Distribution:
        """Computes the policy's output.

        Args:
            env: The environment.
            weights: The parameters by name.
            inputs: The network's inputs `[batch, *env.shape]`.
            key: Samples a NoisyNet's weights. None uses the mean weights.

        Returns:
            A distribution with the batch shape `[batch]`.
        """
        raise NotImplementedError

    def compute_value(
        self, env: Environment, weights: Weights, inputs: _Inputs
    ) -> Float[Array, " batch"]:
        """Computes state values, if `has_value`. By default, the largest Q-value.

        Args:
            env: The environment.
            weights: The parameters by name.
            inputs: The network's inputs `[batch, *env.shape]`.

        Returns:
            The values `[batch]`.
        """
        return self.compute_distribution(env, weights, inputs).scores.max(-1)

    def compute_action_value(
        self,
        env: Environment,
        weights: Weights,
        inputs: _Inputs,
        actions: Float[Array, "batch actions"],
    ) -> Float[Array, " batch"]:
        """Computes the critic's value of continuous actions, if `has_action_value`.

        Args:
            env: The environment.
            weights: The parameters by name.
            inputs: The network's inputs `[batch, *env.shape]`.
            actions: Actions `[batch, actions]`, as the environment receives them.

        Returns:
            The values `[batch]`.
        """
        raise NotImplementedError

    def get_layers(self, env: Environment, weights: Weights) -> tuple[Layer, ...]:
        """Gets the layers that certificates analyse, if `has_layers`.

        Args:
            env: The environment.
            weights: The parameters by name. A NoisyNet's mean weights are used.

        Returns:
            The layers from the inputs to the distribution's `scores`.
        """
        raise NotImplementedError

    def count_weights(self, env: Environment) -> int:
        """Counts the scalar parameters.

        Args:
            env: The environment.

        Returns:
            The length of the flat weight vector.
        """
        return sum(map(math.prod, self.get_shapes(env).values()))

    def flatten(self, weights: Weights) -> Float[Array, " weight"]:
        """Concatenates the parameters in the order of their names.

        Args:
            weights: The parameters by name.

        Returns:
            The flat weight vector.
        """
        return ravel_pytree(weights)[0]

    def unflatten(self, env: Environment, vector: Float[ArrayLike, " weight"]) -> Weights:
        """Inverts `flatten`.

        Args:
            env: The environment.
            vector: The flat weight vector.

        Returns:
            The parameters by name.
        """
        shapes = sorted(self.get_shapes(env).items())
        offsets = np.cumsum([math.prod(shape) for _, shape in shapes[:-1]], dtype=int)
        parts = jnp.split(jnp.asarray(vector), offsets) if shapes else []
        return {
            name: part.reshape(shape) for (name, shape), part in zip(shapes, parts, strict=True)
        }


class QArchitecture(Architecture):
    """The network of a `DQN`: a `QNetwork`, or a custom NNX module.

    Attributes:
        hidden: Width of each hidden dense layer.
        convolutions: `(channels, size, stride)` of each convolution before the dense layers.
        network: Builds a custom module, which replaces `hidden` and `convolutions`.
        noisy: Whether the network is a NoisyNet.
    """

    hidden: tuple[int, ...] = field(default=(64, 64), static=True)
    convolutions: tuple[tuple[int, int, int], ...] = field(default=(), static=True)
    network: NetworkBuilder | None = field(default=None, static=True)
    noisy: bool = field(default=False, static=True, dtype=bool)

    @property
    def output_kind(self) -> str:
        """Always "q"."""
        return "q"

    @property
    def is_noisy(self) -> bool:
        """The field `noisy`."""
        return self.noisy

    @property
    def has_layers(self) -> bool:
        """Whether the network is the built-in one."""
        return self.network is None

    def get_network(self, env: Environment) -> Network:
        """Gets the Flax module as pure functions of its weights.

        Args:
            env: The environment.

        Returns:
            The network.
        """
        arguments = env.shape, env.num_actions, self.noisy
        if self.network is None:
            return get_builtin_network(self.hidden, self.convolutions, *arguments)
        cache_key, entry = (get_trace_token(), arguments), _NETWORK_CACHE.get(self)
        if entry is None or entry[0] != cache_key:
            entry = _NETWORK_CACHE[self] = cache_key, get_custom_network(self.network, *arguments)
        return entry[1]

    def get_shapes(self, env: Environment) -> Shapes:
        """Gets the shapes of the module's parameters."""
        return {name: leaf.shape for name, leaf in self.get_network(env).shapes.items()}

    def compute_distribution(
        self, env: Environment, weights: Weights, inputs: _Inputs, key: PRNGKeyArray | None = None
    ) -> QValues:
        """Computes Q-values."""
        return QValues(self.get_network(env)(weights, inputs, key))

    def get_layers(self, env: Environment, weights: Weights) -> tuple[Layer, ...]:
        """Gets the layers of the `QNetwork`."""
        layers: list[Layer] = []
        for depth in range(len(self.convolutions) + len(self.hidden) + 1):
            kernel, bias = weights[f"layers.{depth}.kernel"], weights[f"layers.{depth}.bias"]
            if depth < len(self.convolutions):
                layers += [Conv(kernel, bias, self.convolutions[depth][2]), Relu()]
            else:
                layers += [Affine(kernel, bias), Relu()]
        return tuple(layers[:-1])


def check_parameter_shapes(arrays: Mapping[str, ArrayLike], expected: Shapes, remedy: str) -> None:
    """Raises InputError, ending in `remedy`, unless `arrays` has exactly the `expected` shapes."""
    for name in sorted(expected.keys() | arrays.keys()):
        shape = np.shape(arrays[name]) if name in arrays else None
        if shape != expected.get(name):
            raise InputError(
                f"parameter {name!r} is stored with shape {shape}, but env and network require "
                f"{expected.get(name)}; {remedy}"
            )
