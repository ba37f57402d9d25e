"""Settings of the studies that train an environment's preset agent."""

from typing import Self

from jaxrl_poison import deep
from jaxrl_poison.deep.detectors.effects import FeatureEffects
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import COUNT

_QUICK_STEPS = 16_384
_QUICK_EPISODES = 8


class PresetAgentConfig(Spec):
    """Settings of a study that trains one kind of agent with many seeds.

    Attributes:
        env: The environment, from `deep.environment`.
        agent: Hyperparameters of the agent.
        steps: Environment steps of each training run.
        seeds: Number of seeds.
        episodes: Number of episodes in each evaluation.
    """

    env: deep.Environment
    agent: deep.DQN | deep.PPO
    steps: int = field(static=True, dtype=int, within=COUNT)
    seeds: int = field(static=True, dtype=int, within=COUNT)
    episodes: int = field(static=True, dtype=int, within=COUNT)

    def validate(self) -> None:
        """Checks that agents of the environment can be scanned, before any is trained."""
        FeatureEffects.check_environment(self.env)

    @classmethod
    def from_preset(cls, env_name: str, agent_name: str, quick: bool, seeds: int) -> Self:
        """Builds the settings from an environment's tuned preset.

        Args:
            env_name: A name that `deep.environment` accepts.
            agent_name: "ppo" or "dqn".
            quick: Whether to reduce the steps and episodes to those of a smoke test.
            seeds: Number of seeds.

        Returns:
            The settings.
        """
        env = deep.environment(env_name)
        preset = deep.preset(env, agent_name)
        return cls(
            env=env,
            agent=preset.agent,
            steps=_QUICK_STEPS if quick else preset.num_steps,
            seeds=seeds,
            episodes=_QUICK_EPISODES if quick else preset.num_episodes,
        )

    def build_trial(self) -> deep.Trial:
        """Returns the trial of a clean agent."""
        return deep.Trial(
            env=self.env, agent=self.agent, num_steps=self.steps, num_episodes=self.episodes
        )
