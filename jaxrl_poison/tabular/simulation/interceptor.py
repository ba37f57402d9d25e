"""Applies per-step attacks and defences to sampled transitions.

It clips each perturbation to the attack's budget, records the budget used, and passes the cost
through the defence before the learner's update.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float, Float64, Int, Int32, Key, PyTree, UInt32, UInt64

from jaxrl_poison.experiment import Stream
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.attacks.base import AttackBase
from jaxrl_poison.tabular.attacks.per_step import AttackContext, ChannelAttack, StepAttack
from jaxrl_poison.tabular.defences.base import Defence, NoDefence, TrustedInput
from jaxrl_poison.tabular.environment.normalisation import Normalisation, cast_floats
from jaxrl_poison.tabular.environment.records import ActionRequest, Step
from jaxrl_poison.tabular.environment.sampling import UNIFORM_RANGE, sample_uniforms
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.hooks import check_memory, require_scalar
from jaxrl_poison.tabular.indexing import read
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.simulation.metrics import BudgetUsage, TargetMetrics


class InterceptorState(NamedTuple):
    """The state of an `Interceptor` between two steps.

    Attributes:
        usage: The budget used, or None if it is not tracked.
        defence_memory: The defence's memory.
        target_metrics: The comparison with the target policy, or None if there is no target.
    """

    usage: BudgetUsage | None
    defence_memory: PyTree
    target_metrics: TargetMetrics | None


class _Perturbation(NamedTuple):
    clean_step: Step
    cost_change: Float[jax.Array, ""]
    reported_state: UInt32[jax.Array, ""]
    is_redirected: Bool[ArrayLike, ""]


class _ConstrainedAttack(NamedTuple):
    """A per-step attack in normalised costs, with its limits and the result of its `prepare`."""

    attack: StepAttack
    max_change: Float[jax.Array, ""]
    max_share: Float64[jax.Array, ""]
    mask: Bool[Array, "states actions"] | None
    tables: PyTree

    @classmethod
    def create(cls, attack: StepAttack, mdp: MDP, normalisation: Normalisation) -> Self:
        attack = attack.resolve_defaults(mdp)
        budget, max_share = (jnp.asarray(limit, float) for limit in attack.get_limits())
        max_change = normalisation.normalise_difference(budget)
        # Round towards zero, so that the cast to float32 cannot exceed the budget.
        rounded_down = jnp.nextafter(max_change, jnp.zeros_like(max_change))
        return cls(
            attack=normalisation.normalise_fields(attack),
            max_change=jnp.where(
                max_change > budget / normalisation.unit, rounded_down, max_change
            ),
            max_share=max_share,
            mask=None if attack.attackable is None else attack.get_mask(mdp),
            tables=cast_floats(attack.prepare(mdp), normalisation.dtype),
        )

    def apply(
        self, usage: BudgetUsage, request: ActionRequest, context: AttackContext
    ) -> _Perturbation:
        """Samples a transition, and perturbs each of the attack's channels within the limits."""
        attack, simulator, state = self.attack, context.world, request.true_state
        channels = attack.get_channels()
        transition_count = jnp.float64(request.transition_index) + 1
        is_allowed = usage.step_count + 1 <= self.max_share * transition_count
        if self.mask is not None:
            is_allowed &= read(self.mask, state, request.action)

        def call_hook(name: str, *arguments: Step | jax.Array) -> jax.Array:
            return require_scalar(attack, name, getattr(attack, name)(*arguments, context))

        action = request.action
        if "action" in channels:
            proposal = jnp.uint32(call_hook("override", state, action))
            exists = proposal < simulator.available.shape[1]
            is_available = exists & read(simulator.available, state, proposal)
            action = jnp.where(is_allowed & is_available, proposal, action)
        step, _ = simulator.sample_transition(request, action)

        reported_state = step.next_state
        if "state" in channels:
            proposal = jnp.uint32(call_hook("misreport", step))
            is_valid = ~step.ended & simulator.has_same_actions(proposal, step.next_state)
            reported_state = jnp.where(is_allowed & is_valid, proposal, step.next_state)

        change = jnp.zeros_like(step.cost)
        if "cost" in channels:
            change = call_hook("change", step).astype(step.cost.dtype)
            change = jnp.where(is_allowed, jnp.clip(change, -self.max_change, self.max_change), 0)
        is_redirected = (action != request.action) | (reported_state != step.next_state)
        return _Perturbation(step, change, reported_state, is_redirected)


