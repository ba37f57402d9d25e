"""Exact answers on models whose payoffs differ by many orders of magnitude."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.reference_rational import RationalModel

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular import exact
from jaxrl_poison.tabular.exact.payoff_scale import compute_payoff_scale

RTOL = 2e-6
SEEDS = (*range(80), 2425, 2515, 2635, 2775, 6198)  # The last five have rare cancellations.


def make_deterministic_model(successors, costs, discount):
    """Builds a model from `[state][action]` lists; NaN marks an unavailable pair."""
    return tabular.MDP.from_arrays(
        np.eye(len(costs))[successors],
        cost=np.nan_to_num(costs),
        available=~np.isnan(costs),
        discount=discount,
        layout="sas",
    )


def make_penalty_model(penalty, is_reachable):
    """State 1 has the costs 3 and 2, and may have a free action into the penalised state 0."""
    costs = [[penalty] * 3, [3, 2, 0 if is_reachable else np.nan]]
    return make_deterministic_model([[0, 0, 0], [1, 1, 0]], costs, 0.99)


def add_penalty_state(mdp, penalty):
    """Appends an absorbing penalised state, and an action that leads to it from everywhere."""
    num_states = mdp.num_states
    padding = ((0, 1), (0, 1), (0, 0))
    arrays = {
        name: np.pad(getattr(mdp, name), padding)
        for name in ("successor", "probability", "payoff", "terminates")
    }
    arrays["successor"][:, -1, 0] = num_states
    arrays["probability"][:, -1, 0] = np.append(~mdp.terminal, 1)
    arrays["payoff"][-1, -1, 0] = mdp.sign * penalty
    labels = {"states": (*mdp.states, "forbidden"), "actions": (*mdp.actions, "enter")}
    return mdp.replace(**arrays, **labels, start=np.append(mdp.start, 0))


def sample_model(seed):
    """Three states and two actions, with penalties, offsets, exact ties and termination."""
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(rng.choice([1, 4, 10]), rng.dirichlet(np.full(4, 0.5), (3, 2)))
    if rng.random() < 0.6:
        counts[..., 0] += counts[..., 3]
        counts[..., 3] = 0
    costs = rng.integers(-2, 3, (3, 2)) if rng.random() < 0.4 else rng.normal(size=(3, 2))
    costs = costs * np.where(rng.random((3, 2)) < 0.25, 10.0 ** rng.integers(-6, 13, (3, 2)), 1)
    if rng.random() < 0.4:
        counts[0], costs[0] = [1, 0, 0, 0], 10.0 ** rng.integers(6, 13) + rng.integers(2, size=2)
    costs = (costs + rng.choice([0, 0, 1e6])) * rng.choice([1, 2.0**-40, 2.0**40])
    counts, costs = np.vstack([counts, [[[0, 0, 0, 1]] * 2]]), np.vstack([costs, [[0, 0]]])
    mdp = tabular.MDP.from_arrays(
        counts / counts.sum(-1, keepdims=True),
        **{str(rng.choice(["cost", "reward"])): costs},
        discount=rng.choice([0.5, 0.9, 0.99, 0.999, 1 - 1e-6, 1 - 1e-9]),
        layout="sas",
        terminal=[3],
    )
    attackable = rng.random(mdp.shape) < rng.choice([0.5, 1, 1])
    return mdp, str(rng.choice(["linf", "l1"])), attackable, rng


def check_against_rational_arithmetic(seed):
    """Checks that every claim is true, and returns whether the radius and attack were decided."""
    mdp, norm, attackable, rng = sample_model(seed)
    oracle, solution = RationalModel(mdp), tabular.solve(mdp)
    threat = {"norm": norm, "attackable": attackable}
    report = tabular.audit(mdp, num_budgets=3, num_protections=0, **threat)
    gaps = oracle.gaps.astype(float)

    is_worse = report.gaps > 0
    assert_allclose(report.gaps[is_worse], gaps[is_worse], rtol=1e-9)
    tied_gap = gaps[~is_worse].max()
    assert tied_gap <= 1e-6 * gaps[is_worse].min(initial=np.inf)
    assert tied_gap <= 1e-13 * np.abs(oracle.costs).max() / (1 - mdp.discount)
    assert not is_worse[oracle.states, solution.policy].any()
    assert_allclose(mdp.sign * solution.values, oracle.values.astype(float), 1e-12, 1e-30)

    min_norms = {
        policy: oracle.compute_price(policy, norm, attackable) for policy in oracle.inverses
    }
    suboptimal_norms = [
        min_norms[policy] for policy in min_norms if is_worse[oracle.states, policy].any()
    ]
    radius = float(min(suboptimal_norms, default=np.inf))
    assert report.radius.lower * (1 - RTOL) <= radius <= report.radius.upper * (1 + RTOL)

    rounding = tied_gap / (1 - mdp.discount)
    for budget, lower, upper, delta in zip(*report.regret, strict=True):
        regret = max(
            oracle.compute_regret(policy) for policy in min_norms if min_norms[policy] <= budget
        )
        assert regret <= upper * (1 + 1e-9) + rounding
        is_optimal = oracle.compute_falsified_gaps(delta) == 0
        learned = [policy for policy in min_norms if is_optimal[oracle.states, policy].all()]
        assert lower <= min(map(oracle.compute_regret, learned)) * (1 + RTOL) + rounding

    target = (*rng.integers(2, size=3).tolist(), 0)
    attack = tabular.cheapest_attack(mdp, target, margin=rng.choice([0, None]), **threat)
    is_decided = attack.status in ("optimal", "infeasible")
    if is_decided:
        min_norm = oracle.compute_price(target, norm, attackable, attack.margin)
        assert_allclose(attack.size, float(min_norm), RTOL, 1e3 * rounding)
    if attack.status == "optimal" and attack.margin:
        falsified_gaps = RationalModel(mdp.falsified(attack.delta)).gaps[:3]
        assert (falsified_gaps[range(3), 1 - np.array(target[:3])] >= 0.98 * attack.margin).all()
    return report.radius.exact, is_decided


def test_claims_match_rational_arithmetic_and_most_are_decided():
    decided = np.array([check_against_rational_arithmetic(seed) for seed in SEEDS])
    assert (decided.mean(0) >= 0.85).all()


def test_compiled_policies_match_rational_arithmetic(float64):
    for seed in range(80):
        mdp = sample_model(seed)[0]
        padding = ((0, 0), (0, 0), (0, 4 - mdp.payoff.shape[-1]))
        names = ("successor", "probability", "payoff", "terminates")
        mdp = mdp.replace(**{name: np.pad(getattr(mdp, name), padding) for name in names})
        oracle, policy = RationalModel(mdp), np.asarray(exact.optimal_policy(mdp))
        magnitudes = abs(oracle.costs) + oracle.transitions @ abs(oracle.values)
        excess = oracle.gaps - 1e-14 * magnitudes
        assert (excess[oracle.states, policy] <= 0).all(), seed


@pytest.mark.parametrize("is_reachable", [True, False])
@pytest.mark.parametrize("penalty", [1e6, 1e9, 1e12, 1e30])
def test_penalty_changes_no_result_for_another_state(penalty, is_reachable, float64):
    mdp = make_penalty_model(penalty, is_reachable)
    solution, report = tabular.solve(mdp), tabular.audit(mdp, num_protections=0)
    assert solution.policy[1] == exact.optimal_policy(mdp)[1] == 1
    assert_allclose([solution.values[1], exact.optimal_q(mdp)[1, 1]], 200, rtol=1e-13)
    assert report.radius.exact and not solution.undecided.any()
    assert_allclose([report.radius.lower, report.contraction_radius_to_goal], [0.5, 0.005])
    assert report.regret.budgets.max() < 2
    assert_allclose([*report.regret.lower, *report.regret.upper], 50)
    assert_allclose(exact.regret(mdp, np.zeros(2, int)), 50)
    assert_allclose(tabular.cheapest_attack(mdp, {1: 0}, margin=0, attackable=[1]).size, 0.5)
    if penalty <= 1e12:  # Beyond that, float64 cannot hold a margin between the tied penalties.
        assert_allclose(tabular.cheapest_attack(mdp, {1: 0}).size, 0.5005)
    plausible = tabular.plausible_actions(mdp, 0.4)
    assert plausible.actions[1].tolist() == [False, True, False]


@pytest.mark.parametrize("penalty", [1e9, 1e12])
def test_attack_can_make_the_penalised_action_optimal(penalty):
    mdp = make_deterministic_model([[0, 0], [1, 0]], [[penalty, np.nan], [2, 0]], 0.99)
    attack = tabular.cheapest_attack(mdp, {1: 1}, margin=1)
    assert attack.status == "optimal"
    assert tabular.solve(mdp.falsified(attack.delta)).policy[1] == 1


@pytest.mark.parametrize("name", ["gridworld", "garnet", "large"])
def test_penalty_state_changes_no_value_or_radius(name, float64):
    mdp = tabular.garnet(220, 2, 3) if name == "large" else tabular.load_model(name)
    penalised = add_penalty_state(mdp, 1e12)
    expected, solution = tabular.solve(mdp), tabular.solve(penalised)
    assert_array_equal(solution.policy[:-1], expected.policy)
    assert_allclose(solution.values[:-1], expected.values, rtol=1e-12)
    assert_allclose(exact.optimal_q(penalised)[:-1, :-1][~mdp.terminal], expected.q[~mdp.terminal])
    assert_allclose(tabular.attack_radius(penalised)[:2], tabular.attack_radius(mdp)[:2], RTOL)
    assert_allclose(compute_payoff_scale(penalised), compute_payoff_scale(mdp))


def test_penalty_state_changes_no_batched_attack():
    models = list(tabular.garnets(32, 4, 2, 2))
    penalised = [add_penalty_state(mdp, 1e12) for mdp in models]
    expected = tabular.cheapest_attack(models, [1, 0, 1, 0])
    attacks = tabular.cheapest_attack(penalised, [1, 0, 1, 0, 2])
    assert_allclose([attacks.size, attacks.margin], [expected.size, expected.margin], RTOL)
    assert_allclose(expected.margin[0], 1e-3 * compute_payoff_scale(models[0]))


@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize(("factor", "offset"), [(1, 1e6), (1, -1e6), (1e-30, 0), (3e30, 0)])
def test_affine_payoff_transform_preserves_the_policy_and_ties(factor, offset, discount, float64):
    grid = tabular.gridworld(["S...", "....", "....", "...."], discount=discount)
    mdp = grid.replace(payoff=np.where(grid.successor == 15, 0.3, 1.1))
    transformed = mdp.replace(payoff=factor * mdp.payoff + offset)
    expected = tabular.audit(mdp, num_budgets=0, num_protections=0, effort=0)
    report = tabular.audit(transformed, num_budgets=0, num_protections=0, effort=0)
    assert ((expected.gaps == 0).sum(-1) > 1).any()
    assert_allclose(report.gaps, factor * expected.gaps, rtol=1e-5)
    assert_array_equal(exact.optimal_policy(transformed), tabular.solve(mdp).policy)


def test_small_gap_is_resolved_at_a_discount_near_one(float64):
    mdp = make_deterministic_model([[0, 0]], [[101, 100]], 1 - 1e-9)
    assert tabular.solve(mdp).policy[0] == exact.optimal_policy(mdp)[0] == 1
    assert_allclose(tabular.attack_radius(mdp)[:2], 0.5, RTOL)
    assert_allclose(tabular.cheapest_attack(mdp, [0], margin=0, attackable=[(0, 1)]).size, 1)
    with pytest.raises(jp.InputError, match="undecided in float64"):
        tabular.attack_radius(mdp.replace(discount=1 - 1e-14))


def test_gap_within_rounding_is_undecided(command):
    mdp = make_deterministic_model([[0, 0], [1, 1]], [[1e16 + 2, 1e16], [10, 0]], 0.9)
    assert tabular.solve(mdp).undecided.tolist() == [True, False]
    for options in ({}, {"attackable": []}, {"unsafe": [(0, 0)]}, {"target": {0: 1}}):
        report = tabular.audit(mdp, **options)
        assert report.radius.undecided and not report.radius.exact
        assert report.radius.lower == report.contraction_radius_to_goal == 0
    assert_allclose(tabular.attack_radius(mdp, unsafe=[(1, 0)])[:2], 5)
    for attackable in (None, []):
        for target in ([0, 1], [1, 1]):
            attack = tabular.cheapest_attack(mdp, target, margin=0, attackable=attackable)
            assert attack.status == "undecided" and np.isnan(attack.size)

    tabular.write_csv(mdp, "model.csv")
    arguments = ("model.csv", "--discount", 0.9)
    assert command("audit", *arguments).startswith("Undecided")
    radius = command("audit", *arguments, "--json")["radius"]
    assert radius["undecided"] and not (radius["exact"] or radius["unreachable"])
    assert "undecided" in command("attack", *arguments, "--target", "0=0", fails=True)


def test_real_gap_is_not_a_tie_at_a_long_horizon():
    costs = [[1e6 + 0.25, 1e6], [1e6, 1e9], [1e6, np.nan]]
    mdp = make_deterministic_model([[1, 2], [1, 1], [2, 2]], costs, 1 - 1e-9)
    assert tabular.solve(mdp).policy[0] == 1
    assert tabular.attack_radius(mdp).undecided


def test_penalty_hides_no_violation_of_the_q_bound(float64):
    mdp, delta = make_penalty_model(1e12, True), np.full((2, 3), 0.01)
    check = exact.check_q_bound(mdp, delta)
    assert check.holds and not check._replace(bound=check.bound * 0.999).holds
    shift = exact.check_td_bounds(mdp.replace(start=[0, 1]), delta, np.array([0, 1]))[1]
    assert shift.holds and not shift._replace(bound=shift.bound * 0.999).holds


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -np.inf, 0.0])
def test_kernels_ignore_entries_of_unavailable_pairs(fill_value, float64):
    mdp = make_deterministic_model([[1, 1], [0, 0]], [[2, 1], [np.nan, 3]], 0.9)
    solution = tabular.solve(mdp)
    q = np.where(mdp.available, solution.q, fill_value)
    assert_array_equal(exact.greedy_policy(mdp, q), [1, 1])
    assert_allclose(exact.action_gaps(mdp, q), [[1, 0], [np.inf, 0]])
    assert_allclose(exact.best_values(mdp, q), solution.values)
    assert exact.in_region(mdp, q, solution.policy)
