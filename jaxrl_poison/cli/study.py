"""The `jaxrl-poison study` command."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal, cast

import tyro

from jaxrl_poison.cli.options import OptionalInt, OutputOptions, make_flag_config
from jaxrl_poison.cli.runtime import DistributedOptions
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    from jaxrl_poison.spec import Spec
    from jaxrl_poison.studies._common.protocol import DeepPresetStudy

ArenaKind = Annotated[Literal["tabular", "deep"] | None, make_flag_config("{tabular,deep}")]

_AGENT_STUDIES = ("backdoors", "calibration")
_DEEP_STUDIES = ("resilience", "deep-arena", *_AGENT_STUDIES)


@dataclass(kw_only=True)
class StudyCommand(DistributedOptions, OutputOptions):
    """Run a preset experiment: a replication of a paper, or an attack-defence comparison."""

    POSITIONAL_FIELD = "name"

    # Name of the study.
    name: tyro.conf.Positional[
        Literal[
            "random-walk",
            "theorems",
            "reservoir",
            "resilience",
            "arena",
            "backdoors",
            "calibration",
        ]
    ]
    # Run the reduced preset, as a smoke test.
    quick: bool = False
    # Whether the arena compares tabular or deep methods. Default: tabular, or deep with --env.
    half: ArenaKind = None
    # Environment of resilience, backdoors, calibration and the deep arena. Default:
    # Breakout-MinAtar.
    env: Annotated[str | None, make_flag_config("ENV")] = None
    # Kind of agent in backdoors and calibration. Default: ppo.
    agent: Annotated[Literal["dqn", "ppo"] | None, make_flag_config("{dqn,ppo}")] = None
    # Number of random seeds; in backdoors, for each attack. Default: the study's preset.
    seeds: OptionalInt = None

    def run(self) -> None:
        name = self._resolve_study_name()
        module = import_module(f"jaxrl_poison.studies.{name.replace('-', '_')}")
        study = cast("DeepPresetStudy[Spec]", module)
        if self.env:
            from jaxrl_poison import deep

            # The environment is resolved first, so that its errors are attributed to --env.
            with self.prefix_flag_errors("env"):
                deep.environment(self.env)
        config = study.configure(self.quick, self.seeds, **self.get_overrides("env", "agent"))
        run_study(study, config, name, self)

    def _resolve_study_name(self) -> str:
        """Returns the name of the study's module, with hyphens for underscores."""
        if self.half and self.name != "arena":
            raise InputError(
                f"--half {self.half} is for the study arena, not {self.name}; remove it"
            )
        if self.env == "":
            raise InputError("--env is empty; name an environment, or remove the flag")
        half = self.half or ("deep" if self.env else "tabular")
        name = f"{half}-arena" if self.name == "arena" else self.name
        if self.env and name not in _DEEP_STUDIES:
            raise InputError(
                f"{self.format_flags('env')}: the study {name} takes no environment; remove it"
            )
        if self.agent and name not in _AGENT_STUDIES:
            raise InputError(
                f"{self.format_flags('agent')}: the study {name} has a fixed agent; remove it"
            )
        return name
