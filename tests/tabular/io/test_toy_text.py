"""Models from Gymnasium environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from numpy.testing import assert_allclose

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_gymnasium_models_have_the_expected_values():
    lake = tabular.load_model("gymnasium:FrozenLake-v1", discount=0.9)
    assert np.flatnonzero(lake.terminal).tolist() == [5, 7, 11, 12, 15]
    cliff = tabular.load_model("gymnasium:CliffWalking-v1", discount=0.9)
    assert_allclose(tabular.solve(cliff).start_value, -(1 - 0.9**13) / 0.1)
    for name, message in (("CartPole-v1", "no transition table"), ("Nope-v0", "doesn't exist")):
        with pytest.raises(jp.InputError, match=message):
            tabular.load_model(f"gymnasium:{name}", discount=0.9)


def test_gymnasium_wrappers_are_applied_or_rejected():
    def load_lake(wrap):
        lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
        return tabular.load_model(wrap(lake), discount=0.9)

    clipped = load_lake(
        lambda env: wrappers.ClipReward(wrappers.TransformReward(env, lambda r: 10 * r), 0, 4)
    )
    assert_allclose(tabular.solve(clipped).start_value, 4 * 0.9**5)
    with pytest.raises(jp.InputError, match="the wrapper NormalizeReward"):
        load_lake(wrappers.NormalizeReward)
    rng = np.random.default_rng(0)
    with pytest.raises(jp.InputError, match="random or stateful"):
        load_lake(lambda env: wrappers.TransformReward(env, lambda r: r + rng.normal()))
