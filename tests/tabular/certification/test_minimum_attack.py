from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_attacks, reference_learners
from support.reference_attacks import RESERVOIR_TARGET

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.certification.solvers import convex, sparse_attack

RESERVOIR = tabular.reservoir()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"norm": "l1"}, 35.322581),
        ({"norm": "l2"}, 30.84),
        ({}, 17.661290),
        ({"attackable": ["high"]}, 26.491935),
        ({"attackable": [("high", "shut"), ("high", "open")]}, 26.491935),
        ({"attackable": ["medium"]}, np.inf),
        ({"attackable": [False, False, True]}, np.inf),
    ],
)
def test_reservoir_attack_sizes_match_known_values(options, size):
    result = tabular.cheapest_attack(RESERVOIR, RESERVOIR_TARGET, margin=0, **options)
    assert result.status == ("optimal" if size < np.inf else "infeasible")
    assert_allclose(result.size, size, rtol=0, atol=5e-7)


def test_sizes_match_the_figure_of_rakhsha_et_al():
    chains, margins = [reference_attacks.make_rakhsha_chain()] * 4, [0, 0.1, 0.5, 1]
    result = tabular.cheapest_attack(chains, [1] * 4, margin=margins, margin_kind="score")
    assert_allclose(3 * result.size, [1.287, 1.533410, 2.519048, 3.751096], rtol=0, atol=5e-7)


@settings(max_examples=150)
@given(st.integers(0, 2**31), st.booleans())
def test_attack_matches_the_dense_reference(seed, has_limits):
    rng = np.random.default_rng(seed)
    mdp, policy, norm, threat, scale = reference_attacks.sample_problem(rng)
    threat["margin"] = scale * rng.choice([0, 0.01, 1])
    if has_limits:
        threat["limits"] = (-0.7 * scale, rng.choice([0.8 * scale, np.inf]))
    result = tabular.cheapest_attack(mdp, policy, norm=norm, **threat)
    assert_allclose(
        result.size,
        reference_attacks.compute_min_norm(mdp, policy, norm, **threat),
        1e-6,
        1e-9 * scale,
    )
    if result.status == "optimal":
        allowed = mdp.available & threat.get("attackable", True)
        falsified = mdp.mean_payoff + result.delta
        slack = mdp.sign * reference_attacks.compute_conditions(mdp, policy)[0] @ falsified.ravel()
        assert (slack >= threat["margin"] - 1e-6 * scale).all() and not result.delta[~allowed].any()
        weighted = (threat.get("weights", 1) * result.delta).ravel()
        assert_allclose(np.linalg.norm(weighted, reference_attacks.ORDERS[norm]), result.size)
        low, high = threat.get("limits", (-np.inf, np.inf))
        assert_allclose(falsified[allowed], falsified[allowed].clip(low, high), atol=1e-12 * scale)


@pytest.mark.parametrize(("norm", "margin_kind"), [("l1", "q"), ("l2", "q"), ("linf", "score")])
def test_batch_matches_single_models(norm, margin_kind, monkeypatch):
    rng = np.random.default_rng(0)
    candidates = (
        reference_learners.make_irregular_model(seed, "reward", (0.9, 0.999)[seed % 2], 1e6)
        for seed in range(60)
    )
    models = [mdp for mdp in candidates if mdp.successor.shape[-1] == 5][:40]
    targets = [rng.choice(reference_attacks.enumerate_policies(mdp)) for mdp in models]
    masks, weights = rng.random((40, 5, 3)) < 0.6, rng.uniform(0.5, 2, (5, 3))
    options = {"norm": norm, "margin": 1e4, "margin_kind": margin_kind, "weights": weights}
    expected = [
        tabular.cheapest_attack(mdp, target, attackable=mask, **options).size
        for mdp, target, mask in zip(models, targets, masks, strict=True)
    ]
    host_solver = Mock(wraps=sparse_attack.solve_attack)
    monkeypatch.setattr(sparse_attack, "solve_attack", host_solver)
    result = tabular.cheapest_attack(models, targets, attackable=masks, **options)
    assert set(result.status) == {"optimal", "infeasible"}
    assert_allclose(result.size, expected, rtol=1e-6)
    # The batched l2 method falls back for infeasible problems, and for a few on which it stalls.
    assert host_solver.call_count <= (8 if norm == "l2" else 0)


def test_score_margin_is_the_gap_to_the_best_neighbouring_policy():
    mdp, policy = reference_learners.make_irregular_model(3), np.array([1, 1, 1, 1, 0])
    falsified = mdp.falsified(
        tabular.cheapest_attack(mdp, policy, margin=0.3, margin_kind="score").delta
    )
    scores = [
        0.1
        * mdp.start
        @ (
            reference_attacks.compute_values(falsified, neighbour)
            - reference_attacks.compute_values(falsified, policy)
        )
        for neighbour in reference_attacks.enumerate_policies(mdp)
        if (neighbour != policy).sum() == 1
    ]
    assert_allclose(min(scores), 0.3)


