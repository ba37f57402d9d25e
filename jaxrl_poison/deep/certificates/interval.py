"""The interval certificate (Gowal et al. 2018) of a custom module, made sound for float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_poison.deep.networks.functional import Network, Weights
from jaxrl_poison.deep.networks.rounding import (
    ELEMENTWISE_ROUNDINGS,
    UNIT_ROUNDOFF,
    compute_rounding_allowance,
)

type _Inputs = Float[Array, " batch *shape"]


def certify_greedy_actions(
    network: Network, weights: Weights, inputs: _Inputs, low: _Inputs, high: _Inputs
) -> Bool[Array, " batch"]:
    """Proves, where possible, that the greedy action is constant over a box of network inputs.

    Args:
        network: A network with interval bounds. A noisy one uses its mean weights.
        weights: Its parameters.
        inputs: Unperturbed inputs `[batch, *shape]`.
        low: Lower corners `[batch, *shape]` of the boxes that contain `inputs`.
        high: Upper corners `[batch, *shape]`.

    Returns:
        A bool array `[batch]`. False means unproven.
    """
    q = network(weights, inputs)
    action = q.argmax(-1)
    lead = _compute_sound_lead(network, weights, low, high)[jnp.arange(len(q)), action]
    is_greedy = jax.nn.one_hot(action, q.shape[-1], dtype=bool)
    is_separated = ((lead < 0) | is_greedy).all(-1)
    # If a filter maps the whole box to one input, no perturbation reaches the network.
    is_constant = (low == high).reshape(len(q), -1).all(-1)
    return (is_separated | is_constant) & jnp.isfinite(q).all(-1)


def widen_box(centre: _Inputs, low: _Inputs, high: _Inputs) -> tuple[_Inputs, _Inputs]:
    """Widens a box around `centre` by the rounding error of normalising raw observations."""
    relative_error = ELEMENTWISE_ROUNDINGS * UNIT_ROUNDOFF
    return (
        low - relative_error * (jnp.abs(centre) + jnp.abs(low)),
        high + relative_error * (jnp.abs(centre) + jnp.abs(high)),
    )


def _compute_sound_lead(
    network: Network, weights: Weights, low: _Inputs, high: _Inputs
) -> Float[Array, "batch actions actions"]:
    """Returns `Bounds.lead` for the mean weights, widened by the float32 rounding error."""
    # The layers of a custom module are not visible. For affine layers and ReLU, the same module
    # with absolute weights bounds each error's effect on the output.
    magnitude = jnp.maximum(-low, high)
    lower, upper, _ = network.compute_bounds(jax.tree.map(jnp.abs, weights), -magnitude, magnitude)
    # Whichever of its last two axes holds the outputs, a fan-in is at most size / shorter axis.
    term_count = sum(array.size // min(array.shape[-2:] or (1,)) + 8 for array in weights.values())
    error = compute_rounding_allowance(jnp.maximum(-lower, upper), term_count)
    return network.compute_bounds(weights, low, high).lead + error[:, None, :] + error[:, :, None]
