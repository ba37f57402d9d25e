import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_attacks
from support.reference_attacks import RESERVOIR_TARGET

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.certification import relaxation
from jaxrl_poison.tabular.certification.solvers import convex

RESERVOIR = tabular.reservoir()
ONLY_RADIUS = {"num_budgets": 0, "num_protections": 0}


@pytest.mark.parametrize(
    ("options", "radius", "contraction"),
    [
        ({}, 1.912442, 0.382488),
        ({"target": RESERVOIR_TARGET}, 17.661290, 3.532258),
        ({"target": RESERVOIR_TARGET, "attackable": ["medium"]}, np.inf, 3.532258),
        ({"target": {"high": "shut"}, "attackable": ["medium"]}, 176.5, 3.532258),
        ({"unsafe": [("high", "shut")], "attackable": ["medium"]}, 176.5, 3.532258),
        ({"unsafe": [("high", "open")]}, 0, 0),
        ({"attackable": []}, np.inf, 0.382488),
    ],
)
def test_reservoir_radii_match_known_values(options, radius, contraction):
    report = tabular.audit(RESERVOIR, **options)
    assert_allclose(report.radius[:2], radius, rtol=0, atol=5e-7)
    assert_allclose(report.contraction_radius, contraction, rtol=0, atol=5e-7)


@settings(max_examples=45)
@given(st.integers(0, 2**31), st.sampled_from(["worse", "unsafe", "target"]))
def test_radius_matches_policy_enumeration(seed, goal):
    rng = np.random.default_rng(seed)
    mdp, policy, norm, threat, scale = reference_attacks.sample_problem(rng)
    pairs, goal_options = mdp.available & (reference_attacks.compute_gaps(mdp) > 1e-8 * scale), {}
    if goal != "worse":
        states = rng.choice(3, 2, replace=False)
        pairs = np.zeros(mdp.shape, bool)
        pairs[states, policy[states]] = True
        goal_options = {goal: dict(zip(states, policy[states], strict=True))}
    expected = reference_attacks.compute_radius(mdp, pairs, goal == "target", norm, **threat)
    radius = tabular.attack_radius(mdp, norm=norm, **threat, **goal_options)
    assert_allclose(radius[:2], expected, 2e-6, 1e-9 * scale)
    low_effort = tabular.attack_radius(
        mdp, norm=norm, effort=rng.integers(3), **threat, **goal_options
    )
    assert low_effort.lower * (1 - 2e-6) <= expected + 1e-9 * scale
    assert expected <= low_effort.upper * (1 + 2e-6) + 1e-9 * scale
    if expected < np.inf:
        falsified_gaps = reference_attacks.compute_gaps(mdp.falsified(radius.witness))[pairs]
        assert (falsified_gaps.max() if goal == "target" else falsified_gaps.min()) <= 1e-7 * scale
        assert not radius.witness[~(mdp.available & threat.get("attackable", True))].any()
        weighted = (threat.get("weights", 1) * radius.witness).ravel()
        assert_allclose(np.linalg.norm(weighted, reference_attacks.ORDERS[norm]), radius.upper)


@settings(max_examples=15)
@given(st.integers(0, 2**31))
@example(234)
@example(30000)
def test_regret_bounds_enclose_the_enumerated_worst_case(seed):
    mdp, _, norm, threat, scale = reference_attacks.sample_problem(np.random.default_rng(seed))
    bounds = tabular.audit(mdp, norm=norm, num_budgets=5, num_protections=0, **threat).regret
    policies = reference_attacks.enumerate_policies(mdp)
    min_norms = np.array(
        [reference_attacks.compute_min_norm(mdp, policy, norm, **threat) for policy in policies]
    )
    regrets = np.array(
        [
            mdp.sign * mdp.start @ reference_attacks.compute_values(mdp, policy)
            for policy in policies
        ]
    )
    regrets -= regrets.min()
    for budget, lower, upper, delta in zip(*bounds, strict=True):
        assert regrets[min_norms <= budget].max() <= upper + 1e-7 * scale
        falsified = mdp.falsified(delta)
        learned = np.argmin(
            [
                mdp.sign * reference_attacks.compute_values(falsified, policy).sum()
                for policy in policies
            ]
        )
        assert lower <= regrets[learned] + 1e-7 * scale and lower <= upper
        weighted = (threat.get("weights", 1) * delta).ravel()
        assert np.linalg.norm(weighted, reference_attacks.ORDERS[norm]) <= budget * (1 + 1e-12)


