import numpy as np
import pytest

from jaxrl_poison.deep.trajectory import Trajectory


@pytest.fixture
def sample_trajectory():
    """Samples CartPole-shaped steps with terminations, truncations and their padding steps."""

    def sample(seed, length=24, env_count=4):
        generator, shape = np.random.default_rng(seed), (length, env_count)
        ended, is_valid = generator.random(shape) < 0.2, np.ones(shape, bool)
        terminated = ended & (generator.random(shape) < 0.5)
        for index in range(1, length):
            is_valid[index] = ~ended[index - 1] | terminated[index - 1]
            ended[index] &= is_valid[index]
            terminated[index] &= is_valid[index]
        observation = np.float32(generator.normal(size=(*shape, 4)))
        action = np.int32(generator.integers(2, size=shape))
        reward = np.float32(generator.uniform(-1, 2, shape) * is_valid)
        return Trajectory(observation, observation, action, reward, terminated, ended, is_valid)

    return sample
