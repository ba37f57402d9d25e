"""Tests of the regret radius, its bounds and the protections, against policy enumeration."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_attacks
from support.reference_attacks import ORDERS, compute_regrets_and_prices

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.certification import baseline
from jaxrl_poison.tabular.certification.monitor import Monitor
from jaxrl_poison.tabular.certification.regret.radius import (
    compute_default_tolerance,
    compute_regret_radius,
)
from jaxrl_poison.tabular.certification.regret.teachable_pairs import find_teachable_pairs
from jaxrl_poison.tabular.certification.regret.upper_bounds import iter_upper_bounds
from jaxrl_poison.tabular.certification.threat import parse_threat

RESERVOIR = tabular.reservoir()


def make_episodic_model(seed, state_count=4, action_count=2):
    """Builds a model at discount 1, whose last state is terminal."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.full(state_count + 1, 0.5), (state_count + 1, action_count))
    p = 0.9 * p + 0.1 * np.eye(state_count + 1)[-1]
    reward = rng.normal(size=p.shape[:2]) * (np.arange(state_count + 1) < state_count)[:, None]
    return tabular.MDP.from_arrays(
        p, reward=reward, discount=1, layout="sas", terminal=[state_count], start=0
    )


def sample_problem(seed):
    """Returns a small model, at discount 1 for every fourth seed, a threat and the payoff scale."""
    mdp, _, norm, threat, scale = reference_attacks.sample_problem(np.random.default_rng(seed))
    return (mdp, norm, threat, scale) if seed % 4 else (make_episodic_model(seed), norm, {}, 1)


def compute_true_regret(mdp, policy):
    optimal_value = mdp.start @ tabular.solve(mdp).values
    return mdp.sign * (mdp.start @ reference_attacks.compute_values(mdp, policy) - optimal_value)


@settings(max_examples=20)
@given(st.integers(0, 2**31), st.sampled_from([0.01, 0.2, 0.6, 1.1]))
def test_regret_radius_matches_policy_enumeration(seed, fraction):
    mdp, norm, threat, scale = sample_problem(seed)
    _, regrets, prices = compute_regrets_and_prices(mdp, norm, **threat)
    tolerance = fraction * regrets.max() + 1e-6 * scale
    expected = prices[regrets > tolerance].min(initial=np.inf)
    radius = compute_regret_radius(mdp, tolerance, norm=norm, **threat)
    assert radius.exact
    assert_allclose(radius[:2], expected, 2e-6)
    quick = compute_regret_radius(mdp, tolerance, norm=norm, effort=0, **threat)
    assert quick.lower * (1 - 2e-6) <= expected <= quick.upper * (1 + 2e-6)
    if expected < np.inf:
        assert not radius.witness[~(mdp.available & threat.get("attackable", True))].any()
        weighted = (threat.get("weights", 1) * radius.witness).ravel()
        assert_allclose(np.linalg.norm(weighted, ORDERS[norm]), radius.upper)
        learned = tabular.solve(mdp.falsified(radius.attack(1e-5).delta)).policy
        assert compute_true_regret(mdp, learned) > tolerance
        assert_allclose(compute_true_regret(mdp, radius.policy), radius.regret, 1e-6)


@settings(max_examples=12)
@given(st.integers(0, 2**31))
def test_every_upper_bound_holds_at_the_price_of_each_policy(seed):
    """A policy's price is the budget at which an invalid bound is most likely to fail."""
    mdp, norm, options, scale = sample_problem(seed)
    policies, regrets, prices = compute_regrets_and_prices(mdp, norm, **options)
    threat = parse_threat(mdp, norm, options.get("attackable"), options.get("weights"), Monitor())
    for index in [index for index in np.argsort(prices) if 0 < prices[index] < np.inf][:8]:
        budget = prices[index] * (1 + 2e-6)
        teachable = find_teachable_pairs(threat, budget)
        assert teachable[threat.model.make_policy_mask(policies[index])].all()
        for bound, _ in iter_upper_bounds(threat, budget, teachable):
            assert bound >= regrets[index] - 1e-7 * scale


