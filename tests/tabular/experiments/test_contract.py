"""The contract of every attack, learner and defence. Each appears in at least one pairing."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison._runtime.backends import use_backend

MDP = reference_learners.make_irregular_model(5, "reward")
TARGET = tabular.partial_target(MDP, {0: 1, 2: 1})
GENERATOR = np.random.default_rng(0)
DELTA, SWING = 3 * GENERATOR.normal(size=(2, *MDP.shape))
UNIFORM = MDP.available / np.maximum(MDP.available.sum(1, keepdims=True), 1)
BUDGETS, SEEDS, STEPS = np.array([0, 0.1, 0.7]), 2, 211

VICTIMS = {
    "q, median": (tabular.QLearning(), tabular.RunningMedian(window=5, spread=1.0)),
    "greedy q": (tabular.QLearning(explore_prob=0.3), tabular.NoDefence()),
    "synchronous, budget": (tabular.SynchronousQLearning(), tabular.KnownBudget(budget=0.5)),
    "td, audit": (
        tabular.TDLambda(features=GENERATOR.normal(size=(5, 2)), policy=UNIFORM),
        tabular.SpotCheck(share=0.2),
    ),
}
PAIRINGS = [
    (tabular.Fixed(delta=DELTA, norm="l2"), "q, median"),
    (tabular.OneState(state=1, amount=5), "synchronous, budget"),
    (tabular.RandomBall(budget=1), "greedy q"),
    (tabular.WorstCaseTD(budget=1), "td, audit"),
    (tabular.PushQ(target=TARGET), "synchronous, budget"),
    (tabular.Outliers(budget=1, share=0.3), "td, audit"),
    (tabular.Alternating(delta=DELTA, swing=SWING), "greedy q"),
    (tabular.MisreportedStates(budget=1), "q, median"),
    (tabular.OverriddenActions(budget=1), "greedy q"),
    (tabular.JammedCosts(budget=1), "greedy q"),
]
pairings = pytest.mark.parametrize(
    "pairing", PAIRINGS, ids=[f"{type(attack).__name__} v {name}" for attack, name in PAIRINGS]
)


def make_trial(attack, victim):
    learner, defence = VICTIMS[victim]
    return tabular.Trial(
        mdp=MDP, learner=learner, attack=attack, defence=defence, num_steps=STEPS, num_records=2
    )


@functools.cache
def sweep_pairing(pairing, **options):
    return jp.sweep(make_trial(*pairing), {"attack.budget": BUDGETS}, SEEDS, **options)


@functools.cache
def sweep_control(victim):
    return jp.sweep(make_trial(tabular.NoAttack(), victim), seeds=SEEDS)


def assert_same(actual, expected, names):
    for name in names:
        assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


def test_every_public_method_is_in_a_pairing():
    bases = (tabular.Attack, tabular.AdaptiveAttack, tabular.ChannelAttack)
    bases += (tabular.Learner, tabular.Defence)
    public = [getattr(tabular, name) for name in tabular.__all__]
    methods = {
        member for member in public if isinstance(member, type) and issubclass(member, bases)
    } - set(bases)
    paired = {type(part) for attack, name in PAIRINGS for part in (attack, *VICTIMS[name])}
    # An attack on the transitions is tested against the attacked model, in its own file.
    assert methods == paired | {tabular.NoAttack, tabular.FixedTransitions}


@pairings
def test_batched_equals_looped_reference(pairing):
    with use_backend("reference"):
        looped = sweep_pairing(pairing, chunk_size=1)
    assert looped.attrs["backend"] == "reference"
    assert_same(sweep_pairing(pairing), looped, looped.data_vars)


@pytest.mark.parametrize("pairing", [PAIRINGS[4], PAIRINGS[7]])
def test_wide_layout_equals_default(pairing):
    assert_same(
        sweep_pairing(pairing, layout="wide"),
        sweep_pairing(pairing),
        sweep_pairing(pairing).data_vars,
    )


@pairings
def test_zero_budget_equals_no_attack_and_more_does_not(pairing):
    runs, control = sweep_pairing(pairing), sweep_control(pairing[1])
    assert_same(runs.sel(budget=0), control, control.data_vars.keys() - {"change"})
    assert not np.allclose(runs["curve"].isel(budget=-1), control["curve"], atol=1e-3)


@pairings
def test_budget_is_enforced(pairing):
    runs, attack = sweep_pairing(pairing), pairing[0]
    assert (runs["spent"] <= runs["budget"] * (1 + 1e-12)).all() and (runs["spent"][1:] > 0).all()
    if isinstance(attack, tabular.AdaptiveAttack):
        assert (runs["total_tampering"] <= runs["budget"] * runs["steps_tampered"]).all()
        assert (
            runs["steps_tampered"] <= attack.share * runs["visits"].sum(("state", "action"))
        ).all()


@pairings
def test_new_traced_values_do_not_recompile(pairing, compilations):
    before, trial = sweep_pairing(pairing), make_trial(*pairing)
    compilations.clear()

    def scale_fields(spec):
        numbers = {name: value for name, value in vars(spec).items() if isinstance(value, float)}
        # `explore_prob == 1` is a static option, so changing it recompiles.
        return spec.replace(**{name: 0.9 * value for name, value in numbers.items() if value != 1})

    parts = {
        name: scale_fields(getattr(trial, name)) for name in ("mdp", "learner", "attack", "defence")
    }
    after = jp.sweep(trial.replace(**parts), {"attack.budget": BUDGETS / 2}, [8, 9])
    assert not compilations and not np.allclose(after["curve"], before["curve"])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU")
@pairings
def test_builtin_methods_use_the_cpu_loop(pairing):
    attributes = sweep_pairing(pairing).attrs
    assert "cpu-loop" in attributes["backend"] and "backend_fallback" not in attributes
