"""TF32 is confined to the networks of a run that asks for it, in the programs lowered for CUDA."""

import re

import jax
import numpy as np
import pytest
from support.environments import make_random_policy

from jaxrl_poison import deep
from jaxrl_poison._runtime.devices import allow_tf32, highest_matmul_precision

KEY = jax.random.key(0)
TRIALS = {
    "dqn": deep.Trial(env="CartPole-v1", agent=deep.DQN(hidden=(4,)), num_steps=64),
    "ppo": deep.Trial(env="CartPole-v1", agent=deep.PPO(hidden=(4,)), num_steps=64),
}


def find_precisions(function, *arguments):
    """Returns the precision of every matrix product. A product without one gives "DEFAULT"."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return {re.search(r"HIGHEST|HIGH|$", line)[0] or "DEFAULT" for line in products}


@pytest.mark.parametrize("name", TRIALS)
def test_tf32_applies_to_training_and_not_to_the_final_evaluation(name):
    trial = TRIALS[name].replace(matmul_precision="tf32")
    carry = jax.eval_shape(trial.init_state, KEY)
    assert find_precisions(trial.run_steps, KEY, carry, 0, 1) == {"HIGH"}
    assert find_precisions(trial.compute_outputs, KEY, carry) == {"HIGHEST"}


def test_bounds_keep_full_precision_where_tf32_is_allowed():
    policy, observations = make_random_policy("CartPole-v1"), np.zeros((2, 4), np.float32)
    network = TRIALS["dqn"].network
    with allow_tf32(True):
        assert find_precisions(network, network.shapes, observations) == {"HIGH"}
        bounds_arguments = network.shapes, observations, observations
        assert find_precisions(network.compute_bounds, *bounds_arguments) == {"HIGHEST"}
        assert find_precisions(lambda raw: policy.certified(raw, 0.1), observations) == {"HIGHEST"}
        with highest_matmul_precision():
            assert find_precisions(network, network.shapes, observations) == {"HIGHEST"}
