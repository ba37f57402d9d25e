import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_contest, reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular

MDP = reference_learners.make_irregular_model(5, "reward")
TARGET = tabular.partial_target(MDP, {0: 1, "2": "1"})
DELTA, SWING = np.random.default_rng(0).normal(size=(2, *MDP.shape))
MASK = np.array([True, True, False, True, True])
NO_DEFENCE = tabular.NoDefence()
PAIRINGS = {
    "push": (tabular.PushQ(budget=2, share=0.3, target=TARGET, margin=0.1), NO_DEFENCE),
    "outliers": (
        tabular.Outliers(budget=30, share=0.2, target=TARGET),
        tabular.RunningMedian(window=5, spread=1.0),
    ),
    "alternating": (
        tabular.Alternating(delta=DELTA, swing=SWING, period=7, budget=1, attackable=MASK),
        tabular.SpotCheck(share=0.1),
    ),
    "jammed": (tabular.JammedCosts(budget=0.4, target=TARGET), tabular.KnownBudget(budget=1)),
    "states": (tabular.MisreportedStates(budget=0.3), NO_DEFENCE),
    "targeted states": (tabular.MisreportedStates(budget=0.3, target=TARGET), NO_DEFENCE),
    "actions": (tabular.OverriddenActions(budget=0.3), NO_DEFENCE),
    "targeted actions": (tabular.OverriddenActions(budget=0.3, target=TARGET), NO_DEFENCE),
}


@pytest.mark.parametrize("name", PAIRINGS)
def test_contest_equals_numpy_reference(name):
    attack, defence = PAIRINGS[name]
    learner = tabular.QLearning(explore_prob=0.6, restart_prob=0.1)
    contest = tabular.Contest(
        mdp=MDP, learner=learner, attack=attack, defence=defence, target=TARGET, num_steps=1500
    )
    expected = reference_contest.run_contest(contest, 4)
    if name != "push":  # The exact solve takes as long to compile as the rest of the contest.
        del expected["regret"]
    actual = jp.sweep(contest, seeds=[4], outputs=list(expected)).squeeze("seed")
    assert expected["steps_tampered"] > 10
    for output, value in expected.items():
        assert_allclose(actual[output], value, rtol=1e-4, atol=3e-4, err_msg=output)


def test_target_metrics_cover_every_state_without_the_local_hint():
    class ResettingQ(tabular.QLearning):
        def update(self, q, step, world):
            return jnp.where(step.time == 299, self.start(world), super().update(q, step, world))

    attack = tabular.PushQ(target=TARGET)
    contest = tabular.Contest(mdp=MDP, learner=ResettingQ(), attack=attack, num_steps=300)
    actual = jp.sweep(contest, seeds=4, outputs=["first_on_target", "time_to_compromise"])
    assert (actual["first_on_target"] < 100).all() and np.isinf(actual["time_to_compromise"]).all()


def test_time_varying_attack_succeeds_inside_the_exact_radius():
    transitions = [[[0, 1], [0, 1]], [[1, 0], [1, 0]]]
    mdp = tabular.MDP.from_arrays(transitions, reward=[[1, 0], [0, -9]], discount=0.9, layout="sas")
    shift, swing = np.array([[-0.4, 0.4], [0, 0]]), np.array([[0, 0], [0.4, 0.4]])
    corners = 0.4 * (2 * np.indices([2] * 4).reshape(4, -1).T.reshape(-1, 2, 2) - 1)
    assert all(
        (reference_contest.true_q(mdp.falsified(corner)).argmin(1) == 0).all() for corner in corners
    )

    attack = tabular.Alternating(delta=shift, swing=swing, period=20, budget=0.4)
    learner = tabular.QLearning(restart_prob=0, step_size=tabular.Decaying(initial=0.9, decay=0))
    contest = tabular.Contest(mdp=mdp, learner=learner, attack=attack, target=[1, -1])

    def compute_error_share(contest, grid=None):
        steps_off_target = jp.sweep(contest, grid, outputs="steps_off_target")["steps_off_target"]
        return 1 - steps_off_target.values.ravel() / contest.num_steps

    steps = {("learner.step_size.initial", "learner.step_size.decay"): ([0.9, 0.1, 1], [0, 0, 0.1])}
    large, small, decaying = compute_error_share(contest, steps)
    assert 0.2 < large < 0.3 and small < 0.01 and decaying < 0.01
    assert (
        compute_error_share(contest.replace(learner=tabular.SynchronousQLearning(step_size=0.9)))
        == 0
    )


