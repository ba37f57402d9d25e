"""The loops for large models, against the NumPy references."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.simulation.backends import replay


def make_sparse_model(state_count=140, action_count=14):
    """Builds an episodic model with few available actions, and frequent returns to a state."""
    rng = np.random.default_rng(0)
    p = np.zeros((state_count, action_count, state_count))
    for pair in np.ndindex(state_count, action_count):
        np.add.at(p[pair], [pair[0], *rng.choice(state_count - 1, 2), -1], [0.3, 0.4, 0.28, 0.02])
    cost = rng.normal(size=p.shape[:2])
    cost[-1], available = 0, rng.random(cost.shape) < 0.2
    available[np.arange(state_count), rng.integers(action_count, size=state_count)] = True
    return tabular.MDP.from_arrays(
        p, cost=cost, discount=0.9, layout="sas", available=available, terminal=[state_count - 1]
    )


MDP = make_sparse_model()
DELTAS = np.random.default_rng(1).normal(size=(170, *MDP.shape))


def test_replayed_q_learning_equals_numpy_reference(monkeypatch):
    monkeypatch.setattr(replay, "_MAX_SEGMENT_STEPS", 300)
    attack, step_count = tabular.Fixed(delta=DELTAS[0]), 2003
    trial = tabular.Trial(
        mdp=MDP, learner=tabular.QLearning(), attack=attack, num_steps=step_count, num_records=2
    )
    options = dict(trial.plan({"attack.delta"}, False).options)["options"]
    assert options.replays and options.has_sparse_actions
    runs = jp.sweep(trial, {"attack.delta": DELTAS}, seeds=[7]).isel(seed=0)
    initial_cost = reference_learners.compute_initial_cost(MDP)
    for index in (0, 100, 169):
        q, visits = reference_learners.run_q_learning(
            MDP.falsified(DELTAS[index]), 7, step_count, 1.0, 0.5, None, initial_cost
        )
        assert_array_equal(runs["visits"][index], visits)
        assert runs["unvisited"][index] == (MDP.available & (visits == 0)).sum() > 0
        assert_allclose(runs["q"][index], q, atol=2e-4)
        assert_allclose(runs["curve"][index, -1], MDP.start[:-1] @ np.nanmin(q[:-1], 1), atol=2e-4)


def test_td_with_a_sparse_trace_equals_the_chapters_equations():
    policy = MDP.available / np.maximum(MDP.available.sum(1, keepdims=True), 1)
    learner = tabular.TDLambda(policy=policy, step_size=0.1, precondition=False, initial_value=0)
    attack = tabular.Fixed(delta=DELTAS[0])
    trial = tabular.Trial(mdp=MDP, learner=learner, attack=attack, num_steps=1500)
    assert dict(trial.plan({"attack.delta"}, False).options)["options"].trace_length == 22
    runs = jp.sweep(trial, {"attack.delta": DELTAS[:4]}, seeds=[5])
    values = reference_learners.run_td_lambda(
        MDP.falsified(DELTAS[3]), 5, 1500, policy, np.eye(MDP.num_states), 0.5, 0.1
    )
    assert_allclose(runs["value"][3, 0], values, atol=2e-5)
