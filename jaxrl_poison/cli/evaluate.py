"""The `jaxrl-poison evaluate` command."""

import hashlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import tyro

from jaxrl_poison.cli.agent_options import AgentOptions
from jaxrl_poison.cli.options import OptionalFloat, OptionalInt, OutputOptions, make_flag_config
from jaxrl_poison.cli.runtime import DistributedOptions
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    from jaxrl_poison.deep import Attack, Environment, Policy

_DEFAULT_RAW_BUDGET = 0.05


@dataclass(kw_only=True)
class EvaluateCommand(AgentOptions, DistributedOptions, OutputOptions):
    """Find an agent's lowest return under an ensemble of attacks, and certify its actions."""

    PARAMETER_FIELDS: ClassVar = {"deterministic": ("sample",), "custom_attacks": ("attacks",)}

    # Bound (epsilon) on the norm of each observation's perturbation, in --units. Default: 0.3
    # standard deviations or 0.05 raw units; 0.03 of a cell on MinAtar, and 1/255 of the range on
    # Atari.
    budget: OptionalFloat = None
    # Unit of the budget: raw observation units, or each feature's standard deviation under random
    # actions. Default: raw for a file, and a checkpoint's own.
    units: Annotated[Literal["raw", "std"] | None, make_flag_config("{raw,std}")] = None
    # Norm of the perturbation. linf is the max norm.
    norm: Literal["linf", "l2"] = "linf"
    # Attacks to run: default (the ensemble), random, fgsm, pgd, pgd_margin, pgd_worst,
    # pgd_averaged, timed, mad, critic, transfer, pgd_targeted, policy_search, pa_ad, sa_rl,
    # look_ahead, bit_flip, or your own as module:object.
    attacks: Annotated[str, tyro.conf.arg(metavar="A,B")] = "default"
    # Multiplies the computation of policy_search, pa_ad, sa_rl and look_ahead.
    effort: float = 1.0
    # Number of episodes for each attack. Default: 64, or 8 on Atari.
    episodes: OptionalInt = None
    # Agent on which the transfer attack is computed. Default: no transfer attack.
    surrogate: Annotated[Path | None, make_flag_config("AGENT")] = None
    # Let the agent sample its actions, instead of taking the most probable one.
    sample: bool = False
    # Whether a NoisyNet agent acts with its mean weights or with sampled weights.
    noise: Literal["mean", "sampled"] = "mean"
    # Also bound the return of the agent with Gaussian noise of this size, in --units, on its
    # observations (policy smoothing). That bound's L2 budget covers a whole episode. Default: no
    # such bound.
    smoothing: Annotated[float | None, make_flag_config("SIGMA")] = None
    # Number of episodes for --smoothing.
    smoothing_episodes: int = 1000
    # A return below which no episode can fall. The searches stop there, and --smoothing needs it.
    # Default: known for the classic control tasks and MinAtar.
    min_return: OptionalFloat = None
    # Random seed of the episodes and the attacks.
    seed: int = 0

    def run(self) -> None:
        from jaxrl_poison import deep
        from jaxrl_poison.studies import robustness

        if self.smoothing is None and self.get_overrides("smoothing_episodes"):
            raise InputError("--smoothing-episodes has no effect alone; add --smoothing SIGMA")
        policy = self._load_policy()
        budget = _get_default_budget(policy.env) if self.budget is None else self.budget
        episodes = deep.preset(policy.env).num_episodes if self.episodes is None else self.episodes
        items = dict.fromkeys(filter(None, map(str.strip, self.attacks.split(","))))
        with self.prefix_flag_errors("attacks"):
            custom = {item: _load_attack(item, budget, self.norm) for item in items if ":" in item}
        config = robustness.Config(
            policy=policy,
            budget=budget,
            episodes=episodes,
            surrogate=self._load_surrogate(policy.env),
            attacks=tuple(item.lower().replace("-", "_") for item in items if item not in custom),
            custom_attacks=custom or None,
            **_identify_file(self.checkpoint),
            **self.get_overrides(
                "noise", "seed", "norm", "effort", "min_return", "smoothing", "smoothing_episodes"
            ),
        )
        name = f"evaluate-{policy.env.name}"
        run_study(robustness, config, name, self)

    def _load_policy(self) -> Policy:
        from jaxrl_poison.deep.environments.construction import replace_unit

        policy = self.load_policy()
        if self.units is not None:
            policy = policy.replace(env=replace_unit(policy.env, self.units))
        return policy.replace(deterministic=False) if self.sample else policy

    def _load_surrogate(self, env: Environment) -> Policy | None:
        from jaxrl_poison.deep import load
        from jaxrl_poison.deep.importers.loading import import_policy

        if self.surrogate is None:
            return None
        with self.prefix_flag_errors("surrogate"):
            if self.surrogate.is_file():
                return import_policy(self.surrogate, env)
            return load(self.surrogate, env=self.env)


def _identify_file(path: Path) -> dict[str, Any]:
    """Returns the fields of `Config` that label an imported agent, and none for a checkpoint."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"agent_name": path.name, "agent_file_hash": digest}


def _get_default_budget(env: Environment) -> float:
    """Returns the preset's budget, converted from the unit in which it is stated to `env.unit`."""
    import numpy as np

    from jaxrl_poison.deep import preset

    if np.ndim(env.input_unit) == np.ndim(env.unit) == 0:
        return preset(env).budget * float(env.input_unit / env.unit)
    return _DEFAULT_RAW_BUDGET if np.all(env.unit == 1) else preset(env).budget


def _load_attack(reference: str, budget: float, norm: str) -> Attack:
    """Imports a subclass of `Attack`, an instance, or a function of `budget` that returns one."""
    from jaxrl_poison.deep import Attack
    from jaxrl_poison.deep.references import import_object

    attack = import_object(reference)
    if not isinstance(attack, Attack) and callable(attack):
        try:
            inspect.signature(attack).bind(budget=budget)
        except TypeError as error:
            raise InputError(
                f"{reference} cannot be called with only budget= ({error}); give its other "
                "fields defaults, or name an instance"
            ) from None
        attack = attack(budget=budget)
    if not isinstance(attack, Attack):
        raise InputError(
            f"{reference} must be a subclass of deep.Attack, an instance, or a function of budget "
            f"that returns one, got {type(attack).__name__}"
        )
    # Another norm than the default is the attack's own choice, which may have its own budget.
    return attack.replace(budget=budget, norm=norm) if attack.norm == "linf" else attack
