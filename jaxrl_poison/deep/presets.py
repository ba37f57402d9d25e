"""Tuned settings by environment."""

from typing import NamedTuple

import numpy as np

from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import EnvironmentLike, convert_to_environment
from jaxrl_poison.errors import InputError


class Preset(NamedTuple):
    """The tuned settings of an environment.

    Attributes:
        agent: The agent's settings.
        num_steps: Number of training steps.
        budget: The commands' default L-infinity radius, as a multiple of `env.unit`.
        num_episodes: Number of episodes in an evaluation.
    """

    agent: DQN | PPO
    num_steps: int
    budget: float
    num_episodes: int = 64


_MINATAR = Preset(
    agent=DQN(
        hidden=(128, 128),
        double=False,
        batch_size=32,
        buffer_size=50_000,
        return_steps=3,
        step_size=5e-4,
        anneal=0.0,
        huber_limit=10.0,
        target_period=250,
        explore_prob=0.01,
        warmup_steps=5000,
    ),
    num_steps=800_000,
    budget=0.03,
)
_ATARI = Preset(
    agent=DQN(
        hidden=(512,),
        convolutions=((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        double=False,
        num_envs=4,
        steps_per_update=4,
        batch_size=32,
        buffer_size=100_000,
        return_steps=1,
        step_size=1e-4,
        anneal=0.0,
        huber_limit=1.0,
        target_period=250,
        explore_prob=0.01,
        explore_steps=1_000_000,
        warmup_steps=20_000,
    ),
    num_steps=10_000_000,
    budget=1 / 255,
    num_episodes=8,
)
_CARTPOLE = Preset(agent=DQN(), num_steps=600_000, budget=0.3)
_DQN_PRESETS = {
    "Acrobot-v1": Preset(
        agent=DQN(
            hidden=(128, 128),
            buffer_size=100_000,
            return_steps=1,
            step_size=5e-4,
            target_period=50,
            explore_steps=30_000,
        ),
        num_steps=300_000,
        budget=0.3,
    ),
}
_PPO_MINATAR = Preset(
    agent=PPO(
        activation="relu",
        num_envs=16,
        rollout_length=64,
        num_epochs=2,
        normalise_observations=False,
        discount=0.995,
        gae_lambda=0.6,
        step_size=5e-3,
        anneal=0.5,
        value_weight=2.0,
        entropy_weight=0.1,
    ),
    num_steps=1_024_000,
    budget=_MINATAR.budget,
)
_PPO_GENERIC = Preset(agent=PPO(), num_steps=409_600, budget=0.3)
_PPO_PRESETS = {
    "CartPole-v1": _PPO_GENERIC._replace(num_steps=204_800),
    "Acrobot-v1": _PPO_GENERIC._replace(num_steps=307_200),
}


def preset(env: EnvironmentLike, agent: str | None = None) -> Preset:
    """Gets the tuned settings of an environment.

    Args:
        env: An environment, or its name.
        agent: "dqn" or "ppo". Defaults to "ppo" if the actions are continuous, and else to "dqn".

    Returns:
        Its preset. An environment without one gets Atari's for stacked frames, MinAtar's for binary
        observations, and otherwise the agent's default settings.

    Raises:
        InputError: If `agent` is another value.
    """
    env = convert_to_environment(env)
    if agent not in (None, "dqn", "ppo"):
        raise InputError(f"agent must be 'dqn' or 'ppo', got {agent!r:.60}")
    is_binary = env.binary or env.properties.binary
    if agent == "ppo" or (agent is None and env.is_continuous):
        settings = _PPO_PRESETS.get(env.name, _PPO_MINATAR if is_binary else _PPO_GENERIC)
        if _has_unbounded_actions(env):
            return settings._replace(agent=settings.agent.replace(action_mapping="clip"))
        return settings
    if env.properties.has_frame_stack:
        return _ATARI
    return _DQN_PRESETS.get(env.name, _MINATAR if is_binary else _CARTPOLE)


def _has_unbounded_actions(env: Environment) -> bool:
    return env.is_continuous and not np.isfinite(np.array(env.get_action_bounds())).all()
