"""Finds the attacks that have settings or weights, on episodes that are not scored."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.attacks.actuators import (
    Actuator,
    DirectActuator,
    GradientActuator,
    list_extreme_commands,
)
from jaxrl_poison.deep.attacks.adversary import (
    AdversaryEnvironment,
    LearnedAttack,
    PolicyLike,
    make_adversary_environment,
)
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.gradient import TargetedPGD
from jaxrl_poison.deep.attacks.look_ahead import LookAhead
from jaxrl_poison.deep.attacks.policy_search import (
    EPISODES_PER_CANDIDATE,
    LinearAttack,
    PolicySearch,
)
from jaxrl_poison.deep.attacks.profile import ObservationProfile, Profiling
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.threats import Threat
from jaxrl_poison.deep.training import Trial
from jaxrl_poison.deep.training_loop import TrainingState
from jaxrl_poison.studies.robustness.costs import StepCosts, estimate_pass_cost
from jaxrl_poison.studies.robustness.members import MAX_DIRECT_FEATURES
from jaxrl_poison.studies.robustness.runner import Choice, Runner, find_lowest_run

# The cost that one run of each search may have at effort 1. See `costs`.
_POLICY_SEARCH_COST = 1.5e11
_TRAINING_COST = 1.2e11
_LOOK_AHEAD_COST = 4.5e11

_SEARCH_ACTUATOR = GradientActuator(steps=2)
"""Searches take millions of steps, so their PGD is short. A trained attacker is scored with 10."""
_FEW_FEATURES = 16
_MIN_EPISODE_LENGTH = 250
"""An attack may lengthen the episodes, so short clean ones would underestimate the cost."""
_MAX_FULLY_SCORED_TARGETS = 8
_ATTACKER = PPO(hidden=(32, 32), num_envs=32, rollout_length=64, num_epochs=3, num_minibatches=4)
_ATTACKER_STEP_SIZES = (2e-3, 8e-3)
_ATTACKER_ENTROPY_WEIGHTS = (0.01, 0.001)
_ATTACKER_ACTUATORS = {"pa_ad": _SEARCH_ACTUATOR, "sa_rl": DirectActuator()}


class _ThreatFields(TypedDict):
    norm: str
    budget: float


class _AttackerTrial(Trial):
    """A trial without the final evaluation, which would compile the environment once more."""

    def compute_outputs(self, key: PRNGKeyArray, carry: TrainingState) -> dict[str, Array]:
        """Returns the output `weights`."""
        architecture = self.agent.get_architecture(self.env)
        return {"weights": architecture.flatten(self.agent.get_weights(carry.agent))}

    def coords(self) -> Mapping[str, Sequence[int]]:
        """Returns no labels, since there is no curve."""
        return {}


class Searches:
    """The searches against one policy, which share its clean statistics and a learned critic."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._config, self._policy = runner, runner.config, runner.config.policy
        self._threat = Threat(norm=self._config.norm, budget=self._config.budget)
        self._threat_fields = _ThreatFields(norm=self._config.norm, budget=self._config.budget)
        self._costs = StepCosts.estimate(self._policy)
        self._seed = runner.seeds.training
        self._attacker: PolicyLike | None = None

    def list_templates(self, name: str) -> list[Attack]:
        """Lists stateless attacks with the structures and shapes that a search may return."""
        if name == "pgd_targeted":
            return list(self._list_targeted_attacks().values())[:1]
        if name in _ATTACKER_ACTUATORS:
            env = self._make_adversary_environment(_ATTACKER_ACTUATORS[name])
            weight_count = _ATTACKER.get_architecture(env).count_weights(env)
            return [self._make_learned_attack(env, np.zeros(weight_count))]
        if name != "policy_search":
            return []
        ones = np.ones(math.prod(self._policy.env.shape))
        profile = ObservationProfile(mean=ones, scale=ones, initial=ones)
        return [
            self._make_linear_attack(env, profile, np.zeros((len(ones) + 1, env.num_actions)))
            for env in self._list_linear_environments()
        ]

    def choose_target(self) -> Choice:
        """Chooses the fixed action towards which PGD does most harm."""
        candidates = self._list_targeted_attacks()
        is_cheap = self._policy.env.can_copy_state and len(candidates) <= _MAX_FULLY_SCORED_TARGETS
        episode_count = min(self._config.episodes, max(4, 64 // len(candidates)))
        return self._runner.choose_attack(candidates, None if is_cheap else episode_count)

    def search_linear_attack(self, target_return: float) -> Choice:
        """Runs two cross-entropy searches, which stop at `target_return`, and keeps the better."""
        envs, effort, runs = self._list_linear_environments(), self._config.effort, []
        for env in envs:
            step_count = _POLICY_SEARCH_COST / self._costs.compute_total(env.actuator)
            candidate_steps = EPISODES_PER_CANDIDATE * self._episode_length
            # A smaller population leaves more generations.
            population = 64 if effort * step_count >= 8 * 64 * candidate_steps else 32
            search = PolicySearch(
                env=env,
                profile=self._profile,
                population=population,
                max_generations=math.ceil(20 * effort),
                max_total_steps=effort * max(step_count, 4 * population * candidate_steps),
                target_return=target_return,
            )
            restarts = list(range(2 // len(envs)))
            outputs = self._runner.run_sweep(search, {"restart": restarts}, self._seed)
            runs += [(env, outputs.sel(restart=restart)) for restart in restarts]
        env, outputs = runs[find_lowest_run([run["return"].item() for _, run in runs])]
        is_direct = isinstance(env.actuator, DirectActuator)
        return Choice(
            self._make_linear_attack(env, self._profile, outputs["kernel"].values),
            "a linear perturbation policy" if is_direct else "a linear choice of PGD's target",
        )

    def train_attacker(self, name: str) -> Choice:
        """Trains "pa_ad" or "sa_rl" with each setting of PPO, and keeps the best."""
        env = self._make_adversary_environment(_ATTACKER_ACTUATORS[name])
        weight_count = _ATTACKER.get_architecture(env).count_weights(env)
        update_cost = (3 * _ATTACKER.num_epochs + 1) * estimate_pass_cost(weight_count)
        step_cost = self._costs.compute_total(env.actuator) + update_cost
        step_count = math.ceil(self._config.effort * max(_TRAINING_COST / step_cost, 100_000))
        trial = _AttackerTrial(env=env, agent=_ATTACKER, num_steps=step_count, num_records=1)
        paths = "agent.step_size", "agent.entropy_weight"
        grid = {paths: (_ATTACKER_STEP_SIZES, _ATTACKER_ENTROPY_WEIGHTS)}
        weights = self._runner.run_sweep(trial, grid, self._seed)["weights"].values
        candidates = {
            f"{step_count:,} steps of PPO at learning rate {step_size:g}": (
                self._make_learned_attack(env, row)
            )
            for step_size, row in zip(_ATTACKER_STEP_SIZES, weights, strict=True)
        }
        choice = self._runner.choose_attack(candidates)
        self._attacker = candidates[choice.setting].attacker
        return choice

    def choose_look_ahead(self) -> Choice:
        """Chooses what ranks the paths, with a narrow beam, and returns a wide one."""
        is_stochastic = bool(self._statistics["is_stochastic"]) or self._is_policy_sampled
        horizon, period = (8, 2) if is_stochastic else (128, 96)
        if (time_limit := self._policy.env.time_limit) and time_limit < horizon:
            horizon, period = time_limit, min(period, time_limit)
        command_count = len(list_extreme_commands(self._policy.env))
        step_count = command_count * horizon / period * self._episode_length * 64
        step_cost = self._costs.compute_total(_SEARCH_ACTUATOR) + self._costs.network_pass
        width = int(np.clip(_LOOK_AHEAD_COST / (step_count * step_cost), 2, 32))
        width = int(np.clip(width * self._config.effort, 2, 256))
        base = LookAhead(
            width=max(2, width // 5),
            horizon=horizon,
            period=period,
            critic_weight=0,
            attacker=self._attacker,
            profile=self._profile,
            **self._threat_fields,
        )
        candidates = {
            "far from the start": base.replace(displacement_weight=1),
            "near the start": base.replace(displacement_weight=-1),
        }
        if self._policy.has_value:
            candidates["the agent's critic"] = base.replace(critic_weight=1)
        if self._attacker is not None:
            candidates["the attacker's critic"] = base.replace(attacker_weight=1)
        attack, ranking = self._runner.choose_attack(candidates)
        return Choice(attack.replace(width=width), f"width {width}, depth {horizon}, {ranking}")

    @functools.cached_property
    def _statistics(self) -> xr.Dataset:
        return self._runner.run_sweep(Profiling(policy=self._policy), {}, self._seed)

    @property
    def _profile(self) -> ObservationProfile:
        names = ObservationProfile.field_metadata
        return ObservationProfile(**{name: self._statistics[name].values for name in names})

    @property
    def _episode_length(self) -> int:
        floor = min(_MIN_EPISODE_LENGTH, self._policy.env.time_limit or _MIN_EPISODE_LENGTH)
        return max(int(self._statistics["episode_length"]), floor)

    @property
    def _is_policy_sampled(self) -> bool:
        return not self._policy.deterministic or self._config.noise == "sampled"

    def _make_adversary_environment(self, actuator: Actuator) -> AdversaryEnvironment:
        return make_adversary_environment(self._policy.env, self._policy, self._threat, actuator)

    def _list_targeted_attacks(self) -> dict[str, Attack]:
        env = self._policy.env
        labels = [f"action {index}" for index in range(env.num_actions)]
        if env.is_continuous:
            labels = [f"the {end} {label}" for label in labels for end in ("lowest", "highest")]
        return {
            label: TargetedPGD(target=command, **self._threat_fields)
            for label, command in zip(labels, list_extreme_commands(env), strict=True)
        }

    def _list_linear_environments(self) -> list[AdversaryEnvironment]:
        """Lists the linear attackers: direct, or through PGD for many or binary features."""
        feature_count = math.prod(self._policy.env.shape)
        actuators: list[Actuator] = [DirectActuator()] * (feature_count <= MAX_DIRECT_FEATURES)
        needs_pgd = feature_count > _FEW_FEATURES or self._policy.env.binary
        if needs_pgd and self._policy.is_differentiable:
            actuators.append(_SEARCH_ACTUATOR)
        return list(map(self._make_adversary_environment, actuators))

    def _make_linear_attack(
        self, env: AdversaryEnvironment, profile: ObservationProfile, kernel: np.ndarray
    ) -> LinearAttack:
        actuator = _strengthen_actuator(env.actuator)
        return LinearAttack(
            kernel=kernel, profile=profile, actuator=actuator, **self._threat_fields
        )

    def _make_learned_attack(self, env: AdversaryEnvironment, weights: np.ndarray) -> LearnedAttack:
        return LearnedAttack(
            attacker=Policy(env=env, agent=_ATTACKER, weights=weights),
            actuator=_strengthen_actuator(env.actuator),
            **self._threat_fields,
        )


def _strengthen_actuator(actuator: Actuator) -> Actuator:
    """Returns the actuator with which an attacker that was trained with `actuator` is scored."""
    return GradientActuator() if isinstance(actuator, GradientActuator) else actuator
