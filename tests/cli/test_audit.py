"""Tests of `jaxrl-poison audit`."""

import base64
import datetime
import hashlib
import html
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.reference_rational import RationalModel

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.studies import audit


def test_stored_results_match_the_summary(command):
    summary = command("audit", "reservoir", "--out", "out", "--json")
    assert_allclose([summary["radius"]["lower"], summary["radius"]["upper"]], 1.912442, atol=5e-7)
    assert_allclose(summary["contraction_radius"], 0.382488, atol=5e-7)
    assert summary["radius"]["weakest"] == {"state": "low", "action": "open"}
    assert (
        summary["protect"][0]["state"] == "low" and summary["protect"][-1]["radius"]["unreachable"]
    )
    assert command("audit", "reservoir", "--out", "out", "--json") == summary
    results = jp.load("out/results.nc")
    assert_allclose(results["regret_upper"], [point["upper"] for point in summary["regret"]])
    report = Path("out/report.html").read_text("utf-8")
    assert "1.912442" in report and report.count('<img src="data:') == 3
    assert "://" not in report and len(list(Path("out").glob("*.png"))) == 3


def test_audit_and_attack_numbers_match_the_rational_oracle(command):
    """The model has an unavailable action, a tie and termination."""
    rows = """a,x,b,1,1,0\na,y,b,1,1,0\na,z,c,0.5,2,0\na,z,a,0.5,4,1\nb,x,c,1,1,0\nb,y,b,1,5,1
c,x,a,0.25,0,0\nc,x,c,0.75,2,1\nc,z,c,1,1,0\n"""
    Path("model.csv").write_text(f"state,action,next_state,probability,cost,terminal\n{rows}")
    model, mdp = ("model.csv", "--discount", 0.9), tabular.load_model("model.csv", discount=0.9)
    text = command("audit", *model, "--out", "out")
    summary, results = command("audit", *model, "--out", "out", "--json"), jp.load("out")
    oracle, attackable = RationalModel(mdp), np.ones(mdp.shape, bool)
    gaps = np.where(mdp.available, oracle.gaps.astype(float), np.nan)
    assert_allclose(results["gap"], gaps)
    assert summary["tied_states"] == 1 and summary["contraction_radius"] == 0
    assert_allclose(summary["contraction_radius_to_goal"], 0.05 * gaps[gaps > 0].min())
    assert_allclose(summary["start_value"], float(oracle.values.mean()))

    min_norms = {
        policy: oracle.compute_price(policy, "linf", attackable) for policy in oracle.inverses
    }
    for point, delta in zip(summary["regret"], results["regret_witness"].values, strict=True):
        is_optimal = oracle.compute_falsified_gaps(delta) == 0
        learned = [policy for policy in min_norms if is_optimal[oracle.states, policy].all()]
        within_budget = [policy for policy in min_norms if min_norms[policy] <= point["budget"]]
        assert_allclose(point["lower"], float(min(map(oracle.compute_regret, learned))))
        assert max(map(oracle.compute_regret, within_budget)) <= point["upper"] * (1 + 1e-9)
        row = re.search(rf"{point['budget']:.5g} +{point['lower']:.5g} +(\S+)", text)
        assert point["upper"] * (1 - 1e-11) <= float(row[1]) <= point["upper"] * (1 + 1e-4)

    suboptimal = [policy for policy in min_norms if (gaps[oracle.states, policy] > 0).any()]
    for step in [summary, *summary["protect"]]:
        attackable &= (np.array(mdp.states) != step.get("state"))[:, None]
        radius = float(
            min(oracle.compute_price(policy, "linf", attackable) for policy in suboptimal)
        )
        assert_allclose(step["radius"]["lower"] or np.inf, radius, rtol=1e-6)
        assert (f"{radius:.7g}" if radius < np.inf else "unlimited") in text

    attack = command("attack", *model, "--target", "b=y", "--json")
    assert_allclose(attack["margin"], 1e-3 * np.median(np.where(gaps > 0, gaps, np.inf).min(-1)))
    min_norm = oracle.compute_price((0, 1, 0), "linf", mdp.available, attack["margin"])
    assert_allclose([attack["size"], np.abs(attack["delta"]).max()], float(min_norm))


@pytest.mark.parametrize(
    ("flags", "headline"),
    [
        (("--unsafe", "high=shut", "--attackable", "medium"), "of 176.5 (max norm)"),
        (("--target", "high=shut", "--attackable", "low"), "No fixed falsification"),
        (("--unsafe", "low=shut"), "is already optimal"),
        (("--target", "high=shut,low=shut", "--attackable", "medium", "--effort", 0), "at least"),
    ],
)
def test_first_line_states_the_outcome(command, flags, headline):
    text = command("audit", "reservoir", *flags, "--budgets", 0, "--protect", 0)
    assert headline in text.splitlines()[0] and "changes that vary over time" in text


EPISODIC_MODEL = """state,action,next_state,probability,reward,terminal
triage,admit,ward,1,0,0
triage,refer,ward,1,-0.001,0
ward,treat,ward,1,0.9,1
ward,wait,ward,1,0.5,1
"""
EPISODIC_ARGUMENTS = ("audit", "model.csv", "--discount", 1, "--start", "triage", "--out", "out")


