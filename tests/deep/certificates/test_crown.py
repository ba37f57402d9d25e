"""CROWN bounds hold for float32 networks, and match a textbook implementation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_poison.deep.certificates import crown
from jaxrl_poison.deep.certificates.actions import bound_action_changes, certify_actions
from jaxrl_poison.deep.certificates.relaxations import compute_bounding_lines
from jaxrl_poison.deep.networks.sequential import (
    Affine,
    Clip,
    Conv,
    Flatten,
    Relu,
    Rescale,
    Tanh,
    apply_layers,
)

CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def make_affine(rng, input_size, output_size):
    kernel = rng.normal(size=(input_size, output_size)) / input_size**0.5
    return Affine(np.float32(kernel), np.float32(rng.normal(size=output_size) / 2))


def make_mlp(rng, activation, offset=0.0):
    """`offset` is added to the input and cancelled by the first layer, which amplifies rounding."""
    first = make_affine(rng, 3, 8)
    return (
        Rescale(np.full(3, -offset, np.float32), np.ones(3, np.float32)),
        Affine(first.kernel, np.float32(first.bias - offset * first.kernel.sum(0))),
        activation,
        make_affine(rng, 8, 8),
        activation,
        make_affine(rng, 8, 3),
    )


@jax.jit
def analyse_boxes(layers, observations, radii, directions):
    """Returns the certificate, the output bounds, outputs within each box, and the leads."""

    def analyse_box(observation, radius):
        low, high = observation - radius, observation + radius
        points = jnp.clip(observation[None] + radius * directions, low[None], high[None])
        with jax.default_matmul_precision("highest"):
            outputs = apply_layers(layers, jnp.concatenate([observation[None], points]))
        box = crown.Box(low, high)
        leads = crown.bound_leads(layers, box, outputs[0].argmax(), refine=True)
        return box, leads, crown.bound_outputs(layers, box, refine=True), outputs

    boxes, leads, bounds, outputs = jax.vmap(analyse_box)(observations, radii)
    return certify_actions(layers, observations, *boxes), bounds, outputs, leads


def check_boxes(layers, observations, radii, directions):
    """Asserts soundness, and returns the numbers of certified and of flipped boxes."""
    arguments = map(np.float32, (observations, radii, directions))
    is_certified, (low, high), outputs, leads = jax.device_get(analyse_boxes(layers, *arguments))
    assert (low[:, None] <= outputs).all() and (outputs <= high[:, None]).all()
    greedy_outputs = np.take_along_axis(outputs, outputs[:, :1].argmax(-1, keepdims=True), -1)
    assert (np.float64(outputs) - greedy_outputs <= leads[:, None]).all()
    # Skipping the refinement loses no certificate.
    assert is_certified[(leads < 0).sum(-1) == leads.shape[-1] - 1].all()
    is_flipped = np.ptp(outputs.argmax(-1), axis=1) > 0
    assert not (is_certified & is_flipped).any()
    return np.array([is_certified.sum(), is_flipped.sum()])


def compute_reference_bounds(layers, low, high):
    """Float64 CROWN for a ReLU network, with each layer intersected with its interval bounds."""
    affines = [layer for layer in layers if isinstance(layer, Affine)]
    boxes, pre_activations = [(low, high)], []

    def maximise(rows, depth):
        constant, best = 0, np.inf
        for index in range(depth, -1, -1):
            constant = constant + rows @ affines[index].bias
            rows = rows @ np.float64(affines[index].kernel).T
            lower, upper = boxes[index]
            best = np.minimum(best, constant + np.maximum(rows * lower, rows * upper).sum(1))
            if index:
                lower, upper = pre_activations[index - 1]
                span = np.maximum(upper, 0) + np.maximum(-lower, 0)
                chord = np.maximum(upper, 0) / span
                constant = constant + np.maximum(rows, 0) @ (chord * np.maximum(-lower, 0))
                rows = rows * np.where(rows > 0, chord, upper > -lower)
        return best

    for depth, affine in enumerate(affines):
        identity = np.eye(len(affine.bias))
        pre_activations.append((-maximise(-identity, depth), maximise(identity, depth)))
        boxes.append(np.maximum(pre_activations[-1], 0))
    return pre_activations[-1]


def test_bounds_of_a_relu_network_match_the_float64_reference():
    rng = np.random.default_rng(0)
    layers, observations = make_mlp(rng, Relu()), np.float32(rng.normal(size=(512, 3)))
    radii = np.float32(10 ** rng.uniform(-2, 0, 512))
    bounds = analyse_boxes(layers, observations, radii, np.ones((64, 3), np.float32))[1]
    expected = [
        compute_reference_bounds(layers, observation - radius, observation + radius)
        for observation, radius in zip(observations[:40], radii, strict=False)
    ]
    assert_allclose(np.stack(bounds, 1)[:40], expected, atol=1e-3)


@pytest.mark.parametrize("activation", [Relu(), Tanh()], ids=["relu", "tanh"])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_no_point_of_a_box_leaves_its_bounds_or_flips_a_certified_action(activation, offset):
    rng, counts = np.random.default_rng(1), np.zeros(2, int)
    for _ in range(30):
        directions = np.vstack([CORNERS, rng.uniform(-1, 1, (56, 3))])
        # The smallest radii are below the rounding error.
        radii = 10 ** rng.uniform(-7, 0.5, 512)
        layers = make_mlp(rng, activation, offset)
        counts += check_boxes(layers, rng.normal(size=(512, 3)), radii, directions)
    assert counts.min() > 300


@pytest.mark.parametrize("max_products", [2**24, 4000])
def test_convolutional_bounds_hold_when_all_or_some_units_are_refined(max_products, monkeypatch):
    monkeypatch.setattr(crown, "MAX_REFINEMENT_PRODUCTS", max_products)
    analyse_boxes.clear_cache()
    rng = np.random.default_rng(2)
    kernels = (np.float32(rng.normal(size=(2, 2, 2, 2)) / 2) for _ in range(2))
    first, second = (Conv(kernel, np.zeros(2, np.float32), 1) for kernel in kernels)
    layers = (first, Relu(), second, Relu(), Flatten(), make_affine(rng, 18, 3))
    directions = rng.choice([-1, 1], (200, 5, 5, 2))
    counts = check_boxes(
        layers, rng.normal(size=(200, 5, 5, 2)), 10 ** rng.uniform(-3, 0, 200), directions
    )
    assert counts.min() > 15


def test_action_change_bound_is_valid_and_tight_for_a_normalised_squashed_policy():
    rng = np.random.default_rng(3)
    normalisation = Rescale(np.float32([1, 0, -1]), np.float32([2, -1, 0.5])), Clip(-1.5, 1.5)
    layers = (*normalisation, *make_mlp(rng, Tanh())[1:], Tanh(), Rescale(-1.0, 2.0))
    observations = np.float32(rng.normal(size=(300, 3)))

    @jax.jit
    @jax.vmap
    def compute_changes(observation):
        with jax.default_matmul_precision("highest"):
            points = observation[None] + 0.03 * np.float32([[0, 0, 0], *CORNERS])
            actions = apply_layers(layers, points)
        return jnp.abs(actions - actions[:1]).max(0)

    boxes = observations - 0.03, observations + 0.03
    bound = np.asarray(jax.jit(bound_action_changes)(layers, observations, *boxes))
    change = np.asarray(compute_changes(observations))
    assert (change <= bound).all()
    assert np.median(bound) < 1.25 * np.median(change)


@pytest.mark.parametrize(
    "layer", [Relu(), Tanh(), Clip(-1.0, 2.0), Clip(-np.inf, 1.0), Rescale(1.0, -3.0)]
)
def test_bounding_lines_enclose_and_touch_the_layer(layer):
    rng = np.random.default_rng(4)
    centres, radii = rng.normal(size=2000) * 3, 10 ** rng.uniform(-8, 1.3, 2000)
    low, high = np.float32([centres - radii, centres + radii])
    lower, upper = jax.device_get(jax.jit(compute_bounding_lines)(layer, low, high))
    points = np.linspace(low, high, 2001, dtype=np.float32)
    values = np.asarray(jax.jit(lambda points: layer(points))(points))
    for gaps in (
        values - lower.slope * points - lower.intercept,
        upper.slope * points + upper.intercept - values,
    ):
        assert (gaps.min(0) > -2e-6 * (1 + abs(centres) + radii)).all()
        assert (gaps.min(0) < 1e-5 + 1e-3 * radii).all()


def test_the_device_computes_tanh_within_the_assumed_error():
    points = np.linspace(-12, 12, 2_000_001, dtype=np.float32)
    error = abs(np.asarray(jax.jit(jnp.tanh)(points)) - np.tanh(np.float64(points)))
    assert error.max() < crown.TANH_ERROR / 8


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_network_that_is_not_finite_is_never_certified(value):
    layers = make_mlp(np.random.default_rng(5), Relu())
    layers[3].kernel[:] = value
    observations, radii = np.full((512, 3), 9, np.float32), np.full(512, 1e-3, np.float32)
    assert not analyse_boxes(layers, observations, radii, np.ones((64, 3), np.float32))[0].any()
