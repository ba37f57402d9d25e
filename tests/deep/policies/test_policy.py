import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.environments import TWO_STATE_ENV, LinearNetwork, make_random_policy

import jaxrl_poison as jp
from jaxrl_poison import deep


def test_custom_network_is_built_once_for_each_policy():
    calls = []

    def build_network(*arguments):
        calls.append(arguments)
        return LinearNetwork(*arguments)

    policy = deep.Policy(
        env=TWO_STATE_ENV, agent=deep.DQN(network=build_network), weights=np.ones(6)
    )
    assert_array_equal(policy.q_values([1, 0]), [2, 2])
    assert len(calls) == 1
    policy.replace(weights=np.zeros(6))
    assert len(calls) == 2


def test_observations_of_another_shape_raise():
    with pytest.raises(jp.InputError, match=r"must end in shape \(4,\)"):
        make_random_policy("CartPole-v1").act(np.zeros((4, 1)))
