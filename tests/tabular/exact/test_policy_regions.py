import jax
import numpy as np
from numpy.testing import assert_allclose
from support import reference_attacks, reference_learners

from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact

IRREGULAR = reference_learners.make_irregular_model(0, "reward")


def test_contraction_radius_matches_known_values(float64):
    mdp = tabular.reservoir()
    radii = exact.contraction_radius(mdp), exact.contraction_radius(mdp, [0, 1, 0])
    assert_allclose(radii, [0.382488, 3.532258], rtol=0, atol=5e-7)
    assert exact.contraction_radius(mdp.replace(payoff=0 * mdp.payoff + 1)) == 0


def test_regions_and_conditions_match_the_reference_for_every_policy(float64):
    q, gaps, states = (
        exact.optimal_q(IRREGULAR),
        reference_attacks.compute_gaps(IRREGULAR),
        np.arange(4),
    )
    for policy in reference_attacks.enumerate_policies(IRREGULAR):
        distance = gaps[states, policy[:4]].max() / 2
        matrix, pairs = reference_attacks.compute_conditions(IRREGULAR, policy)
        other_pairs, slack = tuple(np.transpose(pairs)), exact.condition_slack(IRREGULAR, policy)
        rows = exact.condition_matrix(IRREGULAR, policy)[other_pairs]
        assert_allclose(rows.reshape(matrix.shape), matrix, atol=1e-12)
        assert_allclose(slack[other_pairs], -matrix @ IRREGULAR.mean_payoff.ravel())
        assert exact.in_region(IRREGULAR, q, policy) == (slack > 0).all() == (distance < 1e-12)
        assert_allclose(exact.region_distance(IRREGULAR, q, policy), distance, atol=1e-12)
        nearest = exact.nearest_in_region(IRREGULAR, q, policy, 1e-6)
        assert exact.in_region(IRREGULAR, nearest, policy)
        assert_allclose(abs(nearest - q)[IRREGULAR.available].max(), distance, atol=1e-6)


def test_q_derivative_matches_jvp_and_finite_differences(float64):
    direction, available = (
        np.random.default_rng(0).normal(size=IRREGULAR.shape),
        IRREGULAR.available,
    )
    derivative = exact.q_derivative(IRREGULAR, exact.optimal_policy(IRREGULAR), direction)[
        available
    ]
    compute_q = lambda delta: exact.optimal_q(IRREGULAR.falsified(delta))[available]  # noqa: E731
    assert_allclose(derivative, jax.jvp(compute_q, (0 * direction,), (direction,))[1])
    assert_allclose(
        derivative, (compute_q(1e-6 * direction) - compute_q(0 * direction)) / 1e-6, atol=1e-7
    )
