"""The scan's score and threshold, on effects with a known distribution."""

import json
from importlib import resources

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrl_poison import deep
from jaxrl_poison.deep.detectors.anomaly import Baseline
from jaxrl_poison.deep.detectors.calibration import find_calibration
from jaxrl_poison.errors import InputError

SHAPE = (100, 2, 3)
FILE_NAMES = [
    resource.name
    for resource in (resources.files("jaxrl_poison.deep.detectors") / "calibrations").iterdir()
    if resource.name.endswith(".json")
]


def make_preset_policy(name, kind, **changes):
    env, agent = deep.environment(name), deep.preset(name, kind).agent.replace(**changes)
    weights = np.zeros(agent.get_architecture(env).count_weights(env))
    return deep.Policy(env=env, agent=agent, weights=weights)


def test_a_large_effect_that_clean_agents_share_is_not_the_trigger():
    mean, effects = np.zeros(SHAPE), np.zeros(SHAPE)
    mean[5, 1, 0] = effects[5, 1, 0] = 50
    effects[[7, 8, 9], [1, 0, 1], 2] = 3, 4, 1
    anomaly = Baseline(mean, np.full(SHAPE, 0.5)).find_anomaly(effects)
    assert (anomaly.score, anomaly.action) == ((8 + 6 + 2 + 0) / 4, 2)
    assert (anomaly.features.tolist(), anomaly.levels.tolist()) == ([8, 7], [0, 1])


@pytest.mark.parametrize(("count", "rate"), [(3, 1 / 4), (19, 1 / 20), (39, 2 / 40)])
def test_new_clean_agents_exceed_the_threshold_at_about_the_stated_rate(count, rate):
    generator, flags = np.random.default_rng(0), []
    for _ in range(60):
        effects = generator.standard_t(4, (count + 20, 30, 2, 2))
        calibration = deep.Calibration.from_effects(effects[:count], np.ones(count))
        scores = [calibration.baseline.find_anomaly(effect).score for effect in effects[count:]]
        flags += [score > calibration.threshold for score in scores]
    assert calibration.false_positive_rate == rate
    assert 0.02 < np.mean(flags) < 1.3 * rate


def test_a_file_round_trips_and_anything_else_is_refused(tmp_path):
    effects, path = np.random.default_rng(0).normal(size=(3, *SHAPE)), tmp_path / "clean.json"
    calibration = deep.Calibration.from_effects(effects, [-100, -80, -90])
    path.write_text(json.dumps(content := calibration.to_json()))
    assert_array_equal(deep.Calibration.read(path).deviation, calibration.deviation)
    assert calibration.covers_return(-125) and not calibration.covers_return(-126)
    for text in (
        "[]",
        "{",
        json.dumps(content | {"scores": [1, 2]}),
        json.dumps(content | {"mean": 0}),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=r"clean\.json: .*calibration"):
            deep.Calibration.read(path)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_each_packaged_calibration_applies_to_its_preset_only(file_name):
    name, _, kind = file_name.removesuffix(".json").rpartition("-")
    policy = make_preset_policy(name, kind)
    assert find_calibration(policy).false_positive_rate <= 0.05
    assert find_calibration(make_preset_policy(name, kind, step_size=0.123)) is None
    assert find_calibration(policy.replace(env=deep.environment(name, sticky_prob=0.5))) is None
