"""Architectures that wrap a user's JAX function or Flax module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl_poison._runtime.devices import highest_matmul_precision
from jaxrl_poison._runtime.tracing import fresh_traces
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.architectures import Architecture, Shapes
from jaxrl_poison.deep.networks.distributions import Categorical, Distribution, Gaussian, QValues
from jaxrl_poison.deep.networks.functional import Weights
from jaxrl_poison.deep.validation import check_shape
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import field

_DISCRETE_OUTPUTS = ("q", "logits", "action")
_CONTINUOUS_OUTPUTS = ("action", "gaussian")

type _Observation = Float[Array, " *shape"]
type _Inputs = Float[Array, " batch *shape"]
type ApplyFn = Callable[[Weights, _Observation], Any]
"""Maps the weights and one observation to whatever the user's code returns."""


class FunctionArchitecture(Architecture):
    """A user's function of one observation.

    Attributes:
        apply_fn: Maps the weights and one observation to the output.
        output: What it returns: "q", "logits", "action" or "gaussian".
        is_continuous: Whether the actions are continuous.
        shapes: The name and the shape of each weight.
        value_fn: Maps one observation to its value.
    """

    apply_fn: ApplyFn = field(static=True)
    output: str = field(static=True, choices=(*_DISCRETE_OUTPUTS, "gaussian"))
    is_continuous: bool = field(static=True)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), static=True)
    value_fn: Callable[[_Observation], Array] | None = field(default=None, static=True)

    @property
    def output_kind(self) -> str:
        """The kind of distribution. A discrete action is given as one-hot Q-values."""
        if self.is_continuous:
            return "gaussian"
        return "categorical" if self.output == "logits" else "q"

    @property
    def is_differentiable(self) -> bool:
        """Whether the output is anything but a discrete action."""
        return self.is_continuous or self.output != "action"

    @property
    def can_sample(self) -> bool:
        """Whether the output describes a distribution."""
        return self.output in ("logits", "gaussian")

    @property
    def has_value(self) -> bool:
        """Whether there are Q-values or a `value_fn`."""
        return self.output == "q" or self.value_fn is not None

    def check(self, env: Environment) -> None:
        """Traces the functions, to check the shapes of their results."""
        super().check(env)
        inputs = jax.ShapeDtypeStruct((1, *env.shape), jnp.float32)
        weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in self.shapes}
        _trace_user_code(env, functools.partial(self.compute_distribution, env), weights, inputs)
        if self.value_fn is not None:
            _trace_user_code(env, functools.partial(self.compute_value, env), weights, inputs)

    def get_shapes(self, env: Environment) -> Shapes:
        """Gets `shapes` as a dictionary."""
        return dict(self.shapes)

    def compute_distribution(
        self, env: Environment, weights: Weights, inputs: _Inputs, key: PRNGKeyArray | None = None
    ) -> Distribution:
        """Calls `apply_fn` on each observation."""
        with highest_matmul_precision():
            return jax.vmap(lambda row: self._convert_output(env, self.apply_fn(weights, row)))(
                inputs
            )

    def compute_value(
        self, env: Environment, weights: Weights, inputs: _Inputs
    ) -> Float[Array, " batch"]:
        """Calls `value_fn` on each observation, or takes the largest Q-value."""
        if (value_fn := self.value_fn) is None:
            return super().compute_value(env, weights, inputs)
        return jax.vmap(lambda row: _convert_array("value_fn", value_fn(row), ()))(inputs)

    def _convert_output(self, env: Environment, result: Any) -> Distribution:
        name, shape = f"the policy's function (output={self.output!r})", (env.num_actions,)
        if self.output == "gaussian":
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise InputError(f"{name} returned {type(result).__name__}; return (mean, log_std)")
            mean, log_std = _convert_array(name, result[0], shape), jnp.squeeze(result[1])
            log_std = _convert_array(name, log_std, shape) if log_std.ndim else log_std
            return Gaussian.broadcast(mean, log_std, *env.get_action_bounds())
        if self.is_continuous:
            mean = _convert_array(name, result, shape)
            return Gaussian.broadcast(mean, -jnp.inf, *env.get_action_bounds())
        if self.output == "action":
            is_chosen = _convert_array(name, result, ()) == jnp.arange(env.num_actions)
            return QValues(jnp.where(is_chosen.any(), jnp.float32(is_chosen), jnp.nan))
        scores = _convert_array(name, result, shape)
        return QValues(scores) if self.output == "q" else Categorical(scores)


