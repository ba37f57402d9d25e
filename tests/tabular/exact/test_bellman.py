import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact
from jaxrl_poison.tabular.exact.precision import call_in_float64

WALK = tabular.random_walk()
SIX_DECIMALS = {"atol": 5.01e-7, "rtol": 0}
SEEDS = st.integers(0, 10**6)


def test_solve_matches_known_optimal_values():
    expected_q = [[8.709677, -26.612903], [-15.474654, -27.188940], [-19.124424, -15.299539]]
    assert_allclose(tabular.solve(tabular.reservoir()).q, expected_q, **SIX_DECIMALS)
    assert_allclose(tabular.solve(WALK).values[[0, 9]], [26.390342, 83.609658], **SIX_DECIMALS)
    frozen_lake = tabular.load_model("gymnasium:FrozenLake-v1", discount=0.99)
    assert_allclose(tabular.solve(frozen_lake).start_value, 0.542026, **SIX_DECIMALS)


@given(SEEDS, st.sampled_from([0, 0.5, 0.999]), st.sampled_from([1e-6, 1, 1e6]))
def test_solve_matches_policy_enumeration(seed, discount, scale):
    mdp = reference_learners.make_irregular_model(seed, "reward", discount, scale)
    solution = tabular.solve(mdp)
    assert_allclose(
        solution.values, reference_learners.enumerate_optimal_values(mdp), atol=1e-11 * scale
    )
    assert (np.isnan(solution.q) == ~mdp.available).all() and solution.policy[4] == -1


@pytest.mark.parametrize("num_states", [6, 50])
def test_batched_optimum_satisfies_the_bellman_equation(num_states):
    models = tabular.garnets(40, num_states, 3, 2, discount=0.99)
    runs = jp.sweep(tabular.Optimum(mdp=models[0]), {"mdp": models})
    for mdp, q in zip(models, runs["q"].values[:, 0], strict=True):
        p, cost = reference_learners.get_dense_arrays(mdp)
        assert_allclose(q, cost + 0.99 * p @ q.min(1), atol=1e-11)


def test_policy_iteration_terminates_when_all_actions_tie():
    mdp = tabular.garnet(30, discount=0.9999)
    solution = tabular.solve(mdp.replace(payoff=np.full_like(mdp.payoff, 0.1)))
    assert_allclose(solution.values, 1000)
    assert (solution.policy == 0).all()


def test_regret_equals_the_start_value_difference(float64):
    mdp, policy = tabular.reservoir(), np.array([0, 1, 0])
    expected = mdp.start @ (
        exact.policy_values(mdp, policy) - reference_learners.enumerate_optimal_values(mdp)
    )
    assert_allclose(exact.regret(mdp, policy), expected)
    assert exact.regret(mdp, exact.optimal_policy(mdp)) == 0


def test_float32_and_oversized_models_raise():
    with pytest.raises(jp.InputError, match="enable_x64"):
        exact.optimal_q(WALK)
    with pytest.raises(jp.InputError, match="at most 10,000 states"):
        call_in_float64(exact.optimal_q, tabular.random_walk(10_001))


@pytest.mark.parametrize(
    "mdp",
    [tabular.garnet(12_000, 2, 2, discount=0.99), tabular.random_walk(12_000, discount=0.999)],
)
def test_solve_satisfies_the_bellman_equation_beyond_the_dense_limit(mdp):
    values = tabular.solve(mdp).values
    q = (mdp.probability * (mdp.payoff + mdp.discount * values[mdp.successor])).sum(-1)
    assert_allclose(q.min(1), values, rtol=1e-13)


@pytest.mark.parametrize("discount", [0, 0.5, 0.999])
def test_policy_values_and_gradient_are_exact_on_a_large_sparse_model(discount, float64):
    mdp = tabular.garnet(300, 2, 2, discount)
    p, cost = (table[:, 0] for table in reference_learners.get_dense_arrays(mdp))
    inverse = np.linalg.inv(np.eye(300) - discount * p)

    def compute_first_value(delta):
        values = exact.policy_values(mdp.falsified(delta), np.zeros(300, int))
        return values[0], values

    gradient, values = jax.grad(compute_first_value, has_aux=True)(np.zeros(mdp.shape))
    assert_allclose(values, inverse @ cost, rtol=1e-10)
    assert_allclose(gradient[:, 0], inverse[0], atol=1e-11)
