"""`MLP`: the architecture of PPO agents and of imported policies."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison._runtime.devices import network_matmul_precision
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.architectures import Architecture, Shapes
from jaxrl_poison.deep.networks.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    QValues,
    SquashedGaussian,
)
from jaxrl_poison.deep.networks.functional import Weights
from jaxrl_poison.deep.networks.sequential import (
    Affine,
    Clip,
    Flatten,
    Layer,
    Relu,
    Rescale,
    Tanh,
    apply_layers,
)
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import field, is_traced
from jaxrl_poison.validation import COUNT, POSITIVE, Range, convert_numbers

type _Inputs = Float[Array, " batch *shape"]
type _Features = Float[Array, "batch features"]

_CERTIFIABLE_ACTIVATIONS: dict[str, Layer] = {"relu": Relu(), "tanh": Tanh()}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **_CERTIFIABLE_ACTIVATIONS,
    "elu": jax.nn.elu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
}
_LIMIT_RANGE = Range(POSITIVE.low, math.inf, "above 0")
_CLIPPED_LOG_STD_RANGE = (-20, 2)
_SQUASHED_LOG_STD_RANGE = (-5, 2)
_SDE_VARIANCE_FLOOR = 1e-6


class MLP(Architecture):
    """A multilayer perceptron, with an optional critic and input normalisation.

    The weights are `actor.DEPTH.kernel` `[inputs, outputs]` and `actor.DEPTH.bias`; likewise
    `critic.INDEX.DEPTH.*`; `input.mean` and `input.scale` `[features]`; and those that `std` names.

    Attributes:
        hidden: Width of each hidden layer.
        activation: "relu", "tanh", "elu", "gelu", "leaky_relu", "sigmoid" or "silu", or one of them
            for each hidden layer. Certificates cover the first two.
        head: What the last layer gives: "q" values, "categorical" logits, or a "gaussian" mean.
        action_mapping: How a Gaussian sample becomes an action. "clip" clips it to the action
            space, "scaled_clip" first maps [-1, 1] to that space, and "tanh" squashes it.
        mean_limit: If set, the last layer's output is clipped to plus or minus this.
        std: A Gaussian's log standard deviation. "constant": the weight `log_std` `[actions]`.
            "clipped" and "squashed": the layer `log_std.kernel` and `log_std.bias` on the last
            hidden layer, clipped to [-20, 2] or squashed to [-5, 2]. "sde": the marginal of
            state-dependent exploration, with `log_std` `[features, actions]`. None: no noise.
        critic: None, "state" for V(s), or "action" for Q(s, a). The latter takes the normalised
            input followed by the action as the environment receives it.
        critic_hidden: Width of each hidden layer of the critic. Defaults to `hidden`.
        critic_activation: The critic's activations. Defaults to `activation`.
        num_critics: Number of critics, whose minimum is the value.
        input_limit: If set, the input is clip((x - `input.mean`) * `input.scale`) with plus or
            minus this limit, which may be infinite.
    """

    hidden: tuple[int, ...] = field(default=(64, 64), static=True)
    activation: str | tuple[str, ...] = field(default="tanh", static=True)
    head: str = field(default="categorical", static=True, choices=("q", "categorical", "gaussian"))
    action_mapping: str = field(
        default="clip", static=True, choices=("clip", "scaled_clip", "tanh")
    )
    mean_limit: float | None = field(default=None, static=True, dtype=float, within=POSITIVE)
    std: str | None = field(
        default="constant", static=True, choices=("constant", "clipped", "squashed", "sde")
    )
    critic: str | None = field(default=None, static=True, choices=("state", "action"))
    critic_hidden: tuple[int, ...] | None = field(default=None, static=True)
    critic_activation: str | tuple[str, ...] | None = field(default=None, static=True)
    num_critics: int = field(default=1, static=True, dtype=int, within=COUNT)
    input_limit: float | None = field(default=None, static=True, dtype=float, within=_LIMIT_RANGE)

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts the layer widths to tuples."""
        if name in ("hidden", "critic_hidden") and value is not None:
            return tuple(np.ravel(convert_numbers(name, value, int, COUNT)).tolist())
        return super().convert_field(name, value)

    def validate(self) -> None:
        """Checks the activations, and that the critic fits the head."""
        for prefix in ("actor", *self._critic_prefixes[:1]):
            widths, activations = self._get_hidden_layers(prefix)
            if len(activations) != len(widths) or not set(activations) <= ACTIVATIONS.keys():
                raise InputError(
                    f"activation must be one of {format_items(list(ACTIVATIONS))}, or one for each "
                    f"of {len(widths)} hidden layers, got {format_items(activations)}"
                )
        if self.critic == "action" and self.head != "gaussian":
            raise InputError(f"critic='action' requires head='gaussian', got head={self.head!r}")

    @property
    def output_kind(self) -> str:
        """The field `head`."""
        return self.head

    @property
    def can_sample(self) -> bool:
        """Whether the head is categorical, or Gaussian with noise."""
        return self.head == "categorical" or (self.head == "gaussian" and self.std is not None)

    @property
    def has_value(self) -> bool:
        """Whether the network has Q-values or a critic."""
        return self.head == "q" or self.critic is not None

    @property
    def has_action_value(self) -> bool:
        """Whether the critic takes an action."""
        return self.critic == "action"

    @property
    def has_layers(self) -> bool:
        """Whether every activation of the actor is ReLU or tanh."""
        return set(self._get_hidden_layers("actor")[1]) <= _CERTIFIABLE_ACTIVATIONS.keys()

    def check(self, env: Environment) -> None:
        """Checks the kind of actions, and that a rescaled action has finite bounds."""
        super().check(env)
        if env.is_continuous and self.action_mapping != "clip":
            bounds = env.get_action_bounds()
            if not is_traced(bounds) and not np.isfinite(np.array(bounds)).all():
                raise InputError(
                    f"action_mapping={self.action_mapping!r} requires finite action bounds, which "
                    f"env={env.name} lacks; use 'clip'"
                )

    def get_shapes(self, env: Environment) -> Shapes:
        """Gets the shapes of the actor, the critics, the noise and the input statistics."""
        input_size, action_count = math.prod(env.shape), env.num_actions
        shapes = self._get_stack_shapes("actor", input_size, action_count)
        for prefix in self._critic_prefixes:
            critic_input_size = input_size + action_count * self.has_action_value
            shapes |= self._get_stack_shapes(prefix, critic_input_size, 1)
        if self.input_limit is not None:
            shapes |= {"input.mean": (input_size,), "input.scale": (input_size,)}
        if self.head == "gaussian" and self.std is not None:
            matrix_shape = ((input_size, *self.hidden)[-1], action_count)
            if self.std in ("clipped", "squashed"):
                return shapes | {"log_std.kernel": matrix_shape, "log_std.bias": (action_count,)}
            shapes["log_std"] = matrix_shape if self.std == "sde" else (action_count,)
        return shapes

    def compute_distribution(
        self, env: Environment, weights: Weights, inputs: _Inputs, key: PRNGKeyArray | None = None
    ) -> Distribution:
        """Computes the distribution that `head` names."""
        *trunk, output_layer = self._get_stack("actor", weights)
        with network_matmul_precision():
            features = apply_layers(trunk, self._normalise_inputs(weights, inputs))
            outputs = output_layer(features)
            if self.head != "gaussian":
                return QValues(outputs) if self.head == "q" else Categorical(outputs)
            log_std = self._compute_log_std(weights, features)
        if self.mean_limit is not None:
            # The straight-through gradient keeps a clipped mean from hiding an attack's direction.
            constant = jax.lax.stop_gradient(outputs)
            outputs = jnp.clip(constant, -self.mean_limit, self.mean_limit) + (outputs - constant)
        family = SquashedGaussian if self.action_mapping == "tanh" else Gaussian
        distribution = family.broadcast(outputs, log_std, *env.get_action_bounds())
        if self.action_mapping != "scaled_clip":
            return distribution
        mean, log_std, low, high = distribution
        radius = (high - low) / 2
        return Gaussian((high + low) / 2 + radius * mean, log_std + jnp.log(radius), low, high)

    def compute_value(
        self, env: Environment, weights: Weights, inputs: _Inputs
    ) -> Float[Array, " batch"]:
        """Computes V(s), Q(s, a) at the policy's mode, or the largest Q-value."""
        if self.critic is None:
            return super().compute_value(env, weights, inputs)
        if self.critic == "action":
            actions = self.compute_distribution(env, weights, inputs).mode()
            return self.compute_action_value(env, weights, inputs, actions)
        return self._apply_critics(weights, self._normalise_inputs(weights, inputs))

    def compute_action_value(
        self, env: Environment, weights: Weights, inputs: _Inputs, actions: _Features
    ) -> Float[Array, " batch"]:
        """Computes the least Q(s, a) of the critics."""
        features = jnp.concatenate([self._normalise_inputs(weights, inputs), actions], -1)
        return self._apply_critics(weights, features)

    def get_layers(self, env: Environment, weights: Weights) -> tuple[Layer, ...]:
        """Gets the actor's layers."""
        layers = [*self._get_input_layers(weights), *self._get_stack("actor", weights)]
        if self.head != "gaussian":
            return tuple(layers)
        if self.mean_limit is not None:
            layers.append(Clip(-self.mean_limit, self.mean_limit))
        low, high = env.get_action_bounds()
        if self.action_mapping == "tanh":
            layers.append(Tanh())
        if self.action_mapping != "clip":
            layers += [Rescale(0.0, (high - low) / 2), Rescale(-(high + low) / 2, 1.0)]
        return (*layers, Clip(low, high))

    @property
    def _critic_prefixes(self) -> list[str]:
        return [f"critic.{index}" for index in range(self.num_critics if self.critic else 0)]

    def _get_hidden_layers(self, prefix: str) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """Returns the widths and the activations of the actor or of a critic."""
        widths, names = self.hidden, self.activation
        if prefix != "actor":
            widths = widths if self.critic_hidden is None else self.critic_hidden
            names = names if self.critic_activation is None else self.critic_activation
        return widths, names if isinstance(names, tuple) else (names,) * len(widths)

    def _get_stack_shapes(self, prefix: str, input_size: int, output_size: int) -> Shapes:
        widths = (input_size, *self._get_hidden_layers(prefix)[0], output_size)
        shapes: Shapes = {}
        for depth, shape in enumerate(itertools.pairwise(widths)):
            shapes |= {f"{prefix}.{depth}.kernel": shape, f"{prefix}.{depth}.bias": shape[1:]}
        return shapes

    def _get_stack(self, prefix: str, weights: Weights) -> list[Any]:
        """Returns affine layers that alternate with activations, which need not be `Layer`s."""
        names = self._get_hidden_layers(prefix)[1]
        layers: list[Callable[[Array], Array]] = []
        for depth in range(len(names) + 1):
            layers += [ACTIVATIONS[names[depth - 1]]] if depth else []
            name = f"{prefix}.{depth}"
            layers.append(Affine(weights[f"{name}.kernel"], weights[f"{name}.bias"]))
        return layers

    def _get_input_layers(self, weights: Weights) -> list[Layer]:
        if self.input_limit is None:
            return [Flatten()]
        layers: list[Layer] = [Flatten(), Rescale(weights["input.mean"], weights["input.scale"])]
        return layers + [Clip(-self.input_limit, self.input_limit)] * (self.input_limit < math.inf)

    def _normalise_inputs(self, weights: Weights, inputs: _Inputs) -> _Features:
        return apply_layers(self._get_input_layers(weights), inputs)

    def _apply_critics(self, weights: Weights, features: _Features) -> Float[Array, " batch"]:
        stacks = [self._get_stack(prefix, weights) for prefix in self._critic_prefixes]
        with network_matmul_precision():
            values = [apply_layers(stack, features)[:, 0] for stack in stacks]
        return functools.reduce(jnp.minimum, values)

    def _compute_log_std(self, weights: Weights, features: _Features) -> Array:
        """Returns an array that broadcasts to `[batch, actions]`."""
        if self.std is None:
            return jnp.float32(-jnp.inf)
        if self.std == "constant":
            return weights["log_std"]
        if self.std == "sde":
            return jnp.log(features**2 @ jnp.exp(2 * weights["log_std"]) + _SDE_VARIANCE_FLOOR) / 2
        outputs = Affine(weights["log_std.kernel"], weights["log_std.bias"])(features)
        if self.std == "clipped":
            return jnp.clip(outputs, *_CLIPPED_LOG_STD_RANGE)
        low, high = _SQUASHED_LOG_STD_RANGE
        return low + (high - low) / 2 * (jnp.tanh(outputs) + 1)