def wrap_function(
    env: Environment,
    apply_fn: ApplyFn,
    weights: Weights,
    output: str | None,
    value_fn: Callable[[_Observation], Array] | None,
) -> FunctionArchitecture:
    """Builds the architecture, and infers `output` from the action space if it is None."""
    choices = _CONTINUOUS_OUTPUTS if env.is_continuous else _DISCRETE_OUTPUTS
    if output is None:
        observation = jax.ShapeDtypeStruct(env.shape, jnp.float32)
        leaves = jax.tree.leaves(_trace_user_code(env, apply_fn, weights, observation))
        is_scalar = all(leaf.size == 1 for leaf in leaves)
        output = "action" if env.is_continuous or is_scalar else "q"
    elif output not in choices:
        raise InputError(
            f"output must be one of {format_items(choices)} for env={env.name}, got {output!r}"
        )
    return FunctionArchitecture(
        apply_fn=apply_fn,
        output=output,
        is_continuous=env.is_continuous,
        shapes=tuple((name, np.shape(array)) for name, array in weights.items()),
        value_fn=value_fn,
    )


def split_module(
    module: nnx.Module | linen.Module, variables: PyTree, output_fn: Callable[[Any], Any] | None
) -> tuple[ApplyFn, Weights]:
    """Converts a Flax module to a pure function of one observation, and its float arrays."""
    call_fn: Callable[[PyTree, Array], Any]
    if isinstance(module, linen.Module):
        if variables is None:
            raise InputError("a Linen module needs variables; pass the result of module.init")
        call_fn = module.apply
    elif isinstance(module, nnx.Module):
        if variables is not None:
            raise InputError("an NNX module holds its own weights; omit variables")
        module = nnx.clone(module)
        module.eval()
        graph, variables = nnx.split(module)

        def call_fn(state: PyTree, batch: Array) -> Any:
            return nnx.merge(graph, state)(batch)
    else:
        raise InputError(
            f"module must be an instance of an NNX or Linen module, got {module!r:.60}; wrap a "
            "function with Policy.from_function"
        )
    paths_and_leaves, structure = jax.tree.flatten_with_path(variables)
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in paths_and_leaves
    }
    weights = {
        name: jnp.asarray(leaf, jnp.float32)
        for name, leaf in leaves.items()
        if jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.floating)
    }

    def apply_module(weights: Weights, observation: _Observation) -> Any:
        result = call_fn(
            jax.tree.unflatten(structure, (leaves | weights).values()), observation[None]
        )
        return result if output_fn is None else output_fn(result)

    return apply_module, weights


def _convert_array(name: str, result: Any, shape: tuple[int, ...]) -> Float[Array, " *dims"]:
    """Converts a user's result to float32 and to `shape`, ignoring axes of length 1."""
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        raise InputError(
            f"{name} returned {type(result).__name__}; return one array of shape {shape}, or "
            "select it with output_fn of Policy.from_module"
        )
    array = jnp.asarray(result, jnp.float32)
    if array.squeeze().shape != tuple(length for length in shape if length != 1):
        check_shape(name, array, shape)
    return array.reshape(shape)


def _trace_user_code(env: Environment, function: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """Returns the shapes of the results, or raises InputError if the code cannot be traced."""
    try:
        with fresh_traces():
            return jax.eval_shape(function, *arguments)
    except InputError:
        raise
    except Exception as error:  # User code can raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the policy's function must be JAX code for one float32 observation of shape "
            f"{env.shape}, but raised {type(error).__name__}: {reason:.200}"
        ) from error