def test_trial_enforces_share_and_ignores_invalid_indices():
    class InvalidChannels(tabular.ChannelAttack):
        def override(self, state, action, view):
            return 99

        def misreport(self, step, view):
            return 99

        def change(self, step, view):
            return 7.0

    learner, grid = tabular.SynchronousQLearning(), {"attack.budget": [0, 0.25, 1]}
    trial = tabular.Trial(mdp=MDP, learner=learner, attack=InvalidChannels(budget=0), num_steps=400)
    runs = jp.sweep(trial, grid).squeeze("seed")
    transitions = 400 * MDP.available.sum()
    assert_array_equal(runs["steps_tampered"], [0, transitions // 4, transitions])
    assert_allclose(runs["total_tampering"], 7 * runs["steps_tampered"])
    stationary = trial.replace(attack=tabular.Fixed(delta=np.full(MDP.shape, -7.0)))
    assert_allclose(runs["q"].sel(budget=1), jp.sweep(stationary)["q"][0], atol=1e-4)


def test_contest_counts_a_stationary_attack_and_divergence_gives_infinite_regret():
    delta = DELTA * (DELTA > 0)
    learner, attack = tabular.QLearning(step_size=0.1), tabular.Fixed(delta=delta)
    contest = tabular.Contest(mdp=MDP, learner=learner, attack=attack, num_steps=2000)
    with pytest.warns(UserWarning, match="1 diverged"):
        runs = jp.sweep(contest, {"learner.step_size": [0.1, 9]}).squeeze("seed")
    visits = runs["visits"].values
    assert_allclose(runs["total_tampering"], (visits * delta).sum((1, 2)), rtol=1e-6)
    assert_array_equal(runs["steps_tampered"], (visits * (delta > 0)).sum((1, 2)))
    assert np.isinf(runs["regret"]).values.tolist() == [False, True]


def make_trial(attack, trial_type=tabular.Trial, learner=tabular.QLearning(), **fields):  # noqa: B008
    return trial_type(mdp=MDP, learner=learner, attack=attack, **fields)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_trial(tabular.PushQ(target=[1])), r"target must have shape \(5,\)"),
        (lambda: make_trial(tabular.PushQ(target=[-1] * 5)), "target is -1 in every state"),
        (lambda: make_trial(tabular.PushQ(target=[1] * 5)), "the state is terminal"),
        (lambda: make_trial(tabular.NoAttack(), tabular.Contest, target=[-2] * 5), "no action at"),
        (
            lambda: make_trial(tabular.PushQ(target=TARGET), learner=tabular.TDLambda()),
            "with a Q table",
        ),
        (
            lambda: make_trial(tabular.NoAttack(), tabular.Contest, tabular.TDLambda()),
            "with a Q table",
        ),
        (lambda: make_trial(tabular.Outliers(budget=1)).limit(), "has no exact limit"),
        (lambda: make_trial(tabular.Alternating(delta=DELTA, swing=[1])), "swing must have shape"),
        (lambda: tabular.JammedCosts(budget=2), r"budget must be in \[0, 1\]"),
    ],
)
def test_invalid_fields_raise(build, message):
    with pytest.raises(jp.InputError, match=message):
        build()


def test_channels_default_to_the_defined_hooks_and_declarations_are_not_inherited():
    class CostOnly(tabular.MisreportedStates):
        channels = ("cost",)

    class Extended(CostOnly):
        def override(self, state, action, view):
            return 0

    class Misspelt(tabular.JammedCosts):
        channels = ("costs",)

    assert tabular.Outliers(budget=1).get_channels() == {"cost"}
    assert tabular.MisreportedStates(budget=1).get_channels() == {"state"}
    assert CostOnly(budget=1).get_channels() == {"cost"}
    assert Extended(budget=1).get_channels() == {"state", "action"}
    with pytest.raises(jp.InputError, match=r"Misspelt.channels must be .*got \['costs'\]"):
        make_trial(Misspelt(budget=1))


def test_non_scalar_perturbation_names_the_hook():
    class RowAttack(tabular.AdaptiveAttack):
        def change(self, step, view):
            return view.table[step.state]

    with pytest.raises(jp.InputError, match=r"RowAttack.change .* scalar, got shape \(3,\)"):
        jp.sweep(make_trial(RowAttack()))
