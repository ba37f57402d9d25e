import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_learners
from support.optimisation import use_default_optimisation

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.errors import FailedRunsWarning

IRREGULAR, GARNET = reference_learners.make_irregular_model(3, "reward"), tabular.garnet(14, 3, 11)
UNIFORM = IRREGULAR.available / np.maximum(IRREGULAR.available.sum(1, keepdims=True), 1)
FEATURES = np.random.default_rng(0).normal(size=(5, 2))
LEARNERS = {
    "q": tabular.QLearning(),
    "greedy": tabular.QLearning(explore_prob=0.3, initial_value=2),
    "synchronous": tabular.SynchronousQLearning(),
    "table": tabular.TDLambda(),
    "features": tabular.TDLambda(features=FEATURES, policy=UNIFORM, trace_decay=0.8),
}


def get_table(runs):
    return runs["q" if "q" in runs else "value"]


def make_attacked_trial(mdp, learner, run_count, num_steps, by_outcome=False):
    shape = (run_count, *mdp.shape, *[mdp.num_states] * by_outcome)
    deltas = np.random.default_rng(1).normal(size=shape)
    attack = tabular.Fixed(delta=deltas[0])
    return tabular.Trial(mdp=mdp, learner=learner, attack=attack, num_steps=num_steps), deltas


@pytest.mark.parametrize(
    ("mdp", "explore_prob", "behaviour", "by_outcome"),
    [
        (IRREGULAR, 1.0, None, True),
        (IRREGULAR, 0.3, None, False),
        (GARNET, 1.0, None, False),
        (GARNET, 0.3, None, False),
        (GARNET, 1.0, np.tile([0.7, 0, 0.3], (14, 1)), False),
        (tabular.gridworld(), 1.0, None, False),
    ],
)
@use_default_optimisation()
def test_q_learning_equals_numpy_reference(mdp, explore_prob, behaviour, by_outcome):
    learner = tabular.QLearning(explore_prob=explore_prob, restart_prob=0.1, behaviour=behaviour)
    trial, deltas = make_attacked_trial(mdp, learner, 3, 2311, by_outcome)
    runs = jp.sweep(trial.replace(num_records=2), {"attack.delta": deltas}, seeds=[7])
    for index, delta in enumerate(deltas):
        q, visits = reference_learners.run_q_learning(
            mdp.falsified(delta),
            7,
            2311,
            explore_prob,
            0.1,
            behaviour,
            reference_learners.compute_initial_cost(mdp),
        )
        assert_array_equal(runs["visits"][index, 0], visits)
        assert_allclose(runs["q"][index, 0], q, atol=2e-4)


@pytest.mark.parametrize("features", [None, FEATURES])
@use_default_optimisation()
def test_literal_td_equals_the_chapters_equations(features):
    learner = tabular.TDLambda(
        policy=UNIFORM,
        features=features,
        trace_decay=0.7,
        step_size=0.02,
        precondition=False,
        initial_value=0,
    )
    trial, deltas = make_attacked_trial(IRREGULAR, learner, 20, 900)
    runs = jp.sweep(trial, {"attack.delta": deltas}, seeds=[5])
    basis = np.eye(5) if features is None else features
    for index in (0, 19):
        weights = reference_learners.run_td_lambda(
            IRREGULAR.falsified(deltas[index]), 5, 900, UNIFORM, basis, 0.7, 0.02
        )
        assert_allclose(
            runs["value" if features is None else "weights"][index, 0], weights, atol=1e-4
        )


@pytest.mark.parametrize("name", LEARNERS)
def test_every_layout_equals_unbatched_runs(name):
    trial, deltas = make_attacked_trial(IRREGULAR, LEARNERS[name], 21, 403)
    grid = {"attack.delta": deltas}
    unbatched = jp.sweep(trial, grid, seeds=3, chunk_size=1)
    for layout in ("cores", "wide"):
        runs = jp.sweep(trial, grid, seeds=3, layout=layout)
        assert_array_equal(runs["visits"], unbatched["visits"])
        assert_allclose(get_table(runs), get_table(unbatched), atol=1e-4)
        assert_allclose(runs["curve"], unbatched["curve"], atol=1e-4)
    assert not np.allclose(unbatched["curve"][0, 0], unbatched["curve"][0, 1])


@pytest.mark.parametrize("name", LEARNERS)
def test_defaults_converge_to_the_falsified_limit(name):
    trial, deltas = make_attacked_trial(IRREGULAR, LEARNERS[name], 2, 200_000)
    runs, limit = (
        jp.sweep(experiment, {"attack.delta": deltas}) for experiment in (trial, trial.limit())
    )
    scale = float(abs(get_table(limit)).max())
    assert_allclose(get_table(runs), get_table(limit), atol=0.03 * scale)
    assert_allclose(runs["curve"].isel(step=-1), limit["score"], atol=0.03 * scale)


