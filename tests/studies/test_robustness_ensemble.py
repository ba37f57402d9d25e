"""Tests of the ensemble against the optimal attacker of a small MDP, and of its bookkeeping."""

import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.tabular_attacker import (
    HORIZON,
    compute_lowest_return,
    find_reachable_actions,
    make_tabular_policy,
    make_tabular_problem,
)

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.studies import robustness
from jaxrl_poison.studies.robustness import ensemble
from jaxrl_poison.studies.robustness.return_limits import get_return_limits
from jaxrl_poison.studies.robustness.runner import Choice, Runner, Seeds
from jaxrl_poison.studies.robustness.scores import Scores
from jaxrl_poison.studies.robustness.searches import Searches

PARAMS, Q_VALUES = make_tabular_problem(seed=1)
POLICY = make_tabular_policy(PARAMS, Q_VALUES)
BUDGET = 0.3
SEARCHES = ("policy_search", "pa_ad")


def test_searches_are_within_five_percent_of_the_optimal_attacker(monkeypatch):
    # The certificate and the recording would take a third of the time to compile.
    clean = xr.Dataset({"clean_returns": ("episode", np.full(128, 14.0)), "clean_status": 0})
    monkeypatch.setattr(ensemble, "evaluate_clean", lambda _: clean)
    monkeypatch.setattr(ensemble, "record_examples", lambda *_: xr.Dataset())
    config = robustness.Config(
        policy=POLICY, budget=BUDGET, episodes=128, attacks=SEARCHES, effort=0.05
    )
    summary = robustness.summarise(robustness.run(config))
    is_reachable = find_reachable_actions(Q_VALUES, BUDGET)
    optimum = compute_lowest_return(PARAMS, is_reachable)
    # Always forcing the reachable action with the lowest Q-value is not enough.
    reachable_q = np.where(is_reachable, Q_VALUES, np.inf)
    is_myopic = reachable_q == reachable_q.min(1, keepdims=True)
    assert compute_lowest_return(PARAMS, is_myopic) > 1.1 * optimum
    returns = [summary["attacks"][name]["return"] for name in SEARCHES]
    assert_allclose([*returns, summary["worst"]["holdout_return"]], optimum, rtol=0.05)
    assert summary["worst"]["holdout_return"] != summary["worst"]["return"] == min(returns)


@pytest.mark.parametrize(("slip_probability", "horizon"), [(0, HORIZON), (0.1, 8)])
def test_look_ahead_plans_far_only_if_deterministic(monkeypatch, slip_probability, horizon):
    params, _ = make_tabular_problem(1, slip_probability)
    policy = POLICY.replace(env=POLICY.env.replace(params=params))
    runner = Runner(robustness.Config(policy=policy, budget=BUDGET))
    monkeypatch.setattr(runner, "choose_attack", lambda candidates: candidates.popitem()[::-1])
    attack, setting = Searches(runner).choose_look_ahead()
    assert (attack.horizon, attack.width, attack.critic_weight) == (horizon, 32, 1)
    assert setting == f"width 32, depth {horizon}, the agent's critic"


class ActionAttack(deep.Attack):
    def perturb_action(self, state, key, action):
        return state, action


@pytest.mark.parametrize(
    ("norm", "attack", "is_counted"),
    [
        ("linf", deep.PGD(budget=1, norm="l2"), True),
        ("l2", deep.PGD(budget=1), False),
        ("linf", deep.PGD(budget=1.01), False),
        ("linf", ActionAttack(budget=1), False),
    ],
)
def test_only_attacks_within_the_threat_count(norm, attack, is_counted):
    config = robustness.Config(policy=POLICY, budget=1, norm=norm, custom_attacks={"mine": attack})
    assert ("mine" not in ensemble._Ensemble(config)._others) == is_counted


class FakeRunner(Runner):
    """Gives an attack the return that `RETURNS` lists for its class and budget."""

    RETURNS: ClassVar = {
        deep.FGSM: {0.25: 9, 0.5: 3, 1: 7, 2: 8},
        deep.PGD: {0.25: 10, 0.5: 6, 1: 5, 2: 1},
    }

    def score_attacks(self, attacks, seed):
        means = [self.RETURNS[type(attack)][attack.budget] for attack in attacks.values()]
        zeros = ("attack", np.zeros(len(means)))
        returns = ("attack", "episode"), np.add.outer(means, [-1.0, 1.0])
        rates = dict.fromkeys(("flip_rate", "attacked_share", "status"), zeros)
        return xr.Dataset({"returns": returns, **rates})