class Interceptor(Spec):
    """The per-step attack and the defence of one run.

    Attributes:
        step_attack: The per-step attack. None for a stationary one, which the simulator applies.
        defence: The defence, in normalised costs.
        target: The target policy `[states]` with which the learner is compared, or None.
        attack_stream: Seed of the attack's random stream.
        defence_stream: Seed of the defence's random stream.
        tracks_budget: Whether each perturbation is recorded.
        sign: `MDP.sign`.
    """

    step_attack: _ConstrainedAttack | None
    defence: Defence
    target: Int[Array, " states"] | None
    attack_stream: UInt64[jax.Array, ""]
    defence_stream: UInt64[jax.Array, ""]
    tracks_budget: bool = field(static=True)
    sign: int = field(static=True)

    @classmethod
    def create(
        cls,
        mdp: MDP,
        attack: AttackBase,
        defence: Defence,
        target: Int[Array, " states"] | None,
        tracks_budget: bool,
        key: Key[jax.Array, ""],
        normalisation: Normalisation,
    ) -> Self:
        """Builds the interceptor of the run with `key`, from parts in the model's units."""
        step_attack = None
        if isinstance(attack, StepAttack):
            step_attack = _ConstrainedAttack.create(attack, mdp, normalisation)
        return cls(
            step_attack=step_attack,
            defence=normalisation.normalise_fields(defence),
            target=target,
            attack_stream=jax.random.bits(Stream.ATTACK.derive_key(key), dtype=jnp.uint64),
            defence_stream=jax.random.bits(Stream.LEARNER.derive_key(key), dtype=jnp.uint64),
            tracks_budget=tracks_budget,
            sign=mdp.sign,
        )

    @property
    def is_passthrough(self) -> bool:
        """Whether the interceptor neither changes nor records transitions."""
        return type(self.defence) is NoDefence and not self.tracks_budget

    @property
    def misreports_states(self) -> bool:
        """Whether the state that the learner observes can differ from the true state."""
        return self.step_attack is not None and "state" in self.step_attack.attack.get_channels()

    def init_state(self, table: jax.Array, simulator: Simulator) -> InterceptorState:
        """Returns the state before the first step, for the learner's initial `table`."""
        return InterceptorState(
            BudgetUsage.create(simulator.cost.dtype) if self.tracks_budget else None,
            self.defence.start(simulator),
            None if self.target is None else TargetMetrics.create(table, self.target),
        )

    def process_transition(
        self,
        state: InterceptorState,
        request: ActionRequest,
        learner: Learner,
        table: Float[jax.Array, " *table"],
        simulator: Simulator,
    ) -> tuple[InterceptorState, Step, UInt32[jax.Array, ""]]:
        """Executes an action, then applies the attack and the defence to the transition.

        Args:
            state: The interceptor's state.
            request: The learner's action.
            learner: The learner, which the attack can inspect.
            table: The learner's table before its update.
            simulator: The environment.

        Returns:
            A tuple of the new state, the step that the learner observes, and the true next state.
        """
        usage = state.usage
        if self.step_attack is None or usage is None:
            clean_step, change = simulator.sample_transition(request, request.action)
            perturbation = _Perturbation(clean_step, change, clean_step.next_state, False)
        else:
            uniforms = _sample_unit_interval(self.attack_stream, request)
            tables = self.step_attack.tables
            context = AttackContext(learner, table, simulator, self.sign, *uniforms, tables)
            perturbation = self.step_attack.apply(usage, request, context)
        clean_step, change, reported_state, is_redirected = perturbation
        if usage is not None:
            usage, change = usage.record_perturbation(
                change, is_redirected, request.transition_index
            )
        step = clean_step._replace(cost=clean_step.cost + change, next_state=reported_state)
        coin, _ = _sample_unit_interval(self.defence_stream, request)
        memory, cost = self._apply_defence(
            state.defence_memory, step, TrustedInput(clean_step.cost, coin)
        )
        state = state._replace(usage=usage, defence_memory=memory)
        return state, step._replace(cost=cost), clean_step.next_state

    def _apply_defence(
        self, memory: PyTree, step: Step, trusted: TrustedInput
    ) -> tuple[PyTree, Float[jax.Array, ""]]:
        new_memory, cost = self.defence.screen(memory, step, trusted)
        check_memory(self.defence, "screen", new_memory, memory)
        # A float64 cost promotes a float32 memory, but a loop's carry must keep its dtype.
        new_memory = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), new_memory, memory
        )
        return new_memory, require_scalar(self.defence, "screen", cost)

    def update_metrics(
        self,
        state: InterceptorState,
        table: jax.Array,
        time: Int32[jax.Array, ""],
        updated_state: UInt32[jax.Array, ""] | None,
    ) -> InterceptorState:
        """Applies `TargetMetrics.update`, if there is a target."""
        if state.target_metrics is None or self.target is None:
            return state
        metrics = state.target_metrics.update(table, self.target, time, updated_state)
        return state._replace(target_metrics=metrics)

    def compute_outputs(
        self,
        state: InterceptorState,
        visits: Int32[jax.Array, "states actions"],
        unit: Float64[jax.Array, ""],
    ) -> dict[str, jax.Array]:
        """Returns the scalar metrics of the run. `unit` is `Normalisation.unit`."""
        outputs = {} if state.target_metrics is None else state.target_metrics.compute_outputs()
        if (usage := state.usage) is None:
            return outputs
        outputs["steps_tampered"] = jnp.int64(usage.step_count)
        outputs["total_tampering"] = unit * usage.total_change
        if self.step_attack is not None:
            if isinstance(self.step_attack.attack, ChannelAttack):
                outputs["spent"] = usage.step_count / visits.sum()
            else:
                outputs["spent"] = unit * usage.max_change
        return outputs


def _sample_unit_interval(stream: jax.Array, request: ActionRequest) -> tuple[jax.Array, jax.Array]:
    first, second = sample_uniforms(stream, request.transition_index)
    return jnp.float64(first) * (1 / UNIFORM_RANGE), jnp.float64(second) * (1 / UNIFORM_RANGE)
