"""Initialises and transforms the weights of PPO's `MLP`."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_poison.deep.agents.moments import Moments
from jaxrl_poison.deep.networks.architectures import Shapes
from jaxrl_poison.deep.networks.functional import Weights


def init_weights(key: PRNGKeyArray, shapes: Shapes, depth: int, initial_std: float) -> Weights:
    """Samples weights whose policy is nearly uniform, and whose values are 0.

    Args:
        key: PRNG key.
        shapes: The shapes of an `MLP` with one critic.
        depth: Number of hidden layers.
        initial_std: Standard deviation of a Gaussian policy.

    Returns:
        The weights by name.
    """
    gains = {f"actor.{depth}.kernel": 0.01, f"critic.0.{depth}.kernel": 0.0}
    constants: dict[str, float | Array] = {"input.scale": 1.0, "log_std": jnp.log(initial_std)}
    weights = {}
    for weight_key, name in zip(jax.random.split(key, len(shapes)), sorted(shapes), strict=True):
        if name.endswith("kernel"):
            # The entries have the variance of an orthogonal matrix's. That itself needs a QR
            # factorisation, and a batched LAPACK call can deadlock.
            scale = gains.get(name, math.sqrt(2)) / math.sqrt(max(shapes[name]))
            weights[name] = scale * jax.random.normal(weight_key, shapes[name], jnp.float32)
        else:
            weights[name] = jnp.full(shapes[name], constants.get(name, 0.0), jnp.float32)
    return weights


def split_input_weights(weights: Weights) -> tuple[Weights, Weights]:
    """Returns the input statistics, and the weights that gradient steps train."""
    statistics = {name: array for name, array in weights.items() if name.startswith("input.")}
    return statistics, {name: array for name, array in weights.items() if name not in statistics}


def make_input_weights(moments: Moments) -> Weights:
    """Returns the input statistics that standardise by `moments`."""
    return {"input.mean": moments.mean, "input.scale": 1 / moments.deviation}


def read_input_moments(weights: Weights, sample_count: int) -> Moments:
    """Returns the moments of the input statistics, weighted as `sample_count` samples."""
    return Moments(jnp.float32(sample_count), weights["input.mean"], weights["input.scale"] ** -2)


def rescale_critic(
    weights: Weights, depth: int, scale: Float[Array, ""], shift: Float[Array, ""]
) -> Weights:
    """Returns weights whose value is `scale * value + shift`, for `depth` hidden layers."""
    kernel, bias = f"critic.0.{depth}.kernel", f"critic.0.{depth}.bias"
    return weights | {kernel: scale * weights[kernel], bias: scale * weights[bias] + shift}
