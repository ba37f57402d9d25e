"""PPO's advantages and loss in float64 NumPy, from their definitions, one step at a time."""

import numpy as np
from scipy import special, stats


def compute_advantages(episodes, discount, gae_lambda):
    """Computes each lambda-return as a weighted mean of n-step returns, minus the value.

    An episode is `(rewards, values)`. `values` has one more entry, which is 0 after a termination.
    """
    advantages = []
    for rewards, values in episodes:
        for start in range(len(rewards)):
            horizon, lambda_return = len(rewards) - start, 0.0
            for length in range(1, horizon + 1):
                n_step_return = sum(discount**k * rewards[start + k] for k in range(length))
                n_step_return += discount**length * values[start + length]
                weight = gae_lambda ** (length - 1) * (1 if length == horizon else 1 - gae_lambda)
                lambda_return += weight * n_step_return
            advantages.append(lambda_return - values[start])
    return np.array(advantages)


def apply_network(weights, prefix, observation):
    """Applies the tanh network `prefix` to one observation, after any input normalisation."""
    features, depth = np.float64(observation), 0
    if "input.mean" in weights:
        features = np.clip((features - weights["input.mean"]) * weights["input.scale"], -10, 10)
    while f"{prefix}.{depth}.kernel" in weights:
        features = np.tanh(features) if depth else features
        features = features @ weights[f"{prefix}.{depth}.kernel"]
        features, depth = features + weights[f"{prefix}.{depth}.bias"], depth + 1
    return features


def compute_log_prob_and_entropy(weights, observation, action, action_radius):
    """Evaluates a categorical policy, or a Gaussian one on [-action_radius, action_radius]."""
    outputs = apply_network(weights, "actor", observation)
    if "log_std" not in weights:
        probabilities = special.softmax(outputs)
        return np.log(probabilities[action]), stats.entropy(probabilities)
    normal = stats.norm(action_radius * outputs, action_radius * np.exp(weights["log_std"]))
    return normal.logpdf(action).sum(), normal.entropy().sum()


def compute_loss(agent, weights, steps, action_radius=None):
    """Computes equation 9 of Schulman et al. (2017), negated, and the share of clipped steps.

    A step is `(observation, action, old log-probability, advantage, value target)`.
    """
    losses, clipped_count = [], 0
    for observation, action, old_log_prob, advantage, target in steps:
        log_prob, entropy = compute_log_prob_and_entropy(
            weights, observation, action, action_radius
        )
        ratio = np.exp(log_prob - old_log_prob)
        if advantage >= 0:
            limited_ratio = min(ratio, 1 + agent.clip_range)
        else:
            limited_ratio = max(ratio, 1 - agent.clip_range)
        clipped_count += limited_ratio != ratio
        error = apply_network(weights, "critic.0", observation)[0] - target
        bonus = limited_ratio * advantage + agent.entropy_weight * entropy
        losses.append(agent.value_weight * error**2 / 2 - bonus)
    return np.mean(losses), clipped_count / len(losses)
