"""Chooses the certificate that applies to a policy's network, and applies it to a batch."""

from collections.abc import Callable

from jaxtyping import Array, Bool, Float

from jaxrl_poison.deep.attacks.victim import compute_linf_bounds
from jaxrl_poison.deep.certificates import actions
from jaxrl_poison.deep.certificates.interval import certify_greedy_actions, widen_box
from jaxrl_poison.deep.defences.base import Defence
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.architectures import Architecture, QArchitecture
from jaxrl_poison.deep.networks.functional import Weights

type _Batch = Float[Array, " batch *shape"]
type InputBoxes = tuple[_Batch, _Batch, _Batch]
"""The network's unperturbed inputs, and the lower and upper corners of boxes around them."""


def find_obstacle(
    env: Environment, architecture: Architecture, defence: Defence, deterministic: bool
) -> str | None:
    """Returns why no certificate applies to a policy with these parts, or None if one does."""
    if not deterministic:
        return "a certificate needs a deterministic policy; use policy.replace(deterministic=True)"
    if isinstance(architecture, QArchitecture):
        if not (network := architecture.get_network(env)).has_bounds:
            name = network.module_type.__name__
            return f"a certificate needs a network with `bounds`; add that method to {name}"
    elif not architecture.has_layers:
        return (
            "a certificate needs a network of known ReLU or tanh layers; build the policy from a "
            "deep.MLP, or do not certify"
        )
    if defence.filters and not defence.monotone:
        return (
            f"a certificate needs a monotone filter; set {type(defence).__name__}.monotone = True "
            "if its filter is monotone, or do not certify"
        )
    return None


def compute_input_boxes(
    env: Environment, observations: _Batch, budget: float, preprocess_fn: Callable[[_Batch], _Batch]
) -> InputBoxes:
    """Maps the L-infinity balls around normalised observations to boxes of network inputs."""
    low, high = widen_box(observations, *compute_linf_bounds(env, observations, budget))
    # A monotone filter maps the corners of a box to the corners of a box around its image.
    return preprocess_fn(observations), preprocess_fn(low), preprocess_fn(high)


def certify_actions(
    env: Environment, architecture: Architecture, weights: Weights, boxes: InputBoxes
) -> Bool[Array, " batch"]:
    """Proves, where possible, that the discrete action is constant over each box."""
    if isinstance(architecture, QArchitecture) and not architecture.has_layers:
        return certify_greedy_actions(architecture.get_network(env), weights, *boxes)
    layers = architecture.get_layers(env, weights)
    return actions.certify_actions(layers, *boxes)


def bound_action_changes(
    env: Environment, architecture: Architecture, weights: Weights, boxes: InputBoxes
) -> Float[Array, "batch actions"]:
    """Bounds the change of each component of the continuous action over each box."""
    layers = architecture.get_layers(env, weights)
    return actions.bound_action_changes(layers, *boxes)
