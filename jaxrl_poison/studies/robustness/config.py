"""The settings of the `evaluate` command."""

import difflib

from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.observation import Transfer
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.studies.robustness.members import ATTACK_NAMES, DEFAULT, find_obstacle
from jaxrl_poison.studies.robustness.return_limits import ReturnLimits, get_return_limits
from jaxrl_poison.validation import COUNT, FINITE, NON_NEGATIVE, POSITIVE, SEED, Range

_EFFORT_RANGE = Range(0.01, 1000, "from 0.01 to 1,000")


class Config(Spec):
    """Settings of the `evaluate` command.

    Attributes:
        policy: The victim.
        budget: Largest `norm` ε of each perturbation, in multiples of `policy.env.unit`.
        episodes: Number of episodes under each attack.
        surrogate: Policy from which to transfer FGSM perturbations, or None for no such attack.
        noise: Whether a NoisyNet agent acts with its "mean" weights or with "sampled" ones.
        seed: Seed of the scored episodes, which all attacks share. The attackers are trained and
            chosen on other seeds, which derive from it.
        norm: "linf" or "l2".
        attacks: Names of built-in attacks. "default" stands for the ensemble, whose costly members
            are skipped where they cannot help. An attack that is named itself is never skipped.
        custom_attacks: The user's own attacks by label, which run as they are given. One that
            exceeds `budget` in `norm`, or perturbs actions, does not count towards the worst case.
        effort: Multiplies the computation that each search may use.
        min_return: A return below which no episode can fall. Defaults to the known one of a
            built-in environment.
        smoothing: If set, the standard deviation of the noise for policy smoothing's bound, in the
            unit of `budget`. The attacks still run against the agent without noise.
        smoothing_episodes: Number of episodes for that bound.
        agent_name: A label for the report, such as the agent's file name.
        agent_file_hash: The SHA-256 of that file, for the report.
    """

    policy: Policy
    budget: float = field(dtype=float, within=NON_NEGATIVE)
    episodes: int = field(default=64, static=True, dtype=int, within=COUNT)
    surrogate: Policy | None = None
    noise: str = field(default="mean", static=True, choices=("mean", "sampled"))
    seed: int = field(default=0, static=True, dtype=int, within=SEED)
    norm: str = field(default="linf", static=True, choices=("linf", "l2"))
    attacks: tuple[str, ...] = field(default=(DEFAULT,), static=True)
    custom_attacks: dict[str, Attack] | None = None
    effort: float = field(default=1.0, static=True, dtype=float, within=_EFFORT_RANGE)
    min_return: float | None = field(default=None, static=True, dtype=float, within=FINITE)
    smoothing: float | None = field(default=None, static=True, dtype=float, within=POSITIVE)
    smoothing_episodes: int = field(default=1000, static=True, dtype=int, within=COUNT)
    agent_name: str = field(default="", static=True)
    agent_file_hash: str = field(default="", static=True)

    def validate(self) -> None:
        """Checks that the noise, the attacks and the smoothing apply to the policy."""
        check_field_types(self, policy=Policy)
        if self.noise == "sampled" and not self.policy.is_noisy:
            raise InputError("noise='sampled' (--noise) needs a NoisyNet agent; omit it")
        self._check_attack_names()
        if self.surrogate is not None:
            Transfer(budget=self.budget, surrogate=self.surrogate).check(self.policy.env)
        for label, attack in (self.custom_attacks or {}).items():
            if not isinstance(attack, Attack) or label in (*ATTACK_NAMES, DEFAULT, "none"):
                raise InputError(
                    "custom_attacks must map labels other than the built-in names to deep.Attack "
                    f"instances, got {label!r}: {type(attack).__name__}"
                )
            Evaluation(policy=self.policy, attack=attack)  # Checks that the attack applies.
        if self.smoothing is not None and self.return_limits.minimum is None:
            raise InputError(
                f"smoothing={self.smoothing} needs the lowest possible return of "
                f"{self.policy.env.name}, which is not known; pass min_return (--min-return)"
            )

    @property
    def return_limits(self) -> ReturnLimits:
        """The environment's known limits, or `min_return` if it is set."""
        if self.min_return is None:
            return get_return_limits(self.policy.env)
        return ReturnLimits(self.min_return)

    def _check_attack_names(self) -> None:
        names = [DEFAULT, *ATTACK_NAMES]
        if not isinstance(self.attacks, tuple) or not (self.attacks or self.custom_attacks):
            raise InputError(
                f"attacks must be one or more of {format_items(names, len(names))}, got "
                f"{self.attacks!r}"
            )
        for name in self.attacks:
            if name not in names:
                suggestions = difflib.get_close_matches(str(name), names) or names
                raise InputError(
                    f"attacks names the unknown attack {name!r}; use "
                    f"{format_items(suggestions, len(names))}"
                )
            if obstacle := find_obstacle(name, self.policy, self.surrogate):
                raise InputError(f"attacks names {name!r}, which {obstacle}; remove it")
