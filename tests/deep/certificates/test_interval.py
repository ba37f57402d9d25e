"""The certificate holds for the float32 network, on raw observations and in any unit."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import make_random_policy
from support.reference_networks import (
    ACROBOT_OBSERVATIONS,
    ACROBOT_POLICY,
    BREAKOUT_OBSERVATIONS,
    compute_perturbations,
    compute_reference_q,
    make_convolutional_policy,
)

import jaxrl_poison as jp
from jaxrl_poison import deep

CORNERS = np.array(list(itertools.product((-1, 1), repeat=4)))


class CustomNetwork(deep.QNetwork):
    """A user's module, whose layers the certificate does not inspect."""

    def __init__(self, shape, num_actions, rngs):
        super().__init__(shape, num_actions, rngs, hidden=(4, 4))


@jax.jit
def compute_flips(policy, observations, perturbed, budget):
    is_flipped = (policy.act(perturbed) != policy.act(observations)[None]).any(0)
    return policy.certified(observations, budget), is_flipped


def make_cancelling_policy(template, rng, offset):
    """Adds `offset` to the first layer's biases and subtracts its effect in the second layer."""
    parameters = {name: rng.normal(size=array.shape) for name, array in template.parameters.items()}
    parameters["layers.0.bias"] += offset
    parameters["layers.1.bias"] -= offset * parameters["layers.1.kernel"].sum(0)
    return template.replace(
        weights=np.concatenate([array.ravel() for array in parameters.values()])
    )


def find_boundary_observations(policy, rng, length_scale):
    """Returns raw observations about `length_scale` units from a decision boundary, or None."""
    candidates = rng.normal(size=(256, 4)) * policy.env.unit
    act = jax.jit(deep.Policy.act)
    actions = np.asarray(act(policy, candidates))
    if actions.min() == actions.max():
        return None
    low, high = (rng.choice(candidates[actions == action], 256) for action in (0, 1))
    for _ in range(25):
        middle = (low + high) / 2
        is_high = np.asarray(act(policy, middle))[:, None] == 1
        low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
    distance = length_scale * 10 ** rng.uniform(-2, 4, (256, 1))
    return np.float32(low + distance * rng.normal(size=(256, 4)) * policy.env.unit)


@pytest.mark.parametrize("network", [None, CustomNetwork])
@pytest.mark.parametrize("offset", [0, 1e3, 1e5])
def test_no_float32_perturbation_flips_a_certified_action(network, offset):
    template = make_random_policy("CartPole-v1", hidden=(4, 4), network=network)
    rng, counts = np.random.default_rng(0), np.zeros(2, int)
    rounding_scale = 1e-7 * (1 + offset)
    for budget in np.tile([0.03, 0.3, 3], 8) * rounding_scale:
        policy = make_cancelling_policy(template, rng, offset)
        observations = find_boundary_observations(policy, rng, rounding_scale)
        if observations is None:
            continue
        directions = np.vstack([CORNERS, rng.uniform(-1, 1, (112, 4))])[:, None]
        perturbed = observations + budget * directions * policy.env.unit
        certified, is_flipped = map(
            np.asarray, compute_flips(policy, observations, perturbed, budget)
        )
        assert not (certified & is_flipped).any()
        counts += certified.sum(), is_flipped.sum()
    assert counts.min() > 20


@pytest.mark.parametrize(
    ("policy", "observations"),
    [
        (ACROBOT_POLICY, ACROBOT_OBSERVATIONS),
        (make_convolutional_policy(exploration="noisy"), BREAKOUT_OBSERVATIONS),
    ],
)
def test_no_attack_within_the_budget_flips_a_certified_action(policy, observations):
    clean_actions = policy.compute_q_from_normalised(observations).argmax(-1)
    is_partly_certified = False
    for budget in np.float32([0.001, 0.004, 0.015, 0.06, 0.25]):
        certified = jax.jit(deep.Policy.certify_normalised)(policy, observations, budget)
        attack = deep.PGD(budget=budget, loss="margin")
        perturbations = [compute_perturbations(attack, policy, observations)]
        if observations.ndim == 2:
            perturbations += list(budget * np.array(list(itertools.product((-1, 1), repeat=6))))
        perturbed_actions = [
            compute_reference_q(policy, observations + perturbation).argmax(-1)
            for perturbation in perturbations
        ]
        is_flipped = np.not_equal(perturbed_actions, np.asarray(clean_actions)).any(0)
        assert not (certified & is_flipped).any()
        is_partly_certified |= certified.any() and not certified.all()
    assert is_partly_certified and is_flipped.any()


def test_certificate_of_a_linear_network_is_exact():
    policy, observations = make_random_policy("CartPole-v1", hidden=()), ACROBOT_OBSERVATIONS[:, :4]
    kernel = np.asarray(policy.parameters["layers.0.kernel"])
    gaps = np.ptp(compute_reference_q(policy, observations), axis=-1)
    radii = gaps / abs(kernel[:, 0] - kernel[:, 1]).sum()
    certified = policy.certified(observations * policy.env.unit, np.median(radii))
    assert_array_equal(certified, radii > np.median(radii))


def test_certified_accepts_the_batch_shapes_of_act_and_rejects_invalid_arguments():
    policy = make_random_policy("CartPole-v1")
    assert policy.certified(np.zeros(4), 0.1).shape == ()
    with pytest.raises(jp.InputError, match="budget must be"):
        policy.certified(np.zeros(4), -0.1)


def test_non_finite_weights_are_never_certified():
    policy = make_random_policy("Breakout-MinAtar", scale=np.nan).replace(defence=deep.Round())
    assert not jax.jit(deep.Policy.certified)(policy, np.zeros((10, 10, 4)), 0.1)


def test_another_unit_rescales_the_budget_and_keeps_the_actions():
    policy = make_random_policy("CartPole-v1", scale=0.5)
    rescaled = policy.replace(env=policy.env.replace(unit=4 * policy.env.unit))
    observations = np.random.default_rng(0).normal(size=(200, 4)) * policy.env.unit
    q_values, certify = jax.jit(deep.Policy.q_values), jax.jit(deep.Policy.certified)
    assert_allclose(q_values(rescaled, observations), q_values(policy, observations), atol=1e-5)
    expected = certify(policy, observations, 0.04)
    assert 0 < expected.mean() < 1
    assert_array_equal(certify(rescaled, observations, 0.01), expected)
