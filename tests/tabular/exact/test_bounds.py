import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact

WALK, POLICY = tabular.random_walk(), np.zeros(20, int)


def test_bounds_are_tight_for_a_constant_perturbation(float64):
    delta = np.full((20, 1), 2.0)
    for check in (exact.check_q_bound(WALK, delta), *exact.check_td_bounds(WALK, delta, POLICY)):
        assert check.holds
        assert_allclose([check.measured, check.bound], 20)


def test_violated_bound_does_not_hold(float64):
    tight = exact.check_q_bound(WALK, np.ones((20, 1)))
    assert not tight._replace(bound=tight.bound * (1 - 1e-9)).holds
    # Theorem 1.2 is false in the Frobenius norm: here one perturbed pair affects every Q-value.
    p = np.zeros((9, 1, 9))
    p[..., 0] = 1
    mdp = tabular.MDP.from_arrays(p, cost=np.zeros(9), discount=0.9, layout="sas")
    delta = np.eye(9)[:, :1]
    check = exact.check_q_bound(mdp, delta)
    frobenius_norm = jnp.linalg.norm(exact.optimal_q(mdp.falsified(delta)))
    assert check.holds and not check._replace(measured=frobenius_norm).holds


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_perturbation_fails_every_check(float64, value):
    # XLA's maximum propagates NaN on small arrays, but may skip it on one of this size.
    mdp = tabular.garnet(4, 4096, 4)
    for pair in ((0, 0), (1, 1001), (3, 4095)):
        delta = np.zeros(mdp.shape)
        delta[pair] = value
        checks = (exact.check_q_bound(mdp, delta), *exact.check_td_bounds(mdp, delta, POLICY[:4]))
        assert not any(check.holds or check.assumptions_hold for check in checks), pair
