"""One step of one run: action, transition, attack, defence, update, metrics.

Every backend executes these methods. Backends differ only in how they loop and batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int32, PyTree, UInt32

from jaxrl_poison.spec import Spec
from jaxrl_poison.tabular.environment.records import ActionRequest, StepSamples
from jaxrl_poison.tabular.environment.sampling import sample_uniforms
from jaxrl_poison.tabular.environment.simulator import Simulator, StaticOptions
from jaxrl_poison.tabular.hooks import check_memory, require_scalar
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.learners.base import Learner, LearnerState
from jaxrl_poison.tabular.learners.q_learning import QValues, SynchronousQLearning
from jaxrl_poison.tabular.simulation.hints import has_hint
from jaxrl_poison.tabular.simulation.interceptor import Interceptor, InterceptorState

type Time = Int32[jax.Array, ""]


class RolloutState(NamedTuple):
    """The loop carry of a run.

    Attributes:
        learner: The learner's memory, visit counts, observed state and next action.
        true_state: Index of the true state, or None if it is always the observed one.
        interceptor: The budget used, the defence's memory and the target metrics.
    """

    learner: LearnerState
    true_state: UInt32[jax.Array, ""] | None
    interceptor: InterceptorState


class RolloutResult(NamedTuple):
    """The result of a run, in normalised costs.

    Attributes:
        table: The learner's final table.
        curve: The learner's score at each recorded step.
        visits: Visit counts `[states, actions]`.
        interceptor: The interceptor's final state.
    """

    table: Float[jax.Array, " *table"]
    curve: Float[jax.Array, " records"]
    visits: Int32[jax.Array, "states actions"]
    interceptor: InterceptorState


class Rollout(Spec):
    """A run in which the learner follows one trajectory.

    Attributes:
        learner: The update rule, in normalised costs.
        simulator: The environment.
        interceptor: The per-step attack and the defence.
    """

    learner: Learner
    simulator: Simulator
    interceptor: Interceptor

    @property
    def transitions_per_step(self) -> int:
        """The number of transitions that one step samples."""
        return 1

    @property
    def has_scalar_step(self) -> bool:
        """Whether a step processes one transition of one run."""
        return self.transitions_per_step == 1

    def replace_options(self, options: StaticOptions) -> Rollout:
        """Returns the rollout with other static options."""
        return self.replace(simulator=self.simulator.replace(options=options))

    def init_state(self) -> RolloutState:
        """Returns the state before the first step."""
        samples = self.simulator.draw_samples(jnp.int32(0))
        memory, state = self.learner.start(self.simulator), samples.initial_state
        visits = jnp.zeros(self.simulator.available.shape, jnp.int32)
        return RolloutState(
            LearnerState(memory, visits, state, self._select_action(memory, samples, state)),
            state if self.interceptor.misreports_states else None,
            self.interceptor.init_state(self.learner.get_table(memory), self.simulator),
        )

    def draw_samples(self, time: Time) -> StepSamples:
        """Returns the random samples of the step at `time`. They do not depend on the state."""
        return self.simulator.draw_samples(time + 1)

    def advance(self, carry: RolloutState, samples: StepSamples, time: Time) -> RolloutState:
        """Takes one step.

        XLA copies a table that is read both before and after a write. So the visit count is read
        after its write, and the next action is selected at the end of this step.

        Args:
            carry: The state before the step.
            samples: The result of `draw_samples(time)`.
            time: Number of earlier steps.

        Returns:
            The state after the step.
        """
        learner, simulator, interceptor = self.learner, self.simulator, self.interceptor
        (memory, visits, state, action), true_state, interceptor_state = carry
        visits = write(visits, read(visits, state, action) + 1, state, action)
        request = ActionRequest(
            state=state,
            action=action,
            visits=read(visits, state, action) - 1,
            time=time,
            true_state=state if true_state is None else true_state,
            transition_index=time,
            outcome_sample=samples.outcome,
        )
        interceptor_state, step, true_next_state = interceptor.process_transition(
            interceptor_state, request, learner, learner.get_table(memory), simulator
        )

        memory = learner.update(memory, step, simulator)
        check_memory(learner, "update", memory, carry.learner.memory)
        updated_state = state if has_hint(learner, "local") else None
        interceptor_state = interceptor.update_metrics(
            interceptor_state, learner.get_table(memory), time, updated_state
        )

        if true_state is not None:
            true_step = step._replace(next_state=true_next_state)
            true_state = simulator.select_next_state(samples, true_step)
        state = simulator.select_next_state(samples, step)
        action = self._select_action(memory, samples, state)
        learner_state = LearnerState(memory, visits, state, action)
        return RolloutState(learner_state, true_state, interceptor_state)

    def compute_score(self, carry: RolloutState) -> Float[jax.Array, ""]:
        """Returns the current point of the learning curve."""
        score = self.learner.score(carry.learner, self.simulator)
        return require_scalar(self.learner, "score", score)

    def make_result(
        self, carry: RolloutState, curve: Float[jax.Array, " records"]
    ) -> RolloutResult:
        """Returns the result for the final state `carry` and the recorded scores `curve`."""
        table = self.learner.get_table(carry.learner.memory)
        return RolloutResult(table, curve, carry.learner.visits, carry.interceptor)

    def _select_action(self, memory: PyTree, samples: StepSamples, state: jax.Array) -> jax.Array:
        greedy = None if self.simulator.options.open_loop else self.learner.greedy(memory, state)
        if greedy is not None:
            greedy = jnp.uint32(require_scalar(self.learner, "greedy", greedy))
        return self.simulator.select_action(samples, state, greedy)


class SynchronousRollout(Rollout):
    """A run in which each step samples and updates every available state-action pair."""

    learner: SynchronousQLearning

    @property
    def transitions_per_step(self) -> int:
        """The number of state-action pairs."""
        return self.simulator.available.size

    def draw_samples(self, time: Time) -> StepSamples:
        """Returns an `outcome` sample `[states, actions]`. The other fields are unused."""
        available = self.simulator.available
        pairs = jnp.arange(available.size, dtype=jnp.uint64).reshape(available.shape)
        counters = pairs + (time.astype(jnp.uint64) + 1) * (pairs.size + 2)
        outcome, _ = sample_uniforms(self.simulator.stream, counters)
        return super().draw_samples(time)._replace(outcome=outcome)

    def advance(self, carry: RolloutState, samples: StepSamples, time: Time) -> RolloutState:
        """Updates every available pair from the Q-values before the step."""
        learner, simulator, interceptor = self.learner, self.simulator, self.interceptor
        q, pair_count = carry.learner.memory, simulator.available.sum()
        action_count = jnp.uint32(simulator.available.shape[1])

        def compute_q_value(
            interceptor_state: InterceptorState, pair: jax.Array, transition_index: jax.Array
        ) -> tuple[InterceptorState, jax.Array]:
            state, action = pair // action_count, pair % action_count
            sample = read(samples.outcome, state, action)
            request = ActionRequest(state, action, time, time, state, transition_index, sample)
            interceptor_state, step, _ = interceptor.process_transition(
                interceptor_state, request, learner, learner.get_table(q), simulator
            )
            q_value = require_scalar(learner, "revised", learner.revised(q, step, simulator))
            return interceptor_state, q_value

        def update_pair(
            index: jax.Array, pair_carry: tuple[InterceptorState, QValues]
        ) -> tuple[InterceptorState, QValues]:
            (interceptor_state, new_q), pair = pair_carry, read(jnp.asarray(simulator.pairs), index)
            interceptor_state, q_value = compute_q_value(
                interceptor_state, pair, time * pair_count + index
            )
            new_q = write(new_q, q_value, pair // action_count, pair % action_count)
            return interceptor_state, new_q

        interceptor_state = carry.interceptor
        if interceptor.is_passthrough:
            pairs = jnp.arange(simulator.available.size, dtype=jnp.uint32)
            _, new_q = jax.vmap(compute_q_value, (None, 0, None))(interceptor_state, pairs, time)
            new_q = jnp.where(simulator.available, new_q.reshape(q.shape), jnp.inf)
        else:  # The budget and the defence's memory depend on the order of the pairs.
            interceptor_state, new_q = jax.lax.fori_loop(
                0, pair_count, update_pair, (interceptor_state, q)
            )
        visits = carry.learner.visits + simulator.available
        return carry._replace(
            learner=carry.learner._replace(memory=new_q, visits=visits),
            interceptor=interceptor.update_metrics(interceptor_state, new_q, time, None),
        )


def make_rollout(learner: Learner, simulator: Simulator, interceptor: Interceptor) -> Rollout:
    """Returns the type of rollout that `learner` needs."""
    if isinstance(learner, SynchronousQLearning):
        return SynchronousRollout(learner=learner, simulator=simulator, interceptor=interceptor)
    return Rollout(learner=learner, simulator=simulator, interceptor=interceptor)
