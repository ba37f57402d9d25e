"""Sanitisation of a policy by projection onto its clean observations (Bharti et al. 2022)."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl_poison._runtime.devices import highest_matmul_precision
from jaxrl_poison.deep.backdoors.evaluation import collect_observations
from jaxrl_poison.deep.defences.projection import Projection
from jaxrl_poison.deep.environments.base import convert_unit
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, Stream
from jaxrl_poison.spec import field
from jaxrl_poison.sweeps.run import sweep_locally
from jaxrl_poison.validation import COUNT, PROBABILITY, convert_numbers

_MAX_FEATURE_COUNT = 8192
_RELATIVE_ROUNDING_ERROR = 1e-6


class _InputMoments(Experiment):
    """The mean and the covariance of a policy's flattened inputs in its own episodes."""

    policy: Policy
    num_observations: int = field(static=True, dtype=int, within=COUNT)

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        policy, count = self.policy, self.num_observations
        # Another stream than an evaluation's, so that no policy is tested on these episodes.
        observations = collect_observations(policy, Stream.LEARNER.derive_key(key), count)
        inputs = convert_unit(observations, policy.env.unit, policy.input_unit).reshape(count, -1)
        centred = inputs - inputs.mean(0, keepdims=True)
        with highest_matmul_precision():
            return {"mean": inputs.mean(0), "covariance": centred.T @ centred / count}

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        return {"mean": ("feature",), "covariance": ("feature", "other_feature")}


def sanitise(policy: Policy, *, variance: float = 0.999, num_observations: int = 16_384) -> Policy:
    """Makes a policy project each observation onto the principal components of clean ones.

    This removes the part of a trigger that lies outside that subspace, such as cells that are
    constant in clean episodes. A trigger within the subspace remains.

    Args:
        policy: The policy, which plays the clean episodes itself.
        variance: The fraction of the clean observations' variance that the subspace retains.
        num_observations: Number of clean observations.

    Returns:
        The policy with a `Projection` as its defence.

    Raises:
        InputError: If the policy already has a filter, or more than 8,192 features.
    """
    variance = convert_numbers("variance", variance, float, PROBABILITY)
    if not isinstance(policy, Policy):
        raise InputError(f"policy must be a deep.Policy, got {policy!r:.60}; use trial.policy")
    if policy.defence.filters:
        raise InputError(
            f"policy already has the filter {type(policy.defence).__name__}, which sanitise would "
            "replace; pass policy.replace(defence=deep.NoDefence())"
        )
    if (feature_count := math.prod(policy.env.shape)) > _MAX_FEATURE_COUNT:
        raise InputError(
            f"env={policy.env.name} has {feature_count:,} features, and sanitise takes at most "
            f"{_MAX_FEATURE_COUNT:,}; build a deep.Projection from a truncated SVD instead"
        )
    moments = sweep_locally(_InputMoments(policy=policy, num_observations=num_observations), {})
    eigenvalues, eigenvectors = np.linalg.eigh(moments["covariance"][0].astype(float))
    # The eigenvalues ascend, so the leading ones are the components to drop.
    max_dropped = max(1 - variance, _RELATIVE_ROUNDING_ERROR) * eigenvalues.sum()
    basis = eigenvectors[:, np.cumsum(eigenvalues) > max_dropped]
    return policy.replace(defence=Projection(mean=moments["mean"][0], basis=basis[:, ::-1]))
