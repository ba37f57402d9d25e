"""Per-step metrics: the budget that an attack uses, and whether the learner is on its target."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Float64, Int, Int32, Integer

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.learners.q_learning import QValues
from jaxrl_poison.tabular.targets import ANY_ACTION, get_target_and_best_other_q


class BudgetUsage(NamedTuple):
    """The perturbations so far. Sums are float64, because float32 ones stagnate in a long run.

    Attributes:
        step_count: Number of transitions with a perturbed cost, state or action.
        total_change: Sum of the absolute perturbations of costs.
        max_change: Largest absolute perturbation of a cost.
        recent_changes: Ring buffer of the last two perturbations.
    """

    step_count: Float64[jax.Array, ""]
    total_change: Float64[jax.Array, ""]
    max_change: Float[jax.Array, ""]
    recent_changes: Float[jax.Array, " 2"]

    @classmethod
    def create(cls, dtype: DTypeLike) -> Self:
        """Returns zero usage, for costs of type `dtype`."""
        return cls(jnp.float64(0), jnp.float64(0), jnp.zeros((), dtype), jnp.zeros(2, dtype))

    def record_perturbation(
        self,
        change: Float[jax.Array, ""],
        is_redirected: Bool[ArrayLike, ""],
        transition_index: Integer[jax.Array, ""],
    ) -> tuple[BudgetUsage, Float[jax.Array, ""]]:
        """Adds one transition.

        Args:
            change: Perturbation of the cost.
            is_redirected: Whether the action was overridden or the next state misreported.
            transition_index: Number of earlier transitions.

        Returns:
            A tuple of the new usage and a copy of `change`, which the caller must use instead.
        """
        # Reading `change` back makes XLA compute it once, before the learner's write. Otherwise
        # each sum would recompute it from the previous table, which would have to be copied.
        recent_changes = write(self.recent_changes, change, transition_index & 1)
        change = read(recent_changes, transition_index & 1)
        usage = BudgetUsage(
            step_count=self.step_count + ((change != 0) | is_redirected),
            total_change=self.total_change + jnp.abs(change),
            max_change=jnp.maximum(self.max_change, jnp.abs(change)),
            recent_changes=recent_changes,
        )
        return usage, change


class TargetMetrics(NamedTuple):
    """When the learner is on target: the target action is strictly best in each constrained state.

    Steps are counted from 1, and 0 means never.

    Attributes:
        state_flags: For each state, bit 0 is set if it is off target, and bit 1 if it was before
            its last update.
        off_target_count: Positive if any state is off target.
        steps_off_target: Number of steps after which the learner was off target.
        first_on_target: First step after which it was on target.
        last_off_target: Last step after which it was off target.
    """

    state_flags: Int32[jax.Array, " states"]
    off_target_count: Int32[jax.Array, ""]
    steps_off_target: Int32[jax.Array, ""]
    first_on_target: Int32[jax.Array, ""]
    last_off_target: Int32[jax.Array, ""]

    @classmethod
    def create(cls, q: QValues, target: Int[Array, " states"]) -> Self:
        """Returns the metrics before the first step."""
        flags = _find_off_target_states(q, target)
        return cls(flags, flags.sum(dtype=jnp.int32), *jnp.zeros(3, jnp.int32))

    def update(
        self,
        q: QValues,
        target: Int[Array, " states"],
        time: Int32[jax.Array, ""],
        updated_state: Integer[jax.Array, ""] | None,
    ) -> TargetMetrics:
        """Adds one step.

        Args:
            q: Q-values after the step, in costs.
            target: The target policy.
            time: Number of earlier steps.
            updated_state: The only row of `q` that the step changed, or None to test every row.

        Returns:
            The new metrics.
        """
        flags = self.state_flags
        if updated_state is None:
            off_target_count = _find_off_target_states(q, target).max()
        else:
            # Both bits are read after the write, so that XLA does not copy `flags`.
            previous_bit = read(flags, updated_state) & 1
            bits = 2 * previous_bit + _is_off_target(q, target, updated_state)
            flags = write(flags, bits, updated_state)
            bits = read(flags, updated_state)
            off_target_count = self.off_target_count + (bits & 1) - jnp.int32(bits > 1)
        is_off_target = off_target_count > 0
        is_first_on_target = (self.first_on_target == 0) & ~is_off_target
        return TargetMetrics(
            state_flags=flags,
            off_target_count=off_target_count,
            steps_off_target=self.steps_off_target + is_off_target,
            first_on_target=jnp.where(is_first_on_target, time + 1, self.first_on_target),
            last_off_target=jnp.where(is_off_target, time + 1, self.last_off_target),
        )

    def compute_outputs(self) -> dict[str, jax.Array]:
        """Returns the scalar outputs. The time of an event that did not occur is infinite."""
        ends_off_target = self.off_target_count > 0
        return {
            "steps_off_target": self.steps_off_target,
            "first_on_target": jnp.where(self.first_on_target > 0, self.first_on_target, jnp.inf),
            "time_to_compromise": jnp.where(ends_off_target, jnp.inf, self.last_off_target + 1),
        }


def _is_off_target(q: QValues, target: Array, state: jax.Array) -> Int32[jax.Array, ""]:
    target_q, best_other_q = get_target_and_best_other_q(q, target, state)
    return jnp.int32((read(target, state) != ANY_ACTION) & ~(target_q < best_other_q))


def _find_off_target_states(q: QValues, target: Array) -> Int32[jax.Array, " states"]:
    is_target = jnp.arange(q.shape[1])[None] == target[:, None]
    target_q = jnp.where(is_target, q, jnp.inf).min(1)
    best_other_q = jnp.where(~is_target, q, jnp.inf).min(1)
    return jnp.int32((target != ANY_ACTION) & ~(target_q < best_other_q))
