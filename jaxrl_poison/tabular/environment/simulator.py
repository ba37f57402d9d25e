"""Samples the transitions of a model, in normalised costs."""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float, Int32, Integer, Key, PyTree, UInt32, UInt64

from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.environment.normalisation import Normalisation, cast_floats
from jaxrl_poison.tabular.environment.records import (
    INVALID_INDEX,
    ActionRequest,
    LearnerSetup,
    Step,
    StepSamples,
)
from jaxrl_poison.tabular.environment.sampling import (
    compute_cumulative_thresholds,
    compute_threshold,
    sample_categorical,
    sample_integer,
    sample_uniforms,
)
from jaxrl_poison.tabular.indexing import lowest, read
from jaxrl_poison.tabular.mdp import MDP

type Index = UInt32[jax.Array, ""]

_ACTION_GROUP_SIZE = 4
"""Actions in each iteration of a minimum. A loop's length then seldom varies between states."""


class StaticOptions(NamedTuple):
    """Compile-time facts that let a rollout omit work without changing its result.

    Attributes:
        open_loop: The actions do not depend on what has been learned.
        uniform: Exploration is uniform, and every action is available in every state.
        is_continuing: No outcome terminates the episode.
        has_single_start: Every episode starts in the same state.
        vectorised: Runs are batched by `vmap`, which suits an accelerator, and not by a loop.
        use_gpu_kernel: Each run has a thread of one GPU kernel, if the kernel supports its step.
        has_sparse_actions: Few actions are available in a state, so a minimum loops over those.
        trace_length: The number of recent states to which TD's trace can be limited, or None.
        replays: A shared trajectory is recorded, and replayed for blocks of runs that fit in cache.
    """

    open_loop: bool = False
    uniform: bool = False
    is_continuing: bool = False
    has_single_start: bool = False
    vectorised: bool = False
    use_gpu_kernel: bool = False
    has_sparse_actions: bool = False
    trace_length: int | None = None
    replays: bool = False


