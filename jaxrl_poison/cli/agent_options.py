"""The flags that load a trained or an imported agent."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from jaxrl_poison.cli.command import Command
from jaxrl_poison.cli.options import make_flag_config
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    from jaxrl_poison.deep import Policy


@dataclass(kw_only=True)
class AgentOptions(Command):
    """Flags that load a policy."""

    POSITIONAL_FIELD = "checkpoint"

    # A checkpoint directory, the output directory of train, or a file from Stable-Baselines3
    # (.zip), CleanRL (.cleanrl_model) or ONNX (.onnx).
    checkpoint: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="AGENT")]
    # The environment: a gymnax name, gymnasium:ID, or your own as module:object. Required for a
    # file. Default: the checkpoint's.
    env: Annotated[str | None, make_flag_config("NAME")] = None
    # The VecNormalize statistics of a Stable-Baselines3 agent, or none to use none. Default: the
    # file beside the agent, as the RL Zoo saves it.
    vec_normalize: Annotated[str | None, make_flag_config("FILE")] = None

    def load_policy(self) -> Policy:
        """Imports the file, or loads the checkpoint."""
        from jaxrl_poison.deep import load
        from jaxrl_poison.deep.importers.loading import import_policy

        if self.checkpoint.is_file():
            uses_none = (self.vec_normalize or "").lower() == "none"
            statistics: str | Literal[False] | None = False if uses_none else self.vec_normalize
            return import_policy(self.checkpoint, self.env, vec_normalize=statistics)
        policy = load(self.checkpoint, env=self.env)
        if self.vec_normalize is not None:
            raise InputError(
                f"{self.format_flags('vec_normalize')} is for an imported file, and a checkpoint "
                "holds its own statistics; remove it"
            )
        return policy
