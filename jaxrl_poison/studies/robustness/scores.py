"""The attacks' outputs on the scored episodes, at the budget and at multiples of it."""

import numpy as np
import xarray as xr

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies.robustness.runner import Choice, Runner

BUDGET_SCALES = (0.25, 0.5, 1.0, 2.0)


class Scores:
    """Every scored attack within the threat, by name and multiple of the budget."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._choices: dict[str, Choice] = {}
        self._outputs: dict[tuple[str, float], xr.Dataset] = {}

    def add_attacks(self, choices: dict[str, Choice], curve_names: tuple[str, ...] = ()) -> None:
        """Scores attacks in one sweep: those in `curve_names` at every scale, and others at 1."""
        self._choices |= choices
        keys = [
            (name, scale)
            for name in choices
            for scale in (BUDGET_SCALES if name in curve_names else (1.0,))
            if (name, scale) not in self._outputs
        ]
        if keys:
            attacks = {str(index): self.get_attack(*key) for index, key in enumerate(keys)}
            outputs = self._runner.score_attacks(attacks, self._runner.seeds.scoring)
            for index, key in enumerate(keys):
                self._outputs[key] = outputs.isel(attack=index, drop=True)

    def get_choice(self, name: str) -> Choice:
        """Returns an attack as it was added."""
        return self._choices[name]

    def get_attack(self, name: str, scale: float) -> Attack:
        """Returns an attack with its budget multiplied by `scale`."""
        attack = self._choices[name].attack
        return attack if scale == 1 else attack.replace(budget=attack.budget * scale)

    def find_worst(self) -> tuple[str, float, float]:
        """Returns the name, the scale up to 1 and the mean return of the most harmful run.

        A failed run at the budget, whose return is NaN, takes precedence over every other. Ties go
        to the full budget, and then to the earlier attack.
        """
        keys = sorted((key for key in self._outputs if key[1] <= 1), key=lambda key: -key[1])
        means = np.array([self._compute_mean(key) for key in keys])
        means[np.isnan(means) & np.array([scale < 1 for _, scale in keys])] = np.inf
        index = int(means.argmin())
        return *keys[index], float(means[index])

    def build_dataset(self) -> xr.Dataset:
        """Returns the outputs by `attack`, and `scaled_*` by `drawn` and `scale`.

        If the worst run had a smaller budget, which the threat allows, it is its attack's row.
        """
        worst_name, worst_scale, _ = self.find_worst()
        rows = [
            self._outputs[name, worst_scale if name == worst_name else 1.0].assign(
                setting=choice.setting, budget_scale=worst_scale if name == worst_name else 1.0
            )
            for name, choice in self._choices.items()
        ]
        results = xr.concat(rows, "attack").assign_coords(attack=list(self._choices))
        drawn = [name for name in self._choices if (name, BUDGET_SCALES[0]) in self._outputs]
        if drawn:
            nested = [[self._outputs[name, scale] for scale in BUDGET_SCALES] for name in drawn]
            curves = xr.concat([xr.concat(row, "scale") for row in nested], "drawn")
            curves = curves.assign_coords(drawn=drawn)
            results.update({f"scaled_{name}": curves[name] for name in ("returns", "status")})
        return results.assign_coords(scale=list(BUDGET_SCALES))

    def _compute_mean(self, key: tuple[str, float]) -> float:
        outputs = self._outputs[key]
        is_valid = outputs["status"] == Status.OK
        return float(np.mean(outputs["returns"].values, dtype=float)) if is_valid else np.nan
