"""Reads the statistics by which an agent's observations were normalised, and finds their file."""

import io
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import yaml
from jaxtyping import Float

from jaxrl_poison.deep.importers.files import (
    ZIP_MAGIC,
    check_size,
    open_archive,
    read_file,
    read_member,
    reject_corrupt_data,
)
from jaxrl_poison.deep.importers.pickles import convert_to_array, parse_pickle
from jaxrl_poison.errors import InputError, format_items, prefix_errors

AGENT_SUFFIXES = (".zip", ".cleanrl_model", ".onnx", ".pt", ".pth")

# The defaults of VecNormalize, which CleanRL's wrappers share.
_DEFAULT_SETTINGS = {"epsilon": 1e-8, "clip_obs": 10.0}
_ZOO_CHECKPOINT_STEM = re.compile(r"best_model|rl_model_\d+_steps")
_MAX_CONFIG_BYTES = 2**16
_REMEDY = (
    "pass the file of its statistics as vec_normalize (--vec-normalize FILE), or, if its "
    "observations were not normalised, vec_normalize=False (--vec-normalize none)"
)

type _Features = Float[np.ndarray, " features"]


class Normalisation(NamedTuple):
    """The map from a raw observation x to a network's input, clip((x - mean) * scale, +-limit)."""

    mean: _Features
    scale: _Features
    limit: float

    def apply(self, observations: Float[np.ndarray, "batch features"]) -> np.ndarray:
        """Returns the network's input for a batch of flat raw observations."""
        return np.clip((observations - self.mean) * self.scale, -self.limit, self.limit)


class NormalisationEvidence(NamedTuple):
    """What an agent's file shows about normalisation in training.

    Attributes:
        verdict: Whether observations were normalised.
        reason: If they were, a clause that says how the file shows it.
        example: Flat raw observations, and what the agent received for them if it was normalised.
    """

    verdict: Literal["used", "unused", "unknown"] = "unknown"
    reason: str = ""
    example: tuple[np.ndarray, np.ndarray] | None = None


def read_normalisation(path: Path) -> Normalisation | None:
    """Reads a pickled `VecNormalize` or `RunningMeanStd`, or an .npz of `mean` and `var`.

    Returns:
        The statistics, or None for a `VecNormalize` that normalised only rewards.

    Raises:
        InputError: If the file is missing or corrupt, or its statistics are invalid.
    """
    with prefix_errors(f"vec_normalize={path}"):
        content = read_file(path)
        with reject_corrupt_data("a VecNormalize pickle or an .npz with the arrays mean and var"):
            arrays = _read_npz(content) if content.startswith(ZIP_MAGIC) else _read_pickle(content)
            if arrays is None:
                return None
            mean, variance = (np.asarray(arrays[name], float).ravel() for name in ("mean", "var"))
            epsilon, limit = (float(arrays.get(*item)) for item in _DEFAULT_SETTINGS.items())
        is_finite = np.isfinite(mean).all() and np.isfinite(variance).all()
        if mean.shape != variance.shape or not (is_finite and (variance + epsilon > 0).all()):
            raise InputError("mean and var must be finite and of one shape, with var + epsilon > 0")
        if not limit > 0:
            raise InputError(f"clip_obs must be above 0, got {limit}")
    return Normalisation(mean, 1 / np.sqrt(variance + epsilon), limit)


def _read_pickle(content: bytes) -> dict[str, np.ndarray] | None:
    settings = parse_pickle(io.BytesIO(content)).state
    if not settings.get("norm_obs", True):
        return None
    moments = settings["obs_rms"] if "obs_rms" in settings else None
    if type(moments) is dict:
        raise InputError("the statistics are of Dict observations, which are not supported")
    values = settings | (moments.state if moments is not None else {})
    names = ("mean", "var", *_DEFAULT_SETTINGS)
    return {name: convert_to_array(values[name]) for name in names if name in values}


def _read_npz(content: bytes) -> dict[str, np.ndarray]:
    archive, arrays = open_archive(content), {}
    for name in ("mean", "var", *_DEFAULT_SETTINGS):
        if f"{name}.npy" in archive.namelist():
            file = io.BytesIO(read_member(archive, f"{name}.npy"))
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            check_size(name, abs(int(np.prod(shape, dtype=float))) * dtype.itemsize)
            arrays[name] = np.load(io.BytesIO(file.getvalue()), allow_pickle=False)
    return arrays


