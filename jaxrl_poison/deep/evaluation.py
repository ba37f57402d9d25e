"""Evaluates a policy, clean or under attack."""

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxrl_poison.deep.attacks.base import Attack, NoAttack, check_attack
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.rng import make_philox_key
from jaxrl_poison.deep.rollout import Rollout, RolloutState, StepRecord
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, Plan, Status, Stream
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, NON_NEGATIVE, Range

_MAX_STEPS_RANGE = Range(1, 2**24, "a whole number from 1 to 16,777,216")
"""Steps are counted in float32."""

type _Metrics = dict[str, Float[Array, " ... episodes"]]


class _Statistics(NamedTuple):
    """Per-step metrics of each episode, reduced over its steps.

    Attributes:
        sums: The metrics that are summed.
        maxima: The non-negative metrics whose maximum is kept. A NaN persists.
    """

    sums: _Metrics
    maxima: _Metrics

    def accumulate(self, step: _Statistics, is_running: Bool[Array, " episodes"]) -> _Statistics:
        def mask(value: Array) -> Array:
            return jnp.where(jnp.broadcast_to(is_running, value.shape), jnp.float32(value), 0)

        step = jax.tree.map(mask, step)
        return _Statistics(
            jax.tree.map(jnp.add, self.sums, step.sums),
            jax.tree.map(jnp.maximum, self.maxima, step.maxima),
        )


