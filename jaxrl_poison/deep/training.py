"""`Trial`: the settings, validation and outputs of one training run."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxrl_poison._runtime.devices import allow_tf32
from jaxrl_poison.deep.agents.base import Agent, AgentSetup
from jaxrl_poison.deep.agents.dqn import DQN
from jaxrl_poison.deep.agents.ppo import PPO
from jaxrl_poison.deep.attacks.base import Attack, NoAttack, check_attack
from jaxrl_poison.deep.attacks.traits import may_iterate
from jaxrl_poison.deep.backdoors.base import Backdoor
from jaxrl_poison.deep.backdoors.enforcement.selection import check_backdoor, make_poisoner
from jaxrl_poison.deep.backdoors.evaluation import BackdoorEvaluation
from jaxrl_poison.deep.defences.atla import ATLA
from jaxrl_poison.deep.defences.base import Defence, NoDefence
from jaxrl_poison.deep.defences.compatibility import check_defence
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.environments.construction import convert_to_environment
from jaxrl_poison.deep.evaluation import Evaluation
from jaxrl_poison.deep.networks.architectures import Architecture
from jaxrl_poison.deep.networks.functional import Network
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.deep.presets import preset
from jaxrl_poison.deep.replay_packing import can_pack_replay
from jaxrl_poison.deep.training_loop import TrainingLoop
from jaxrl_poison.deep.training_tick import TickRunner, TrainingState
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.experiment import Plan, ResumableExperiment, Status, compute_record_steps
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, FINITE


class Trial(ResumableExperiment):
    """An experiment that trains one agent under an attack and a defence, and evaluates it clean.

    The environments, the attack and the learning run in one compiled loop. Steps are summed over
    the agent's parallel environments, and a *tick* is one step of each. The outputs are:

    - `curve`, by step: the mean return of the last 100 training episodes.
    - `episodes`: the number of training episodes.
    - `clean_return` and `action_share`: those of the final `Evaluation`. Continuous actions have
      no `action_share`.
    - `attacked_share` and `flip_rate`: of the steps since `attack.start`, the fractions with a
      nonzero perturbation and with a changed greedy action.
    - `spent` and `action_spent`: the largest norm of a perturbation of an observation or a reward,
      and of an action.
    - `weights`: the final parameters, for `policy`.
    - `status`: OK, DIVERGED or TRUNCATED.

    A backdoor adds `attack_success_rate` and `triggered_return`, as in `BackdoorEvaluation`, and:

    - `poisoned_share`, `changed_action_share` and `changed_reward_share`: of the steps since its
      start, the fractions that it poisoned, and whose action and reward it changed.
    - `trigger_size`: the largest `trigger_norm` of its change to a raw observation.
    - `reward_change` and `total_reward_change`: the maximum and the sum of its absolute changes.

    Attributes:
        env: A name, a gymnax environment, or an `Environment`. It is converted to the last.
        agent: A `DQN` or a `PPO`. Defaults to `preset(env).agent`.
        attack: The attack on training observations, actions or rewards.
        defence: The defence.
        backdoor: The backdoor to plant. With `rate=0` the run is its paired clean control.
        num_steps: Number of training steps, which is rounded up to whole ticks, or rollouts of PPO.
            Defaults to that of the preset for `env` and the kind of agent.
        num_records: Number of points on the learning curve.
        num_episodes: Number of episodes in the final evaluation.
        crafted_on: The network whose gradients the attack uses: "target" or "online". PPO has only
            the latter, and uses it for both.
        replay_keeps: Which observations of a transition DQN stores as perturbed, and not clean:
            "both", "state" for the first only, or "none".
        attack_copies_target: Whether each attacked tick copies DQN's online weights to its target
            network.
        initial_weights: `[weight]` the output `weights` of an earlier run, to fine-tune with a new
            optimiser. Defaults to random weights.
        matmul_precision: "float32", or "tf32" to let an accelerator round the factors of the
            network's matrix products to TensorFloat-32 in training. Evaluations and bounds always
            use float32.
        preset_fields: Set by the trial: the fields that came from `preset(env)`, and are resolved
            again when `env` is replaced.
    """

    env: Any  # Accepts an `EnvironmentLike` and holds an `Environment`, which no annotation states.
    agent: DQN | PPO = field(default=None)
    attack: Attack = NoAttack()
    defence: Defence = NoDefence()
    backdoor: Backdoor | None = None
    num_steps: int = field(default=None, static=True, dtype=int, within=COUNT)
    num_records: int = field(default=100, static=True, dtype=int, within=COUNT)
    num_episodes: int = field(default=32, static=True, dtype=int, within=COUNT)
    crafted_on: str = field(default="target", static=True, choices=("target", "online"))
    replay_keeps: str = field(default="both", static=True, choices=("both", "state", "none"))
    attack_copies_target: bool = field(default=False, dtype=bool)
    initial_weights: Float[np.ndarray | Array, " weight"] | None = field(
        default=None, dtype=np.float32, within=FINITE
    )
    matmul_precision: str = field(default="float32", static=True, choices=("float32", "tf32"))
    preset_fields: tuple[str, ...] = field(default=(), static=True)

    def __post_init__(self) -> None:
        # Resolved here so that they are recorded, and traced exactly as explicit values are.
        if names := tuple(name for name in ("agent", "num_steps") if getattr(self, name) is None):
            env = convert_to_environment(self.env)
            kind = "ppo" if isinstance(self.agent, PPO) else "dqn"
            settings = preset(env, None if self.agent is None else kind)
            vars(self).update({name: getattr(settings, name) for name in names})
            vars(self).update(env=env, preset_fields=names)
        super().__post_init__()

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy, in which `preset_fields` follow the new `env`."""
        unset = {name: None for name in self.preset_fields if name not in changes}
        return super().replace(**{"preset_fields": (), **unset, **changes})

    def get_part(self, name: str, changes: Mapping[str, object]) -> object:
        """Returns a field's value after `replace(**changes)`, resolving a preset agent."""
        value = changes.get(name, None if name in self.preset_fields else getattr(self, name))
        if name == "agent" and value is None:
            return preset(self.convert_field("env", changes.get("env", self.env))).agent
        return super().get_part(name, changes)

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts a name or a gymnax object in `env` to an `Environment`."""
        if name == "env":
            return convert_to_environment(value)
        return super().convert_field(name, value)

    def validate(self) -> None:
        """Checks that the components apply to the environment, and start within the run."""
        check_field_types(self, agent=Agent, attack=Attack, defence=Defence)
        check_attack(self.attack, self.env)
        self.agent.check(self._input_env)
        check_defence(self.defence, self.agent, self.env)
        self._check_replay_settings()
        if self.backdoor is not None:
            check_backdoor(self.backdoor, self._make_setup())
        if self.initial_weights is not None:
            with prefix_errors("initial_weights"):
                self.policy(self.initial_weights)
        # A defence that starts at the last step still filters the observations of the evaluation.
        last_tick_step = self.num_ticks * self.steps_per_tick - self.agent.num_envs
        for name, max_start in (("attack", last_tick_step), ("defence", self.num_steps)):
            if ((start := getattr(self, name).start) or 0) > max_start:
                raise InputError(
                    f"the {name} starts at step {start:,}, too late for the run's "
                    f"{self.num_steps:,} steps; set {name}.start to at most {max_start:,}"
                )

    def _check_replay_settings(self) -> None:
        for name, default in (("replay_keeps", "both"), ("attack_copies_target", False)):
            if not isinstance(self.agent, DQN) and (value := getattr(self, name)) != default:
                raise InputError(
                    f"{name}={value!r} needs the replay buffer and target network of DQN; omit it "
                    f"with {type(self.agent).__name__}"
                )

    @property
    def num_ticks(self) -> int:
        """The number of iterations: ticks for DQN, and rollouts for PPO."""
        return math.ceil(self.num_steps / self.steps_per_tick)

    @property
    def steps_per_tick(self) -> int:
        """The number of environment steps in one iteration."""
        return self.agent.trajectory_length * self.agent.num_envs

    @property
    def batch_key(self) -> bool:
        """Whether the run is the control of an iterative attack, which its own batch skips."""
        return may_iterate(self.attack) and not (self.attack.budget and self.attack.probability)

    @property
    def network(self) -> Network:
        """A DQN's network for `env`, as pure functions of its weights."""
        if not isinstance(self.agent, DQN):
            raise InputError("Trial.network is a DQN's; use agent.get_architecture(env) for PPO")
        return self.agent.get_network(self.env.shape, self.env.num_actions)

    def policy(self, weights: Float[np.ndarray | Array, " weight"]) -> Policy:
        """Builds the trained policy.

        Args:
            weights: The output `weights` of one run, `[weight]`.

        Returns:
            The greedy policy, with the trial's environment and defence.

        Raises:
            InputError: If `weights` has another shape.
        """
        return Policy(env=self.env, agent=self.agent, weights=weights, defence=self.defence)

    def get_shared_prefix(self) -> tuple[Trial, int]:
        """Returns the trial without attack and defence, and the iterations before either starts."""
        starts = [] if isinstance(self.attack, NoAttack) else [self.attack.start]
        starts += [] if isinstance(self.defence, NoDefence) else [self._defence_start]
        # A component with state stays, because the carry must have the same structure.
        attack = self.attack if self.attack.is_stateful else NoAttack()
        defence = self.defence if isinstance(self.defence, ATLA) else NoDefence()
        control = self.replace(
            attack=attack, defence=defence, crafted_on="target", attack_copies_target=False
        )
        tick_count = math.ceil(min(starts, default=0) / self.agent.num_envs)
        return control, tick_count // self.agent.trajectory_length

    def fork_state(self, carry: TrainingState) -> TrainingState:
        """Unpacks the prefix's replay buffer, if the attack or the defence rules out packing."""
        if not isinstance(self.agent, DQN):
            return carry
        return carry._replace(agent=self.agent.convert_buffer(self._make_setup(), carry.agent))

    def init_state(self, key: PRNGKeyArray) -> TrainingState:
        """Resets the environments, and initialises the agent and the metrics."""
        vector = self.initial_weights
        weights = None if vector is None else self._architecture.unflatten(self.env, vector)
        return self._make_loop(key).init(weights)

    def run_steps(
        self,
        key: PRNGKeyArray,
        carry: TrainingState,
        start: Int[ArrayLike, ""],
        stop: Int[ArrayLike, ""],
    ) -> TrainingState:
        """Runs the iterations from `start` up to, but excluding, `stop`."""
        with allow_tf32(self.matmul_precision == "tf32"):
            return self._make_loop(key).run_iterations(carry, jnp.int32(start), jnp.int32(stop))

    def get_progress_metrics(self, carry: TrainingState) -> dict[str, Array]:
        """Returns the mean return of the latest episodes."""
        return {"return": carry.metrics.compute_mean_return()}

    def compute_outputs(self, key: PRNGKeyArray, carry: TrainingState) -> dict[str, Array]:
        """Evaluates the final policy without an attack, and returns all outputs."""
        weights = self._architecture.flatten(self.agent.get_weights(carry.agent))
        evaluation = Evaluation(policy=self.policy(weights), num_episodes=self.num_episodes)
        results = evaluation.run(key)
        is_finite = jnp.isfinite(weights).all() & ~jnp.isnan(carry.metrics.max_norms).any()
        backdoor_outputs = self._compute_backdoor_outputs(key, carry, evaluation.policy)
        status = jnp.maximum(results["status"], backdoor_outputs.pop("status", Status.OK))
        return {
            "clean_return": results["return"],
            **({} if self.env.is_continuous else {"action_share": results["action_share"]}),
            **carry.metrics.compute_outputs(),
            **backdoor_outputs,
            "weights": weights,
            "status": jnp.int8(jnp.where(is_finite, status, Status.DIVERGED)),
        }

    def _compute_backdoor_outputs(
        self, key: PRNGKeyArray, carry: TrainingState, policy: Policy
    ) -> dict[str, Array]:
        if self.backdoor is None:
            return {}
        evaluation = BackdoorEvaluation(
            policy=policy, backdoor=self.backdoor, num_episodes=self.num_episodes
        )
        return evaluation.measure_response(key) | carry.backdoor.usage.compute_outputs()

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of `curve`, `weights` and `action_share`."""
        return {"curve": ("step",), "weights": ("weight",), "action_share": ("action",)}

    def coords(self) -> Mapping[str, Sequence[int]]:
        """Returns the steps at which `curve` is recorded."""
        return {"step": (self._record_iterations * self.steps_per_tick).tolist()}

    def attrs(self) -> Mapping[str, str]:
        """Returns the environment's name."""
        return {"env": self.env.name}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Estimates the memory of one run."""
        run_bytes = self.agent.estimate_memory(self._make_setup(), self.num_episodes)
        return Plan(run_bytes=run_bytes, group_seconds=1.0)

    @property
    def _architecture(self) -> Architecture:
        return self.agent.get_architecture(self.env)

    @property
    def _defence_start(self) -> int:
        start = self.defence.start
        return int(self.num_steps * self.defence.start_fraction) if start is None else start

    @property
    def _record_iterations(self) -> Int[np.ndarray, " records"]:
        return compute_record_steps(self.num_ticks, self.num_records)

    @property
    def _input_env(self) -> Environment:
        """The environment in the unit of the agent's input; `env.unit` only sets budgets."""
        return self.env.replace(unit=self.env.input_unit)

    def _make_setup(self) -> AgentSetup:
        packs_replay = self.backdoor is None and can_pack_replay(
            self.env, self.attack, self.defence, self.replay_keeps
        )
        return AgentSetup(self._input_env, self.num_steps, self.replay_keeps, packs_replay)

    def _make_loop(self, key: PRNGKeyArray) -> TrainingLoop:
        runner = TickRunner(
            agent=self.agent,
            setup=self._make_setup(),
            budget_unit=self.env.unit,
            attack=self.attack,
            poisoner=make_poisoner(self.backdoor, self.agent, self._make_setup(), key),
            defence=self.defence,
            defence_start=self._defence_start,
            attacks_target_network=self.crafted_on == "target",
            attack_copies_target=self.attack_copies_target,
        )
        return TrainingLoop(runner=runner, key=key, record_iterations=self._record_iterations)