def find_normalisation(agent_path: Path, evidence: NormalisationEvidence) -> Normalisation | None:
    """Finds and reads an agent's statistics, in the layout of RL Baselines3 Zoo or beside it.

    Args:
        agent_path: The agent's file.
        evidence: What that file shows.

    Returns:
        The statistics, or None if nothing shows that observations were normalised.

    Raises:
        InputError: If the statistics are missing, or cannot be told from another agent's.
    """
    zoo_directories = _list_zoo_directories(agent_path)
    neighbours = sorted(filter(_is_vec_normalize_file, agent_path.parent.glob("*.pkl")))
    agent_name = _simplify_name(agent_path)
    own_files = [path for path in neighbours if _simplify_name(path) == agent_name]
    own_files += [directory / "vecnormalize.pkl" for directory in zoo_directories]
    if own_file := next(filter(Path.is_file, own_files), None):
        return read_normalisation(own_file)
    if evidence.verdict == "unused":
        return None
    for directory in (*zoo_directories, agent_path.parent):
        if _enables_normalisation(config_path := directory / "config.yml"):
            evidence = evidence._replace(verdict="used", reason=f"{str(config_path)!r} enables it")
    return _select_neighbour(agent_path, neighbours, evidence)


def _select_neighbour(
    agent_path: Path, paths: list[Path], evidence: NormalisationEvidence
) -> Normalisation | None:
    """Reads the one of the files beside the agent that belongs to it."""
    if evidence.example is not None:
        raw, received = evidence.example
        for statistics in filter(None, map(read_normalisation, paths)):
            has_equal_size = statistics.mean.shape == raw.shape[1:]
            if has_equal_size and np.allclose(statistics.apply(raw), received, 1e-4, 1e-5):
                return statistics
    has_other_agents = any(
        path.suffix in AGENT_SUFFIXES and path.stem != agent_path.stem
        for path in agent_path.parent.iterdir()
    )
    if len(paths) == 1 and (evidence.verdict == "used" or not has_other_agents):
        return read_normalisation(paths[0])
    if paths:
        names = format_items([path.name for path in paths])
        raise InputError(f"cannot tell whether {names} belongs to this agent; {_REMEDY}")
    if evidence.verdict == "used":
        raise InputError(f"the agent was trained with normalisation ({evidence.reason}); {_REMEDY}")
    return None


def _list_zoo_directories(agent_path: Path) -> list[Path]:
    """Returns the zoo's directory of settings, which is named after the environment."""
    if _ZOO_CHECKPOINT_STEM.fullmatch(agent_path.stem):
        markers = (
            *agent_path.parent.glob("*/config.yml"),
            *agent_path.parent.glob("*/vecnormalize.pkl"),
        )
        directories = {path.parent for path in markers}
        return list(directories) if len(directories) == 1 else []
    return [agent_path.parent / agent_path.stem]


def _is_vec_normalize_file(path: Path) -> bool:
    """Returns whether the pickle's first class is `VecNormalize`, whatever the file's name."""
    if re.search("vec.?norm", path.name, re.IGNORECASE):
        return True  # Also a truncated one, which must be reported.
    try:
        with path.open("rb") as file:
            return b"VecNormalize" in file.read(128)
    except OSError:
        return False


def _simplify_name(path: Path) -> str:
    """Maps `rl_model_5_steps.zip` and `rl_model_vecnormalize_5_steps.pkl` to one name."""
    return re.sub(r"vec.?norm(ali[sz]e)?|[\W_]", "", path.stem.lower())


def _enables_normalisation(config_path: Path) -> bool:
    """Returns whether the `normalize` entry of a zoo's config.yml covers observations."""
    if not config_path.is_file() or config_path.stat().st_size > _MAX_CONFIG_BYTES:
        return False
    try:
        # BaseLoader ignores tags, and builds only strings, lists and dictionaries.
        config = yaml.load(config_path.read_bytes(), yaml.BaseLoader)
        # The zoo dumps an OrderedDict, whose one argument is the list of its items.
        value = dict(config[0] if isinstance(config, list) else config)["normalize"]
    except yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError:
        return False  # The file is another program's.
    if isinstance(value, dict):
        value = value.get("norm_obs", "true")
    is_disabled = isinstance(value, str) and re.search(r"(?i)(^|norm_obs\W+)(false|null)", value)
    return not is_disabled
