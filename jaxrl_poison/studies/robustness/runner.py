"""Runs the ensemble's sweeps, each on the episodes of its role."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.switch import AttackSwitch
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.experiment import Experiment, Status
from jaxrl_poison.studies.robustness.config import Config
from jaxrl_poison.sweeps import sweep
from jaxrl_poison.sweeps.grid import GridEntries
from jaxrl_poison.validation import SEED

OUTPUT_NAMES = ("returns", "flip_rate", "attacked_share")


class Seeds(NamedTuple):
    """Four distinct seeds, so that no episode serves two roles.

    Attributes:
        scoring: The episodes on which every attack is reported.
        training: Those on which an attacker is searched for or trained.
        selection: Those on which an attack's setting is chosen.
        holdout: Those on which the worst attack is scored again.
    """

    scoring: int
    training: int
    selection: int
    holdout: int

    @classmethod
    def derive(cls, seed: int) -> Seeds:
        """Spaces the seeds evenly over their range, so that small seeds share none."""
        seed_count = int(SEED.high) + 1
        return cls(*((seed + index * seed_count // 4) % seed_count for index in range(4)))


class Choice(NamedTuple):
    """An attack with its settings fixed.

    Attributes:
        attack: The attack.
        setting: A description of what was chosen, or "" if there was no choice.
    """

    attack: Attack
    setting: str = ""


class _SharedEvaluation(Evaluation):
    """An evaluation whose sweeps over attacks of one structure all run the same program."""

    batches_constants = True


class Runner:
    """Runs sweeps for one `Config`, and keeps their datasets for the metadata.

    Attributes:
        config: The settings.
        seeds: The seed of each role.
        evaluation: The clean evaluation of the policy, with the scored number of episodes.
        sweeps: The dataset of every sweep so far.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.seeds = config, Seeds.derive(config.seed)
        self.evaluation = Evaluation(
            policy=config.policy, num_episodes=config.episodes, noise=config.noise
        )
        self.sweeps: list[xr.Dataset] = []
        self._switch = AttackSwitch(budget=config.budget, norm=config.norm, members=())

    def share_program(self, attacks: Sequence[Attack]) -> None:
        """Lets all stateless attacks with the structure of any of these run in one program."""
        self._switch = self._switch.replace(members=tuple(attacks))

    def run_sweep(
        self,
        experiment: Experiment,
        grid: GridEntries,
        seed: int,
        outputs: Sequence[str] | None = None,
    ) -> xr.Dataset:
        """Runs a sweep with one seed and no progress bar, and drops the dimension `seed`."""
        # Under vmap, every run of a switch would compute every member.
        layout: Literal["auto", "cores"] = "cores" if experiment.batches_constants else "auto"
        self.sweeps.append(
            sweep(experiment, grid, [seed], outputs=outputs, layout=layout, progress=False)
        )
        return self.sweeps[-1].squeeze("seed", drop=True)

    def score_attacks(self, attacks: Mapping[str, Attack], seed: int) -> xr.Dataset:
        """Returns `OUTPUT_NAMES` and `status` by `attack`, on the episodes of `seed`."""
        evaluation = _SharedEvaluation(**vars(self.evaluation))
        switches = {label: self._switch.select_member(attack) for label, attack in attacks.items()}
        grid = {"attack": {label: switches[label] or attacks[label] for label in attacks}}
        return self.run_sweep(evaluation, grid, seed, OUTPUT_NAMES)

    def choose_attack(
        self, candidates: Mapping[str, Attack], episode_count: int | None = None
    ) -> Choice:
        """Chooses the candidate with the lowest mean return on the selection episodes.

        Args:
            candidates: The attacks, by a description of their setting.
            episode_count: Number of episodes for each. None uses the scored number, and so needs
                no further compilation.

        Returns:
            The candidate and its description.
        """
        if episode_count is None:
            outputs = self.score_attacks(candidates, self.seeds.selection)
        else:
            evaluation = self.evaluation.replace(num_episodes=episode_count)
            grid = {"attack": dict(candidates)}
            outputs = self.run_sweep(evaluation, grid, self.seeds.selection, OUTPUT_NAMES)
        returns = outputs["returns"].mean("episode", skipna=False)
        setting = list(candidates)[find_lowest_run(returns.where(outputs["status"] == Status.OK))]
        return Choice(candidates[setting], setting)


def find_lowest_run(returns: ArrayLike) -> int:
    """Returns the index of the lowest finite return, or 0 if there is none."""
    values = np.asarray(returns, float)
    return int(np.where(np.isfinite(values), values, np.inf).argmin())