def test_an_attack_at_a_smaller_budget_counts_at_larger_ones():
    scores = Scores(FakeRunner(robustness.Config(policy=POLICY, budget=1)))
    choices = {"fgsm": Choice(deep.FGSM(budget=1)), "pgd": Choice(deep.PGD(budget=1))}
    scores.add_attacks(choices, tuple(choices))
    results = scores.build_dataset().assign(clean_returns=("episode", [8.0, 8.0]), clean_status=0)
    summary = robustness.summarise(results.assign_attrs(env="Toy", budget=1, noisy=0))
    assert summary["curve"]["worst"] == [8, 8, 3, 3, 1]
    assert summary["curve"]["worst_attack"] == ["none", "none", "fgsm", "fgsm", "pgd"]
    assert summary["curve"]["attacks"]["fgsm"]["returns"] == [8, 9, 3, 7, 8]
    worst = summary["worst"]
    assert (worst["attack"], worst["return"]) == ("fgsm", 3)
    assert worst["setting"] == "at 0.5 times the budget"


@pytest.mark.parametrize(
    ("settings", "certified", "expected"),
    [
        ({}, 63 / 64, ""),
        ({}, 1, "the certificate proves"),
        ({"min_return": 4.9}, 0, "pgd is within 1% of the lowest possible return, 4.9"),
        ({"min_return": 4.7}, 0, ""),
        ({"attacks": ("default", "look_ahead")}, 1, ""),
    ],
)
def test_searches_are_skipped_only_where_they_cannot_help(
    monkeypatch, settings, certified, expected
):
    clean = {"clean_returns": ("episode", [25.0, 25.0]), "clean_status": 0}
    clean["certified_episodes"] = xr.DataArray([1, certified], {"scale": [0.5, 1]})
    monkeypatch.setattr(ensemble, "Runner", FakeRunner)
    monkeypatch.setattr(ensemble, "evaluate_clean", lambda _: xr.Dataset(clean))
    stages = ensemble._Ensemble(robustness.Config(policy=POLICY, budget=1, **settings))
    stages.list_stages()["clean episodes"]()
    stages._score_search("pgd", lambda: Choice(deep.PGD(budget=1)))
    searched = []
    stages._score_search("look_ahead", lambda: searched.append(1) or Choice(deep.PGD(budget=1)))
    assert bool(searched) == (not expected)
    assert stages._skipped.get("look_ahead", "").startswith(expected)


def test_seeds_of_different_roles_never_coincide():
    seeds = [seed for base in (0, 1, 2, 2**32 - 1) for seed in Seeds.derive(base)]
    assert len(set(seeds)) == 16 and seeds[0] == 0 and max(seeds) < 2**32


def test_cartpole_minimum_is_the_shortest_episode_from_any_corner():
    env = deep.environment("CartPole-v1")
    _, template = env.simulator.reset(jax.random.key(0), env.params)

    def compute_length(corner, actions):
        def take_step(state, action):
            _, state, _, terminated, _ = env.simulator.step_env(None, state, action, env.params)
            return state, terminated

        state = template.replace(
            **dict(zip(("x", "x_dot", "theta", "theta_dot"), corner, strict=True))
        )
        terminated = jax.lax.scan(take_step, state, actions)[1]
        return jnp.where(terminated.any(), terminated.argmax() + 1, 99)

    corners = np.float32(list(itertools.product((-0.05, 0.05), repeat=4)))
    sequences = np.int32(list(itertools.product((0, 1), repeat=9)))
    lengths = jax.jit(jax.vmap(jax.vmap(compute_length, (None, 0)), (0, None)))(corners, sequences)
    assert lengths.min() == get_return_limits(env).minimum
    changed = env.replace(params=env.params.replace(force_mag=100.0))
    assert get_return_limits(changed).minimum is None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"attacks": ("lookahead",)}, "unknown attack 'lookahead'; use 'look_ahead'"),
        ({"attacks": ()}, "attacks must be one or more of"),
        ({"attacks": ("critic",)}, "'critic', which needs a critic"),
        ({"attacks": ("transfer",)}, "needs a surrogate"),
        ({"custom_attacks": {"pgd": deep.FGSM(budget=1)}}, "other than the built-in names"),
        ({"smoothing": 0.1}, "pass min_return"),
        ({"surrogate": "agent"}, "surrogate must be a deep.Policy"),
        ({"effort": 0}, "effort must be"),
    ],
)
def test_invalid_settings_raise(settings, expected):
    with pytest.raises(jp.InputError, match=expected):
        robustness.Config(policy=POLICY, budget=BUDGET, **settings)
