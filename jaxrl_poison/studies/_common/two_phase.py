"""Settings and evaluation of the deep studies that train cleanly and then for a second phase."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import xarray as xr

from jaxrl_poison import deep
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.validation import COUNT, NON_NEGATIVE

DEFAULT_ENV = "Breakout-MinAtar"
_MIN_ATARI_OBSERVATION_SIZE = 10_000


class TwoPhaseConfig(Spec):
    """Settings of a study in which an attack or a defence starts halfway through training.

    Attributes:
        env: The environment, from `deep.environment`.
        agent: Hyperparameters of the agent.
        steps: Environment steps in each of the two phases.
        budget: Max norm ε of the observation perturbations, in multiples of `env.unit`.
        seeds: Number of independent training runs for each setting.
        episodes: Number of episodes in each evaluation.
    """

    env: deep.Environment
    agent: deep.DQN
    steps: int = field(static=True, dtype=int, within=COUNT)
    budget: float = field(dtype=float, within=NON_NEGATIVE)
    seeds: int = field(static=True, dtype=int, within=COUNT)
    episodes: int = field(static=True, dtype=int, within=COUNT)

    @classmethod
    def from_preset(cls, env_name: str, quick: bool, seeds: int) -> Self:
        """Builds the settings from an environment's tuned preset.

        Args:
            env_name: A name that `deep.environment` accepts.
            quick: Whether to reduce the steps and episodes to those of a smoke test.
            seeds: Number of independent training runs for each setting.

        Returns:
            The settings.
        """
        env = deep.environment(env_name)
        env.check_discrete("this study of DQN", "choose another environment")
        agent, steps, budget, episodes = deep.preset(env, "dqn")
        assert isinstance(agent, deep.DQN)
        if quick:
            # An Atari step takes about 100 times as long as a step of the other environments.
            is_atari = np.prod(env.shape) >= _MIN_ATARI_OBSERVATION_SIZE
            steps, episodes = (200, 1) if is_atari else (20_000, 8)
            agent = agent.replace(
                buffer_size=steps, explore_steps=steps // 2, warmup_steps=steps // 10
            )
        return cls(env=env, agent=agent, steps=steps, budget=budget, seeds=seeds, episodes=episodes)

    def build_trial(self, attack: deep.Attack) -> deep.Trial:
        """Builds the trial that spans both phases.

        Args:
            attack: The training-time attack, with its own `start`.

        Returns:
            A trial of `2 * steps` environment steps.
        """
        return deep.Trial(
            env=self.env,
            agent=self.agent,
            attack=attack,
            num_steps=2 * self.steps,
            num_episodes=self.episodes,
        )

    def get_attributes(self) -> dict[str, object]:
        """Returns the dataset attributes `env`, `budget` and `second_phase`."""
        return {"env": self.env.name, "budget": self.budget, "second_phase": self.steps}


def evaluate_agents(
    evaluation: deep.Evaluation,
    weights: xr.DataArray,
    grid: Mapping[str, object] | None = None,
    per_agent: Mapping[str, np.ndarray] | None = None,
) -> xr.Dataset:
    """Evaluates every trained agent, with its training seed.

    Args:
        evaluation: The evaluation whose policy's weights are replaced.
        weights: Flat parameter vectors along `weight`. The other dimensions include `seed`.
        grid: Further sweep axes, which every agent is evaluated on.
        per_agent: Further field paths, each with one value for each agent.

    Returns:
        The outputs of `evaluation` except `returns`, by the axes of `grid` and `weights`.
    """
    agents = weights.stack(agent_index=[dim for dim in weights.dims if dim != "weight"]).T
    fields = {"policy.weights": agents.values, "seed": agents["seed"].values, **(per_agent or {})}
    outputs = sweep(evaluation, {tuple(fields): tuple(fields.values()), **(grid or {})})
    agent_dim = outputs["seed"].dims[0]
    outputs = outputs.drop_vars(["seed", agent_dim, "returns", "episode"])
    labels = xr.Coordinates.from_pandas_multiindex(agents.indexes["agent_index"], "agent_index")
    outputs = outputs.rename_dims({agent_dim: "agent_index"}).assign_coords(labels)
    return outputs.unstack("agent_index")
