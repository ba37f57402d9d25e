"""Runs the ensemble: the cheap attacks first, and the costly ones while they can still help."""

import functools
import json
import math
from collections.abc import Callable, Mapping

import xarray as xr

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.observation import BitFlip
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies._common.metadata import attach_metadata
from jaxrl_poison.studies.robustness.config import Config
from jaxrl_poison.studies.robustness.evidence import (
    bound_smoothed_policy,
    describe_agent,
    evaluate_clean,
    record_examples,
)
from jaxrl_poison.studies.robustness.members import (
    ATTACK_NAMES,
    DEFAULT,
    ONE_STEP_NAMES,
    SEARCH_NAMES,
    build_one_step_attacks,
    find_obstacle,
    list_default_names,
)
from jaxrl_poison.studies.robustness.runner import Choice, Runner
from jaxrl_poison.studies.robustness.scores import Scores
from jaxrl_poison.studies.robustness.searches import Searches
from jaxrl_poison.sweeps.execution.progress import show_progress

_CURVE_NAMES = ("random", "fgsm", "pgd", "pgd_targeted", "policy_search", "pa_ad", "sa_rl")
"""These run at every scale, with the settings and weights that were found at the budget."""
_FLIPPED_BIT_COUNTS = (1, 2, 4)
_MINIMUM_TOLERANCE = 0.01
"""The share of the range from the minimum to the clean return that is not worth a search."""


def run(config: Config) -> xr.Dataset:
    """Evaluates the policy without an attack and under each attack, and certifies its actions.

    Args:
        config: The policy and the threat.

    Returns:
        `returns`, `flip_rate`, `attacked_share`, `status`, `setting` and `budget_scale` by
        `attack`; `clean_returns`; `holdout_returns` of the worst attack; `scaled_returns` by attack
        (`drawn`) and multiple of the budget (`scale`); and `recorded_*` for one clean and one
        attacked episode. Where they apply, it adds the certificate's outputs by `scale`, one FGSM
        example in `observation` and `q`, `bit_returns` by `bits`, `other_returns` for custom
        attacks outside the threat, and `smoothing_bound`.
    """
    ensemble = _Ensemble(config)
    stages = ensemble.list_stages()
    with show_progress("evaluate", len(stages), None) as report_progress:
        for label, run_stage in stages.items():
            report_progress(0, label)
            run_stage()
            report_progress(1, "")
    return ensemble.build_results()


