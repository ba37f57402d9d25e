"""The `theorems` study against policy iteration in NumPy and linear programs in SciPy."""

import re

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from support.reference_attacks import compute_conditions, compute_min_norm
from support.reference_learners import get_dense_arrays
from support.study_results import parse_numbers

from jaxrl_poison import tabular
from jaxrl_poison.studies import theorems

MODEL_COUNT = 64
STATES = np.arange(8)


def run_policy_iteration(transitions, costs, discount):
    policy = costs.argmin(-1)
    while True:
        system = np.eye(len(STATES)) - discount * transitions[STATES, policy]
        q = costs + discount * transitions @ np.linalg.solve(system, costs[STATES, policy])
        if (q.argmin(-1) == policy).all():
            return q
        policy = q.argmin(-1)


def is_sufficient(mdp, policy, attackable):
    """Returns whether the attackable costs can raise all action gaps of the other states."""
    matrix, pairs = compute_conditions(mdp, policy)
    rows = matrix[[not attackable[state] for state, _ in pairs]] * attackable.repeat(3)
    return linprog(np.zeros(24), -rows, -np.ones(len(rows)), bounds=(None, None)).success


def iter_expected_checks(seed, discount):
    """Yields, for each model, its flags and the ratios of Theorems 1.2, 1.3 and Lemma 1.4."""
    rng = np.random.default_rng([1, seed])
    deltas = rng.uniform(-1, 1, (MODEL_COUNT, 8, 3))
    deltas *= 10 ** rng.uniform(-4, 0.5, (MODEL_COUNT, 1, 1))
    rng.random(MODEL_COUNT)  # The weights of the convex combinations.
    attackable_states = rng.random((MODEL_COUNT, 8)) < 0.5
    models = tabular.garnets(MODEL_COUNT, 8, 3, 4, discount, seed)
    for mdp, delta, attackable in zip(models, deltas, attackable_states, strict=True):
        transitions, costs = get_dense_arrays(mdp)
        q = run_policy_iteration(transitions, costs, discount)
        falsified_q = run_policy_iteration(transitions, costs + delta, discount)
        policy, shift = falsified_q.argmin(-1), np.abs(falsified_q - q).max()
        distance = (q[STATES, policy] - q.min(-1)).max() / 2
        is_changed = distance > 0
        minimum_norm = compute_min_norm(mdp, policy, "linf") if is_changed else np.nan
        yield (
            is_changed,
            is_sufficient(mdp, policy, attackable),
            shift * (1 - discount) / np.abs(delta).max(),
            (1 - discount) * distance / minimum_norm,
            distance / shift if is_changed else np.nan,
        )


def test_printed_numbers_match_an_oracle(command):
    arguments = ("study", "theorems", "--quick", "--out", "out")
    summary, text = command(*arguments, "--json"), command(*arguments)
    assert (summary["bounds_checked"], summary["bounds_violated"]) == (6 * 256, 0)
    assert 50 < summary["policies_changed"] < 200 and summary["attackable_states_suffice"] < 256

    discounts = enumerate((0.5, 0.9, 0.99, 0.999))
    rows = [row for seed, discount in discounts for row in iter_expected_checks(seed, discount)]
    is_changed, suffices, *ratios = np.array(rows).T
    assert parse_numbers(text, "256 random") == [is_changed.sum(), suffices.sum()]
    for name, values in zip(("theorem_1_2", "theorem_1_3", "lemma_1_4"), ratios, strict=True):
        check = summary["results"][name]
        expected = [np.nanmedian(values), np.nanmax(values)]
        assert_allclose([check["median"], check["largest"]], expected, rtol=1e-5)
    for name, maximum in {"lemma_1_5": 1e-10, "theorem_1_4": 1e-9, "proposition_1_1": 1}.items():
        assert 0 <= summary["results"][name]["median"] <= summary["results"][name]["largest"]
        assert summary["results"][name]["largest"] <= maximum
    for check in summary["results"].values():
        cells = re.search(re.escape(check["measure"]) + "(.*)", text)[1].split()
        assert_allclose(np.float64(cells), [check["median"], check["largest"], 0], rtol=5e-3)


def test_full_preset_has_at_least_10_000_models():
    config = theorems.configure(quick=False, seeds=None)
    assert config.models * len(config.discounts) >= 10_000


def test_invalid_gordan_attack_counts_as_a_violation(monkeypatch):
    monkeypatch.setattr(tabular.Gordan, "attack", lambda *_: tabular.Fixed(delta=1e-9))
    results = theorems.run(theorems.Config(models=MODEL_COUNT, discounts=(0.9,)))
    summary = theorems.summarise(results)
    assert summary["bounds_violated"] == summary["results"]["proposition_1_1"]["violated"] > 0