def test_report_leads_with_harm_and_identifies_its_inputs(command):
    """The weakest action loses 0.001, and the only other one loses 0.4."""
    Path("model.csv").write_text(EPISODIC_MODEL)
    Path("policy.csv").write_text("state,action\ntriage,refer\nward,treat\n")
    arguments = (*EPISODIC_ARGUMENTS, "--policy", "policy.csv", "--budgets", 2)
    summary, headline = command(*arguments, "--json"), command(*arguments).splitlines()[0]
    assert (
        "of 0.2 (max norm) is required to cost more than 0.009 of the start value 0.9" in headline
    )
    assert "Your policy loses 0.001" in headline and "look optimal is 0.0005." in headline
    radius, policy = summary["regret_radius"], summary["policy"]
    assert_allclose(
        [radius["lower"], radius["upper"], summary["radius"]["upper"]], [0.2, 0.2, 5e-4]
    )
    assert radius["policy"][summary["states"].index("ward")] == "wait"
    assert summary["protect"][0]["state"] == "ward"
    assert summary["protect"][0]["regret_radius"]["unreachable"]
    assert summary["weakest_action"]["replaces"] == "admit"
    assert_allclose([summary["weakest_action"]["regret"], policy["value"]], [0.001, 0.899])
    assert policy["suboptimal_states"] == ["triage"] and policy["displacement_radius"]["upper"] == 0

    report = html.unescape(Path("out/report.html").read_text("utf-8"))
    for name in ("model.csv", "policy.csv"):
        assert f"SHA-256 of {name}: {hashlib.sha256(Path(name).read_bytes()).hexdigest()}" in report
    assert "jaxrl-poison audit model.csv --discount 1.0 --start triage" in report
    date = datetime.datetime.fromisoformat(summary["date"].replace(" UTC", "Z"))
    assert abs(datetime.datetime.now(datetime.UTC) - date) < datetime.timedelta(hours=1)
    assert f"Computed on {summary['date']}" in report
    assert "Every episode starts in 'triage'" in report and "<h2>Optimal policy" in report


def test_time_limit_returns_valid_bounds_and_says_so(command):
    Path("model.csv").write_text(EPISODIC_MODEL)
    arguments = (*EPISODIC_ARGUMENTS, "--time-limit", 0, "--budgets", 0)
    assert "The time limit ended this audit early" in command(*arguments).splitlines()[0]
    summary = command(*arguments, "--json")
    assert summary["timed_out"] and not summary["protect"]
    assert 0 < summary["regret_radius"]["lower"] < 0.2


def test_witness_figure_says_that_it_shows_a_subset():
    config = audit.Config(mdp=tabular.garnet(25, 2, 2), num_budgets=0, num_protections=0, effort=0)
    axes = audit.figures(audit.run(config))["witness"].axes[0]
    assert axes.get_ylabel() == "state (20 most perturbed of 25)"
    assert "most perturbed" not in axes.get_xlabel()


def test_results_without_a_regret_radius_are_still_reported():
    results = audit.run(audit.Config(mdp=tabular.reservoir(), num_budgets=2, num_protections=1))
    names = """lower upper protected_state weakest_state weakest_action witness contraction_radius
    contraction_radius_to_goal regret_lower regret_upper regret_witness start_value gap payoff
    attackable"""
    earlier_results = results[names.split()]
    del earlier_results.attrs["date"]
    assert "regret_radius" not in audit.summarise(earlier_results)
    assert "A cost perturbation of 1.912442" in audit.report(earlier_results)


def test_report_escapes_labels(command):
    labels = {"states": ("<b>", r"$\x$", "=1+1"), "actions": ("a&b", "<script>")}
    tabular.write_csv(tabular.reservoir().replace(**labels), "model.csv")
    command("audit", "model.csv", "--discount", 0.8, "--unsafe", "=1+1=<script>", "--out", "out")
    report = Path("out/report.html").read_text("utf-8")
    assert "<b>" not in report and "<script" not in report and "&lt;b&gt;" in report
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", report)[1]).decode()
    assert all(f">{html.escape(label)}</text>" in svg for label in labels["states"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("gridworld", "--unsafe", "r4c4=up"), "the state is terminal"),
        (("reservoir", "--attackable", "top"), "--attackable top: unknown state 'top'"),
        (("reservoir", "--attackable", ""), "--attackable is empty"),
        (("reservoir", "--budgets", 2000000000), "from 0 to 1,000"),
        (("reservoir", "--budgets", 2000), "--budgets must be"),
        (
            ("reservoir", "--regret-tolerance", -1),
            "--regret-tolerance must be finite and at least 0",
        ),
        (("reservoir", "--time-limit", -1), "--time-limit must be a number of seconds"),
        (("reservoir", "--policy", "absent.csv"), "--policy absent.csv: no such file"),
        (("reservoir", "--protect", -1), "--protect must be"),
        (("reservoir", "--unsafe", ""), "names no available action"),
        (("reservoir", "--unsafe", "low=open", "--target", "low=open"), "separate"),
    ],
)
def test_invalid_input_prints_one_error_line(command, arguments, expected):
    assert expected in command("audit", *arguments, fails=True)
