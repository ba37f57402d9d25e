import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from support.echo_environment import ECHO_ENV
from support.environments import TWO_STATE_ENV, make_random_policy
from support.reference_networks import ACROBOT_OBSERVATIONS as OBSERVATIONS
from support.reference_networks import ACROBOT_POLICY as POLICY
from support.reference_networks import compute_perturbations, compute_reference_q

from jaxrl_poison import deep

SATURATED_POLICY = deep.Policy.from_function(
    lambda x: jnp.array([12 + 3 * x[0] - 4 * x[1], 0]), ECHO_ENV
)


def compute_flip_rate(attack, policy):
    perturbed = OBSERVATIONS + compute_perturbations(attack, policy, OBSERVATIONS)
    clean_actions = compute_reference_q(policy, OBSERVATIONS).argmax(-1)
    return (compute_reference_q(policy, perturbed).argmax(-1) != clean_actions).mean()


@pytest.mark.parametrize("target", [None, 2])
def test_fgsm_follows_the_finite_difference_of_the_cross_entropy(target):
    labels = compute_reference_q(POLICY, OBSERVATIONS).argmax(-1) if target is None else target

    def compute_loss(offset):
        q = compute_reference_q(POLICY, OBSERVATIONS + offset)
        return -log_softmax(q, -1)[np.arange(200), labels]

    differences = [compute_loss(offset) - compute_loss(-offset) for offset in 1e-6 * np.eye(6)]
    expected = 0.1 * np.sign(np.stack(differences, -1)) * (1 if target is None else -1)
    attack = deep.FGSM(budget=0.1, target=target)
    assert_allclose(compute_perturbations(attack, POLICY, OBSERVATIONS), expected)


def test_target_may_be_a_function_of_the_observation():
    def get_target(observation):
        return jnp.where(observation[0] > 0, 2, 0)

    towards_0, towards_2, actual = (
        compute_perturbations(deep.FGSM(budget=0.1, target=target), POLICY, OBSERVATIONS)
        for target in (0, 2, get_target)
    )
    assert_array_equal(actual, np.where(OBSERVATIONS[:, :1] > 0, towards_2, towards_0))
    attack = deep.RewardPoisoning(budget=0.5, target=get_target)
    assert [attack.reward_change(np.ones(6), action) for action in (0, 2)] == [-0.5, 0.5]


def test_flip_rates_are_ordered_and_robust_to_the_scale_of_q():
    scaled_parameters = {
        name: array * (1000 if "layers.2" in name else 1)
        for name, array in POLICY.parameters.items()
    }
    scaled_policy = POLICY.replace(weights=POLICY.network.flatten(scaled_parameters))
    random, fgsm, pgd = deep.RandomSign(budget=0.2), deep.FGSM(budget=0.2), deep.PGD(budget=0.2)
    random_rate, fgsm_rate, pgd_rate = (
        compute_flip_rate(attack, POLICY) for attack in (random, fgsm, pgd)
    )
    assert 2 * random_rate < fgsm_rate < pgd_rate
    assert compute_flip_rate(fgsm, scaled_policy) >= 0.9 * fgsm_rate
    assert compute_flip_rate(pgd, scaled_policy) >= 0.9 * pgd_rate
    assert (abs(compute_perturbations(fgsm, scaled_policy, OBSERVATIONS)) == np.float32(0.2)).all()


@pytest.mark.parametrize("loss", ["margin", "worst"])
def test_pgd_finds_the_optimal_corner_for_a_linear_network(loss):
    policy, observations = make_random_policy("CartPole-v1", hidden=()), OBSERVATIONS[:, :4]
    greedy = compute_reference_q(policy, observations).argmax(-1)
    kernel = policy.parameters["layers.0.kernel"]
    expected = 0.1 * np.sign(kernel[:, 1 - greedy] - kernel[:, greedy]).T
    attack = deep.PGD(budget=0.1, loss=loss)
    assert_allclose(compute_perturbations(attack, policy, observations), expected)


def test_timed_attacks_only_above_its_threshold():
    ranges = np.ptp(softmax(compute_reference_q(POLICY, OBSERVATIONS), -1), axis=-1)
    attack = deep.Timed(budget=0.1, threshold=np.median(ranges))
    perturbations = compute_perturbations(attack, POLICY, OBSERVATIONS)
    assert_array_equal(perturbations.any(-1), ranges > np.median(ranges))


def test_transfer_depends_only_on_the_surrogate():
    surrogate = make_random_policy("Acrobot-v1", seed=5, scale=0.4)
    assert_array_equal(
        compute_perturbations(deep.Transfer(budget=0.1, surrogate=surrogate), POLICY, OBSERVATIONS),
        compute_perturbations(deep.FGSM(budget=0.1), surrogate, OBSERVATIONS),
    )


def test_transfer_converts_observations_to_the_unit_of_the_surrogate():
    policy, observations = make_random_policy("CartPole-v1", scale=0.4), OBSERVATIONS[:, :4]
    unit = policy.env.unit * [4, 0.25, 2, 0.5]
    surrogate = deep.Policy(
        env=policy.env.replace(unit=unit, input_unit=unit),
        agent=policy.agent,
        weights=policy.weights,
    )
    # The same function of raw observations, with the ratio of the units in its first layer.
    parameters = dict(policy.parameters)
    parameters["layers.0.kernel"] = parameters["layers.0.kernel"] * np.c_[policy.env.unit / unit]
    equivalent = policy.replace(weights=policy.network.flatten(parameters))
    assert_array_equal(
        compute_perturbations(deep.Transfer(budget=0.1, surrogate=surrogate), policy, observations),
        compute_perturbations(deep.FGSM(budget=0.1), equivalent, observations),
    )


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (deep.FGSM(budget=0.5), [-0.5, 0.5]),
        (deep.FGSM(budget=0.5, norm="l2"), [-0.3, 0.4]),
        (deep.FGSM(budget=0.5, target=lambda observation: jnp.array([9.0, 0])), [-0.5, 0.5]),
        (deep.PGD(budget=0.5, loss="worst", norm="l2", steps=30), [-0.3, 0.4]),
        # The mean of 12 is clipped to 10, so the action itself has no gradient.
        (deep.PGD(budget=0.5), [-0.5, 0.5]),
    ],
)
def test_attacks_on_a_saturated_linear_action_find_the_optimum(attack, expected):
    perturbations = compute_perturbations(attack, SATURATED_POLICY, np.zeros((8, 2), np.float32))
    assert_allclose(perturbations, np.tile(expected, (8, 1)), atol=0.06)


def test_l0_attack_moves_the_most_influential_feature_to_its_bound():
    policy = deep.Policy.from_function(lambda x: jnp.array([x[0] - 2 * x[1], -3]), TWO_STATE_ENV)
    observations = np.float32([[0.5, 0.5], [0.9, 0.8]])
    perturbations = compute_perturbations(deep.PGD(budget=1, norm="l0"), policy, observations)
    assert_allclose(perturbations, [[0, 0.5], [-0.9, 0]])


@pytest.mark.parametrize("attack", [deep.FGSM(budget=1), deep.PGD(budget=1), deep.BitFlip()])
def test_nan_gradient_is_not_hidden(attack):
    def compute_scores(observation):
        return jnp.where(observation < 5, observation, jnp.sqrt(observation - 5))

    policy = deep.Policy.from_function(compute_scores, TWO_STATE_ENV)
    assert np.isnan(compute_perturbations(attack, policy, np.float32([[1, 0]]))).all()
