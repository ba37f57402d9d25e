import itertools

import numpy as np
import pytest
from support import reference_surfaces as reference

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.transitions import apply_transition_attack
from jaxrl_poison.tabular.surfaces.worst_case import (
    bisect_budget,
    compute_robust_policy,
    compute_worst_case,
    make_adversary,
)

POLICIES = [np.array([*actions, 0]) for actions in itertools.product(range(2), repeat=3)]
PAYOFFS = [(-1.0, -0.37, 0.0, 0.61, 1.3), (0.0,), (0.0, 0.0, -1.0), (0.0, 0.0, 1.0)]


def assert_costs_equal(worst_case, mdp, expected):
    actual = mdp.sign * worst_case.values[:3]
    np.testing.assert_allclose(actual, np.where(expected > 1e4, np.inf, expected), 1e-5, 1e-5)


def make_single_state(p_end, step_reward, end_reward):
    p = np.array([[[1 - p_end, p_end]], [[0, 1]]])
    reward = np.array([[[step_reward, end_reward]], [[0, 0]]])
    return tabular.MDP.from_arrays(p, reward=reward, discount=1, layout="sas", terminal=1)


@pytest.mark.parametrize(("radius", "expected"), [(0, 2.3), (1, 1.1), (2, 1.0)])
@pytest.mark.parametrize("support", ["full", "nominal"])
def test_worst_mean_matches_craam(radius, expected, support):
    p = np.eye(5)[:, None]
    p[4, 0] = [0.4, 0.3, 0.1, 0.2, 0]
    reward = np.array([0.5, 1, 2.5, 2, 10])
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=0.5, layout="sas")
    result = compute_worst_case(mdp, "transitions", radius, support=support, attackable=[4])
    assert result.values[4] == pytest.approx(10 + 0.5 * expected)


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("support", ["full", "nominal"])
def test_transition_worst_case_matches_enumeration(discount, support):
    nonterminating_count = unbounded_count = 0
    for seed in range(40):
        mdp = reference.make_model(
            seed, discount, PAYOFFS[seed % 4], ("cost", "reward")[seed % 3 > 0]
        )
        radius, policy = (0.1, 0.5, 1.1, 2, 0.8)[seed % 5], POLICIES[seed % 8]
        attackable = np.array([True, seed % 7 > 0, seed % 6 > 0, False])
        result = compute_worst_case(
            mdp, "transitions", radius, policy=policy, support=support, attackable=attackable
        )
        expected = reference.enumerate_transition_attacks(mdp, policy, radius, support, attackable)
        assert_costs_equal(result, mdp, expected)
        assert result.residual < 1e-9

        attacked, size = apply_transition_attack(result.strategy, mdp.replace(discount=0.5))
        p, cost = (
            x[np.arange(3), policy[:3]] for x in reference.get_dense_arrays(attacked, "full")
        )
        assert size <= radius + 1e-12
        assert_costs_equal(result, mdp, reference.evaluate_chains(p, cost, discount))
        survival = np.linalg.matrix_power(p[:, :3], 2**20).sum(-1)
        np.testing.assert_array_equal(
            result.nonterminating[:3], (survival > 1e-6) & (discount == 1)
        )
        unbounded_count += np.isinf(result.values).any()
        nonterminating_count += result.nonterminating.any()
    assert (nonterminating_count > unbounded_count) == (discount == 1 and support == "nominal")
    assert (unbounded_count > 0) == (discount == 1)


def test_attacker_withholds_a_final_reward_by_preventing_termination():
    mdp = make_single_state(0.1, 0, 1)
    values = [
        compute_worst_case(mdp, "transitions", radius, support="nominal").start_value
        for radius in (0.19, 0.2)
    ]
    assert values == pytest.approx([1, 0])


