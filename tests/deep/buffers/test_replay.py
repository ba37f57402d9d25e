import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_poison.deep.buffers.codecs import Float32Codec, ObservationPair
from jaxrl_poison.deep.buffers.replay import ReplayBuffer, Transition

TICK_COUNT = 40


@pytest.mark.parametrize("return_steps", [1, 3])
def test_sampled_transitions_match_a_list_of_all_steps(return_steps):
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(TICK_COUNT, 2))
    # "s" is an ordinary step, "t" a termination, and "p" padding, which can only follow "s".
    step_types = rng.choice(list("ssstp"), (TICK_COUNT, 2))
    step_types[1:][(step_types[1:] == "p") & (step_types[:-1] != "s")] = "s"

    buffer = ReplayBuffer(Float32Codec((1,)), 21, 2, return_steps, "both")
    state, add = buffer.init(), jax.jit(buffer.add)
    for tick in range(TICK_COUNT):
        step_indices = jnp.float32(2 * tick + np.arange(2)[:, None])
        transition = Transition(
            observations=ObservationPair(step_indices, step_indices),
            action=np.ones(2),
            reward=rewards[tick],
            continues=step_types[tick] != "t",
            is_valid=step_types[tick] != "p",
        )
        state = add(state, tick, transition)
    batch = jax.device_get(buffer.sample(state, TICK_COUNT - 1, jax.random.key(0), 300, 0.9))

    complete_count = 2 * (TICK_COUNT - return_steps)
    assert set(batch.observation[:, 0]) == set(range(complete_count - 22, complete_count))
    for (index,), _, reward, discount, weight, (successor,) in zip(*batch, strict=True):
        tick, env_index = divmod(int(index), 2)
        assert (weight == 0) == (step_types[tick, env_index] == "p")
        window = "".join(step_types[tick : tick + return_steps, env_index]).partition("p")[0]
        terminates = "t" in window
        length = len(window.partition("t")[0]) + terminates
        expected_reward = rewards[tick : tick + length, env_index] @ 0.9 ** np.arange(length)
        assert_allclose(reward, expected_reward, atol=1e-6)
        assert_allclose(discount, 0 if terminates else 0.9**length, atol=1e-6)
        assert terminates or successor == index + 2 * length
