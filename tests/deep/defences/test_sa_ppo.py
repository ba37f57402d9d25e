import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxrl_poison import deep
from jaxrl_poison.deep.defences.base import PolicyBatch
from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian

KERNEL = np.float32([[1], [-2], [0.5], [0]])
OBSERVATIONS = np.zeros((8, 4), np.float32)
BATCH = PolicyBatch(OBSERVATIONS, deep.environment("CartPole-v1"), jax.random.key(0))
DEFENCE = deep.SAPPO(budget=0.4, ramp=0.5, weight=2)
# A quarter of the way, the radius is 0.2, and the worst corner moves the output by 0.2 * 3.5.
PROGRESS, WORST_SHIFT = 0.25, 0.7


def test_gaussian_penalty_is_the_divergence_at_the_worst_corner_and_ignores_the_noise():
    def compute_loss(log_std):
        def policy(inputs):
            return Gaussian.broadcast(inputs @ KERNEL, log_std, -1, 1)

        return DEFENCE.policy_loss(jnp.ones(8), policy, BATCH, PROGRESS).mean()

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(np.log(0.5))
    assert_allclose(loss, 1 + 2 * WORST_SHIFT**2 / (2 * 0.5**2), rtol=1e-5)
    assert gradient == 0


def test_categorical_penalty_is_the_divergence_at_the_worst_corner():
    def policy(inputs):
        return Categorical(inputs @ np.hstack([KERNEL, 0 * KERNEL]))

    losses = jax.jit(lambda: DEFENCE.policy_loss(jnp.ones(8), policy, BATCH, PROGRESS))()
    expected = 1 + 2 * stats.entropy([0.5, 0.5], special.softmax([WORST_SHIFT, 0]))
    assert_allclose(losses, expected, rtol=1e-5)
