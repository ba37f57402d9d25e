"""Projection removes what clean observations never show, and keeps the rest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.environments import TWO_STATE_ENV

from jaxrl_poison import deep
from jaxrl_poison.errors import InputError

# Q(s, 0) = 3 (s0 + s1) - 4 exceeds Q(s, 1) = 0 only if both features are set.
POLICY = deep.Policy.from_parameters(
    TWO_STATE_ENV,
    deep.MLP(hidden=(), head="q"),
    {"actor.0.kernel": [[3, 0], [3, 0]], "actor.0.bias": [-4, 0]},
)
OBSERVATIONS = np.float32([[1, 0], [0, 1], [1, 1]])


def test_a_trigger_outside_the_clean_subspace_is_removed():
    sanitised = deep.sanitise(POLICY, num_observations=64)
    # The clean observations lie on the line s0 + s1 = 1.
    projected = [sanitised.defence.filter(observation) for observation in OBSERVATIONS]
    assert_allclose(projected, [[1, 0], [0, 1], [0.5, 0.5]], atol=1e-6)
    assert_array_equal(POLICY.act(OBSERVATIONS), [1, 1, 0])
    assert_array_equal(sanitised.act(OBSERVATIONS), [1, 1, 1])
    with pytest.raises(InputError, match="already has the filter Projection"):
        deep.sanitise(sanitised)


def test_a_checkpoint_holds_the_projection(tmp_path):
    projection = deep.Projection(mean=[0.5, 0.5], basis=np.array([[1], [-1]]) / 2**0.5)
    deep.save(POLICY.replace(defence=projection), tmp_path / "agent")
    assert_array_equal(
        deep.load(tmp_path / "agent", env=TWO_STATE_ENV).act(OBSERVATIONS), [1, 1, 1]
    )
