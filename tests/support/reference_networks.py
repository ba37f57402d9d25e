"""A NumPy reference for `QNetwork`, with policies and observations to test against it."""

import jax
import numpy as np
from scipy.signal import correlate
from support.environments import make_random_policy

from jaxrl_poison.deep.attacks.enforcement import apply_attack

ACROBOT_POLICY = make_random_policy("Acrobot-v1", scale=0.4)
ACROBOT_OBSERVATIONS = np.float32(np.random.default_rng(1).uniform(-1, 1, (200, 6)))
BREAKOUT_OBSERVATIONS = np.float32(np.random.default_rng(2).random((40, 10, 10, 4)) < 0.2)


def make_convolutional_policy(**settings):
    convolutions = ((3, 4, 2), (2, 3, 1))
    return make_random_policy("Breakout-MinAtar", scale=0.3, convolutions=convolutions, **settings)


def compute_reference_q(policy, observations):
    """Returns the Q-values of normalised observations, computed in NumPy and float64."""
    parameters = {name: np.float64(array) for name, array in policy.parameters.items()}
    activations = np.asarray(observations, np.float64)
    for depth in range(len(policy.agent.convolutions) + len(policy.agent.hidden) + 1):
        kernel = parameters[f"layers.{depth}.kernel"]
        inputs = np.maximum(activations, 0) if depth else activations
        if kernel.ndim == 4:
            stride = policy.agent.convolutions[depth][2]
            feature_maps = [
                correlate(inputs, channel_kernel[None], "valid", "fft")
                for channel_kernel in np.moveaxis(kernel, -1, 0)
            ]
            outputs = np.concatenate(feature_maps, -1)[:, ::stride, ::stride]
        else:
            outputs = inputs.reshape(len(inputs), -1) @ kernel
        activations = outputs + parameters[f"layers.{depth}.bias"]
    return activations


@jax.jit
def compute_perturbations(attack, policy, observations):
    """Returns the perturbations of normalised observations, projected onto the budget."""
    key = jax.random.key(0)
    return apply_attack(attack, key, policy.make_victim(key), observations)[0]
