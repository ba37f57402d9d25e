"""`import_policy`: detects the format of an agent's file, and builds its policy."""

import os
from pathlib import Path
from typing import Literal

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import (
    UNIT_NAMES,
    EnvironmentLike,
    convert_to_environment,
    replace_unit,
)
from jaxrl_poison.deep.importers.agent import ImportedAgent
from jaxrl_poison.deep.importers.cleanrl import read_cleanrl_agent
from jaxrl_poison.deep.importers.conversion import check_spaces, convert_agent
from jaxrl_poison.deep.importers.files import (
    ZIP_MAGIC,
    open_archive,
    read_file,
    reject_corrupt_data,
)
from jaxrl_poison.deep.importers.normalisation import (
    Normalisation,
    find_normalisation,
    read_normalisation,
)
from jaxrl_poison.deep.importers.onnx_policy import read_onnx_agent
from jaxrl_poison.deep.importers.sb3 import read_sb3_agent
from jaxrl_poison.deep.importers.torch_files import LEGACY_MAGIC
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError, prefix_errors


def import_policy(
    path: str | os.PathLike[str],
    env: EnvironmentLike | None,
    *,
    vec_normalize: str | os.PathLike[str] | Literal[False] | None = None,
    units: Literal["raw", "std"] | None = None,
    deterministic: bool = True,
) -> Policy:
    """Imports an MLP policy, with its critic, from another library's file. Needs no Torch.

    No code from the file is run.

    Args:
        path: A zip of Stable-Baselines3 (DQN, A2C, PPO, SAC, TD3 or DDPG), a state dict of CleanRL
            (DQN, PPO, SAC, TD3 or DDPG), or an .onnx model.
        env: The environment that the agent was trained on, as `environment` accepts it.
        vec_normalize: The statistics of its observations: a pickled `VecNormalize` or
            `RunningMeanStd`, or an .npz with the arrays `mean` and `var`. By default they are
            looked for beside `path` and in the layout of RL Baselines3 Zoo. False uses none.
        units: The unit of budgets: "raw" observation units, or "std", each feature's standard
            deviation under random actions. Defaults to "raw", or to an `Environment`'s own unit.
        deterministic: Whether the policy takes the mode of its distribution, or samples from it.

    Returns:
        The policy, which takes raw observations.

    Raises:
        InputError: If the file is corrupt or too large, its architecture is unsupported or does not
            fit `env`, or it shows that observations were normalised and no statistics are found.
    """
    path, env = Path(path), _apply_units(env, units)
    if not (vec_normalize is None or vec_normalize is False):
        if not isinstance(vec_normalize, str | os.PathLike):
            raise InputError(f"vec_normalize must be a path or False, got {vec_normalize!r:.60}")
        vec_normalize = Path(vec_normalize)
    with prefix_errors(path):
        agent = _read_agent(path, env)
        check_spaces(agent, env)
        normalisation = _get_normalisation(agent, path, vec_normalize)
        return convert_agent(agent, env, normalisation, deterministic)


def _apply_units(env: EnvironmentLike | None, units: str | None) -> Environment:
    if units not in (None, *UNIT_NAMES):
        raise InputError(f"units must be 'raw' or 'std', got {units!r}")
    if env is None:
        raise InputError("an imported agent requires env (--env), such as CartPole-v1")
    converted = convert_to_environment(env, unit="raw")
    return converted if units is None else replace_unit(converted, units)


def _read_agent(path: Path, env: Environment) -> ImportedAgent:
    content = read_file(path)
    if content.startswith(ZIP_MAGIC):
        with reject_corrupt_data("a complete zip archive"):
            archive = open_archive(content)
        if "policy.pth" in archive.namelist():
            return read_sb3_agent(archive)
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return read_cleanrl_agent(content)
        raise InputError(
            "the zip has no policy.pth at its top level; pass the file that Stable-Baselines3's "
            "model.save wrote"
        )
    if content.startswith(LEGACY_MAGIC):
        return read_cleanrl_agent(content)
    if path.suffix.lower() == ".onnx":
        return read_onnx_agent(content, path.parent, env.is_continuous)
    if content.startswith(b"version https://git-lfs"):
        raise InputError("the file is a Git LFS pointer; run: git lfs pull")
    raise InputError(
        "the file is corrupt, or of an unknown format; pass a zip of Stable-Baselines3, a state "
        "dict that torch.save wrote, or an .onnx model"
    )


def _get_normalisation(
    agent: ImportedAgent, path: Path, vec_normalize: Path | Literal[False] | None
) -> Normalisation | None:
    if isinstance(vec_normalize, Path):
        if agent.normalisation is not None:
            raise InputError("the graph scales its own input; omit vec_normalize (--vec-normalize)")
        return read_normalisation(vec_normalize)
    if vec_normalize is False or agent.normalisation is not None:
        return agent.normalisation
    return find_normalisation(path, agent.evidence)
