import html
import json
import re

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.study_results import compute_expected_interval, make_array, parse_numbers

from jaxrl_poison.studies import robustness


@pytest.fixture(scope="module")
def results():
    rng, episode = np.random.default_rng(0), range(6)
    attack, run = ["random", "<script>"], ["clean", "attacked"]
    variables = {
        "clean_returns": 90 + make_array(rng, episode=episode),
        "clean_status": 0,
        "certified": xr.DataArray([0.9, 0.45678], {"scale": [0.5, 1]}),
        "returns": make_array(rng, 50, attack=attack, episode=episode),
        "status": make_array(rng, 0, attack=attack),
        **{name: make_array(rng, attack=attack) for name in ("flip_rate", "attacked_share")},
        "recorded_length": xr.DataArray([5, 2], {"run": run}),
        "recorded_reward": 2 + make_array(rng, 0, run=run, time=range(5)),
        "recorded_observation": make_array(rng, run=run, time=range(5), view=run, axis_0=range(4)),
    }
    attributes = {
        **{"env": "CartPole-v1", "budget": 0.3, "noisy": 0, "units": "std", "unit": "[0.25, 2.0]"},
        **{"agent": "a&b.zip", "agent_hash": "ab" * 32, "agent_file_hash": "cd" * 32},
        "versions": json.dumps({"jaxrl_poison": "1"}),
    }
    return xr.Dataset(variables, attrs=attributes)


def extract_text(page):
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


def test_report_is_self_contained_and_shows_the_results(results):
    page = robustness.report(results)
    assert re.findall(r'(?:src|href)="([^;]*)', page) == ["data:image/svg+xml", "data:image/webp"]
    assert "<script" not in page
    text = extract_text(page)
    for returns in results["returns"]:
        numbers = parse_numbers(text, returns["attack"].item())
        assert_allclose(numbers[:3], compute_expected_interval(returns), atol=0.05)
    assert parse_numbers(text, "That unit in raw units") == [0.25, 2]
    assert re.search(r"0\.15 +90%\s+0\.3 +45\.6%", text)
    for phrase in ("a&b.zip", "ab" * 32, "cd" * 32, "upper bound", "and 4.0 in 2 steps with it"):
        assert phrase in text


def test_report_of_a_diverged_and_uncertified_evaluation(results):
    results = results.drop_vars("certified").assign(status=("attack", [0, 1]))
    results["recorded_observation"] = results["recorded_observation"] * np.nan
    text = extract_text(robustness.report(results))
    assert "Nothing is certified" in text and "1 evaluations failed" in text
    assert np.isnan(parse_numbers(text, "<script>")[0])