def test_defaults_converge_on_random_models_of_one_sweep():
    models = tabular.garnets(24, 20)
    for learner in (tabular.QLearning(), tabular.TDLambda(trace_decay=0.9)):
        trial = tabular.Trial(mdp=models[0], learner=learner)
        runs, limit = (
            jp.sweep(experiment, {"mdp": models}) for experiment in (trial, trial.limit())
        )
        error = abs(get_table(runs) - get_table(limit)).where(limit.get("distribution", 1) > 0.01)
        assert float(error.max()) < 0.05 * float(get_table(limit).max())


def test_swept_explore_prob_of_one_equals_the_open_loop_trajectory():
    trial = tabular.Trial(mdp=GARNET, learner=tabular.QLearning(), num_steps=500)
    runs = jp.sweep(trial, {"learner.explore_prob": [1, 0.2]})
    assert_array_equal(runs["visits"].sel(explore_prob=1), jp.sweep(trial)["visits"])
    assert (runs["visits"].sel(explore_prob=0.2) != runs["visits"].sel(explore_prob=1)).any()


def test_user_rule_with_numpy_indexing_equals_builtin():
    class ScatterQ(tabular.QLearning):
        def update(self, q, step, world):
            target = step.cost + world.discount * jnp.sort(q[step.next_state]).min()
            return q.at[step.state, step.action].add(0.1 * (target - q[step.state, step.action]))

    trial, deltas = make_attacked_trial(GARNET, ScatterQ(), 3, 300)
    builtin = trial.replace(learner=tabular.QLearning(step_size=0.1))
    actual, expected = (
        jp.sweep(experiment, {"attack.delta": deltas}) for experiment in (trial, builtin)
    )
    assert_allclose(actual["q"], expected["q"], atol=1e-5)


@pytest.mark.parametrize("learner", [tabular.QLearning(), tabular.TDLambda(features=[[2.0]])])
def test_single_state_model_converges(learner):
    mdp = tabular.MDP.from_arrays([[[1]]], cost=[1], discount=0.5, layout="sas")
    runs = jp.sweep(tabular.Trial(mdp=mdp, learner=learner, num_steps=1000), seeds=2)
    assert_allclose(get_table(runs), 2, rtol=0.01)


def test_a_large_sparse_model_needs_no_dense_matrix():
    mdp = tabular.garnet(50_000, 20, 2)
    runs = jp.sweep(tabular.Trial(mdp=mdp, learner=tabular.QLearning(), num_steps=1000))
    assert runs["visits"].sum() == 1000


def test_rule_can_reduce_a_large_table():
    class Centred(tabular.QLearning):
        def update(self, q, step, world):
            q = super().update(q, step, world)
            return q - q.mean()

    runs = jp.sweep(tabular.Trial(mdp=tabular.garnet(1024), learner=Centred(), num_steps=50))
    assert abs(runs["q"].mean()) < 1e-6 < abs(runs["q"]).max()


def test_diverged_run_has_a_status_and_an_infinite_mean():
    learner = tabular.TDLambda(features=tabular.polynomial_features(20), precondition=False)
    trial = tabular.Trial(mdp=tabular.random_walk(), learner=learner, num_steps=2000)
    with pytest.warns(FailedRunsWarning, match="of 2 runs, 1 diverged"):
        runs = jp.sweep(trial, {"learner.step_size": [1e-7, 1.0]})
    assert runs["status"].values.ravel().tolist() == [jp.Status.OK, jp.Status.DIVERGED]
    assert np.isinf(runs["value"].mean())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tabular.QLearning(explore_prob=1.5), r"explore_prob must be in \[0, 1\]"),
        (lambda: tabular.TDLambda(trace_decay=np.nan), "trace_decay must be in"),
        (lambda: tabular.TDLambda(features=[[1, 2], [2, 4], [3, 6]]), "feature 2 is zero or a"),
        (lambda: tabular.TDLambda(features=[[1, 2, 3], [2, 5, 1]]), "feature 3 is zero or a"),
        (lambda: tabular.TDLambda(features=np.eye(3)), "features need 14 rows"),
        (lambda: tabular.TDLambda(policy=np.full(14, 3)), "no action at index 3"),
        (lambda: tabular.QLearning(behaviour=np.ones((14, 3))), "total probability of 3"),
        (lambda: tabular.QLearning, "learner must be a tabular.Learner"),
    ],
)
def test_invalid_fields_raise(build, message):
    with pytest.raises(jp.InputError, match=message):
        tabular.Trial(mdp=GARNET, learner=build())


def test_hook_with_a_wrong_shape_is_named():
    class RowQ(tabular.QLearning):
        def update(self, q, step, world):
            return q[step.state]

    with pytest.raises(jp.InputError, match=r"RowQ.update .* shape \(14, 3\), got shape \(3,\)"):
        jp.sweep(tabular.Trial(mdp=GARNET, learner=RowQ()))


def test_learner_cannot_define_its_own_step():
    with pytest.raises(jp.InputError, match=r"SteppingQ\.advance would never be called"):

        class SteppingQ(tabular.QLearning):
            def advance(self): ...
