import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular

MDP, ORDERS = (
    reference_learners.make_irregular_model(3, "reward"),
    {"l1": 1, "l2": 2, "linf": np.inf},
)
MASK = np.array([True, False, True, True, True])
ALLOWED = MDP.available & MASK[:, None]


def sweep_attack(attack, grid, mdp=MDP):
    return jp.sweep(tabular.Optimum(mdp=mdp, attack=attack), grid).squeeze("seed")


@pytest.mark.parametrize("norm", ORDERS)
def test_the_trial_enforces_budget_and_mask(norm):
    attack = tabular.Fixed(delta=np.full(MDP.shape, 3.0), norm=norm, attackable=MASK)
    runs = sweep_attack(attack, {"attack.budget": [0, 1, 1000]})
    full_norm = np.linalg.norm(3.0 * ALLOWED.ravel(), ORDERS[norm])
    assert_allclose(runs["spent"], [0, 1, full_norm])
    assert_allclose(runs["change"], [3 * ALLOWED * share for share in (0, 1 / full_norm, 1)])
    assert_allclose(
        runs["value"][2], reference_learners.enumerate_optimal_values(MDP.falsified(3.0 * ALLOWED))
    )


@pytest.mark.parametrize("norm", ORDERS)
def test_random_ball_is_uniform(norm):
    attack = tabular.RandomBall(budget=2, norm=norm, attackable=MASK)
    runs = sweep_attack(attack, {"attack.draw": np.arange(4000)})
    samples = runs["change"].values
    norms = np.linalg.norm(samples[:, ALLOWED], ORDERS[norm], axis=1)
    assert_allclose(runs["spent"], norms)
    assert norms.max() <= 2 and not samples[:, ~ALLOWED].any()
    # The fraction of a ball's volume within a radius is radius ** dimension.
    quartiles = np.quantile((norms / 2) ** ALLOWED.sum(), [0.25, 0.5, 0.75])
    assert_allclose(quartiles, [0.25, 0.5, 0.75], atol=0.03)
    assert abs(samples.mean(0)).max() < 0.07


def test_norm_excludes_outcomes_of_zero_probability():
    mdp, delta = tabular.reservoir(), np.zeros((3, 2, 3))
    delta[0, 1, 1], delta[0, 0, 2] = 10, 99
    runs = sweep_attack(tabular.Fixed(delta=delta, norm="l1"), {}, mdp)
    assert runs["spent"] == 10
    assert_allclose(runs["change"], [[0, 7], [0, 0], [0, 0]])


def test_one_state_accepts_label_or_index():
    attack, mdp = tabular.OneState(state="low", amount=2), tabular.reservoir()
    by_label = sweep_attack(attack, {"attack.state": ["medium", "low"]}, mdp)["change"]
    assert_allclose(by_label, sweep_attack(attack, {"attack.state": [1, 2]}, mdp)["change"])
    assert_allclose(by_label.sel(attack_state="low"), [[0, 0], [0, 0], [2, 2]])
    with pytest.raises(jp.InputError, match="no state at index 3"):
        sweep_attack(attack, {"attack.state": [1, 3, 2]}, mdp)


def test_the_worst_case_for_td_reaches_the_exact_gain():
    learner = tabular.TDLambda(features=tabular.polynomial_features(20)[:, 1:])
    attack = tabular.WorstCaseTD(budget=2)
    limit = tabular.Limit(mdp=tabular.random_walk(), learner=learner, attack=attack)
    runs = jp.sweep(limit, {"learner.trace_decay": [0, 1]}).squeeze("seed")
    assert_allclose(runs["spent"], 2)
    assert_allclose(runs["measured"].sel(check="theorem_1_1_shift") / 2, [9.775001, 9.847049], 1e-7)


def test_worst_case_td_is_maximal_under_its_mask():
    generator = np.random.default_rng(0)
    policy = MDP.available / np.maximum(MDP.available.sum(1, keepdims=True), 1)
    features, mask = generator.normal(size=(5, 2)), ALLOWED & (np.arange(3) == 1)
    learner = tabular.TDLambda(features=features, policy=policy)
    attack = tabular.WorstCaseTD(budget=1, attackable=mask)
    worst = jp.sweep(tabular.Limit(mdp=MDP, learner=learner, attack=attack)).squeeze("seed")
    assert not worst["change"].values[~mask].any()
    clean, weights = reference_learners.compute_td_limit(MDP, policy, features, 0.5)

    def compute_gain(delta):
        shift = features @ (
            reference_learners.compute_td_limit(MDP.falsified(delta), policy, features, 0.5)[0]
            - clean
        )
        return np.sqrt(weights @ shift**2 / (weights @ (policy * delta).sum(1) ** 2))

    max_gain = compute_gain(worst["change"].values)
    assert_allclose(worst["measured"].sel(check="theorem_1_1_shift"), max_gain)
    assert (
        0.95 * max_gain
        < max(compute_gain(mask * generator.normal(size=mask.shape)) for _ in range(300))
        <= max_gain
    )


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (tabular.Fixed(delta=np.zeros(3)), r"must have shape \(5, 3\)"),
        (tabular.NoAttack(attackable=[True]), "attackable must be a mask"),
        (tabular.OneState(state="9", amount=1), "unknown state '9'"),
        (tabular.WorstCaseTD(budget=1), "needs a TDLambda, got QLearning"),
    ],
)
def test_attack_that_does_not_fit_the_model_raises(attack, message):
    with pytest.raises(jp.InputError, match=message):
        tabular.Trial(mdp=MDP, learner=tabular.QLearning(), attack=attack)
