"""The settings of the backdoor study."""

import numpy as np

from jaxrl_poison.deep.backdoors.registry import TRIGGERED_BACKDOORS
from jaxrl_poison.deep.detectors.calibration import MIN_AGENT_COUNT
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import field
from jaxrl_poison.studies._common.preset_agents import PresetAgentConfig
from jaxrl_poison.validation import COUNT, POSITIVE, Range, convert_numbers

_RATE_RANGE = Range(POSITIVE.low, 1, "in (0, 1]")
_CALIBRATION_RANGE = Range(MIN_AGENT_COUNT, COUNT.high, f"an integer of at least {MIN_AGENT_COUNT}")


class Config(PresetAgentConfig):
    """Settings of the backdoor study.

    Each seed has one attack, one random trigger and one random target. It gives a clean control,
    and a poisoned agent at each rate.

    Attributes:
        seeds: Number of seeds for each attack.
        attacks: Names of the backdoors, which have their default settings.
        rates: The poisoning rates.
        fine_tuning_share: The steps of fine-tuning, as a fraction of `steps`.
        calibration_seeds: Number of further clean agents, which calibrate the scan.
    """

    attacks: tuple[str, ...] = field(default=tuple(TRIGGERED_BACKDOORS), static=True)
    rates: tuple[float, ...] = field(default=(1 / 1024, 1 / 32), static=True)
    fine_tuning_share: float = field(default=0.1, static=True, dtype=float, within=POSITIVE)
    calibration_seeds: int = field(default=19, static=True, dtype=int, within=_CALIBRATION_RANGE)

    def validate(self) -> None:
        """Checks the attacks and the rates."""
        super().validate()
        rates = convert_numbers("rates", self.rates, float, _RATE_RANGE)
        if np.ndim(rates) != 1 or not 0 < len(set(self.rates)) == len(self.rates):
            raise InputError(f"rates must be a list of distinct numbers, got {self.rates}")
        names = set(self.attacks)
        if not names <= TRIGGERED_BACKDOORS.keys() or not 0 < len(names) == len(self.attacks):
            raise InputError(
                f"attacks must list distinct names among {format_items(list(TRIGGERED_BACKDOORS))}"
                f", got {self.attacks}"
            )

    def list_attacks(self) -> list[str]:
        """Returns the attack of each seed, from 0. More seeds leave the earlier ones unchanged."""
        return [*self.attacks] * self.seeds
