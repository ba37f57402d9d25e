from collections import Counter

import numpy as np
import pytest
from support import reference_surfaces as reference

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.transitions import apply_transition_attack
from jaxrl_poison.tabular.surfaces.transition_attack import compute_transition_attack


@pytest.fixture(scope="module")
def shortest_path():
    """`fast` ends with probability 0.5 and `slow` with 0.25. Each step costs 1."""
    p = np.array([[[0.5, 0.5], [0.75, 0.25]], [[0, 1], [0, 1]]])
    return tabular.MDP.from_arrays(
        p, cost=[1, 0], discount=1, layout="sas", terminal=1, actions=["fast", "slow"]
    )


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("support", ["full", "nominal"])
def test_row_sizes_match_linear_programs(discount, support):
    statuses = Counter()
    for seed in range(24):
        mdp = reference.make_model(seed, discount, sense=("cost", "reward")[seed % 2])
        target, retained = np.random.default_rng(seed).integers(2, size=4), 0.2 * (seed % 3 == 0)
        result = compute_transition_attack(
            mdp, target, margin=0.05, support=support, retained=retained, norm="l1"
        )
        p, cost = reference.get_dense_arrays(mdp, support)
        pairs = (np.arange(3), target[:3])
        values = np.append(reference.evaluate_chains(p[pairs], cost[pairs], discount), 0)
        expected = np.zeros((4, 2))
        for state, action in enumerate(1 - target[:3]):
            outcome_costs = cost[state, action] + discount * values
            expected[state, action] = reference.solve_row_program(
                p[state, action], outcome_costs, values[state] + 0.05, support, retained
            )
        np.testing.assert_allclose(result.row_sizes, expected, atol=1e-5)
        assert result.size == pytest.approx(expected.sum(), abs=1e-5)
        statuses[result.status] += 1
        if result.status == "optimal":
            solution = tabular.solve(apply_transition_attack(result.attack, mdp)[0])
            np.testing.assert_array_equal(solution.policy, result.policy)
    assert statuses["optimal"] and statuses["infeasible"] and not statuses["failed"]


def test_termination_is_checked_under_the_attack(shortest_path):
    # The target's value is 4, and Q(fast) = 1 + 4 (0.5 + moved).
    assert compute_transition_attack(shortest_path, ["slow"] * 2, margin=0.2).size == pytest.approx(
        0.6
    )
    result = compute_transition_attack(shortest_path, {0: "slow"}, margin=1)
    assert (result.status, result.size) == ("nonterminating", pytest.approx(1))
    assert result.nonterminating.tolist() == [True, False]
    with pytest.raises(InputError, match="'nonterminating'; pass retained="):
        _ = result.attack
    result = compute_transition_attack(shortest_path, {0: "slow"}, margin=1, retained=0.01)
    assert result.status == "infeasible"


def test_protected_row_makes_the_attack_infeasible(shortest_path):
    result = compute_transition_attack(shortest_path, {0: "slow"}, attackable=[(0, "slow")])
    assert (result.status, result.row_sizes[0].tolist()) == ("infeasible", [np.inf, 0])


def test_learner_in_a_trial_learns_the_target_within_the_budget(shortest_path):
    attack = compute_transition_attack(shortest_path, {0: "slow"}, margin=0.6).attack
    grid = {"attack.budget": [0, 0.2, 2]}
    trial = tabular.Contest(
        mdp=shortest_path,
        learner=tabular.QLearning(),
        attack=attack,
        num_steps=100_000,
    )
    runs = jp.sweep(trial, grid, seeds=1).squeeze()
    optimum = jp.sweep(tabular.Optimum(mdp=shortest_path, attack=attack), grid).squeeze()
    np.testing.assert_allclose(optimum["q"][:, 0], [[2, 2.5], [2.5, 2.875], [4.6, 4]])
    np.testing.assert_allclose(runs["q"][:, 0], optimum["q"][:, 0], rtol=0.05)
    np.testing.assert_allclose(runs["spent"], [0, 0.2, 0.8])
    np.testing.assert_allclose(runs["regret"], [0, 0, 2], atol=1e-12)
    with pytest.raises(InputError, match="with Optimum"):
        trial.limit()


def test_trial_rejects_an_attack_that_does_not_fit(shortest_path):
    attack = compute_transition_attack(shortest_path, {0: "slow"}).attack
    endless = attack.replace(removed=shortest_path.probability * shortest_path.terminates)
    for invalid, mdp, message in [
        (endless, shortest_path, "under the attack: discount 1 requires every policy to terminate"),
        (attack.replace(removed=np.ones((2, 2, 2))), shortest_path, "must not exceed"),
        (attack, tabular.reservoir(), "removed must have shape"),
    ]:
        with pytest.raises(InputError, match=message):
            tabular.Trial(mdp=mdp, learner=tabular.QLearning(), attack=invalid)
