"""`Calibration`: the baseline and the threshold that clean agents give to a scan."""

import json
import math
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison.deep.checkpoints.schema import encode_policy
from jaxrl_poison.deep.detectors.anomaly import Baseline
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.sweeps.storage.settings import find_differences
from jaxrl_poison.validation import FINITE, POSITIVE

MIN_AGENT_COUNT = 3
_FALSE_POSITIVE_RATE = 0.05
_RETURN_TOLERANCE = 0.25
_DECIMALS = 3
_IDENTITY_KEYS = ("env", "agent", "architecture", "defence", "own", "input_unit", "deterministic")
_ARRAY_NAMES = ("scores", "returns", "mean", "deviation")


class Calibration(Spec):
    """What clean agents of one kind look like to a scan.

    Attributes:
        mean: `[features, levels, actions]` their mean `effect`, as in `FeatureEffects`.
        deviation: Its standard deviation among them, with a floor.
        scores: `[agents]` the score of each against the others.
        returns: `[agents]` the clean return of each.
        identity: The JSON of the environment's and the agents' settings. If empty, any match.
    """

    mean: Float[np.ndarray, "features levels actions"] = field(dtype=float, within=FINITE)
    deviation: Float[np.ndarray, "features levels actions"] = field(dtype=float, within=POSITIVE)
    scores: Float[np.ndarray, " agents"] = field(dtype=float, within=FINITE)
    returns: Float[np.ndarray, " agents"] = field(dtype=float, within=FINITE)
    identity: str = field(default="", static=True)

    def validate(self) -> None:
        """Checks the shapes."""
        shapes = {name: np.shape(getattr(self, name)) for name in _ARRAY_NAMES}
        is_valid = shapes["mean"] == shapes["deviation"] and len(shapes["mean"]) == 3
        if not is_valid or not shapes["scores"] == shapes["returns"] >= (MIN_AGENT_COUNT,):
            raise InputError(f"the arrays of the calibration have the shapes {shapes}; rebuild it")

    @classmethod
    def from_effects(
        cls,
        effects: Float[np.ndarray, "agents features levels actions"],
        returns: Float[np.ndarray, " agents"],
        identity: str = "",
    ) -> Self:
        """Calibrates on clean agents.

        Args:
            effects: The output `effect` of `FeatureEffects` for each.
            returns: Their output `clean_return`.
            identity: The result of `get_identity` for any of them.

        Returns:
            The calibration, rounded as its file is.

        Raises:
            InputError: If there are fewer than three agents.
        """
        check_agent_count(len(effects))
        effects = np.asarray(effects, float)
        scores = [
            Baseline.from_clean_agents(np.delete(effects, index, 0)).find_anomaly(effect).score
            for index, effect in enumerate(effects)
        ]
        arrays = (scores, np.asarray(returns, float), *Baseline.from_clean_agents(effects))
        rounded = (np.round(array, _DECIMALS) + 0.0 for array in arrays)
        return cls(identity=identity, **dict(zip(_ARRAY_NAMES, rounded, strict=True)))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Reads the JSON that `jaxrl-poison study calibration --json` prints.

        Args:
            path: The file.

        Returns:
            The calibration.

        Raises:
            InputError: If the file holds something else.
        """
        with prefix_errors(path):
            try:
                content = json.loads(Path(path).read_bytes())
                arrays = {name: content[name] for name in _ARRAY_NAMES}
                identity = json.dumps(dict(content["identity"]))
            except ValueError, KeyError, TypeError:
                raise InputError(
                    "not a calibration; pass the output of `study calibration --json`"
                ) from None
            return cls(identity=identity, **arrays)

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON object that `read` reads."""
        arrays = {name: getattr(self, name).tolist() for name in _ARRAY_NAMES}
        return {"identity": json.loads(self.identity or "{}"), **arrays}

    @property
    def baseline(self) -> Baseline:
        """The effects to expect."""
        return Baseline(self.mean, self.deviation)

    @property
    def threshold(self) -> float:
        """The score above which an agent is flagged: the highest clean one, up to 38 agents."""
        return float(np.sort(self.scores)[-self._threshold_rank])

    @property
    def false_positive_rate(self) -> float:
        """The expected fraction of new clean agents above `threshold`: 5% with 19 agents."""
        return self._threshold_rank / (len(self.scores) + 1)

    def covers_return(self, clean_return: float) -> bool:
        """Tests whether an agent is trained about as far as the clean ones.

        Args:
            clean_return: The agent's mean return.

        Returns:
            False if it is more than a quarter below their lowest.
        """
        lowest = self.returns.min()
        return bool(clean_return >= lowest - _RETURN_TOLERANCE * abs(lowest))

    def find_mismatches(self, policy: Policy) -> list[str]:
        """Compares a policy's settings with those of the clean agents.

        Args:
            policy: The policy to scan.

        Returns:
            The paths of the settings that differ, such as "agent.hidden".
        """
        if not (expected := json.loads(self.identity or "{}")):
            return []
        if policy.agent is None:
            return ["agent"]
        return find_differences(expected, json.loads(get_identity(policy)))

    @property
    def _threshold_rank(self) -> int:
        return max(1, math.floor(_FALSE_POSITIVE_RATE * (len(self.scores) + 1)))


def check_agent_count(count: int) -> None:
    """Raises InputError if `count` clean agents are too few for leave-one-out deviations."""
    if count < MIN_AGENT_COUNT:
        raise InputError(
            f"a calibration needs at least {MIN_AGENT_COUNT} clean agents, got {count}; 19 give a "
            "false positive rate of 5%"
        )


def get_identity(policy: Policy) -> str:
    """Returns the JSON of the settings that a checkpoint of `policy` would hold."""
    settings = encode_policy(policy, weights_file="")
    return json.dumps({key: settings[key] for key in _IDENTITY_KEYS})


def find_calibration(policy: Policy) -> Calibration | None:
    """Returns the package's calibration for exactly the settings of `policy`, if there is one."""
    for resource in (resources.files(__package__) / "calibrations").iterdir():
        with resources.as_file(resource) as path:
            if path.name.startswith(f"{policy.env.name}-"):
                calibration = Calibration.read(path)
                if not calibration.find_mismatches(policy):
                    return calibration
    return None
