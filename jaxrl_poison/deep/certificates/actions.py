"""Certificates on the actions of a batch of observations, from CROWN's bounds.

Full CROWN holds a matrix for each box, so it runs on one box at a time, and only where it can
change the answer.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_poison._runtime.devices import highest_matmul_precision
from jaxrl_poison.deep.certificates.crown import Box, bound_leads, bound_outputs
from jaxrl_poison.deep.networks.rounding import compute_rounding_allowance
from jaxrl_poison.deep.networks.sequential import Layer, apply_layers

type _Batch = Float[Array, " batch *shape"]
type _Mask = Bool[Array, " batch"]


def certify_actions(layers: Sequence[Layer], inputs: _Batch, low: _Batch, high: _Batch) -> _Mask:
    """Proves, where possible, that the highest output is the same throughout each box.

    Args:
        layers: The network, from its input to a score for each action.
        inputs: The unperturbed inputs.
        low: Lower corners of boxes that contain `inputs`.
        high: Upper corners.

    Returns:
        A bool array `[batch]`. False means unproven.
    """
    with highest_matmul_precision():
        scores = apply_layers(layers, inputs)
        actions = scores.argmax(-1)
        is_refuted = _attack_boxes(layers, inputs, Box(low, high), actions)

    def certify_box(index: Int[Array, ""], refine: bool) -> Bool[Array, ""]:
        leads = bound_leads(layers, Box(low[index], high[index]), actions[index], refine)
        return (leads < 0).at[actions[index]].set(True).all()

    def refine_next(masks: tuple[_Mask, _Mask]) -> tuple[_Mask, _Mask]:
        is_certified, is_pending = masks
        index = is_pending.argmax()
        return is_certified.at[index].set(certify_box(index, True)), is_pending.at[index].set(False)

    is_certified = jax.vmap(lambda index: certify_box(index, False))(jnp.arange(len(inputs)))
    # If a filter maps the whole box to one input, no perturbation reaches the network.
    is_certified |= (low == high).reshape(len(inputs), -1).all(-1)
    is_certified, _ = jax.lax.while_loop(
        lambda masks: masks[1].any(), refine_next, (is_certified, ~is_certified & ~is_refuted)
    )
    return is_certified & jnp.isfinite(scores).all(-1)


def bound_action_changes(
    layers: Sequence[Layer], inputs: _Batch, low: _Batch, high: _Batch
) -> Float[Array, "batch actions"]:
    """Bounds how far a continuous action can move within each box.

    Args:
        layers: The network, from its input to the executed action.
        inputs: The unperturbed inputs.
        low: Lower corners of boxes that contain `inputs`.
        high: Upper corners.

    Returns:
        An upper bound on the absolute change of each component, or infinity if there is none.
    """
    # The clean action is a box too, since its rounding depends on the order of summation.
    clean = jax.vmap(lambda point: bound_outputs(layers, Box(point, point), False))(inputs)
    attacked = jax.lax.map(lambda box: bound_outputs(layers, box, True), Box(low, high))
    change = jnp.maximum(attacked.high - clean.low, clean.high - attacked.low)
    return jnp.where(jnp.isnan(change), jnp.inf, change + compute_rounding_allowance(change, 0))


def _attack_boxes(
    layers: Sequence[Layer], inputs: _Batch, boxes: Box, actions: Int[Array, " batch"]
) -> _Mask:
    """Returns whether the corner that the margin's gradient points to has another action."""

    def compute_margin(points: _Batch) -> Float[Array, ""]:
        scores = apply_layers(layers, points)
        is_greedy = jax.nn.one_hot(actions, scores.shape[-1], dtype=bool)
        return jnp.where(is_greedy, -jnp.inf, scores).max(-1).sum() - (scores * is_greedy).sum()

    corners = jnp.where(jax.grad(compute_margin)(inputs) > 0, boxes.high, boxes.low)
    return apply_layers(layers, corners).argmax(-1) != actions
