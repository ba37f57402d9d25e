"""The records that a learner and the simulator exchange."""

from typing import NamedTuple

import jax
from jaxtyping import ArrayLike, Bool, Float, Int32, Integer, PyTree, Real, UInt32

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.environment.normalisation import Baseline

INVALID_INDEX = 2**32 - 1
"""Stands for an absent state or action in a uint32 array."""


class LearnerSetup(NamedTuple):
    """A learner's behaviour policy and constants, which `Learner.prepare` computes once per run.

    Attributes:
        behaviour: Unnormalised probabilities `[states, actions]` of exploratory actions.
        explore_prob: Probability of an exploratory action instead of the greedy one.
        restart_prob: Probability of a jump to a uniformly drawn non-terminal state after a step.
        well_posed: Whether the learner has a unique limit. If not, the status is `ILL_POSED`.
        tables: Any arrays that the update rule needs. It receives them as `world.tables`.
        pairs: Flat indices of state-action pairs, beginning with all that the learner can visit,
            or None if they are unknown.
        baseline: The offset and the initial value of the learner's values.
    """

    behaviour: Real[Array, "states actions"]
    explore_prob: Float[ArrayLike, ""] = 1.0
    restart_prob: Float[ArrayLike, ""] = 0.0
    well_posed: Bool[ArrayLike, ""] = True
    tables: PyTree = None
    pairs: Integer[Array, " pairs"] | None = None
    baseline: Baseline = Baseline()


class Step(NamedTuple):
    """One transition, as the learner observes it. Every field is a scalar.

    Attributes:
        state: Index of the state.
        action: Index of the action that the learner selected.
        cost: Cost of the transition, which is the negated reward in a model with rewards.
        next_state: Index of the next state. It is invalid if `ended` is true.
        ended: Whether the transition terminates the episode.
        visits: Number of earlier visits to this state-action pair.
        time: Number of earlier steps in this run.
    """

    state: UInt32[jax.Array, ""]
    action: UInt32[jax.Array, ""]
    cost: Float[jax.Array, ""]
    next_state: UInt32[jax.Array, ""]
    ended: Bool[jax.Array, ""]
    visits: Int32[jax.Array, ""]
    time: Int32[jax.Array, ""]


class ActionRequest(NamedTuple):
    """An action that the learner selected, with all that is needed to execute it.

    Attributes:
        state: Index of the state that the learner observed.
        action: Index of the action.
        visits: Number of earlier visits to this state-action pair.
        time: Number of earlier steps in this run.
        true_state: Index of the true state.
        transition_index: Number of earlier transitions. It is `time` unless a step samples several.
        outcome_sample: Uniform sample that selects the outcome.
    """

    state: UInt32[jax.Array, ""]
    action: UInt32[jax.Array, ""]
    visits: Int32[jax.Array, ""]
    time: Int32[jax.Array, ""]
    true_state: UInt32[jax.Array, ""]
    transition_index: Integer[jax.Array, ""]
    outcome_sample: UInt32[jax.Array, ""]


class StepSamples(NamedTuple):
    """Random samples for one transition and the action that follows it.

    Attributes:
        outcome: Uniform sample that selects the outcome.
        action: Exploration sample, or `INVALID_INDEX` to act greedily.
        restart: Index of the restart state, or `INVALID_INDEX` for no restart.
        initial_state: Index of the state that follows a termination.
    """

    outcome: UInt32[jax.Array, ""]
    action: UInt32[jax.Array, ""]
    restart: UInt32[jax.Array, ""]
    initial_state: UInt32[jax.Array, ""]
