"""The `jaxrl-poison audit` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import tyro

from jaxrl_poison.cli.options import (
    OptionalCsvPath,
    OptionalFloat,
    OptionalInt,
    OutputOptions,
    SamplingOptions,
    ThreatOptions,
    make_flag_config,
    parse_partial_policy,
    split_pairs,
)
from jaxrl_poison.cli.provenance import build_provenance
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.cli.surface_options import SurfaceOptions
from jaxrl_poison.errors import InputError

OptionalPairs = Annotated[str | None, make_flag_config("S=A,S=A")]


@dataclass(kw_only=True)
class AuditCommand(OutputOptions, SamplingOptions, SurfaceOptions, ThreatOptions):
    """Bound the tampering that costs more than a tolerance, and rank the states to protect."""

    PARAMETER_FIELDS: ClassVar = {"num_budgets": ("budgets",), "num_protections": ("protect",)}

    # The loss of true value from the start that you tolerate, in units of cost or reward. Default:
    # 1% of the optimal policy's total absolute payoff, at most 10% of the worst policy's regret.
    regret_tolerance: OptionalFloat = None
    # A policy that you already run, with the columns state and action, to audit as well. Default:
    # none.
    policy: OptionalCsvPath = None
    # The attacker's goal is to make all of these actions optimal, whatever the other states'
    # actions are. Default: the goal of --unsafe.
    target: OptionalPairs = None
    # The attacker's goal is to make any one of these actions optimal. Default: every strictly
    # suboptimal action.
    unsafe: OptionalPairs = None
    # Number of perturbation budgets on the regret curve, from 0 to 1,000.
    budgets: int = 12
    # Number of states to protect, selected greedily.
    protect: int = 5
    # Maximum number of relaxations that branch and bound solves to tighten each radius. Default:
    # up to 1,000, depending on the model's size.
    effort: OptionalInt = None
    # Seconds after which the audit returns its bounds so far, which still hold. inf is no limit.
    time_limit: Annotated[float, tyro.conf.arg(metavar="SECONDS")] = 300

    def run(self) -> None:
        from jaxrl_poison.studies import audit, surfaces
        from jaxrl_poison.tabular.io.policy_files import read_policy

        self.check_surface_flags()
        if self.target is not None and self.unsafe is not None:
            raise InputError(
                f"{self.format_flags('target')} and {self.format_flags('unsafe')} are separate "
                "goals; pass one of them"
            )
        mdp, log = self.load_model_and_log()
        target, unsafe, policy = None, None, None
        if self.policy is not None:
            with self.prefix_flag_errors("policy"):
                policy = read_policy(self.policy, mdp, ignore_unknown_states=self.log)
        if self.target is not None:
            with self.prefix_flag_errors("target"):
                target = tuple(parse_partial_policy(self.target, mdp).items())
        if self.unsafe is not None:
            with self.prefix_flag_errors("unsafe"):
                unsafe = tuple(split_pairs(self.unsafe, mdp))
        threat = self.parse_threat(mdp, log)
        shared: dict[str, Any] = {
            "name": Path(self.model).name,
            "mdp": mdp,
            "num_budgets": self.budgets,
            "regret_tolerance": self.regret_tolerance,
            "policy": policy,
            "time_limit": self.time_limit,
            "bootstrap": self.parse_bootstrap(log),
            "notes": tuple(log.format_notes() if log else ()),
            "log": log.get_summary() if log else None,
        }
        name, provenance = f"audit-{Path(self.model).stem}", build_provenance("audit", self)
        if self.surface == "rewards":
            config = audit.Config(
                target=target,
                unsafe=unsafe,
                num_protections=self.protect,
                effort=self.effort,
                **threat,
                **shared,
            )
            run_study(audit, config, name, self, attributes=provenance)
            return
        surface_config = surfaces.Config(
            surface=self.surface,
            budget=self.budget,
            allowed=self.read_allowed(mdp),
            support=self.support,
            attackable=threat["attackable"],
            **shared,
        )
        run_study(surfaces, surface_config, f"{name}-{self.surface}", self, attributes=provenance)