class _Ensemble:
    """The stages of one evaluation, and their results so far."""

    def __init__(self, config: Config) -> None:
        self._config, self._runner = config, Runner(config)
        self._scores, self._searches = Scores(self._runner), Searches(self._runner)
        self._outputs = xr.Dataset()
        names = set(config.attacks) | ({"transfer"} if config.surrogate else set())
        if DEFAULT in names:
            names |= set(list_default_names(config.policy, config.surrogate))
        self._custom = config.custom_attacks or {}
        self._others = {
            label: attack for label, attack in self._custom.items() if not self._is_allowed(attack)
        }
        if not names - {"bit_flip"} and len(self._others) == len(self._custom):
            names.add("random")  # The worst case needs an attack within the threat.
        obstacles = {
            name: find_obstacle(name, config.policy, config.surrogate)
            for name in ATTACK_NAMES
            if name in names
        }
        self._names = [name for name, obstacle in obstacles.items() if not obstacle]
        self._skipped = {name: f"it {text}" for name, text in obstacles.items() if text}

    def list_stages(self) -> dict[str, Callable[[], None]]:
        """Returns the steps of the evaluation, in order, by their label on the progress bar."""
        searches = self._searches
        finders: dict[str, Callable[[], Choice]] = {
            "pgd_targeted": searches.choose_target,
            "policy_search": lambda: searches.search_linear_attack(self._target_return),
            "pa_ad": functools.partial(searches.train_attacker, "pa_ad"),
            "sa_rl": functools.partial(searches.train_attacker, "sa_rl"),
            "look_ahead": searches.choose_look_ahead,
        }
        return {
            "clean episodes": lambda: self._outputs.update(evaluate_clean(self._runner)),
            "one-step attacks": self._score_one_step_attacks,
            **{
                name: functools.partial(self._score_search, name, find_attack)
                for name, find_attack in finders.items()
                if name in self._names
            },
            "holdout episodes": self._confirm_worst,
            "other threats": self._score_other_threats,
        }

    def build_results(self) -> xr.Dataset:
        """Merges the stages' results, and attaches the metadata."""
        config = self._config
        return attach_metadata(
            xr.merge([self._scores.build_dataset(), self._outputs], join="exact"),
            config,
            self._runner.sweeps,
            **describe_agent(config),
            skipped=json.dumps(self._skipped),
        )

    def _score_one_step_attacks(self) -> None:
        config = self._config
        suite = build_one_step_attacks(config.budget, config.norm, config.surrogate)
        attacks = {name: suite[name] for name in self._names if name in ONE_STEP_NAMES}
        templates = [each for name in self._names for each in self._searches.list_templates(name)]
        self._runner.share_program([*attacks.values(), *templates])
        custom = {label: each for label, each in self._custom.items() if label not in self._others}
        # In one sweep with the user's code, the shared program would be compiled a second time.
        for group in (attacks, custom):
            choices = {name: Choice(attack) for name, attack in group.items()}
            self._scores.add_attacks(choices, _CURVE_NAMES)

    def _score_search(self, name: str, find_attack: Callable[[], Choice]) -> None:
        may_skip = name in SEARCH_NAMES and name not in self._config.attacks
        if may_skip and (reason := self._find_skip_reason()):
            self._skipped[name] = reason
        else:
            self._scores.add_attacks({name: find_attack()}, _CURVE_NAMES)

    def _find_skip_reason(self) -> str:
        """Returns why no search can lower the worst return, or "" if one might."""
        if self._outputs["clean_status"] != Status.OK:
            return "the clean evaluation failed"
        if self._config.budget == 0:
            return "the budget is 0"
        certified = self._outputs.get("certified_episodes")
        if certified is not None and certified.sel(scale=1) == 1:
            return "the certificate proves that no attack changes a scored episode"
        name, _, lowest = self._scores.find_worst()
        if lowest <= self._target_return:
            return (
                f"{name} is within {_MINIMUM_TOLERANCE:.0%} of the lowest possible return, "
                f"{self._config.return_limits.minimum:g}"
            )
        return ""

    @property
    def _target_return(self) -> float:
        """The return at which the searches stop."""
        if (minimum := self._config.return_limits.minimum) is None:
            return -math.inf
        clean_return = float(self._outputs["clean_returns"].mean())
        return minimum + _MINIMUM_TOLERANCE * (clean_return - minimum)

    def _confirm_worst(self) -> None:
        """Completes the worst attack's curve, scores it on further episodes, and records it."""
        runner, (name, _, _) = self._runner, self._scores.find_worst()
        if name != "look_ahead":  # It would search again at every scale.
            self._scores.add_attacks({name: self._scores.get_choice(name)}, (name,))
        self._check_minimum()
        attack = self._scores.get_attack(*self._scores.find_worst()[:2])
        holdout = runner.score_attacks({name: attack}, runner.seeds.holdout).isel(
            attack=0, drop=True
        )
        self._outputs.update({f"holdout_{name}": holdout[name] for name in ("returns", "status")})
        self._outputs.update(record_examples(runner, attack))

    def _check_minimum(self) -> None:
        minimum, returns = self._config.min_return, self._scores.build_dataset()["returns"]
        lowest = min(float(self._outputs["clean_returns"].min()), float(returns.min()))
        if minimum is not None and lowest < minimum:
            raise InputError(
                f"min_return={minimum} is above the return {lowest:g} of a scored episode; pass a "
                "return that no episode can fall below"
            )

    def _score_other_threats(self) -> None:
        if "bit_flip" in self._names:
            flips = {str(count): BitFlip(budget=count) for count in _FLIPPED_BIT_COUNTS}
            self._add_outputs("bit_", "bits", flips)
            self._outputs.coords["bits"] = list(_FLIPPED_BIT_COUNTS)
        if self._others:
            self._add_outputs("other_", "other", self._others)
        if self._config.smoothing is not None:
            self._outputs.update(bound_smoothed_policy(self._runner))

    def _add_outputs(self, prefix: str, dim: str, attacks: Mapping[str, Attack]) -> None:
        outputs = self._runner.score_attacks(attacks, self._runner.seeds.scoring)
        outputs = outputs.rename(attack=dim)
        self._outputs.update({f"{prefix}{name}": values for name, values in outputs.items()})

    def _is_allowed(self, attack: Attack) -> bool:
        """Returns whether the threat allows everything that `attack` may do."""
        norms = {self._config.norm, "l2"}  # An L2 ball lies within the L-infinity ball.
        is_within_ball = attack.norm in norms and attack.budget <= self._config.budget
        return is_within_ball and "action" not in attack.active_channels