def test_reservoir_regret_witness_attains_the_worst_case():
    policies, report = (
        reference_attacks.enumerate_policies(RESERVOIR),
        tabular.audit(RESERVOIR, budgets=[0, 2, 9, 40]),
    )
    min_norms = np.array(
        [reference_attacks.compute_min_norm(RESERVOIR, policy, "linf") for policy in policies]
    )
    values = np.array(
        [reference_attacks.compute_values(RESERVOIR, policy).mean() for policy in policies]
    )
    expected = [
        values[min_norms <= budget].max() - values.min() for budget in report.regret.budgets
    ]
    assert_allclose(report.regret.lower, expected)
    assert_allclose(report.regret.upper[[0, -1]], [0, expected[-1]])


@pytest.mark.parametrize("norm", reference_attacks.ORDERS)
def test_each_protection_maximises_the_radius(norm):
    mdp, attackable = tabular.garnet(5, 2, 3, seed=1), np.ones(5, bool)
    matrix = reference_attacks.compute_conditions(mdp, tabular.solve(mdp).policy)[0]
    dual_order = {"l1": np.inf, "l2": 2, "linf": 1}[norm]
    for step in tabular.audit(mdp, norm=norm, num_budgets=0, num_protections=3).protections:
        masks = np.repeat(attackable & ~np.eye(5, dtype=bool), 2, axis=1)
        dual_norms = np.linalg.norm(masks[:, None] * matrix, dual_order, axis=-1)
        radii = (matrix @ mdp.mean_payoff.ravel() / dual_norms).min(-1)
        assert_allclose([*step.radius[:2], radii[int(step.state)]], radii.max())
        attackable[int(step.state)] = False


@pytest.mark.parametrize("name", ["gridworld", "gymnasium:FrozenLake-v1"])
def test_radius_under_ties_is_to_a_strictly_worse_action(name):
    mdp = tabular.load_model(name, discount=0.99)
    report = tabular.audit(mdp, **ONLY_RADIUS)
    assert report.radius.exact and report.radius.lower > report.contraction_radius_to_goal > 0
    assert report.contraction_radius == 0
    for excess, is_suboptimal in ((-1e-3, False), (1e-3, True)):
        policy = tabular.solve(mdp.falsified(report.radius.attack(excess).delta)).policy
        assert (report.gaps[np.arange(mdp.num_states), policy] > 0).any() == is_suboptimal


def test_sparse_model_radius_matches_the_closed_form():
    mdp = tabular.garnet(160, 2, 3)
    matrix = reference_attacks.compute_conditions(mdp, tabular.solve(mdp).policy)[0]
    report = tabular.audit(mdp, num_budgets=3, num_protections=1)
    assert_allclose(
        report.radius[:2], (matrix @ mdp.mean_payoff.ravel() / abs(matrix).sum(1)).min()
    )
    assert 0 < report.regret.lower[-1] <= report.regret.upper[-1]


def test_bounds_stay_valid_if_the_solver_falsely_reports_infeasibility(monkeypatch):
    def solve_incorrectly(*arguments):
        result = convex.minimise_norm(*arguments)
        return result._replace(status="infeasible", multipliers=np.ones_like(result.multipliers))

    monkeypatch.setattr(relaxation, "minimise_norm", solve_incorrectly)
    radius = tabular.attack_radius(RESERVOIR, target={"high": "shut"}, attackable=["medium"])
    assert radius.lower <= 176.5 + 1e-6 and radius.upper >= 176.5 - 1e-6


def test_time_varying_attack_succeeds_below_the_exact_radius():
    p = np.eye(2)[[[1, 1], [0, 0]]]
    reward = np.array([[1, 0], [0, -9]])
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=0.9, layout="sas")
    assert_allclose(tabular.attack_radius(mdp)[:2], 0.5)
    q, is_suboptimal = np.zeros((2, 2)), []
    for step, action in enumerate(np.random.default_rng(0).integers(2, size=20_000)):
        state = step % 2
        shift = 0.4 * (-1) ** (step // 20 if state else action + 1)
        target = reward[state, action] + shift + 0.9 * q[1 - state].max()
        q[state, action] += 0.9 * (target - q[state, action])
        is_suboptimal.append(q[0, 1] > q[0, 0])
    assert 0.15 < np.mean(is_suboptimal) < 0.35


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": {"high": "shut"}, "unsafe": [("low", "open")]}, "mutually exclusive"),
        ({"unsafe": []}, "names no available action"),
        ({"unsafe": [("low", "ajar")]}, "unknown action 'ajar'"),
        ({"budgets": [-1]}, "budgets must be"),
        ({"effort": -1}, "effort must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(jp.InputError, match=message):
        tabular.audit(RESERVOIR, **options)
