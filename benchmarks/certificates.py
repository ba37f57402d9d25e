"""The share of an agent's clean steps that CROWN certifies, between a lower and an upper limit.

Usage: `python benchmarks/certificates.py AGENT ENV BUDGET ...`, for an agent with discrete actions
and few features. The limits are interval bounds, and the steps that no corner of the box flips.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_poison as jp
from jaxrl_poison import deep
from jaxrl_poison.deep.networks.sequential import Affine

EPISODE_COUNT = 16


def sample_observations(policy):
    evaluation = deep.Evaluation(policy=policy, num_episodes=1)
    episodes = jp.sweep(deep.Recording(evaluation=evaluation, num_steps=500), seeds=EPISODE_COUNT)
    observations = episodes["observation"].isel(view=0).values
    return observations[np.arange(500) < episodes["length"].values[:, None]]


def certify_by_intervals(policy, observations, budget):
    *hidden_layers, last_layer = policy.get_layers()
    low, high = observations - budget, observations + budget
    for layer in hidden_layers:
        if isinstance(layer, Affine):
            centre, radius = layer((low + high) / 2), (high - low) / 2 @ jnp.abs(layer.kernel)
            low, high = centre - radius, centre + radius
        else:
            low, high = layer(low), layer(high)
    actions = policy.act(observations)
    rows = last_layer.kernel[None] - last_layer.kernel.T[actions][..., None]
    leads = jnp.maximum(rows * low[..., None], rows * high[..., None]).sum(1)
    return (leads + last_layer.bias[None] - last_layer.bias[actions][:, None] <= 0).all(-1)


def main():
    path, env, *budgets = sys.argv[1:]
    policy = deep.import_policy(path, env=env)
    observations = sample_observations(policy)
    corners = np.array(list(itertools.product((-1, 1), repeat=observations.shape[-1])))
    act, certify = jax.jit(deep.Policy.act), jax.jit(deep.Policy.certified)
    for budget in map(float, budgets):
        perturbed = np.clip(
            observations + budget * corners[:, None], *policy.env.get_observation_bounds()
        )
        is_stable = (act(policy, perturbed) == act(policy, observations)[None]).all(0)
        is_certified = certify(policy, observations, budget)
        assert not (is_certified & ~is_stable).any()
        print(
            f"budget {budget:g}, {len(observations):,} steps: "
            f"intervals {certify_by_intervals(policy, observations, budget).mean():.1%}, "
            f"CROWN {is_certified.mean():.1%}, no corner flips {is_stable.mean():.1%}"
        )


if __name__ == "__main__":
    main()
