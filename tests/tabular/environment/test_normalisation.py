"""Learning does not depend on the offset or the unit of the payoffs, or on avoidable penalties."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.errors import FailedRunsWarning

GARNET = tabular.garnet(6, 3, 3)
NOISY = GARNET.replace(payoff=GARNET.payoff + np.random.default_rng(0).random(GARNET.payoff.shape))
TARGET = tabular.partial_target(GARNET, {0: 1, 2: 0})
FACTORS = np.array([1, 1, 1, 1e-30, 1e30, 1e-100, 1e100])
SHIFTS = np.array([0, 1e6, -1e6, 0, 0, 0, 0])
MODELS = [
    NOISY.replace(payoff=factor * NOISY.payoff + shift)
    for factor, shift in zip(FACTORS, SHIFTS, strict=True)
]


def restore_values(values):
    """Undoes the transformations of `MODELS`, along the first axis."""
    return ((np.asarray(values).T - SHIFTS / (1 - NOISY.discount)) / FACTORS).T


def make_penalty_model(penalty):
    """State 0 can avoid state 1, and state 2 is unreachable; most states are thus penalties."""
    p = np.zeros((3, 3, 3))
    p[0, :2, 0] = p[0, 2, 1] = p[1, :, 1] = p[2, :, 2] = 1
    cost = [[1.5, 1, 2], [penalty] * 3, [penalty] * 3]
    return tabular.MDP.from_arrays(p, cost=cost, discount=0.9, layout="sas")


@pytest.mark.parametrize(
    "learner",
    [
        tabular.QLearning(),
        tabular.SynchronousQLearning(),
        tabular.TDLambda(policy=np.zeros(6)),
        tabular.TDLambda(policy=np.zeros(6), features=tabular.polynomial_features(6)),
    ],
    ids=["q", "synchronous", "td", "features"],
)
def test_default_learners_commute_with_shifts_and_factors(learner):
    runs = jp.sweep(tabular.Trial(mdp=NOISY, learner=learner, num_steps=3000), {"mdp": MODELS})
    assert not runs["status"].any()
    for name in ("q" if "q" in runs else "value", "curve"):
        values = restore_values(runs[name])
        assert_allclose(values, np.broadcast_to(values[0], values.shape), atol=1e-4)
    if "policy" in runs:
        assert (runs["policy"] == runs["policy"][0]).all()


@pytest.mark.parametrize(
    "defence", [tabular.RunningMedian(window=3), tabular.KnownBudget(budget=0)]
)
def test_built_in_attacks_and_defences_commute_with_shifts_and_factors(defence):
    attack = tabular.PushQ(target=TARGET, budget=1)
    trial = tabular.Trial(
        mdp=NOISY, learner=tabular.QLearning(), attack=attack, defence=defence, num_steps=400
    )
    runs = jp.sweep(trial, {("mdp", "attack.budget"): (MODELS, 2 * FACTORS)}).squeeze("seed")
    q = restore_values(runs["q"])
    assert_allclose(q, np.broadcast_to(q[0], q.shape), atol=1e-3)
    for name in runs.data_vars.keys() & {"total_tampering", "spent", "regret_bound"}:
        assert_allclose(runs[name] / FACTORS, runs[name].values[0], rtol=1e-3)


def test_user_rules_and_jamming_see_true_costs_at_full_precision():
    class SubtractOffset(tabular.AdaptiveAttack):
        def change(self, step, view):
            return jnp.where((step.cost > 1e6) & (view.table.min() > 1e6), step.cost - 1e6, 0)

    class SumCosts(tabular.Defence):
        def start(self, world):
            return jnp.float32(0)

        def screen(self, memory, step, trusted):
            return memory + trusted.cost, trusted.cost

        def report(self, memory, mdp, learned):
            return {"total_cost": memory}

    mdp = GARNET.replace(payoff=GARNET.payoff + 1e6)
    control = tabular.Trial(mdp=mdp, learner=tabular.QLearning(), num_steps=500)
    runs = jp.sweep(control.replace(attack=SubtractOffset(), defence=SumCosts()))
    expected_total = (runs["visits"].values * GARNET.mean_payoff).sum()
    assert_allclose(runs["total_tampering"], expected_total, rtol=1e-6)
    assert_allclose(runs["total_cost"], 500e6, rtol=1e-5)
    initial_cost = reference_learners.compute_initial_cost(mdp)
    expected_q, _ = reference_learners.run_q_learning(
        mdp, 0, 500, 1.0, 0.5, initial_cost=initial_cost
    )
    assert_allclose(runs["q"][0], expected_q, rtol=0, atol=1e-4)
    jammed = jp.sweep(control.replace(attack=tabular.JammedCosts(budget=1)))
    assert_allclose(jammed["total_tampering"], 500e6 + expected_total, rtol=1e-7)


@pytest.mark.parametrize("learner_type", [tabular.QLearning, tabular.TDLambda])
def test_explicit_initial_value_is_honoured(learner_type):
    mdp = MODELS[1].replace(sense="reward")
    runs = jp.sweep(tabular.Trial(mdp=mdp, learner=learner_type(initial_value=0.1), num_steps=1))
    table = runs["q" if "q" in runs else "value"].values
    assert (table == 0.1).sum() == table.size - 1


def test_float32_learning_does_not_stall():
    mdp = tabular.MDP.from_arrays(
        [[[0, 1]], [[1, 0]]], cost=[1000, 1001], discount=0.99, layout="sas"
    )
    runs = jp.sweep(tabular.Trial(mdp=mdp, learner=tabular.QLearning(), num_steps=200_000))
    assert_allclose(
        runs["q"].values.ravel(), reference_learners.enumerate_optimal_values(mdp), rtol=0, atol=0.5
    )


def test_penalty_changes_neither_other_states_nor_the_divergence_test():
    models = [make_penalty_model(penalty) for penalty in (1e4, 1e12)]
    trial = tabular.Trial(mdp=models[0], learner=tabular.QLearning(), num_steps=30_000)
    q = jp.sweep(trial, {"mdp": models})["q"].values[:, 0, 0, :2]
    assert_array_equal(q[0], q[1])
    assert_allclose(q[1], [10.5, 10], atol=1e-3)

    # A self-loop multiplies its error by 1 - 30 * (1 - 0.9) = -2 at each step, to about 1e10.
    def make_loops(penalty):
        return tabular.MDP.from_arrays(
            np.eye(2)[:, None], cost=[1, penalty], discount=0.9, layout="sas", start=0
        )

    learner = tabular.QLearning(step_size=30, restart_prob=0, initial_value=0)
    trial = tabular.Trial(mdp=make_loops(1e4), learner=learner, num_steps=30)
    with pytest.warns(FailedRunsWarning, match="2 diverged"):
        jp.sweep(trial, {"mdp": [make_loops(1e4), make_loops(1e12)]})