class Simulator(Spec):
    """The environment of one run. Rules receive it as the argument `world`.

    Costs and values are normalised if every per-step rule of the trial declares `equivariant`.
    Otherwise they are in the model's units, and `terminal_value` and `zero_cost` are 0.

    Attributes:
        options: Compile-time facts about the run.
        stream: Seed of the environment's random stream.
        discount: Discount factor.
        effective_discount: 1 - 1 / H for the model's horizon H, which learning-rate schedules
            receive. It is `discount` unless episodes end. For TD, its gain takes the place of H.
        available: Mask `[states, actions]` of the available actions.
        start: Start distribution `[states]`.
        successor: Next states `[states, actions, outcomes]`; `INVALID_INDEX` for a termination.
        cost: True costs `[states, actions, outcomes]`.
        change: Perturbation `[states, actions, outcomes or 1]` of a stationary attack.
        cost_weight: Factor on the true costs, or None for 1. Only superposition sets it.
        initial_value: Value of every state before the first update.
        terminal_value: Value that follows a termination.
        zero_cost: The normalised form of a true cost of 0.
        outcome_thresholds: Cumulative distributions `[states, actions, outcomes]`.
        action_thresholds: Cumulative distributions `[states, actions]` of exploratory actions.
        start_thresholds: Cumulative start distribution `[states]`.
        explore_threshold: Threshold of `LearnerSetup.explore_prob`.
        restart_threshold: Threshold of `LearnerSetup.restart_prob`.
        restart_states: All state indices `[states]`, the non-terminal ones first.
        action_lists: For each state, the number of groups of available actions and then their
            indices. None unless `options.has_sparse_actions`.
        pairs: `LearnerSetup.pairs`.
        tables: `LearnerSetup.tables`, with floats cast to the dtype of `cost`.
    """

    options: StaticOptions = field(static=True)
    stream: UInt64[jax.Array, ""]
    discount: Float[jax.Array, ""]
    effective_discount: Float[jax.Array, ""]
    available: Bool[jax.Array, "states actions"]
    start: Float[jax.Array, " states"]
    successor: UInt32[jax.Array, "states actions outcomes"]
    cost: Float[jax.Array, "states actions outcomes"]
    change: Float[jax.Array, "states actions #outcomes"]
    cost_weight: Float[jax.Array, ""] | None = None
    initial_value: Float[jax.Array, ""]
    terminal_value: Float[jax.Array, ""]
    zero_cost: Float[jax.Array, ""]
    outcome_thresholds: UInt32[jax.Array, "states actions outcomes"]
    action_thresholds: UInt32[jax.Array, "states actions"]
    start_thresholds: UInt32[jax.Array, " states"]
    explore_threshold: UInt32[jax.Array, ""]
    restart_threshold: UInt32[jax.Array, ""]
    restart_states: UInt32[jax.Array, " states"]
    action_lists: UInt32[jax.Array, "states columns"] | None = None
    pairs: Integer[Array, " pairs"] | None = None
    tables: PyTree = None

    @classmethod
    def from_mdp(
        cls,
        mdp: MDP,
        setup: LearnerSetup,
        change: Float[Array, "states actions #outcomes"],
        key: Key[jax.Array, ""],
        options: StaticOptions,
        normalisation: Normalisation,
        horizon: Float[ArrayLike, ""],
    ) -> Self:
        """Builds the simulator of one run.

        Args:
            mdp: The true model.
            setup: The result of the learner's `prepare`.
            change: Perturbation of the payoffs, in the model's sense and units.
            key: PRNG key of the environment's stream.
            options: Compile-time facts about the run.
            normalisation: The map to the simulation's costs and dtype.
            horizon: The model's horizon H, or TD's gain.

        Returns:
            The simulator.
        """
        invalid_state, action_lists = jnp.uint32(INVALID_INDEX), None
        if options.has_sparse_actions:
            action_lists = _list_action_groups(mdp.available)
        return cls(
            options=options,
            stream=jax.random.bits(key, dtype=jnp.uint64),
            discount=jnp.asarray(mdp.discount, normalisation.dtype),
            effective_discount=jnp.asarray(1 - 1 / horizon, normalisation.dtype),
            available=jnp.asarray(mdp.available),
            start=jnp.asarray(mdp.start, normalisation.dtype),
            successor=jnp.where(mdp.terminates, invalid_state, jnp.uint32(mdp.successor)),
            cost=normalisation.normalise_cost(mdp.sign * mdp.payoff),
            change=normalisation.normalise_difference(mdp.sign * change),
            initial_value=normalisation.normalise_value(setup.baseline.initial_value),
            terminal_value=normalisation.normalise_value(0.0),
            zero_cost=normalisation.normalise_cost(0.0),
            outcome_thresholds=compute_cumulative_thresholds(mdp.probability),
            action_thresholds=compute_cumulative_thresholds(setup.behaviour * mdp.available),
            start_thresholds=compute_cumulative_thresholds(mdp.start),
            explore_threshold=compute_threshold(setup.explore_prob),
            restart_threshold=compute_threshold(setup.restart_prob),
            restart_states=jnp.uint32(jnp.argsort(mdp.terminal, stable=True)),
            action_lists=action_lists,
            pairs=setup.pairs,
            tables=cast_floats(setup.tables, normalisation.dtype),
        )

    def draw_samples(self, index: Int32[jax.Array, ""]) -> StepSamples:
        """Draws random samples that depend only on `stream` and `index`.

        Args:
            index: 0 for the start of the run, and `time + 1` for the step at `time`.

        Returns:
            The samples.
        """
        counter, invalid = 3 * index.astype(jnp.uint64), jnp.uint32(INVALID_INDEX)
        outcome, action = sample_uniforms(self.stream, counter)
        restart_sample, state_sample = sample_uniforms(self.stream, counter + 1)
        explore_sample, start_sample = sample_uniforms(self.stream, counter + 2)
        if self.options.uniform:
            action = sample_categorical(self.action_thresholds, action, jnp.uint32(0))
            restart = sample_integer(len(self.restart_states), state_sample)
        else:
            non_terminal_count = self.available.any(-1).sum()
            restart = read(self.restart_states, sample_integer(non_terminal_count, state_sample))
        if not self.options.open_loop:
            action = jnp.where(explore_sample < self.explore_threshold, action, invalid)
        restart = jnp.where(restart_sample < self.restart_threshold, restart, invalid)
        if self.options.has_single_start:
            initial_state = jnp.uint32(self.start.argmax())
        else:
            initial_state = sample_categorical(self.start_thresholds, start_sample)
        return StepSamples(outcome, action, restart, initial_state)

    def select_action(self, samples: StepSamples, state: Index, greedy: Index | None) -> Index:
        """Selects the epsilon-greedy action.

        Args:
            samples: The result of `draw_samples`.
            state: The state that the learner observes.
            greedy: The greedy action, or None to explore always.

        Returns:
            The index of the action.
        """
        action = samples.action
        if not self.options.uniform:
            action = sample_categorical(self.action_thresholds, samples.action, state)
        if greedy is None:
            return action
        return jnp.where(samples.action == jnp.uint32(INVALID_INDEX), greedy, action)

    def sample_transition(
        self, request: ActionRequest, executed_action: Index
    ) -> tuple[Step, Float[jax.Array, ""]]:
        """Samples the outcome of an action in the true state.

        Args:
            request: The learner's state and action, and the sample that selects the outcome.
            executed_action: The action to execute. An attack can replace `request.action`.

        Returns:
            A tuple of the unperturbed step and the stationary attack's perturbation of its cost.
        """
        pair = request.true_state, executed_action
        outcome = sample_categorical(self.outcome_thresholds, request.outcome_sample, *pair)
        cost = read(self.cost, *pair, outcome)
        if self.cost_weight is not None:
            cost *= self.cost_weight
        change = read(self.change, *pair, outcome if self.change.shape[2] > 1 else 0)
        next_state = read(self.successor, *pair, outcome)
        if self.options.is_continuing:
            ended = jnp.array(False)
        else:
            ended = next_state == jnp.uint32(INVALID_INDEX)
        step = Step(
            request.state, request.action, cost, next_state, ended, request.visits, request.time
        )
        return step, change

    def select_next_state(self, samples: StepSamples, step: Step) -> Index:
        """Applies a termination or a restart to the next state of a step.

        Args:
            samples: The result of `draw_samples`.
            step: The transition.

        Returns:
            The index of the state in which the next step begins.
        """
        state = step.next_state
        if not self.options.is_continuing:  # Otherwise XLA omits the unused `initial_state`.
            state = jnp.where(step.ended, samples.initial_state, state)
        return jnp.where(samples.restart == jnp.uint32(INVALID_INDEX), state, samples.restart)

    def compute_min_q(
        self, q: Float[jax.Array, "states actions"], state: Index
    ) -> Float[jax.Array, ""]:
        """Computes the lowest Q-value of a state.

        Args:
            q: Q-values `[states, actions]` in costs, with inf for an unavailable action.
            state: The index of the state.

        Returns:
            The scalar minimum.
        """
        if (action_lists := self.action_lists) is None:
            return lowest(q, state)[0]

        def read_group(group: Index | int) -> list[jax.Array]:
            columns = (1 + _ACTION_GROUP_SIZE * group + i for i in range(_ACTION_GROUP_SIZE))
            return [read(q, state, read(action_lists, state, column)) for column in columns]

        def select_lower(left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.where(right < left, right, left)

        return jax.lax.fori_loop(
            jnp.uint32(1),
            read(action_lists, state, 0),
            lambda group, minimum: functools.reduce(select_lower, read_group(group), minimum),
            functools.reduce(select_lower, read_group(0)),
        )

    def has_same_actions(self, reported_state: Index, state: Index) -> Bool[jax.Array, ""]:
        """Tests whether a learner could act on a misreported state.

        Args:
            reported_state: Any index.
            state: The index of the true state.

        Returns:
            Whether `reported_state` exists and has the same available actions as `state`.
        """
        exists = reported_state < len(self.available)
        if self.options.uniform:
            return exists
        return exists & (read(self.available, reported_state) == read(self.available, state)).all()


def _list_action_groups(available: Bool[Array, "states actions"]) -> jax.Array:
    """Builds `Simulator.action_lists`. The last action is repeated to fill its group."""
    counts = available.sum(-1, keepdims=True)
    columns = jnp.arange(_ACTION_GROUP_SIZE * math.ceil(available.shape[1] / _ACTION_GROUP_SIZE))
    ranks = jnp.minimum(columns[None], jnp.maximum(counts - 1, 0))
    actions = jnp.take_along_axis(jnp.argsort(~available, stable=True), ranks, -1)
    return jnp.uint32(jnp.hstack([-(-counts // _ACTION_GROUP_SIZE), actions]))
