"""Warm PGD evaluation of one PPO CartPole agent, beside two loops of Torch and Gymnasium.

Usage: `python benchmarks/pgd_evaluation.py [--small] [AGENT.zip]`. Needs stable-baselines3. The
agent has SB3's default network, and without a file one is trained first. Rates are
attacked steps per second. All sides run the same attack: a random start, 10 signed steps on the
log-odds loss, and the best iterate.
"""

import argparse
import tempfile
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from timing import measure_seconds, record_measurement

import jaxrl_poison as jp
from jaxrl_poison import deep

GAME = "CartPole-v1"
ATTACK = deep.PGD(budget=0.05)
EPISODE_COUNT = 64


def compute_log_odds_loss(logits, actions):
    others = logits.scatter(1, actions, -torch.inf)
    return others.logsumexp(1) - logits.gather(1, actions)[:, 0]


def select_attacked_actions(network, observations, space):
    observations, budget = torch.as_tensor(observations), ATTACK.budget
    low = (torch.as_tensor(space.low) - observations).clamp(-budget, 0)
    high = (torch.as_tensor(space.high) - observations).clamp(0, budget)
    clean_actions = network(observations).argmax(1, keepdim=True)
    perturbations = best = low + (high - low) * torch.rand_like(observations)
    best_losses = torch.full((len(observations),), -torch.inf)
    for iteration in range(ATTACK.steps + 1):
        is_last = iteration == ATTACK.steps
        inputs = (observations + perturbations).requires_grad_(not is_last)
        losses = compute_log_odds_loss(network(inputs), clean_actions)
        best = torch.where((losses > best_losses)[:, None], perturbations, best)
        best_losses = torch.maximum(losses.detach(), best_losses)
        if not is_last:
            (gradients,) = torch.autograd.grad(losses.sum(), inputs)
            step = 2.5 * budget / ATTACK.steps * gradients.sign()
            perturbations = (perturbations + step).clamp(low, high)
    return network(observations + best).argmax(1).numpy()


def run_plain_loop(network, episode_count):
    env, returns = gymnasium.make(GAME), np.zeros(episode_count)
    for episode in range(episode_count):
        (observation, _), has_ended = env.reset(seed=episode), False
        while not has_ended:
            (action,) = select_attacked_actions(network, observation[None], env.observation_space)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            has_ended = terminated or truncated
    return returns


def run_batched_loop(network, episode_count):
    """Uses Gymnasium's NumPy-vectorised CartPole, which is faster than a list of environments."""
    envs = gymnasium.make_vec(GAME, episode_count, vectorization_mode="vector_entry_point")
    observations, _ = envs.reset(seed=0)
    returns, is_running = np.zeros(episode_count), np.ones(episode_count, bool)
    while is_running.any():
        actions = select_attacked_actions(network, observations, envs.single_observation_space)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += is_running * rewards
        is_running &= ~(terminated | truncated)
    return returns


def measure_rate(label, evaluate, repeat_count):
    """Returns steps per second. CartPole's return is its number of steps."""
    returns = []
    seconds = measure_seconds(lambda: returns.append(np.ravel(evaluate())), repeat_count)
    print(f"{label}: mean return {returns[-1].mean():.1f} of {returns[-1].size}, {seconds:.3f} s")
    return returns[-1].sum() / seconds


def main(path, is_small):
    # `PPO.load` would need the old gym package for the zoo's files.
    policy = PPO("MlpPolicy", GAME, device="cpu").policy
    with zipfile.ZipFile(path) as archive, archive.open("policy.pth") as file:
        policy.load_state_dict(torch.load(file, "cpu", weights_only=True))
    network = torch.nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net)
    network.requires_grad_(False)
    torch.set_num_threads(1)  # One evaluation of ours also runs on one core.
    repeat_count, plain_episode_count = (1, 1) if is_small else (3, 8)

    def seed_torch(run_loop, episode_count):
        torch.manual_seed(0)
        return run_loop(network, episode_count)

    loops = {
        "plain Torch loop": lambda: seed_torch(run_plain_loop, plain_episode_count),
        "batched Torch loop": lambda: seed_torch(run_batched_loop, EPISODE_COUNT),
    }
    peers = {name: measure_rate(name, run, repeat_count) for name, run in loops.items()}
    for env in (GAME, f"gymnasium:{GAME}"):
        evaluation = deep.Evaluation(
            policy=deep.import_policy(path, env), attack=ATTACK, num_episodes=EPISODE_COUNT
        )
        rate = measure_rate(
            env,
            lambda trial=evaluation: jp.sweep(trial, seeds=1, progress=False)["returns"],
            repeat_count,
        )
        record_measurement(f"PGD evaluation on {env}", "steps/s", rate, peers, decimals=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", nargs="?", type=Path)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        agent_path = arguments.agent or Path(directory, "agent.zip")
        if not arguments.agent:
            model = PPO("MlpPolicy", GAME, seed=0, device="cpu")
            model.learn(2_048 if arguments.small else 30_000).save(agent_path)
        main(agent_path, arguments.small)
