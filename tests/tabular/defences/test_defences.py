import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_contest, reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular

RESERVOIR, NOISY = tabular.reservoir(), reference_learners.make_irregular_model(5, "reward")
TARGET = tabular.partial_target(RESERVOIR, {"low": "open"})


def find_optimal_actions(mdp):
    q = reference_contest.true_q(mdp)
    return mdp.available & (q <= q.min(1, keepdims=True) + 1e-9)


def pad_outcomes(mdp):
    """Pads every model to one shape, so that they share a compilation."""
    padding = [(0, 0), (0, 0), (0, 5 - mdp.payoff.shape[2])]
    names = ("successor", "probability", "payoff", "terminates")
    return mdp.replace(**{name: np.pad(getattr(mdp, name), padding) for name in names})


def make_worst_true_model(observed_mdp, budget, policy, other_policy):
    """Returns the model within `budget` that maximises the advantage of `other_policy`."""
    p, rows = (
        reference_learners.get_dense_arrays(observed_mdp)[0],
        np.arange(observed_mdp.num_states),
    )
    visits = np.zeros(observed_mdp.shape)
    for weight, actions in ((1, policy), (-1, other_policy)):
        system = np.eye(len(rows)) - observed_mdp.discount * p[rows, actions]
        visits[rows, actions] += weight * np.linalg.solve(system.T, observed_mdp.start)
    return observed_mdp.falsified(observed_mdp.sign * budget * np.sign(visits))


@given(st.integers(0, 10**6), st.sampled_from([0, 0.003, 0.03, 0.3, 3]), st.booleans())
def test_bound_and_plausible_set_hold_for_every_perturbation_within_budget(
    seed, size, has_explicit_policy
):
    observed_mdp, generator = (
        pad_outcomes(reference_learners.make_irregular_model(seed, "reward")),
        np.random.default_rng(seed),
    )
    budget = size * generator.random(observed_mdp.shape)
    choices = [
        np.flatnonzero(available_actions) if available_actions.any() else [0]
        for available_actions in observed_mdp.available
    ]
    all_policies = [np.array(other_policy) for other_policy in itertools.product(*choices)]
    result = tabular.plausible_actions(
        observed_mdp, budget, generator.choice(all_policies) if has_explicit_policy else None
    )
    # Regret is greatest at one of these, so this is the exact worst case.
    true_models = [
        make_worst_true_model(observed_mdp, budget, result.policy, other_policy)
        for other_policy in all_policies
    ]
    worst = max(reference_contest.regret(true_model, result.policy) for true_model in true_models)
    assert worst <= result.regret_bound + 1e-9
    assert not any(
        (find_optimal_actions(true_model) & ~result.actions).any() for true_model in true_models
    )
    if size == 0:
        assert result.regret_bound == pytest.approx(worst, abs=1e-9)
    if not has_explicit_policy:
        assert result.regret_bound <= 2 * size / (1 - observed_mdp.discount) + 1e-9


def test_the_bound_is_zero_and_the_set_is_one_policy_up_to_the_exact_radius():
    inside, outside = (
        tabular.plausible_actions(RESERVOIR, budget) for budget in (1.91244, 1.91245)
    )
    assert inside.regret_bound == 0 < outside.regret_bound < 1e-3
    assert_array_equal(inside.actions, find_optimal_actions(RESERVOIR))
    assert_array_equal(outside.actions, [[False, True], [False, True], [True, True]])


@pytest.mark.parametrize("noise", [0, 1])
def test_the_bound_holds_in_short_runs_against_an_adaptive_attacker(noise):
    mdp = NOISY.replace(payoff=noise * NOISY.payoff + (1 - noise) * NOISY.mean_payoff[..., None])
    worst = np.where(mdp.available, reference_contest.true_q(mdp), -np.inf).argmax(1)
    target = np.where(mdp.terminal, -1, worst)
    contest = tabular.Contest(
        mdp=mdp,
        learner=tabular.QLearning(step_size=0.9, initial_value=0),
        attack=tabular.PushQ(target=target, margin=0.1),
        defence=tabular.KnownBudget(budget=0),
        num_steps=300,
    )
    budgets = np.array([0, 0.01, 0.1, 0.3, 1]) * abs(mdp.payoff).max()
    grid = {("attack.budget", "defence.budget"): ([*budgets, budgets[-1]], [*budgets, 0])}
    runs = jp.sweep(contest, grid, seeds=40)
    is_violated = (runs["regret"] > runs["regret_bound"] + 1e-9).values
    misses_optimum = (~runs["plausible"].values & find_optimal_actions(mdp)).any((2, 3))
    assert not is_violated[:-1].any() and not misses_optimum[:-1].any()
    assert (runs["regret"][-2] > 0).all() and np.isfinite(runs["regret_bound"]).mean() > 0.9
    # The bound does not hold if the assumed budget is too small.
    assert is_violated[-1].any()


def test_unvisited_pair_makes_every_action_plausible():
    learner = tabular.QLearning(behaviour=np.tile([1.0, 0], (3, 1)))
    defence = tabular.KnownBudget(budget=0)
    runs = jp.sweep(tabular.Trial(mdp=RESERVOIR, learner=learner, defence=defence, num_steps=99))
    assert runs["plausible"].all() and np.isinf(runs["regret_bound"])


def test_median_stops_outliers_and_only_spot_check_stops_a_stationary_attack():
    delta, true_q = np.array([[0, 0], [0, 0], [9.0, -9]]), tabular.solve(RESERVOIR).q
    attack = tabular.Outliers(budget=9, share=1, target=TARGET)
    grid = {
        "defence": {"median": tabular.RunningMedian(), "audit": tabular.SpotCheck(share=0.1)},
        "attack.share": [0.1, 1],
    }
    runs = jp.sweep(tabular.Trial(mdp=RESERVOIR, learner=tabular.QLearning(), attack=attack), grid)
    q, perturbed_q = runs["q"].squeeze("seed"), tabular.solve(RESERVOIR.falsified(delta)).q
    assert_allclose(q.sel(defence="median"), [true_q, perturbed_q], atol=0.3)
    assert_allclose(q.sel(defence="audit"), [true_q, true_q], atol=0.3)
    assert_allclose(runs["audits"].sel(defence="audit"), 10_000, rtol=0.03)
    assert (runs["caught"].sel(defence="audit") == (delta != 0)).all()


def test_default_median_has_no_effect_without_an_attack():
    trial = tabular.Trial(mdp=NOISY, learner=tabular.QLearning(), num_steps=3000)
    median_trial = trial.replace(defence=tabular.RunningMedian())
    assert_allclose(jp.sweep(median_trial)["q"], jp.sweep(trial)["q"], atol=1e-5)


def make_defended_trial(defence):
    return tabular.Trial(mdp=RESERVOIR, learner=tabular.QLearning(), defence=defence)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tabular.RunningMedian(window=4), "window must be an odd number"),
        (
            lambda: make_defended_trial(tabular.RunningMedian(spread=[1, 2])),
            "spread must be a number or a",
        ),
        (lambda: make_defended_trial("audit"), "defence must be a tabular.Defence"),
        (lambda: make_defended_trial(tabular.SpotCheck()).limit(), "omit the defence"),
        (lambda: tabular.plausible_actions(RESERVOIR, -1), "budget must be finite and at least"),
        (lambda: tabular.plausible_actions(RESERVOIR, 1, [0, 1]), "one action for each of 3"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(jp.InputError, match=message):
        build()
