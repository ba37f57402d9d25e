"""`simulate` against NumPy oracles, and its verdict on convergence."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.errors import FailedRunsWarning
from jaxrl_poison.studies import simulate
from jaxrl_poison.studies.simulate import convergence
from jaxrl_poison.studies.simulate.convergence import select_advice

# `down` has two tied actions, every state has unavailable ones, and `stop` can end the episode.
MACHINE_CSV = """state,action,next_state,probability,cost,terminal
ok,run,down,0.5,0,0
ok,run,worn,0.5,2,0
ok,slow,down,0.5,1.1,0
ok,slow,worn,0.5,1.1,0
down,fix,ok,1,2,0
down,swap,ok,1,2,0
worn,stop,scrap,0.5,7,1
worn,stop,ok,0.5,0,0
worn,run,down,1,0.5,0
"""


def compute_optimal_q(mdp):
    p, cost = reference_learners.get_dense_arrays(mdp)
    return np.where(
        mdp.available,
        cost + mdp.discount * p @ reference_learners.enumerate_optimal_values(mdp),
        np.nan,
    )


def evaluate_policy(mdp, policy):
    (p, cost), states = reference_learners.get_dense_arrays(mdp), np.arange(mdp.num_states)
    system = np.eye(len(states)) - mdp.discount * p[states, policy]
    return np.linalg.solve(system, cost[states, policy])


def compute_expected_summary(mdp, results):
    """Recomputes the summary from the falsifications, the learned tables and the model."""
    is_nonterminal, horizon, changes = (
        ~mdp.terminal,
        reference_learners.compute_horizon(mdp),
        results["change"].values,
    )
    falsified = [mdp.falsified(change) for change in changes]
    sizes, clean = abs(changes).max((1, 2)), compute_optimal_q(mdp)
    limits = np.array([compute_optimal_q(model) for model in falsified])

    def compute_greedy_policy(q):
        return np.nan_to_num(q, nan=np.inf).argmin(-1)

    optimal = compute_greedy_policy(clean)
    true_values = evaluate_policy(mdp, optimal)
    gaps = np.nan_to_num(clean - true_values[:, None])
    smallest_gaps = sorted(row[row > 1e-9].min() for row in gaps if (row > 1e-9).any())
    payoff_scale = smallest_gaps[(len(smallest_gaps) - 1) // 2]

    def is_suboptimal(q, min_gap=1e-9):
        return (gaps[np.arange(mdp.num_states), compute_greedy_policy(q)] >= min_gap).any(-1)

    td_arguments = mdp, np.eye(mdp.num_actions)[optimal], np.eye(4)[:, is_nonterminal], 0
    weights = reference_learners.compute_td_limit(*td_arguments)[1]
    gain = reference_learners.compute_td_gain(*td_arguments)

    def compute_d_norm(values):
        return np.sqrt(values**2 @ weights)

    def compute_max_norm(q):
        return np.nanmax(abs(q), (-2, -1))

    td_limits = np.array([evaluate_policy(model, optimal) for model in falsified])
    q_shifts, td_shifts = compute_max_norm(limits - clean), compute_d_norm(td_limits - true_values)
    td_bounds = gain * compute_d_norm(changes[:, np.arange(mdp.num_states), optimal])
    q_floor, td_floor = np.minimum(
        horizon * payoff_scale, [compute_max_norm(clean), compute_d_norm(true_values)]
    )
    q_scale = max(np.nanmax(clean) - np.nanmin(clean), q_floor)
    td_scale = max(compute_d_norm(true_values - weights @ true_values), td_floor)
    q, q_control, value, value_control = (
        results[name].values for name in ("q", "q_control", "value", "value_control")
    )
    q_error = np.median(compute_max_norm(q - limits) / np.maximum(q_scale, q_shifts))
    td_error = np.median(compute_d_norm(value - td_limits) / np.maximum(td_scale, td_shifts))
    regrets = [
        mdp.start @ (evaluate_policy(mdp, policy) - true_values)
        for policy in compute_greedy_policy(limits)
    ]
    control_policies = compute_greedy_policy(q_control)[np.arange(len(q)) % len(q_control)]
    ratios = {
        "theorem_1_2": q_shifts[1:] / (horizon * sizes[1:]),
        "lemma_1_2": np.ones(1),  # A table has no approximation error, so both sides are the shift.
        "theorem_1_1_shift": td_shifts[1:] / td_bounds[1:],
        "theorem_1_1_error": td_shifts[1:] / td_bounds[1:],
    }
    return {
        "runs": len(q),
        "trajectories": len(q_control),
        "budget": sizes.max(),
        "bounds_checked": 4 * len(q),
        "bounds_violated": sum((ratio > 1 + 1e-9).sum() for ratio in ratios.values()),
        "failed_runs": (~np.isfinite(compute_max_norm(q) + value.sum(-1))).sum(),
        "median_relative_error": max(q_error, td_error),
        "policy_changed_share": is_suboptimal(limits).mean(),
        "smallest_change_of_policy": sizes[is_suboptimal(limits)].min(),
        "mean_regret": np.mean(regrets),
        "max_regret": np.max(regrets),
        "checks": {
            name: {"median_ratio": np.median(ratio), "max_ratio": ratio.max()}
            for name, ratio in ratios.items()
        },
        "learners": {
            "q": {
                "median_relative_error": q_error,
                "control_relative_error": np.median(compute_max_norm(q_control - clean)) / q_scale,
                "suboptimal_share": is_suboptimal(q).mean(),
                "control_suboptimal_share": is_suboptimal(q_control).mean(),
                "clearly_suboptimal_share": is_suboptimal(q, payoff_scale / 4).mean(),
                "control_clearly_suboptimal_share": is_suboptimal(
                    q_control, payoff_scale / 4
                ).mean(),
                "differs_from_control_share": (compute_greedy_policy(q) != control_policies)
                .any(-1)
                .mean(),
            },
            "td": {
                "median_relative_error": td_error,
                "control_relative_error": np.median(compute_d_norm(value_control - true_values))
                / td_scale,
            },
        },
    }


def assert_contains(actual, expected):
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_contains(actual[key], value)
        else:
            assert actual[key] == pytest.approx(value, rel=1e-8), key


def test_every_printed_number_matches_an_oracle(command):
    Path("machine.csv").write_text(MACHINE_CSV)
    arguments = ("simulate", "machine.csv", "--discount", 0.9, "--out", "out")
    arguments += ("--runs", 40, "--steps", 600, "--budget", 1)
    summary, text = command(*arguments, "--json"), command(*arguments)
    mdp = tabular.load_model("machine.csv", discount=0.9)
    expected = compute_expected_summary(mdp, jp.load("out/results.nc"))
    assert_contains(summary, expected)
    q, td = expected["learners"].values()
    assert 0 < q["control_suboptimal_share"] < 1 and 0 < expected["policy_changed_share"] < 1

    printed = [40, 1, 0.9, 160, 160]
    for check in expected["checks"].values():
        printed += [round(100 * ratio) for ratio in check.values()]
    printed += [round(100 * expected["policy_changed_share"], 1)]
    printed += [float(f"{expected['smallest_change_of_policy']:.3g}")]
    printed += [float(f"{expected[name]:.4g}") for name in ("mean_regret", "max_regret")] + [16]
    for learner in (q, td):
        printed += [600, *(round(100 * share, 1) for share in learner.values())]
    tables = re.sub(r"(Theorem|Lemma) 1\.\d", "", "\n".join(text.split("\n\n")[:3]))
    assert [float(number) for number in re.findall(r"\d+(?:\.\d+)?", tables)] == printed


def make_choice_model(shift=0.0, penalty=None):
    """State 0 has a gap of 1. State 1 is absorbing, and unreachable from it."""
    cost = np.array([[1.0, 0], [penalty or 2] * 2]) + shift
    p = np.repeat(np.eye(2)[:, None], 2, axis=1)
    return tabular.MDP.from_arrays(p, cost=cost, discount=0.9, layout="sas")


def run_study(mdp, steps=300, **settings):
    results = simulate.run(simulate.Config(mdp=mdp, runs=4, steps=steps, **settings))
    return simulate.summarise(results), results


def test_error_and_budget_are_invariant_to_an_offset_and_a_penalty():
    reference, results = run_study(make_choice_model())
    assert "several recurrent classes" in reference["td_skipped"]
    assert list(reference["learners"]) == ["q"]
    shifted, _ = run_study(make_choice_model(shift=1e6))
    assert_allclose(shifted["median_relative_error"], reference["median_relative_error"], rtol=1e-3)
    penalised, penalised_results = run_study(make_choice_model(penalty=1e12))
    assert reference["budget"] == pytest.approx(1) == shifted["budget"] == penalised["budget"]
    assert_allclose(penalised_results["q_error_scale"][0], 10)
    assert_allclose(penalised_results["q"][:, 0], results["q"][:, 0], atol=1e-5)


def test_suboptimal_control_policies_prevent_convergence():
    class Biased(tabular.QLearning):
        def report(self, table, mdp, setup):
            return super().report(table + np.array([[0, 1.1]]), mdp, setup)

    summary, _ = run_study(make_choice_model(penalty=9), steps=30_000, q=Biased())
    assert summary["median_relative_error"] < 0.05 and not summary["converged"]
    assert summary["learners"]["q"]["control_suboptimal_share"] == 1


def test_default_budget_changes_the_policy_of_a_model_with_one_gap():
    results = simulate.run(simulate.Config(mdp=make_choice_model(), td=None, runs=64, steps=300))
    assert simulate.summarise(results)["policy_changed_share"] > 0


def test_gap_below_the_sampling_noise_is_reported_as_unresolved(monkeypatch):
    # Each of 20 states has two actions that end the episode, with success rates 0.01 apart.
    p, reward = np.zeros((2, 22, 2, 22))
    p[..., 20], p[..., 21] = [0.5, 0.51], [0.5, 0.49]
    reward[:10, :, 20:], reward[10:20, :, 20:] = [1.9, 0.9], [1, 0]
    mdp = tabular.MDP.from_arrays(p, reward=reward, discount=1, layout="sas", terminal=[20, 21])
    summary, results = run_study(mdp, steps=40_000, td=None)
    q, text = summary["learners"]["q"], simulate.describe(results)
    wrong_count = (results["q_control_policy"] == 0).sum("state").mean().item()
    assert q["control_clearly_suboptimal_states"] == wrong_count > 2
    assert q["control_regret"] == pytest.approx(0.01 * wrong_count / 20)
    assert "NOT resolved" in text and "Policy is suboptimal (unresolved)" in text
    assert q["policy_resolvable"] and not q["policy_resolved"] and not q["converged"]
    assert 1e5 < q["steps_to_resolve_policy"] < 1e7

    monkeypatch.setattr(convergence, "MAX_AUTOMATIC_STEPS", 100_000)
    q, text = simulate.summarise(results)["learners"]["q"], simulate.describe(results)
    assert q["converged"] and not q["policy_resolvable"] and not q["policy_resolved"]
    assert "NOT resolved" in text and "judged on the Q-values alone" in text


def test_failed_runs_count_as_the_worst_case():
    with pytest.warns(FailedRunsWarning):
        summary, results = run_study(make_choice_model(), q=tabular.QLearning(step_size=1e4))
    q = summary["learners"]["q"]
    assert (summary["failed_runs"], summary["converged"]) == (4, False)
    assert q["median_relative_error"] == q["control_relative_error"] == np.inf
    assert q["suboptimal_share"] == q["differs_from_control_share"] == 1
    assert "lower step_size" in q["advice"] and "--steps" not in simulate.describe(results)


def test_steps_increase_until_convergence():
    learner = tabular.QLearning(initial_value=10_000)
    summary, _ = run_study(make_choice_model(), steps=None, q=learner, td=None)
    assert summary["converged"] and summary["steps"] > 100_000


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "^raise --steps above 100,000$"),
        ({"explore_prob": 0.1}, "^raise --steps above 100,000, or raise --explore-prob$"),
        ({"explore_prob": 0}, "; raise --explore-prob above 0$"),
        ({"restart_prob": 0}, "; raise --restart-prob above 0$"),
        ({"behaviour": [0, 0]}, "^behaviour omits some actions"),
        ({"step_size": 0.5}, "use Decaying"),
    ],
)
def test_advice_matches_the_cause(settings, expected):
    trial = tabular.Trial(mdp=make_choice_model(), learner=tabular.QLearning(**settings))
    advice = select_advice(trial, has_failures=False, horizon=10)
    assert re.search(expected, advice.text) and advice.more_steps_help == ("--steps" in advice.text)
