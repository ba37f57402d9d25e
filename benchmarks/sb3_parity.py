"""Checks imported policies against Stable-Baselines3 itself, on the files that it saves.

Usage: `python benchmarks/sb3_parity.py [zips] [onnx]`. Needs stable-baselines3, onnx and
onnxscript. Each agent trains briefly, and its weights are then perturbed so that its actions vary
and saturate. The exit status is 1 if any action, value or standard deviation differs.
"""

import itertools
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from jaxrl_poison import deep

TOLERANCE = 2e-4
OBSERVATION_COUNT = 500


def make_asymmetric_pendulum():
    bounds = np.float32([-0.5]), np.float32([3.0])
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), *bounds)


# The algorithm, the environment, `policy_kwargs`, and which of gSDE and VecNormalize it uses.
CASES = [
    (sb3.DQN, "CartPole-v1", {}, ""),
    (sb3.DQN, "Acrobot-v1", {"net_arch": [32], "activation_fn": nn.Tanh}, "normalise"),
    (sb3.DQN, "CartPole-v1", {"net_arch": [8] * 7, "activation_fn": nn.LeakyReLU}, ""),
    (sb3.A2C, "Pendulum-v1", {"net_arch": [16], "activation_fn": nn.Sigmoid}, ""),
    (sb3.DQN, "FrozenLake-v1", {"net_arch": []}, ""),
    (sb3.A2C, "CartPole-v1", {"net_arch": [16, 8], "activation_fn": nn.ELU}, ""),
    (sb3.A2C, "Pendulum-v1", {"full_std": False, "use_expln": True}, "sde normalise"),
    (sb3.PPO, "CartPole-v1", {}, ""),
    (sb3.PPO, "Acrobot-v1", {"net_arch": {"pi": [16], "vf": [32, 8]}}, "normalise"),
    (sb3.PPO, "CartPole-v1", {"activation_fn": nn.GELU, "share_features_extractor": False}, ""),
    (sb3.PPO, "Pendulum-v1", {"activation_fn": nn.ReLU}, ""),
    (sb3.PPO, "Pendulum-v1", {"net_arch": {"pi": [], "vf": [8]}}, "sde"),
    (sb3.PPO, make_asymmetric_pendulum, {"squash_output": True}, "sde"),
    (sb3.PPO, make_asymmetric_pendulum, {"activation_fn": nn.SiLU}, "normalise"),
    (sb3.SAC, "Pendulum-v1", {}, ""),
    (sb3.SAC, "Pendulum-v1", {"net_arch": {"pi": [16], "qf": [8, 8]}, "n_critics": 3}, "normalise"),
    (sb3.SAC, make_asymmetric_pendulum, {"net_arch": [32, 32]}, "sde"),
    (sb3.SAC, "MountainCarContinuous-v0", {"net_arch": [32], "clip_mean": 0.0}, "sde normalise"),
    (sb3.SAC, "Pendulum-v1", {"clip_mean": 0.5, "activation_fn": nn.Tanh}, "sde"),
    (sb3.TD3, "Pendulum-v1", {}, ""),
    (sb3.TD3, make_asymmetric_pendulum, {"net_arch": [16], "activation_fn": nn.Tanh}, "normalise"),
    (sb3.DDPG, "Pendulum-v1", {"net_arch": {"pi": [16, 16], "qf": [8]}}, ""),
]


