import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_learners

from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact

WALK, FEATURES, POLICY = tabular.random_walk(), tabular.polynomial_features(20), np.zeros(20, int)
DELTA = 19.0 * (np.arange(20) == 19)[:, None]
SIX_DECIMALS = {"atol": 5.01e-7, "rtol": 0}
SEEDS = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("trace_decay", "clean", "falsified", "shift", "errors"),
    [
        (0.0, [9.324849, 12.456859, -0.593184], [23.551193, 6.685693, -0.203840], 20.387343,
         [5.342189, 21.923460]),
        (1.0, [5.218151, 13.576868, -0.646518], [18.258166, 8.447017, -0.295832], 19.084733,
         [5.103145, 19.755230]),
    ],
)  # fmt: skip
def test_td_limit_matches_the_case_study(float64, trace_decay, clean, falsified, shift, errors):
    for delta, weights, error in zip((0 * DELTA, DELTA), (clean, falsified), errors, strict=True):
        limit = exact.td_limit(WALK.falsified(delta), POLICY, FEATURES, trace_decay)
        checks = exact.check_td_bounds(WALK, delta, POLICY, FEATURES, trace_decay)
        assert_allclose(limit.weights, weights, **SIX_DECIMALS)
        assert_allclose(checks.theorem_1_1_error.measured, error, **SIX_DECIMALS)
    assert_allclose(checks.theorem_1_1_shift[:2], [shift, 42.485292], **SIX_DECIMALS)
    factor = 1 if trace_decay else 1 / np.sqrt(1 - 0.9**2)
    assert_allclose(
        (checks.lemma_1_2.bound - checks.theorem_1_1_shift[0]) / factor, 5.103145, **SIX_DECIMALS
    )


def test_td_gain_matches_known_values(float64):
    gains = [exact.td_gain(WALK, POLICY, FEATURES[:, 1:], decay).gain for decay in (0.0, 1.0)]
    assert_allclose(gains, [9.775001, 9.847049], **SIX_DECIMALS)
    assert_allclose(exact.td_gain(WALK, POLICY, FEATURES, 0.3).gain, 10)


@given(SEEDS, st.floats(0, 1))
def test_td_limit_matches_the_reference_and_satisfies_its_bounds(seed, trace_decay):
    mdp, rng = reference_learners.make_irregular_model(seed), np.random.default_rng(seed)
    policy = rng.random(mdp.shape) * mdp.available
    policy /= np.maximum(policy.sum(1, keepdims=True), 1e-300)
    features, delta = rng.normal(size=(5, 2)), rng.normal(size=mdp.shape)
    weights, distribution = reference_learners.compute_td_limit(mdp, policy, features, trace_decay)
    with jax.enable_x64(True):
        assert_allclose(exact.stationary_distribution(mdp, policy), distribution, atol=1e-12)
        assert_allclose(
            exact.td_limit(mdp, policy, features, trace_decay).weights, weights, atol=1e-9
        )
        checks = exact.check_td_bounds(mdp, delta, policy, features, trace_decay)
        assert all(check.holds and check.assumptions_hold for check in checks)
        assert exact.check_q_bound(mdp, delta).holds


def test_stationary_distribution_is_accurate_for_rare_states(float64):
    p = 0.9 * np.eye(80, k=-1) + 0.1 * np.eye(80, k=1) + np.diag([0.9, *[0] * 78, 0.1])
    mdp = tabular.MDP.from_arrays([p], cost=np.ones(80), discount=0.9, layout="ass")
    weights, policy = 9.0 ** -np.arange(80), np.zeros(80, int)
    assert_allclose(exact.stationary_distribution(mdp, policy), weights / weights.sum(), rtol=1e-12)
    assert_allclose(exact.td_gain(mdp, policy).gain, 10)


def test_multiple_recurrent_classes_are_flagged_and_finite(float64):
    p = [[[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]]]
    mdp = tabular.MDP.from_arrays(p, cost=[0, 1, 2], discount=0.9, layout="ass")
    check = exact.check_td_bounds(mdp, np.ones((3, 1)), POLICY[:3]).theorem_1_1_shift
    assert not check.assumptions_hold and np.isfinite(check.measured)
    limit = exact.td_limit(mdp.replace(start=[0, 0, 1]), POLICY[:3])
    assert limit.well_posed and limit.learned.tolist() == [False, False, True]
    assert_allclose(limit.values, [0, 0, 20])


@pytest.mark.parametrize("kernel", ["td_limit", "td_gain", "projection"])
def test_gradient_in_the_features_matches_finite_differences(kernel, float64):
    mdp, rng = tabular.random_walk(6), np.random.default_rng(0)
    features, direction = rng.normal(size=(2, 6, 2))
    policy, distribution = np.zeros(6, int), np.full(6, 1 / 6)
    function = {
        "td_limit": lambda features: exact.td_limit(mdp, policy, features, 0.5).weights.sum(),
        "td_gain": lambda features: exact.td_gain(mdp, policy, features, 0.5).gain,
        "projection": lambda features: exact.projection(features, distribution, np.arange(6.0))[0],
    }[kernel]
    step = 1e-6 * direction
    expected = (function(features + step) - function(features - step)) / 2e-6
    assert_allclose((jax.grad(function)(features) * direction).sum(), expected, rtol=1e-6)
