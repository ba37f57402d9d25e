import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from support.environments import SMALL_PPO

from jaxrl_poison import deep
from jaxrl_poison.deep.agents.base import AgentSetup
from jaxrl_poison.deep.defences.atla import Adversary
from jaxrl_poison.deep.trajectory import Trajectory

KEY = jax.random.key(0)
REWARD_GRADIENT = np.float32([1, -1, -1, 1])


def test_adversary_learns_the_corner_that_minimises_the_reward_within_the_ramped_budget():
    agent = SMALL_PPO.replace(num_envs=16, rollout_length=4, normalise_observations=False)
    setup = AgentSetup(deep.environment("CartPole-v1"), 100 * 64, "both")
    adversary = Adversary(deep.ATLA(budget=0.5, ramp=0.5), agent, setup, start=20 * 64)
    victim, clean = deep.Victim(None, -jnp.inf, jnp.inf), jnp.zeros((4, 16, 4))
    flags = jnp.ones((3, 4, 16), bool)

    def run_iteration(state, iteration):
        ticks = 4 * iteration + jnp.arange(4)
        keys = jax.random.split(jax.random.fold_in(KEY, iteration), 4)

        def perturb(key, tick):
            return adversary.compute_perturbations(state, key, tick, clean[0], victim, clean[0])

        perturbations = jax.vmap(perturb)(keys, ticks)
        trajectory = Trajectory(perturbations, clean, None, perturbations @ REWARD_GRADIENT, *flags)
        return adversary.update(state, keys, ticks, trajectory, clean[0]), perturbations

    perturbations = jax.jit(
        lambda: jax.lax.scan(run_iteration, adversary.init(KEY), jnp.arange(100))[1]
    )()
    radii = np.interp(np.arange(400), [80, 240], [0, 0.5])
    assert_allclose(abs(perturbations).max((2, 3)).ravel(), radii, atol=1e-6)
    assert_allclose(perturbations[-1].mean((0, 1)), -0.5 * REWARD_GRADIENT, atol=0.02)
