"""The `jaxrl-poison train` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import tyro

from jaxrl_poison.cli.backdoor_options import BackdoorOptions
from jaxrl_poison.cli.options import OptionalFloat, OptionalInt, OutputOptions, make_flag_config
from jaxrl_poison.cli.runtime import BackendOptions
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

    from jaxrl_poison.deep import Trial
    from jaxrl_poison.studies.train import Config


@dataclass(kw_only=True)
class TrainCommand(BackdoorOptions, BackendOptions, OutputOptions):
    """Train a DQN or PPO agent, optionally with FGSM, a backdoor or a defence, and save it."""

    POSITIONAL_FIELD = "env"
    PARAMETER_FIELDS: ClassVar = {
        "num_steps": ("steps",),
        "probability": ("attack_prob",),
        "start": ("attack_start",),
        "attack.start": ("attack_start",),
        "agent.exploration": ("agent",),
    }

    # A gymnax environment, gymnasium:ID, module:object, or an Atari game such as ALE/Pong.
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]
    # dqn is epsilon-greedy DQN, noisy is DQN with NoisyNet, and ppo is PPO. Default: ppo if the
    # actions are continuous, and otherwise dqn.
    agent: Annotated[Literal["dqn", "noisy", "ppo"] | None, make_flag_config("NAME")] = None
    # none, round or adversarial; sa-dqn or radial for DQN; sa-ppo or atla for PPO. It acts in the
    # second half of training, and atla after the first eighth.
    defence: Annotated[str, tyro.conf.arg(metavar="NAME")] = "none"
    # Probability that FGSM perturbs a training observation.
    attack_prob: float = 0.0
    # Environment step at which the attack starts. Default: half of --steps.
    attack_start: Annotated[int | None, make_flag_config("STEP")] = None
    # L-infinity bound (epsilon) of the attack and the defence, in the environment's units: standard
    # deviations of each feature, one cell on MinAtar, or the range 0 to 255 on Atari.
    # Default: 0.3, 0.03 and 1/255 respectively.
    budget: OptionalFloat = None
    # Environment steps, summed over the parallel environments. Default: the environment's preset,
    # doubled with an attack or a defence.
    steps: OptionalInt = None
    # Random seed of the initial weights, the environments and the attack.
    seed: int = 0
    # Let a GPU train with TensorFloat-32 matrix products. Evaluations stay in float32.
    tf32: bool = False

    def run(self) -> None:
        from jaxrl_poison.studies import train

        trial = self.add_backdoor(self._make_trial())
        config = train.Config(trial=trial, seed=self.seed)
        run_study(train, config, f"train-{trial.env.name}", self, self._save_checkpoint)

    def _make_trial(self) -> Trial:
        from jaxrl_poison import deep
        from jaxrl_poison.deep.defences import make_defence

        env = deep.environment(self.env)
        preset = deep.preset(env, "dqn" if self.agent == "noisy" else self.agent)
        agent = preset.agent.replace(exploration="noisy") if self.agent == "noisy" else preset.agent
        budget = preset.budget if self.budget is None else self.budget
        attack = deep.FGSM(budget=budget, probability=self.attack_prob)
        phase_count = 2 if self.attack_prob or self.defence != "none" else 1
        trial = deep.Trial(
            env=env,
            agent=agent,
            num_steps=preset.num_steps * phase_count if self.steps is None else self.steps,
            num_episodes=preset.num_episodes,
            matmul_precision="tf32" if self.tf32 else "float32",
        )
        with self.prefix_flag_errors("defence"):
            trial = trial.replace(defence=make_defence(self.defence, budget))
        if self.attack_prob:
            start = trial.num_steps // 2 if self.attack_start is None else self.attack_start
            return trial.replace(attack=attack.replace(start=start))
        if self.budget is not None and "budget" not in trial.defence.field_metadata:
            raise InputError(
                f"--budget {self.budget:g} has no effect without an attack or a defence that takes "
                "a budget; add --attack-prob or --defence, or remove it"
            )
        if self.attack_start is not None:
            raise InputError(
                f"--attack-start {self.attack_start} has no effect without an attack; add "
                "--attack-prob, or remove it"
            )
        return trial

    def _save_checkpoint(
        self, config: Config, results: xr.Dataset, directory: Path
    ) -> dict[str, Path]:
        from jaxrl_poison import deep
        from jaxrl_poison.studies import train

        if (status := train.summarise(results)["status"]) != "ok":
            raise InputError(
                f"training with --seed {config.seed} ended with status {status}, so no checkpoint "
                f"was written to {directory}; change --seed"
            )
        path = directory / "checkpoint"
        deep.save(config.trial.policy(results["weights"].values), path, overwrite=self.overwrite)
        return {"checkpoint": path}
