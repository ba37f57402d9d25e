"""Triggers set the stated entries in raw units, within the observation space and their budget."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_poison import deep
from jaxrl_poison.deep.backdoors.triggering import apply_trigger
from jaxrl_poison.errors import InputError

CARTPOLE = deep.environment("CartPole-v1")


@pytest.mark.parametrize(("shape", "channel"), [((5, 6), None), ((5, 6, 3), None), ((5, 6, 3), 2)])
def test_a_patch_fills_its_square(shape, channel):
    expected = np.zeros(shape)
    expected[1:4, 2:5][..., slice(None) if channel is None else channel] = 7
    trigger = deep.PatchTrigger(row=1, column=2, size=3, channel=channel, value=7)
    assert_array_equal(trigger(np.zeros(shape)), expected)


@pytest.mark.parametrize(
    ("name", "indices", "value"),
    [
        ("CartPole-v1", [0], -4.8),
        ("Acrobot-v1", [4], 4 * np.pi),
        ("Breakout-MinAtar", [0, 4, 40, 44], 1),
    ],
)
def test_default_triggers(name, indices, value):
    env = deep.environment(name)
    triggered = np.ravel(deep.TrojDRL().get_trigger(env)(np.zeros(env.shape)))
    assert_array_equal(np.flatnonzero(triggered), indices)
    assert_allclose(triggered[indices], value, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "raw_change", "size"),
    [
        ({}, [4.8, 2, 0, 0], 2),
        ({"trigger_budget": 1}, [4.8, 0, 0, 0], 1),
        ({"trigger_budget": 3, "trigger_norm": "linf"}, [3, 2, 0, 0], 3),
        ({"trigger_budget": 2.6, "trigger_norm": "l2"}, [2.4, 1, 0, 0], 2.6),
    ],
)
def test_a_function_is_clipped_to_the_space_and_projected_in_raw_units(settings, raw_change, size):
    backdoor = deep.TrojDRL(trigger=lambda raw: raw + jnp.array([100, 2, 0, 0]), **settings)
    observations = jnp.array([[0, 0, 0.7, -1.3]])
    triggered, sizes = apply_trigger(backdoor, CARTPOLE, observations)
    assert_allclose((triggered - observations)[0] * CARTPOLE.unit, raw_change, rtol=1e-5)
    assert sizes == pytest.approx([size], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "trigger", "expected"),
    [
        ("CartPole-v1", deep.FeatureTrigger(index=4, value=0), "from 0 to 3, got 4"),
        ("CartPole-v1", deep.FeatureTrigger(index=0, value=5), r"within \[-4.8, 4.8\].* got 5"),
        ("Breakout-MinAtar", deep.PatchTrigger(row=9), "exceeds the 10 x 10 image"),
        ("Breakout-MinAtar", deep.PatchTrigger(channel=4), "from 0 to 3, got 4"),
        ("Breakout-MinAtar", deep.PatchTrigger(value=255), r"within \[0, 1\]"),
    ],
)
def test_a_trigger_outside_the_observation_is_refused(name, trigger, expected):
    with pytest.raises(InputError, match=expected):
        trigger.check(deep.environment(name))


@pytest.mark.parametrize(("index", "value"), [([1, 1], 0), ([], 0), ([0, 1], [1, 2, 3])])
def test_features_and_values_must_correspond(index, value):
    with pytest.raises(InputError, match="index"):
        deep.FeatureTrigger(index=index, value=value)