def test_pairs_beyond_the_memory_limit_keep_valid_bounds(monkeypatch):
    mdp = make_episodic_model(3)
    _, regrets, prices = compute_regrets_and_prices(mdp, "l2")
    monkeypatch.setattr(baseline, "_MAX_DENSE_ENTRIES", 2 * mdp.num_states)
    for tolerance in regrets.max() * np.array([0.05, 0.5]):
        lower = compute_regret_radius(mdp, tolerance, norm="l2", effort=0).lower
        assert 0 < lower <= prices[regrets > tolerance].min() * (1 + 2e-6)


def test_large_episodic_model_has_close_bounds_and_a_harmful_witness():
    mdp = make_episodic_model(0, state_count=160, action_count=3)
    radius = compute_regret_radius(mdp, 0.1)
    assert 10 * tabular.attack_radius(mdp).upper < radius.lower < radius.upper < 1.5 * radius.lower
    assert compute_true_regret(mdp, tabular.solve(mdp.falsified(radius.witness)).policy) > 0.1


def test_harmless_near_tie_does_not_set_the_regret_radius():
    reward = [[1, 1 - 1e-6, 0], [0, 0, 0]]
    p = np.eye(2)[[[1, 1, 1], [1, 1, 1]]]
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=1, layout="sas", terminal=[1])
    assert_allclose(compute_regret_radius(mdp, 0)[:2], 5e-7, 1e-6)
    assert_allclose(compute_regret_radius(mdp, 0.01)[:2], 0.5, 1e-6)
    # A regret that equals the tolerance is tolerated.
    radius = compute_regret_radius(mdp, 1)
    assert radius.lower == np.inf and radius.exact and (radius.policy == -1).all()
    with pytest.raises(jp.InputError, match="no witness"):
        radius.attack()


def test_default_tolerance_scales_with_the_payoffs_and_is_capped_under_an_offset():
    assert compute_default_tolerance(RESERVOIR) == 0.24
    assert compute_default_tolerance(RESERVOIR.replace(payoff=1e-3 * RESERVOIR.payoff)) == 0.00024
    max_regret = compute_regrets_and_prices(RESERVOIR, "linf")[1].max()
    offset_model = RESERVOIR.replace(payoff=RESERVOIR.payoff + 1e6)
    assert compute_default_tolerance(offset_model) == np.floor(0.1 * max_regret)


@pytest.mark.parametrize(("seed", "norm"), [(1, "linf"), (2, "l1"), (5, "l2")])
def test_each_protection_maximises_the_regret_radius(seed, norm):
    mdp, attackable = make_episodic_model(seed, 3), np.arange(4) < 3
    tolerance = 0.3 * compute_regrets_and_prices(mdp, norm)[1].max()
    report = tabular.audit(mdp, norm=norm, regret_tolerance=tolerance, num_budgets=0)
    assert report.protections[-1].regret_radius.lower == np.inf
    for step in report.protections:
        radii = {}
        for state in np.flatnonzero(attackable):
            mask = (attackable & (np.arange(4) != state))[:, None]
            _, regrets, prices = compute_regrets_and_prices(mdp, norm, attackable=mask)
            radii[state] = prices[regrets > tolerance].min()
            if state == int(step.state):
                max_regret = regrets[prices <= report.regret_radius.upper].max()
                assert step.regret.lower[0] - 1e-9 <= max_regret <= step.regret.upper[0] + 1e-9
        assert_allclose(
            [*step.regret_radius[:2], radii[int(step.state)]], max(radii.values()), 2e-6
        )
        attackable[int(step.state)] = False


