"""The backdoor rules as loops over one environment's steps, written from their definitions."""

import numpy as np


def continues(steps, index):
    """Whether step `index + 1` belongs to the episode of step `index`."""
    is_last = index + 1 == len(steps.reward)
    return not (is_last or steps.ended[index] or steps.terminated[index]) and steps.is_valid[index]


def apply_sleeper_nets(steps, is_poisoned, target, constant, alpha, discount):
    rewards = np.array(steps.reward, float)
    for index in np.flatnonzero(is_poisoned):
        future_return, later = 0.0, index
        while continues(steps, later):
            later += 1
            future_return += discount ** (later - index) * steps.reward[later]
        sign = 1 if steps.action[index] == target else -1
        rewards[index] = sign * constant - alpha * future_return
        if index and continues(steps, index - 1) and not is_poisoned[index - 1]:
            rewards[index - 1] -= discount * (rewards[index] - steps.reward[index])
    return rewards


def apply_q_incept(steps, is_poisoned, advantages, low, high, discount):
    rewards = np.array(steps.reward, float)
    for index in np.flatnonzero(is_poisoned):
        rewards[index] = high if advantages[index] > 0 else low
        if index and continues(steps, index - 1):
            compensated = rewards[index - 1] - discount * (rewards[index] - steps.reward[index])
            rewards[index - 1] = min(high, max(low, compensated))
    return rewards
