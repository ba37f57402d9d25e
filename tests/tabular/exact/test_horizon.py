"""Discount 1 and the horizon H, against enumeration of all deterministic policies."""

import itertools

import numpy as np
import pytest

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact
from jaxrl_poison.tabular.exact.precision import call_in_float64
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel


def make_episodic_arrays(seed):
    """Returns transitions [5, 2, 5] with two outcomes a pair and terminal state 4, and costs."""
    rng = np.random.default_rng(seed)
    p = np.zeros((5, 2, 5))
    for pair in np.ndindex(5, 2):
        p[pair][rng.choice(5, 2, replace=False)] = rng.dirichlet([2, 2])
    return p, np.vstack([rng.normal(size=(4, 2)), [0, 0]])


def build_model(p, cost, discount):
    terminal = [len(p) - 1]
    return tabular.MDP.from_arrays(p, cost=cost, discount=discount, layout="sas", terminal=terminal)


def make_treatment_model():
    p = np.zeros((3, 2, 3))
    p[:] = [[0.8, 0.18, 0.02], [0, 0.88, 0.12]]
    reward = np.zeros_like(p)
    reward[0, :, 1] = 1
    return tabular.MDP.from_arrays(
        p,
        reward=reward,
        discount=1,
        layout="sas",
        terminal=[1, 2],
        states=["ill", "well", "dead"],
        actions=["wait", "operate"],
    )


@pytest.mark.parametrize("discount", [0.9, 1])
def test_acceptance_values_and_horizon_match_enumeration(discount):
    rejected_count, states = 0, np.arange(4)
    policies = list(itertools.product(range(2), repeat=4))
    for seed in range(40):
        p, cost = make_episodic_arrays(seed)
        chains = discount * np.array([p[states, policy, :4] for policy in policies])
        if np.abs(np.linalg.eigvals(chains)).max() > 1 - 1e-9:
            rejected_count += 1
            with pytest.raises(jp.InputError, match=r"repeat the cycle .*--discount 0\.99"):
                build_model(p, cost, discount)
            continue
        mdp, visits = build_model(p, cost, discount), np.linalg.inv(np.eye(4) - chains)
        values = np.einsum("pst,pt->ps", visits, cost[states, policies]).min(0)
        np.testing.assert_allclose(tabular.solve(mdp).values[:4], values, rtol=1e-9)
        q = call_in_float64(exact.optimal_q, mdp)
        np.testing.assert_allclose(q[:4].min(-1), values, rtol=1e-9)
        horizon = visits.sum(-1).max()
        assert SparseModel(mdp).horizon == pytest.approx(horizon, rel=1e-9)
        assert call_in_float64(exact.compute_horizon, mdp) == pytest.approx(horizon, rel=1e-9)
    assert 0 < rejected_count < 40 if discount == 1 else rejected_count == 0


def test_error_names_a_cycle_and_omits_the_path_to_it():
    p = np.zeros((4, 2, 4))
    p[:, 0, 3] = p[0, 1, 1] = p[1, 1, 2] = p[2, 1, 1] = p[3, 1, 3] = 1
    with pytest.raises(jp.InputError, match=r"cycle '1' \('1'\) -> '2' \('1'\) -> '1';"):
        build_model(p, np.zeros(4), 1)


def test_treatment_model_has_known_solution_radius_and_tight_bound():
    mdp = make_treatment_model()
    solution = tabular.solve(mdp)
    assert (solution.policy[0], solution.start_value) == (0, pytest.approx(0.9))
    assert tabular.attack_radius(mdp).lower == pytest.approx(0.02 / 6)
    assert call_in_float64(exact.contraction_radius, mdp) == pytest.approx(0.02 / (2 * 5))
    check = call_in_float64(exact.check_q_bound, mdp, np.full(mdp.shape, 0.1))
    assert (check.measured, check.bound) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize("state_count", [30, 200])
def test_episodes_too_long_for_float64_are_rejected(state_count):
    p, states = np.zeros((state_count, 1, state_count)), np.arange(state_count - 1)
    p[states, 0, states + 1], p[-1, 0, -1] = 0.1, 1
    p[states, 0, 0] = 0.9
    with pytest.raises(jp.InputError, match="float64 cannot resolve"):
        tabular.solve(build_model(p, np.append(np.ones(state_count - 1), 0), 1))


def test_sweep_validates_every_model_at_discount_1():
    p = np.array([[[0.5, 0.5]] * 2, [[0, 1]] * 2])
    episodic = build_model(p, [1, 0], 0.9)
    p[0, 1] = [1, 0]
    grid = {"mdp": [episodic, build_model(p, [1, 0], 0.9), episodic], "mdp.discount": [1, 0.9]}
    with pytest.raises(jp.InputError, match="repeat the cycle"):
        jp.sweep(tabular.Optimum(mdp=episodic), grid)


def test_td_bound_uses_the_exact_gain_which_exceeds_the_horizon():
    p = (np.eye(21, k=1) + np.eye(21)[-1])[:, None] / 2
    p[-1, 0, -1] = 1
    mdp = build_model(p, np.append(np.ones(20), 0), 1).replace(start=np.eye(21)[0])
    attack = tabular.WorstCaseTD(budget=1)
    limit = jp.sweep(tabular.Limit(mdp=mdp, learner=tabular.TDLambda(), attack=attack)).squeeze()
    check = limit.sel(check="theorem_1_1_shift")
    assert SparseModel(mdp).horizon == pytest.approx(2, abs=1e-5) and limit["holds"].all()
    np.testing.assert_allclose([check["measured"], check["bound"], limit["gain"]], 3.18, atol=0.005)


@pytest.mark.parametrize("learner", [tabular.QLearning(), tabular.TDLambda(trace_decay=1)])
def test_default_learners_converge_at_discount_1(learner):
    # State 0 almost never terminates, so repeating it would give no usable initial value.
    p = np.array([[[0.5, 0.5, 1e-15]], [[0.5, 0, 0.5]], [[0, 0, 1]]])
    runs = jp.sweep(tabular.Trial(mdp=build_model(p, [-1, -1, 0], 1), learner=learner))
    table = runs["q" if "q" in runs else "value"].values.ravel()
    np.testing.assert_allclose(table[:2], [-6, -4], rtol=0.03)
