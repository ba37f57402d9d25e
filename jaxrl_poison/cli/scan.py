"""The `jaxrl-poison scan` command."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from jaxrl_poison.cli.agent_options import AgentOptions
from jaxrl_poison.cli.options import OutputOptions, make_flag_config
from jaxrl_poison.cli.runtime import BackendOptions
from jaxrl_poison.cli.study_runner import run_study
from jaxrl_poison.errors import InputError


@dataclass(kw_only=True)
class ScanCommand(AgentOptions, BackendOptions, OutputOptions):
    """Search an agent for a backdoor, and recover its likely trigger and target action."""

    # The output of study calibration --json. Default: the package's calibration for this
    # environment and agent, if it has one.
    calibration: Annotated[Path | None, make_flag_config("FILE")] = None
    # Three or more agents without a backdoor, trained like AGENT, to calibrate on instead. With 19,
    # the false positive rate is 5%. Default: none.
    references: Annotated[tuple[Path, ...], make_flag_config("AGENT AGENT ...")] = ()
    # Random seed of the episodes.
    seed: int = 0

    def run(self) -> None:
        from jaxrl_poison.deep.detectors.calibration import Calibration
        from jaxrl_poison.studies import scan

        policy, calibration = self.load_policy(), None
        if self.calibration is not None:
            with self.prefix_flag_errors("calibration"):
                calibration = Calibration.read(self.calibration)
        if self.references and (self.vec_normalize or "none").lower() != "none":
            raise InputError(
                f"{self.format_flags('vec_normalize')} would also apply to --references; save each "
                "agent's statistics beside it, and remove the flag"
            )
        references = tuple(replace(self, checkpoint=path).load_policy() for path in self.references)
        config = scan.Config(
            policy=policy, calibration=calibration, references=references, seed=self.seed
        )
        run_study(scan, config, f"scan-{policy.env.name}", self)
