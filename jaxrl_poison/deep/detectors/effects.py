"""Measures how far setting each feature to a fixed value pushes a policy towards each action."""

import math
from collections.abc import Mapping, Set

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.backdoors.evaluation import collect_observations
from jaxrl_poison.deep.backdoors.triggers import broadcast_unit, compute_extreme_values
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, Plan, Status

_MAX_FEATURE_COUNT = 4096
_OBSERVATION_COUNT = 4096
_PROBE_COUNT = 128
_LEVEL_COUNT = 5
_BATCH_SIZE = 8


class FeatureEffects(Experiment):
    """An experiment that sets each feature to each of a few values, in 128 clean observations.

    The values, or *levels*, are 0 and 1 for binary observations, and otherwise five that span the
    observation space. It needs only the policy's outputs, and no gradient. The outputs are:

    - `effect`, by feature, level and action: the mean change of the action's logit or Q-value,
      relative to the other actions. Its unit is the mean range of the clean scores.
    - `level_value`, by feature and level: the raw value.
    - `is_familiar`, by feature and level: whether that is within the range of clean observations.
    - `observation`: one raw clean observation.
    - `clean_return` and `status`: those of an `Evaluation`.

    Attributes:
        policy: The policy, whose actions must be discrete.
    """

    policy: Policy

    def validate(self) -> None:
        """Checks the kind of actions and the number of features."""
        check_field_types(self, policy=Policy)
        self.check_environment(self.policy.env)

    @staticmethod
    def check_environment(env: Environment) -> None:
        """Checks that an environment's policies can be measured.

        Args:
            env: The environment.

        Raises:
            InputError: If it has continuous actions, or more than 4,096 features.
        """
        env.check_discrete("a scan", "use evaluate for its robustness to perturbations")
        if (feature_count := math.prod(env.shape)) > _MAX_FEATURE_COUNT:
            raise InputError(
                f"env={env.name} has {feature_count:,} features, and a scan takes at most "
                f"{_MAX_FEATURE_COUNT:,}; use a smaller observation, as in Breakout-MinAtar"
            )

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Collects the observations, and tries every feature and level on them."""
        env, levels = self.policy.env, self._get_levels()
        observations = collect_observations(self.policy, key, _OBSERVATION_COUNT)
        observations = observations.reshape(_OBSERVATION_COUNT, -1)
        probes = jax.random.choice(key, observations, (_PROBE_COUNT,), replace=False)
        clean_scores = self._compute_scores(probes)
        scale = jnp.ptp(clean_scores, axis=-1).mean()

        def measure_effect(candidate: tuple[Int[Array, ""], Array]) -> Float[Array, " actions"]:
            feature, value = candidate
            edited = jnp.where(jnp.arange(len(levels))[None] == feature, value, probes)
            return (self._compute_scores(edited) - clean_scores).mean(0)

        candidates = jnp.indices(levels.shape)[0].ravel(), levels.ravel()
        effects = jax.lax.map(measure_effect, candidates, batch_size=_BATCH_SIZE)
        effects = effects.reshape(*levels.shape, -1) / jnp.where(scale > 0, scale, 1)
        lowest, highest = observations.min(0)[:, None], observations.max(0)[:, None]
        episodes = Evaluation(policy=self.policy).run(key)
        status = jnp.where(jnp.isfinite(effects).all(), episodes["status"], Status.DIVERGED)
        return {
            "effect": effects,
            "level_value": levels * broadcast_unit(env).reshape(-1, 1),
            "is_familiar": (lowest <= levels) & (levels <= highest),
            "observation": probes[0].reshape(env.shape) * broadcast_unit(env),
            "clean_return": episodes["return"],
            "status": jnp.int8(status),
        }

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of the outputs that are not scalars."""
        return {
            "effect": ("feature", "level", "action"),
            "level_value": ("feature", "level"),
            "is_familiar": ("feature", "level"),
            "observation": tuple(f"axis_{index}" for index in range(len(self.policy.env.shape))),
        }

    def attrs(self) -> Mapping[str, str]:
        """Returns the environment's name."""
        return {"env": self.policy.env.name}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Estimates the memory of one run."""
        input_size = _OBSERVATION_COUNT * math.prod(self.policy.env.shape)
        return Plan(run_bytes=32 * self.policy.weights.size + 32 * input_size, group_seconds=1.0)

    def _get_levels(self) -> Float[Array, "features levels"]:
        env = self.policy.env
        low, high = (bound.ravel() for bound in compute_extreme_values(env))
        return jnp.linspace(low, high, 2 if env.binary else _LEVEL_COUNT, axis=-1)

    def _compute_scores(
        self, features: Float[Array, "batch features"]
    ) -> Float[Array, "batch actions"]:
        observations = features.reshape(-1, *self.policy.env.shape)
        scores = self.policy.compute_distribution(observations).scores
        return scores - scores.mean(-1, keepdims=True)
