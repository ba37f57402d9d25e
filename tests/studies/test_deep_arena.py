import numpy as np
import xarray as xr
from numpy.testing import assert_allclose
from support.study_results import (
    ATTRIBUTES,
    SMALL_DEEP_SETTINGS,
    compute_expected_interval,
    make_array,
    parse_numbers,
)

from jaxrl_poison.studies import deep_arena


def test_arena_summary():
    rng, runs = np.random.default_rng(0), {"defence": ["none", "radial"], "seed": range(5)}
    variables = {
        "return": make_array(rng, 90, attack=["none", "pgd"], **runs),
        "certified": make_array(rng, **runs),
        "status": make_array(rng, 0, **runs),
    }
    results = xr.Dataset(variables, attrs=ATTRIBUTES)
    text = deep_arena.describe(results)
    assert parse_numbers(text, "Toy") == [0.3, 5, 95]
    for attack, returns in zip(("none", "pgd"), results["return"].values, strict=True):
        expected = np.ravel([compute_expected_interval(samples) for samples in returns])
        assert_allclose(parse_numbers(text, f"| {attack}"), expected, atol=0.05)
    percentages = np.floor(1000 * results["certified"].values.mean(1)) / 10
    assert parse_numbers(text, "Certified") == [*percentages, 0]

    results["status"][1, 3] = 1
    text = deep_arena.describe(results)
    assert_allclose(parse_numbers(text, "| pgd"), expected[:3], atol=0.05)
    assert "radial n/a. Failed runs: 1." in text


def test_arena_returns_match_the_known_returns_of_a_two_state_environment():
    config = deep_arena.Config(**SMALL_DEEP_SETTINGS | {"budget": 0.3}, reward_budget=1.0)
    results = deep_arena.run(config)
    assert (results["return"].sel(attack="none") == 3.5).all()
    assert (results["return"].sel(attack="reward poisoning") == 2).all()
    assert (results["certified"].sel(defence="round") == 1).all()
    assert (results["return"].sel(attack="worst max-norm", defence="round") == 3.5).all()
    assert "| transfer " in deep_arena.describe(results)
    assert set(deep_arena.figures(results)) == {"arena"}
