import pytest
from flax import linen
from support.environments import SMALL_TRIAL, LinearNetwork

import jaxrl_poison as jp
from jaxrl_poison import deep


class LinenNetwork(linen.Module):
    features: int = 2


@pytest.mark.parametrize(("num_envs", "steps_per_update"), [(3, 2), (3, 7), (8, 8)])
def test_update_count_is_exact_for_any_ratio_of_envs_to_updates(num_envs, steps_per_update):
    agent = deep.DQN(num_envs=num_envs, steps_per_update=steps_per_update, warmup_steps=24)
    assert agent._count_due_updates(24 + 168) == 168 // steps_per_update
    assert agent._count_due_updates(23) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": LinenNetwork}, "Linen module"),
        ({"network": LinenNetwork()}, "Linen module"),
        ({"network": lambda *_: LinenNetwork()}, "returned LinenNetwork"),
        ({"network": LinearNetwork, "exploration": "noisy"}, "passes a PRNG key"),
    ],
)
def test_unsupported_networks_raise(settings, message):
    with pytest.raises(jp.InputError, match=message):
        SMALL_TRIAL.replace(agent=deep.DQN(**settings))
