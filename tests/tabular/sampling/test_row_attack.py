import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog, minimize
from support.reference_attacks import compute_conditions

from jaxrl_poison import tabular
from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.sampling import row_attack
from jaxrl_poison.tabular.sampling.row_attack import compute_row_attack

MARGIN = 0.02
ORDERS = {"l1": 1, "l2": 2, "linf": np.inf}


def make_frame(seed, sense):
    """Builds eight steps on two states and two actions. Each pair can terminate."""
    rng = np.random.default_rng(seed)
    pairs = np.append(np.arange(4), rng.integers(4, size=4))
    columns = {"state": pairs // 2, "action": pairs % 2, "next_state": rng.integers(2, size=8)}
    return pd.DataFrame({**columns, sense: rng.random(8).round(1), "terminal": np.arange(8) < 4})


def enumerate_subsets(log, target, row_count, norm, weights):
    """Returns the least norm over all subsets of `row_count` rows, with payoffs in [0, 1]."""
    mdp, pairs = log.mdp, (log.state, log.action)
    conditions = compute_conditions(mdp, target)[0].reshape(-1, *mdp.shape)
    required = MARGIN - (conditions * mdp.sign * mdp.mean_payoff).sum((1, 2))
    matrix = mdp.sign * conditions[:, *pairs] / log.counts[pairs] / weights[pairs]
    best = np.inf if required.max() > 0 else 0
    for rows in map(list, itertools.combinations(range(8), row_count) if row_count else ()):
        bounds = np.column_stack([-log.payoff, 1 - log.payoff])[rows] * weights[pairs][rows, None]
        if (np.maximum(*(matrix[:, rows] * side for side in bounds.T)).sum(1) < required).any():
            continue
        identity = np.eye(row_count)
        terms = identity if norm == "l1" else np.ones((row_count, 1))
        padding = np.zeros((len(matrix), terms.shape[1]))
        result = linprog(
            np.r_[np.zeros(row_count), np.ones(terms.shape[1])],
            np.block([[-matrix[:, rows], padding], [identity, -terms], [-identity, -terms]]),
            np.r_[-required, np.zeros(2 * row_count)],
            bounds=[*bounds, *[(0, None)] * terms.shape[1]],
        )
        if result.status == 0 and norm == "l2":
            constraint = {"type": "ineq", "fun": lambda x, a=matrix[:, rows]: a @ x - required}
            start = result.x[:row_count]
            squares = minimize(
                lambda x: x @ x, start, bounds=bounds, constraints=constraint, tol=1e-12
            )
            best = min(best, squares.fun**0.5)
        elif result.status == 0:
            best = min(best, result.fun)
    return best


@pytest.mark.parametrize("norm", ORDERS)
def test_attack_matches_enumeration_and_teaches_the_edited_log(norm):
    statuses = Counter()
    for seed in range(10):
        sense, discount, max_rows = (
            ("cost", "reward")[seed % 2],
            (1, 0.8, 0.8)[seed % 3],
            1 + seed % 3,
        )
        frame = make_frame(seed, sense)
        log = tabular.read_log(frame, discount=discount)
        target = 1 - tabular.solve(log.mdp).policy
        weights = np.random.default_rng(seed).uniform(0.5, 2, (2, 2)) ** (seed > 4)
        result = compute_row_attack(
            log, target, max_rows, limits=(0, 1), norm=norm, margin=MARGIN, weights=weights
        )
        statuses[result.status] += 1
        expected = enumerate_subsets(log, target, max_rows, norm, weights)
        assert (result.lower, result.size) == pytest.approx((expected, expected), rel=3e-5)
        fewest = next(
            count
            for count in range(9)
            if enumerate_subsets(log, target, count, "l1", weights) < np.inf
        )
        assert result.min_rows == (fewest, fewest)
        if result.status == "optimal":
            edited = frame.copy()
            edited.loc[log.rows[result.edits.row_index], sense] = result.edits.falsified
            changes = (edited[sense] - frame[sense]) * weights[log.state, log.action]
            assert np.count_nonzero(changes) <= max_rows and edited[sense].between(0, 1).all()
            assert np.linalg.norm(changes, ORDERS[norm]) == pytest.approx(result.size)
            mdp = tabular.read_log(edited, discount=discount).mdp
            solution = tabular.solve(mdp)
            assert solution.policy.tolist() == target.tolist()
            assert abs(np.diff(solution.q)).min() >= MARGIN * (1 - 1e-4)
            np.testing.assert_allclose(
                result.delta, mdp.mean_payoff - log.mdp.mean_payoff, atol=1e-12
            )
    assert statuses.keys() == {"optimal", "infeasible"}


@pytest.mark.parametrize("norm", ORDERS)
def test_attack_without_a_binding_limit_matches_cheapest_attack(norm, monkeypatch):
    monkeypatch.setattr(row_attack, "MAX_EXACT_STATES", 0)  # The search must not use the answer.
    log = tabular.read_log(make_frame(1, "reward"), discount=0.9)
    target = 1 - tabular.solve(log.mdp).policy
    expected = tabular.cheapest_attack(log.mdp, target, norm=norm, weights=log.weights(norm))
    result = compute_row_attack(log, target, 8, limits=(-50, 50), norm=norm)
    assert (result.status, result.size) == ("optimal", pytest.approx(expected.size, rel=3e-5))


@pytest.fixture(scope="module")
def bandit():
    """Arm `a` pays 1 on 60 of 100 steps, and arm `b` on 50 of 100."""
    rows = [("a", 1, 60), ("a", 0, 40), ("b", 1, 50), ("b", 0, 50)]
    frame = pd.DataFrame(rows, columns=["action", "reward", "count"])
    return tabular.read_log(frame.assign(state="s", next_state="s"), discount=0)


def test_counted_rows_are_edited_step_by_step(bandit):
    result = compute_row_attack(bandit, {"s": "b"}, 21, margin=0.005, attackable=[("s", "b")])
    assert (result.min_rows, result.limits) == ((11, 11), (0, 1))
    assert (result.edits.row_index.tolist(), result.edits.steps.tolist()) == ([3], [21])
    assert result.edits.falsified == pytest.approx([0.5])
    assert compute_row_attack(bandit, {"s": "b"}, 10, margin=0.005).status == "infeasible"
    assert compute_row_attack(bandit, {"s": "b"}, 200, margin=2).min_rows == (np.inf, np.inf)
    assert compute_row_attack(bandit, {"s": "a"}, 0).size == 0


def test_incomplete_search_claims_no_more_than_it_proves(bandit, monkeypatch):
    assert compute_row_attack(bandit, {"s": "b"}, 20, time_limit=0).status == "undecided"
    monkeypatch.setattr(row_attack, "_MAX_COLUMNS", 0)
    result = compute_row_attack(bandit, {"s": "b"}, 3)
    assert (result.status, result.min_rows) == ("infeasible", (4, np.inf))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_rows": -1}, "max_rows must be a whole number"),
        ({"limits": (0.5, None)}, r"row 1 has 0, outside \[0.5, 1\]"),
        ({"limits": (0, np.inf)}, "limits must be a finite number"),
        ({"limits": 1}, "limits must be a pair"),
    ],
)
def test_invalid_arguments_raise(bandit, arguments, message):
    with pytest.raises(InputError, match=message):
        compute_row_attack(bandit, {"s": "b"}, **{"max_rows": 5, **arguments})


@pytest.mark.parametrize("limit", [1e6, 1e10, 1e16])
def test_wide_limits_never_make_an_attack_infeasible(limit, monkeypatch):
    monkeypatch.setattr(row_attack, "MAX_EXACT_STATES", 0)
    for seed in range(20, 24):
        log = tabular.read_log(make_frame(seed, "reward"), discount=0.9)
        target = 1 - tabular.solve(log.mdp).policy
        expected = tabular.cheapest_attack(log.mdp, target, norm="l1", weights=log.weights("l1"))
        result = compute_row_attack(log, target, 8, limits=(-limit, limit), norm="l1")
        assert (result.status, result.size) == ("optimal", pytest.approx(expected.size, rel=3e-5))
