"""Prints the steps per second of Stable-Baselines3's PPO on one thread, at `ppo.py`'s settings.

Usage: `python benchmarks/sb3_ppo.py STEPS`. It imports no JAX, so any interpreter can run it.
"""

import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

torch.set_num_threads(1)
env = make_vec_env("CartPole-v1", n_envs=8)
model = PPO("MlpPolicy", env, n_steps=128, n_epochs=4, batch_size=256, device="cpu")
model.learn(1024)
start_time = time.perf_counter()
model.learn(int(sys.argv[1]))
print(model.num_timesteps / (time.perf_counter() - start_time))
