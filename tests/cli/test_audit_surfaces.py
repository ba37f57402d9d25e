from pathlib import Path

import pytest
from support.model_inputs import COST_HEADER, write_log

# `fast` ends with probability 0.5 and `slow` with 0.25, so their values are 2 and 4.
PATH = COST_HEADER + "s,fast,s,0.5,1\ns,fast,end,0.5,1\ns,slow,s,0.75,1\ns,slow,end,0.25,1\n"
LOG = "state,action,next_state,cost,terminal,count\n" + (
    "s,fast,s,1,0,200\ns,fast,s,1,1,200\ns,slow,s,1,0,204\ns,slow,s,1,1,196\ns,rare,s,9,1,2\n"
)
MODEL = ("audit", "path.csv", "--discount", 1, "--terminal", "end")
LOGGED = ("audit", "log.csv", "--log", "--discount", 1, "--resamples", 39, "--budgets", 0)


@pytest.fixture(autouse=True)
def input_files(command):
    Path("path.csv").write_text(PATH)
    Path("slow.csv").write_text("state,action\ns,slow\n")
    write_log(LOG)


def get_words(text):
    return " ".join(text.split())


def test_transition_audit_matches_the_closed_form(command):
    flags = ("--surface", "transitions", "--policy", "slow.csv", "--regret-tolerance", 1)
    flags += ("--budget", 0.25, "--budgets", 3, "--out", "out")
    summary = command(*MODEL, *flags, "--json")
    # The value is 1 / (probability of ending - budget / 2).
    assert summary["regret_radius"]["lower"] <= 0.1 <= summary["regret_radius"]["upper"] < 0.10002
    values = [summary[f"{name}start_value"] for name in ("optimal_", "", "worst_")]
    assert values == pytest.approx([2, 4, 8])
    assert summary["robust_policy"]["policy"] == ["fast", None]
    assert summary["robust_policy"]["worst_start_value"] == pytest.approx(8 / 3)
    (change,) = summary["strategy"]
    assert (change["sources"], change["destination"]) == ({"end (end)": 0.125}, "s")
    first, _, last = summary["curve"]
    assert first["worst_start_value"] == pytest.approx(1 / (0.25 - first["budget"] / 2))
    assert last == {"budget": 2, "worst_start_value": None, "robust_start_value": None}

    text = get_words(command(*MODEL, *flags))
    assert "from 4 to at worst 8." in text and "Every episode still ends" in text
    assert "2 unbounded n/a" in text and "Reused" in text
    report = Path("out/report.html").read_text()
    assert all(part in report for part in ("Threat model", "SHA-256 of slow.csv", "image/svg"))


def test_unbounded_loss_is_stated(command):
    flags = ("--surface", "transitions", "--budget", 1, "--budgets", 0)
    summary = command(*MODEL, *flags, "--json")
    assert (summary["unbounded"], summary["nonterminating_states"]) == (True, ["s"])
    assert summary["robust_policy"] is None and "discount below 1" in summary["robust_note"]
    assert "may never end from 's'. The loss is unbounded." in get_words(command(*MODEL, *flags))


def test_action_audit_uses_the_listed_substitutions(command):
    flags = ("--surface", "actions", "--allowed", "slow.csv", "--budgets", 0)
    summary = command(*MODEL, *flags, "--regret-tolerance", 0.5, "--json")
    assert (summary["budget"], summary["worst_start_value"]) == (1, 4)
    assert summary["strategy"] == [{"state": "s", "action": "fast", "executed_action": "slow"}]
    assert summary["regret_radius"]["upper"] == pytest.approx(0.4, rel=2e-4)
    text = command(*MODEL, *flags, "--policy", "slow.csv")
    assert "No permitted attack on actions can cost the audited policy" in text


def test_observation_audit_lists_the_shown_states(command):
    Path("shown.csv").write_text("state,shown_state\nlow,medium\n")
    flags = ("--surface", "observations", "--allowed", "shown.csv", "--budgets", 0)
    summary = command("audit", "reservoir", *flags, "--json")
    expected = {
        "state": "low",
        "action": "shut",
        "shown_state": "medium",
        "executed_action": "open",
    }
    assert summary["strategy"] == [expected]
    assert summary["start_value"] < summary["robust_policy"]["worst_start_value"]
    assert summary["robust_policy"]["worst_start_value"] <= summary["worst_start_value"]
    assert "a state that --allowed lists" in get_words(command("audit", "reservoir", *flags))


def test_time_limit_shortens_only_the_curve(command):
    summary = command(*MODEL, "--surface", "actions", "--time-limit", 0, "--json")
    assert summary["timed_out"] and summary["curve"] == [] and summary["regret_radius"]["lower"] > 0


@pytest.mark.parametrize("surface", ["rewards", "transitions"])
def test_audit_of_a_log_reports_sampling_error_and_dropped_pairs(command, surface):
    flags = ("--surface", surface, "--min-count", 5, "--regret-tolerance", 0.5)
    summary = command(*LOGGED, *flags, "--json")
    sampling = summary["sampling"]
    assert (sampling["unit"], sampling["unit_count"], sampling["resamples"]) == ("steps", 800, 39)
    assert 0.15 < sampling["unstable_states"]["s"] == sampling["policy_change_share"] < 0.6
    radius = summary["radius" if surface == "rewards" else "regret_radius"]["upper"]
    assert sampling["radius"]["lower"] < radius < sampling["radius"]["upper"]
    assert summary["log"]["rare_pairs"] == [["s", "rare", 2]]
    text = get_words(command(*LOGGED, *flags))
    headline = text.partition("does not cover the pairs that --min-count dropped (1).")[0]
    assert "resampling the log changes the action" in headline and len(headline) < 600
    assert "Sampling error" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--surface", "actions", "--norm", "l1"), "--norm l1 does not apply to --surface actions"),
        (("--surface", "actions", "--target", "s=slow"), "--target s=slow does not apply"),
        (("--surface", "actions", "--support", "nominal"), "needs --surface transitions"),
        (("--surface", "actions", "--budget", 2), "--budget must be a probability per step"),
        (("--surface", "transitions", "--allowed", "slow.csv"), "needs --surface observations"),
        (("--surface", "observations", "--allowed", "slow.csv"), "no column 'shown_state'"),
        (("--budget", 1), "--budget 1.0 needs another --surface"),
        (("--resamples", 50), "--resamples 50 is for logs"),
    ],
)
def test_unsupported_flags_give_one_line(command, flags, expected):
    assert expected in command(*MODEL, *flags, fails=True)