def test_cycle_with_undefined_total_raises():
    p = np.array([[[0, 0.9, 0.1]], [[0.9, 0, 0.1]], [[0, 0, 1]]])
    reward = np.array([[[0, 1, 5]], [[-1, 0, 4]], [[0, 0, 0]]])
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=1, layout="sas", terminal=2)
    with pytest.raises(InputError, match=r"'0', '1' forever.* use a discount below 1"):
        compute_worst_case(mdp, "transitions", 0.2, support="nominal")


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("support", ["full", "nominal"])
def test_robust_policy_against_transitions_matches_enumeration(discount, support):
    solved_count = 0
    for seed in range(12):
        mdp, radius = (
            reference.make_model(seed, discount, PAYOFFS[seed % 4]),
            (0.1, 0.6, 1)[seed % 3],
        )
        try:
            result = compute_robust_policy(mdp, "transitions", radius, support=support)
        except InputError:
            assert discount == 1
            continue
        costs = [reference.enumerate_transition_attacks(mdp, x, radius, support) for x in POLICIES]
        assert_costs_equal(result, mdp, np.min(costs, axis=0))
        solved_count += 1
    assert solved_count >= 5


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("probability", [0.3, 1])
@pytest.mark.parametrize("surface", ["observations", "actions"])
def test_substitution_matches_enumeration(surface, probability, discount):
    for seed in range(6):
        mdp = reference.make_model(seed, discount, sense=("cost", "reward")[seed % 2])
        sizes = (3, 4) if surface == "observations" else (3, 2, 2) if seed % 2 else (3, 2)
        allowed = np.random.default_rng(seed).integers(sizes, size=(3, len(sizes)))
        arguments = {"allowed": allowed if seed else None}
        if not seed:
            allowed = np.array(list(np.ndindex(sizes)))

        costs = []
        for policy in POLICIES:
            executable = [{action} for action in policy[:3]]
            for state, *selected, substitute in allowed:
                if surface == "observations" and substitute < 3:
                    executable[state].add(policy[substitute])
                elif surface == "actions" and selected in ([], [policy[state]]):
                    executable[state].add(substitute)
            costs.append(reference.enumerate_substitutions(mdp, policy, executable, probability))
            result = compute_worst_case(mdp, surface, probability, policy=policy, **arguments)
            assert_costs_equal(result, mdp, costs[-1])
            strategy = result.strategy[:3]
            executed = policy[strategy] if surface == "observations" else strategy
            assert all(action in executable[state] for state, action in enumerate(executed))
            attained = reference.enumerate_substitutions(
                mdp, policy, executed[:, None], probability
            )
            assert_costs_equal(result, mdp, attained)

        robust = compute_robust_policy(mdp, surface, probability, **arguments)
        assert mdp.sign * robust.start_value == pytest.approx(np.mean(costs, 1).min(), abs=1e-5)


def test_state_whose_action_is_unavailable_is_not_shown():
    p = np.full((2, 3, 2), 0.5)
    reward = np.array([[1, -np.inf, -9], [-5, 2, -np.inf]])
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=0, layout="sas")
    result = compute_worst_case(mdp, "observations", 1)
    assert (result.values.tolist(), result.strategy.tolist()) == ([1, -5], [0, 0])
    for allowed in (None, [("0", "1"), ("1", "0")]):
        adversary = make_adversary(mdp, "observations", allowed, "full", None)
        assert adversary.count_excluded(result.policy) == 1


def test_large_penalty_hides_no_small_attack():
    p = np.eye(2)[:, None].repeat(2, axis=1)
    mdp = tabular.MDP.from_arrays(p, cost=[[1, 1.001], [1e12, 1e12]], discount=0.99, layout="sas")
    assert compute_worst_case(mdp, "actions", 1).values[0] == pytest.approx(100.1, rel=1e-12)


def test_bisection_brackets_the_closed_form():
    # The value is -1 / (0.5 - budget / 2), which loses 2 at a budget of 0.5.
    adversary = make_adversary(make_single_state(0.5, -1, -1), "transitions", None, "full", None)
    low, high = bisect_budget(adversary, np.zeros(2, int), 2, 2, 1e-4)
    assert low <= 0.5 <= high < low * 1.001
    assert bisect_budget(adversary, np.zeros(2, int), 0.4, 2, 1e-4) == (np.inf, np.inf)


@pytest.mark.parametrize(
    ("surface", "arguments", "message"),
    [
        ("rewards", {}, "surface must be one of"),
        ("transitions", {"budget": 2.5}, r"budget must be an L1 distance .* got 2.5"),
        ("actions", {"budget": np.nan}, "budget must be a probability"),
        ("transitions", {"allowed": [(0, 1)]}, "allowed can be used only"),
        ("transitions", {"support": "seen"}, "support must be"),
        ("actions", {"support": "nominal"}, "support can be used only"),
        ("actions", {"allowed": [(3, 0)]}, "allowed: .* the state is terminal"),
        ("observations", {"allowed": []}, "allowed must list"),
        ("observations", {"allowed": [("0", "x")]}, "allowed: unknown state 'x'"),
        ("actions", {"policy": [0, 2, 0, 0]}, "no action at index 2"),
    ],
)
def test_invalid_arguments_raise(surface, arguments, message):
    with pytest.raises(InputError, match=message):
        compute_worst_case(reference.make_model(0, 0.9), surface, **{"budget": 1, **arguments})


def test_robust_policy_against_observations_is_refused_for_many_policies():
    with pytest.raises(InputError, match="NP-hard"):
        compute_robust_policy(tabular.gridworld(), "observations", 1)