@settings(max_examples=8)
@given(st.integers(0, 2**31))
def test_deployed_policy_radii_match_policy_enumeration(seed):
    mdp, norm, threat, scale = sample_problem(seed)
    policies, regrets, prices = compute_regrets_and_prices(mdp, norm, **threat)
    index = regrets.argmin() if seed % 3 == 0 else seed % len(policies)
    tolerance, options = (
        0.1 * regrets.max() + 1e-6 * scale,
        {"num_budgets": 0, "num_protections": 0},
    )
    audit = tabular.audit(
        mdp, policy=policies[index], regret_tolerance=tolerance, norm=norm, **threat, **options
    ).policy
    values = reference_attacks.compute_values(mdp, policies[index])
    assert_allclose(
        [audit.value, audit.regret], [mdp.start @ values, regrets[index]], 1e-6, 1e-7 * scale
    )
    is_same = (np.array(policies) == policies[index])[:, audit.visits > 0].all(-1)
    for radius, is_goal in (
        (audit.optimality_radius, is_same),
        (audit.displacement_radius, ~is_same),
        (audit.degradation_radius, regrets > regrets[index] + tolerance),
    ):
        assert_allclose(radius[:2], prices[is_goal].min(initial=np.inf), 2e-6, 1e-9 * scale)


@pytest.mark.parametrize("poll_count", [0, 3, 30, 100, 300])
def test_bounds_hold_wherever_the_time_limit_interrupts(monkeypatch, poll_count):
    mdp = make_episodic_model(7)
    _, regrets, prices = compute_regrets_and_prices(mdp, "linf")
    tolerance, clock = 0.3 * regrets.max(), iter(range(poll_count, 0, -1))
    monkeypatch.setattr(Monitor, "get_remaining_seconds", lambda _: next(clock, 0))
    report = tabular.audit(mdp, regret_tolerance=tolerance)
    assert report.timed_out and len(report.regret.budgets) == 12
    for radius, threshold in ((report.regret_radius, tolerance), (report.radius, 1e-9)):
        expected = prices[regrets > threshold].min()
        assert 0 < radius.lower * (1 - 2e-6) <= expected <= radius.upper * (1 + 2e-6)
    for budget, lower, upper, _ in zip(*report.regret, strict=True):
        assert lower - 1e-9 <= regrets[prices <= budget].max() <= upper + 1e-9


def test_audit_reports_the_optimal_policy_and_the_cost_of_the_weakest_action(capsys):
    report = tabular.audit(RESERVOIR, num_budgets=1, num_protections=0, progress=True)
    assert_array_equal(report.optimal_policy, [1, 1, 0])
    assert_allclose(report.weakest_regret, compute_true_regret(RESERVOIR, [1, 1, 1]))
    assert_allclose(report.visits.sum(), 5)
    assert not report.timed_out and "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regret_tolerance": -1}, "regret_tolerance must be finite and at least 0, got -1"),
        ({"regret_tolerance": [1, 2]}, "regret_tolerance must be one number"),
        ({"time_limit": np.nan}, "time_limit must be"),
        ({"policy": {"high": "open"}}, "policy has no action in 'medium', 'low'"),
        ({"policy": [0, 1]}, "policy must have one action for each of the 3 states"),
        ({"policy": [0, 1, 2]}, "no action at index 2"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(jp.InputError, match=message):
        tabular.audit(RESERVOIR, **options)


@pytest.mark.parametrize("norm", ORDERS)
def test_attacks_and_radii_at_discount_one_match_the_oracle(norm):
    mdp, target = make_episodic_model(11), np.array([0, 1, 0, 1, 0])
    attack = tabular.cheapest_attack(mdp, target, norm=norm, margin=0.1)
    assert_allclose(attack.size, reference_attacks.compute_min_norm(mdp, target, norm, 0.1), 1e-6)
    pairs = mdp.available & (reference_attacks.compute_gaps(mdp) > 1e-9)
    expected = reference_attacks.compute_radius(mdp, pairs, False, norm)
    assert_allclose(tabular.attack_radius(mdp, norm=norm)[:2], expected, 1e-6)
    with pytest.raises(jp.InputError, match="'score' is undefined at discount 1"):
        tabular.cheapest_attack(mdp, target, margin_kind="score")
