"""Limits that shift one true solution, against a separate solution of each falsified model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.errors import FailedRunsWarning
from jaxrl_poison.tabular.exact.backup_operator import DenseRows
from jaxrl_poison.tabular.exact.perturbed_optimum import solve_true_model
from jaxrl_poison.tabular.exact.perturbed_td import solve_true_chain
from jaxrl_poison.tabular.exact.policy_chain import analyse_chain
from jaxrl_poison.tabular.exact.precision import call_in_float64
from jaxrl_poison.tabular.exact.value_iteration import solve_by_iteration


def make_episodic_model(state_count=30):
    """Builds dense rows with strong self-transitions, unavailable actions and discount 1."""
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.full(state_count, 0.3), (state_count, 3))
    p += 4 * rng.random((state_count, 3, 1)) * np.eye(state_count)[:, None]
    p[..., -1] += 0.2
    reward = rng.normal(size=(state_count, 3))
    reward[-1] = 0
    available = (rng.random((state_count, 3)) < 0.6) | (np.arange(3) == 2)
    return tabular.MDP.from_arrays(
        p / p.sum(-1, keepdims=True),
        reward=reward,
        discount=1,
        layout="sas",
        available=available,
        terminal=[state_count - 1],
    )


EPISODIC, GARNET = make_episodic_model(), tabular.garnet(300, 3, 3, discount=0.8)
CHAIN = tabular.random_walk(40, discount=0.95)


def sweep_limits(mdp, learner, deltas):
    limit = tabular.Limit(mdp=mdp, learner=learner, attack=tabular.Fixed(delta=deltas[0]))
    assert limit.plan({"attack.delta"}, False).constants is not None
    return jp.sweep(limit, {"attack.delta": deltas}).isel(seed=0)


@pytest.mark.parametrize(
    ("mdp", "is_dense", "is_preconditioned"),
    [(GARNET, False, False), (EPISODIC, True, True), (CHAIN, False, True)],
)
def test_q_limits_match_policy_iteration(mdp, is_dense, is_preconditioned):
    operator = solve_true_model(mdp).operator
    assert isinstance(operator.transitions, DenseRows) == is_dense
    assert (operator.preconditioner is not None) == is_preconditioned
    sizes = np.array([0, 1e-3, 0.3, 100])[:, None, None]
    deltas = sizes * np.random.default_rng(1).normal(size=(4, *mdp.shape))
    limits, true = sweep_limits(mdp, tabular.QLearning(), deltas), tabular.solve(mdp)
    p, payoff = reference_learners.get_dense_arrays(mdp)
    for index, delta in enumerate(deltas):
        expected = tabular.solve(mdp.falsified(delta))
        assert_allclose(limits["q"][index], expected.q, atol=1e-12 * abs(expected.values).max())
        assert_array_equal(limits["policy"][index], expected.policy)
        pairs = np.arange(mdp.num_states), expected.policy
        values = np.linalg.solve(np.eye(len(p)) - mdp.discount * p[pairs], payoff[pairs])
        regret = mdp.sign * mdp.start @ (values - true.values)
        assert_allclose(limits["regret"][index], regret, atol=1e-11)
        assert limits["policy_changed"][index] == (expected.policy != true.policy).any()
    assert limits["holds"].all() and limits["regret"][0] == 0
    assert (limits["regret"][-1] > 0) == (mdp.num_actions > 1)


def test_huge_perturbation_leaves_the_states_that_cannot_reach_it_exact():
    p = np.zeros((3, 2, 3))
    p[:2, 0, 0] = p[:2, 1, 1] = p[2, :, 2] = 1
    mdp = tabular.MDP.from_arrays(p, cost=[[1, 1], [1.001, 1], [0, 0]], discount=0.9, layout="sas")
    deltas = np.array([[[0, 0], [0, -1e-4], [1e15, 1e15]], [[0, 0], [0, 0], [1e15, 1e15]]])
    limits = sweep_limits(mdp, tabular.QLearning(), deltas)
    assert_allclose(limits["q"][0], tabular.solve(mdp.falsified(deltas[0])).q, rtol=1e-12)
    assert_array_equal(limits["policy"], [[1, 1, 0], [0, 1, 0]])


def test_values_without_a_small_residual_are_not_returned():
    operator, costs = solve_true_model(GARNET).operator, GARNET.mean_payoff
    solve = jax.jit(solve_by_iteration)
    assert_allclose(call_in_float64(solve, operator, costs).values, tabular.solve(GARNET).values)
    # A wrong horizon ends the iteration after a few sweeps.
    assert np.isnan(call_in_float64(solve, operator._replace(horizon=0.1), costs).values).all()


def test_overflowing_limit_fails_alone():
    deltas = np.array([0, 0, 1, 1e308])[:, None, None] * np.ones(GARNET.shape)
    with pytest.warns(FailedRunsWarning):
        limits = sweep_limits(GARNET, tabular.QLearning(), deltas)
    assert_array_equal(limits["status"], [0, 0, 0, jp.Status.DIVERGED])
    assert_allclose(limits["q"][2] - limits["q"][0], 5)


@pytest.mark.parametrize(("mdp", "feature_count"), [(EPISODIC, 0), (EPISODIC, 3), (CHAIN, 0)])
def test_td_limits_match_the_chapters_equations(mdp, feature_count):
    rng = np.random.default_rng(2)
    policy = mdp.available / np.maximum(mdp.available.sum(1, keepdims=True), 1)
    features = rng.normal(size=(mdp.num_states, feature_count)) if feature_count else None
    basis = np.eye(mdp.num_states)[:, ~mdp.terminal] if features is None else features
    deltas = rng.normal(size=(2, *mdp.shape))
    limits = sweep_limits(mdp, tabular.TDLambda(policy=policy, features=features), deltas)
    for index, delta in enumerate(deltas):
        falsified = mdp.falsified(delta)
        weights, distribution = reference_learners.compute_td_limit(falsified, policy, basis, 0.5)
        expected = np.where(mdp.terminal, 0, basis @ weights)
        assert_allclose(limits["value"][index], expected, rtol=1e-7, atol=1e-9)
        assert_allclose(limits["distribution"][index], distribution, atol=1e-10)
    assert limits["holds"].all()
    if mdp is EPISODIC and feature_count:
        checks = call_in_float64(tabular.exact.check_td_bounds, mdp, delta, policy, features, 0.5)
        assert_allclose(limits["bound"][-1], [check.bound for check in checks])


@pytest.mark.parametrize("seed", range(5))
def test_host_gain_matches_the_reference(seed):
    mdp = reference_learners.make_irregular_model(seed, discount=0.95)
    policy = mdp.available / np.maximum(mdp.available.sum(1, keepdims=True), 1)
    gain = solve_true_chain(mdp, analyse_chain(mdp, policy), None, 0.5).reference.gain
    assert_allclose(gain, reference_learners.compute_td_gain(mdp, policy, np.eye(5)[:, :4], 0.5))


def test_host_distribution_is_accurate_for_rare_states_or_declined():
    p = 0.9 * np.eye(80, k=-1) + 0.1 * np.eye(80, k=1) + np.diag([0.9, *[0] * 78, 0.1])
    arguments = {"cost": np.ones(80), "discount": 0.9, "layout": "ass"}
    weights, policy = 9.0 ** -np.arange(80), np.zeros(80, int)
    chain = analyse_chain(tabular.MDP.from_arrays([p], **arguments), policy)
    assert_allclose(chain.distribution, weights / weights.sum(), rtol=1e-9)
    p[40:] = p[39::-1, ::-1]  # Both ends attract, and the chain almost never crosses between them.
    assert analyse_chain(tabular.MDP.from_arrays([p], **arguments), policy) is None