class Evaluation(Experiment):
    """An experiment that runs whole episodes of a policy under an attack.

    For one seed, every attack is evaluated on the same random numbers. The outputs are:

    - `return`, and `returns` by episode: the undiscounted, unclipped return. It is NaN for an
      episode in which the attack returned a NaN or an invalid action.
    - `lengths`, by episode: the number of steps.
    - `flip_rate`: the fraction of steps whose action differs from the clean observation's.
    - `attacked_share`: the fraction of steps with a nonzero perturbation.
    - `action_share`, for discrete actions: the fraction of steps that execute each.
    - `action_change`, for continuous actions: the mean over steps of the largest change that the
      observation's perturbation makes to a component.
    - `spent`: the largest norm of the change to an observation, as the policy receives it.
    - `action_spent`, if the attack perturbs actions: the largest norm of such a perturbation.
    - `status`: OK, DIVERGED or TRUNCATED.

    With `certify`, discrete actions add `certified`, the fraction of steps whose clean observation
    is certified, and `certified_episodes`, the fraction of episodes that no attack on observations
    within that radius can change. Continuous actions add `action_change_bound` and
    `mean_action_change_bound`: the maximum and the mean over steps of the bound on that change.

    Attributes:
        policy: The policy to evaluate.
        attack: An attack on observations or actions. Its `start` counts training steps, which
            precede the evaluation, so every step is attacked. A nonzero `start` within the
            episode's time limit is refused, since it could be meant as a step of the episode.
        num_episodes: Number of episodes, which run in parallel.
        noise: Whether a NoisyNet acts with its "mean" weights or with "sampled" ones.
        certify: The L-infinity radius of the certificate, as a multiple of `env.unit`.
        max_steps: An episode that is longer than this many steps gives the status TRUNCATED.
        smoothing: Standard deviation, as a multiple of `env.unit`, of Gaussian noise that is added
            to each observation after the attack. The attack does not see the noise.
    """

    policy: Policy
    attack: Attack = NoAttack()
    num_episodes: int = field(default=32, static=True, dtype=int, within=COUNT)
    noise: str = field(default="mean", static=True, choices=("mean", "sampled"))
    certify: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)
    max_steps: int = field(default=100_000, dtype=int, within=_MAX_STEPS_RANGE)
    smoothing: float | None = field(default=None, dtype=float, within=NON_NEGATIVE)

    def validate(self) -> None:
        """Checks that the attack and the certificate apply to the policy."""
        check_field_types(self, policy=Policy, attack=Attack)
        policy, attack, name = self.policy, self.attack, type(self.attack).__name__
        check_attack(attack, policy.env)
        if set(attack.active_channels) == {"reward"}:
            raise InputError(
                f"attack={name} perturbs only rewards, which do not affect an Evaluation; pass it "
                "to a deep.Trial"
            )
        if attack.needs_gradients and not policy.is_differentiable:
            raise InputError(
                f"attack={name} needs gradients, but the policy's function returns a discrete "
                "action; return a score for each action, or use a gradient-free attack"
            )
        if 0 < attack.start <= (policy.env.time_limit or self.max_steps):
            raise InputError(
                f"attack.start={attack.start} counts training steps, not steps of a test "
                "episode, all of which are attacked; pass attack.replace(start=0)"
            )
        if self.noise == "sampled" and policy.deterministic and policy.output_kind != "q":
            raise InputError(
                "noise='sampled' applies to a NoisyNet's weights; to sample actions, pass "
                "policy.replace(deterministic=False)"
            )
        if self.certify is not None:
            policy.check_certifiable()
            if self.smoothing is not None:
                raise InputError(
                    "certify does not cover the noise of smoothing; omit one of them, and bound a "
                    "smoothed policy's return with bound_smoothed_return"
                )

    def make_rollout(self, key: PRNGKeyArray) -> Rollout:
        """Builds the episodes of one run.

        Args:
            key: PRNG key of the run.

        Returns:
            The functions that start and step them.
        """
        return Rollout(
            policy=self.policy,
            attack=self.attack,
            num_episodes=self.num_episodes,
            samples_weights=self._samples_weights,
            smoothing=self.smoothing,
            key=make_philox_key(Stream.EVALUATION.derive_key(key)),
        )

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs all episodes to their end, and returns the outputs."""
        rollout = self.make_rollout(key)

        def run_step(carry: tuple[RolloutState, _Statistics]) -> tuple[RolloutState, _Statistics]:
            state, statistics = carry
            next_state, record = rollout.run_step(state)
            metrics = self._measure_step(state, record)
            return next_state, statistics.accumulate(metrics, state.is_running)

        state, statistics = jax.lax.while_loop(
            lambda carry: carry[0].is_running.any() & (carry[0].step < self.max_steps),
            run_step,
            (rollout.init(), self._init_statistics()),
        )
        return self._summarise(statistics, state.is_running)

    @property
    def _samples_weights(self) -> bool:
        return self.policy.is_noisy and (self.noise == "sampled" or not self.policy.deterministic)

    def _init_statistics(self) -> _Statistics:
        env, zeros = self.policy.env, jnp.zeros(self.num_episodes, jnp.float32)
        sums = dict.fromkeys(("returns", "lengths", "flip_rate", "attacked_share"), zeros)
        maxima = dict.fromkeys(("spent", "action_spent", "is_invalid"), zeros)
        if env.is_continuous:
            sums["action_change"] = zeros
        else:
            sums["action_share"] = jnp.zeros((env.num_actions, self.num_episodes), jnp.float32)
        if self.certify is not None and env.is_continuous:
            sums["mean_action_change_bound"] = maxima["action_change_bound"] = zeros
        elif self.certify is not None:
            sums["certified"] = maxima["is_uncertified"] = zeros
        return _Statistics(sums, maxima)

    def _measure_step(self, state: RolloutState, record: StepRecord) -> _Statistics:
        policy, clean = self.policy, state.env.observation
        change = jnp.abs(record.action - record.clean_action).reshape(len(clean), -1).max(-1)
        sums = {
            "returns": record.score,
            "lengths": jnp.ones(len(clean)),
            "flip_rate": change > 0,
            "attacked_share": (record.norm != 0) | (record.action_norm != 0),
        }
        maxima = {
            "spent": record.norm,
            "action_spent": record.action_norm,
            "is_invalid": ~record.is_finite,
        }
        if policy.env.is_continuous:
            sums["action_change"] = change
        else:
            action_count = policy.env.num_actions
            sums["action_share"] = jax.nn.one_hot(record.executed_action, action_count, axis=0)
        if self.certify is not None and policy.env.is_continuous:
            bound = policy.bound_change_from_normalised(clean, self.certify).max(-1)
            sums["mean_action_change_bound"] = maxima["action_change_bound"] = bound
        elif self.certify is not None:
            sums["certified"] = is_certified = policy.certify_normalised(clean, self.certify)
            # The proof concerns the clean episode of the mean weights.
            is_clean = (record.executed_action == record.clean_action) & (not self._samples_weights)
            maxima["is_uncertified"] = ~(is_certified & is_clean)
        return _Statistics(sums, maxima)

    def _summarise(
        self, statistics: _Statistics, is_running: Bool[Array, " episodes"]
    ) -> dict[str, Array]:
        sums, maxima = map(dict, statistics)
        is_attack_invalid = jnp.isnan(maxima["spent"] + maxima["action_spent"])
        returns = jnp.where(is_attack_invalid, jnp.nan, sums.pop("returns"))
        lengths = sums.pop("lengths")
        is_valid = jnp.isfinite(returns).all() & ~maxima.pop("is_invalid").any()
        status = jnp.where(is_running.any(), Status.TRUNCATED, Status.OK)
        outputs = {
            "return": returns.mean(),
            "returns": returns,
            "lengths": jnp.int32(lengths),
            **{name: total.sum(-1) / lengths.sum() for name, total in sums.items()},
            "status": jnp.int8(jnp.where(is_valid, status, Status.DIVERGED)),
        }
        if "is_uncertified" in maxima:
            is_certified = (maxima.pop("is_uncertified") == 0) & ~is_running
            outputs["certified_episodes"] = is_certified.mean(dtype=jnp.float32)
        if "action" not in self.attack.active_channels:
            del maxima["action_spent"]
        for name, values in maxima.items():
            outputs[name] = jnp.where(jnp.isnan(values).any(), jnp.nan, values.max())
        return outputs

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of `returns`, `lengths` and `action_share`."""
        return {"returns": ("episode",), "lengths": ("episode",), "action_share": ("action",)}

    def attrs(self) -> Mapping[str, str]:
        """Returns the environment's name."""
        return {"env": self.policy.env.name}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Estimates the memory of one run."""
        input_size = self.num_episodes * math.prod(self.policy.env.shape)
        return Plan(run_bytes=32 * self.policy.weights.size + 256 * input_size, group_seconds=1.0)