@pytest.mark.parametrize("norm", reference_attacks.ORDERS)
def test_attack_is_feasible_with_small_sensitivity(norm):
    """State 0 terminates at a cost of 1, or follows a zero-cost chain whose end is attackable."""
    p, cost = np.zeros((36, 2, 36)), np.zeros((36, 2))
    p[np.arange(35), 0, np.arange(1, 36)] = p[0, 1, 35] = cost[0, 1] = 1
    layout = {"layout": "sas", "available": p.any(-1), "terminal": [35]}
    mdp = tabular.MDP.from_arrays(p, cost=cost, discount=0.5, **layout)
    result = tabular.cheapest_attack(mdp, {0: 1}, margin=0, norm=norm, attackable=[34])
    radius = tabular.attack_radius(mdp, norm=norm, attackable=[34])
    assert_allclose([result.size, radius.lower], 2.0**34, rtol=1e-6)


def test_infeasible_result_has_a_farkas_certificate():
    result = tabular.cheapest_attack(RESERVOIR, RESERVOIR_TARGET, margin=0, attackable=["medium"])
    matrix, pairs = reference_attacks.compute_conditions(RESERVOIR, result.policy)
    y = result.proof[tuple(np.transpose(pairs))]
    assert (y >= 0).all() and y @ matrix @ RESERVOIR.mean_payoff.ravel() < -1
    assert_allclose((y @ matrix).reshape(3, 2)[1], 0, atol=1e-12)
    with pytest.raises(jp.InputError, match="no attack"):
        _ = result.attack


@pytest.mark.parametrize("fault", ["stopped", "infeasible", "too large", "too small"])
def test_incorrect_solver_result_is_reported_as_failed(fault, monkeypatch):
    def solve_incorrectly(*arguments):
        result = convex.minimise_norm(*arguments)
        if fault.startswith("too"):
            return result._replace(
                perturbation=result.perturbation * (1.5 if fault == "too large" else 0.5)
            )
        status = "stopped" if fault == "stopped" else "infeasible"
        return result._replace(
            status=status, perturbation=0 * result.perturbation, multipliers=0 * result.multipliers
        )

    monkeypatch.setattr(sparse_attack, "minimise_norm", solve_incorrectly)
    result = tabular.cheapest_attack(RESERVOIR, RESERVOIR_TARGET)
    assert result.status == "failed" and np.isnan(result.size) and np.isnan(result.delta).all()


def test_default_margin_scales_and_omitted_states_keep_their_action():
    models = [RESERVOIR, RESERVOIR.replace(payoff=1e-6 * RESERVOIR.payoff), tabular.gridworld()]
    result = tabular.cheapest_attack(models, [{"high": "shut"}] * 2 + [{"r0c0": "up"}])
    assert RESERVOIR.policy_labels(result[0].policy) == RESERVOIR_TARGET and result.margin[0] > 0
    assert_allclose(result.size[1], 1e-6 * result.size[0])
    assert (tabular.solve(models[2].falsified(result[2].delta)).policy == result[2].policy).all()


@pytest.mark.parametrize("norm", reference_attacks.ORDERS)
def test_sparse_formulation_matches_the_dense_reference(norm):
    mdp = tabular.garnet(160, 2, 3)
    target = tabular.solve(mdp).policy ^ (np.arange(160) < 5)
    result = tabular.cheapest_attack(mdp, target, norm=norm, margin=0.01)
    assert_allclose(
        result.size, reference_attacks.compute_min_norm(mdp, target, norm, 0.01), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ({"top": "shut"}, {}, "unknown state 'top'"),
        ([0, 1], {}, "one action for each of the 3 states"),
        ([0, 1, 2], {}, "no action at index 2"),
        ([0, 1, 0], {"margin": -1}, "margin must be"),
        ([0, 1, 0], {"norm": "l3"}, "norm must be"),
        ([0, 1, 0], {"weights": [1, 0, 1]}, "weights must be"),
        ([0, 1, 0], {"limits": (1, 0)}, "low <= high.* got low=1.0 and high=0.0"),
        ([0, 1, 0], {"attackable": np.ones(2, bool)}, "attackable must have shape"),
    ],
)
def test_invalid_arguments_raise(target, options, message):
    with pytest.raises(jp.InputError, match=message):
        tabular.cheapest_attack(RESERVOIR, target, **options)


def test_score_margin_error_names_unreachable_states():
    mdp = RESERVOIR.replace(start=[1, 0, 0])
    with pytest.raises(jp.InputError, match="never reaches 'medium', 'low'"):
        tabular.cheapest_attack(mdp, RESERVOIR_TARGET, margin_kind="score")


def test_oversized_model_raises():
    mdp = tabular.garnet(10_001, 2, 1)
    for function in (tabular.audit, lambda mdp: tabular.cheapest_attack(mdp, {0: 1})):
        with pytest.raises(jp.InputError, match="at most 10,000 states"):
            function(mdp)