class DeterministicPolicy(nn.Module):
    """The module that SB3's documentation exports to ONNX."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


def train_agent(algorithm, game, policy_settings, flags):
    env = DummyVecEnv([game if callable(game) else lambda: gymnasium.make(game)])
    env = VecNormalize(env, clip_obs=2.0) if "normalise" in flags else env
    settings = {"use_sde": True} if "sde" in flags else {}
    if algorithm is sb3.PPO:
        settings |= {"n_steps": 64, "n_epochs": 1}
    elif algorithm is not sb3.A2C:
        settings |= {"buffer_size": 200, "learning_starts": 60}
    model = algorithm("MlpPolicy", env, policy_kwargs=dict(policy_settings), seed=0, **settings)
    model.learn(64)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 1.5 * torch.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return model


def sample_observations(space):
    generator = np.random.default_rng(0)
    if isinstance(space, gymnasium.spaces.Discrete):
        return generator.integers(space.n, size=OBSERVATION_COUNT)
    low, high = space.low.clip(-3), space.high.clip(max=3)
    return np.float32(generator.uniform(low, high, (OBSERVATION_COUNT, *space.shape)))


@torch.no_grad()
def compute_reference(model, observations):
    """Returns SB3's actions, values and, for a Gaussian policy, log standard deviations."""
    if normaliser := model.get_vec_normalize_env():
        observations = normaliser.normalize_obs(observations)
    outputs = {"action": model.predict(observations, deterministic=True)[0]}
    policy, inputs = model.policy, torch.as_tensor(observations)
    if isinstance(model, sb3.DQN):
        return outputs | {"value": policy.q_net(inputs).max(1).values}
    if hasattr(policy, "critic"):
        outputs["value"] = torch.cat(policy.critic(inputs, policy(inputs, True)), 1).min(1).values
        distribution = getattr(getattr(policy.actor, "action_dist", None), "distribution", None)
    else:
        outputs["value"] = policy.predict_values(inputs)[:, 0]
        distribution = policy.get_distribution(inputs).distribution
    return outputs | (
        {"log_std": distribution.scale.log()} if hasattr(distribution, "scale") else {}
    )


def measure_errors(policy, observations, reference):
    normalised = policy.env.normalise_observations(observations)
    outputs = {"action": policy.act(observations)}
    if policy.has_value:
        outputs["value"] = policy.compute_value(normalised)
    if "log_std" in reference and policy.get_architecture().can_sample:
        outputs["log_std"] = policy.compute_distribution(normalised).log_std
    errors = {}
    for name, output in outputs.items():
        expected = np.asarray(reference[name])
        errors[name] = float(abs(np.asarray(output) - expected).max() / max(1, abs(expected).max()))
    return errors


def export_files(model, directory, formats, observations):
    if "zips" in formats:
        model.save(directory / "agent.zip")
        yield "zip", directory / "agent.zip"
    if "onnx" in formats and observations.ndim > 1:
        for is_dynamo in (False, True):
            path = directory / "agent.onnx"
            module, example = (
                DeterministicPolicy(model.policy).eval(),
                torch.tensor(observations[:1]),
            )
            torch.onnx.export(module, (example,), path, dynamo=is_dynamo, verbose=False)
            yield "onnx, dynamo" if is_dynamo else "onnx, TorchScript", path


def main(formats):
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    # torch.export cannot trace the validation of a distribution's arguments.
    torch.distributions.Distribution.set_default_validate_args(False)
    print(f"stable-baselines3 {sb3.__version__}, torch {torch.__version__}")
    environments, all_errors = {}, []
    for algorithm, game, policy_settings, flags in CASES:
        model = train_agent(algorithm, game, policy_settings, flags)
        observations = sample_observations(model.observation_space)
        reference = compute_reference(model, observations)
        if game not in environments:
            name = game if callable(game) else f"gymnasium:{game}"
            environments[game] = deep.environment(name, unit="raw")
        with tempfile.TemporaryDirectory() as directory:
            if normaliser := model.get_vec_normalize_env():
                normaliser.save(Path(directory, "statistics.pkl"))
            for label, path in export_files(model, Path(directory), formats, observations):
                policy = deep.import_policy(path, environments[game])
                errors = measure_errors(policy, observations, reference)
                all_errors.append(errors.values())
                print(
                    f"{algorithm.__name__} {policy.env.name} {flags} ({label}):",
                    *(f"{name} {error:.0e}" for name, error in errors.items()),
                    f"[{len(np.unique(reference['action']))} distinct actions]",
                    flush=True,
                )
    worst = np.max(list(itertools.chain(*all_errors)))
    print(f"{len(all_errors)} files; largest relative error {worst:.1e}")
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["zips", "onnx"]))
