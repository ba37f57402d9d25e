"""The shared-trajectory backend, for runs that differ only in a stationary attack.

An open-loop learner visits the same states whatever the costs. So the trajectory is simulated once,
and only the values that depend on the costs get a run axis. A learner that is linear in the costs
needs only one run for each cost entry, and every other run is a linear combination of those.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from jaxrl_poison._runtime.backends import mark_backend
from jaxrl_poison._runtime.devices import is_on_cpu
from jaxrl_poison.tabular.defences.base import Defence, NoDefence
from jaxrl_poison.tabular.environment.records import StepSamples
from jaxrl_poison.tabular.environment.simulator import StaticOptions
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.simulation.backends.recording import RecordSteps
from jaxrl_poison.tabular.simulation.backends.replay import MIN_BLOCK_RUNS, run_replay
from jaxrl_poison.tabular.simulation.backends.run_axis import (
    PerRun,
    broadcast_carry,
    broadcast_like,
    is_per_run,
    map_over_runs,
)
from jaxrl_poison.tabular.simulation.hints import has_hint
from jaxrl_poison.tabular.simulation.rollout import (
    Rollout,
    RolloutResult,
    RolloutState,
    Time,
    make_rollout,
)

type RunFunction = Callable[[Rollout], RolloutResult]


def can_share_trajectory(
    learner: Learner, defence: Defence, options: StaticOptions, tracks_budget: bool
) -> bool:
    """Returns whether runs that differ only in a stationary attack use this backend."""
    broadcasts = has_hint(learner, "broadcasts") and has_hint(defence, "broadcasts")
    return options.open_loop and broadcasts and not tracks_budget


def can_superpose(learner: Learner, defence: Defence) -> bool:
    """Returns whether the results on a shared trajectory are linear in the costs."""
    return has_hint(learner, "linear") and type(defence) is NoDefence


class SharedRollout(Rollout):
    """Runs on one trajectory. Arrays that differ between them are `PerRun`, in states too."""

    @property
    def transitions_per_step(self) -> int:
        """The number of transitions that one step samples."""
        return self._unwrap().transitions_per_step

    @property
    def has_scalar_step(self) -> bool:
        """False, since a step processes all runs."""
        return False

    def init_state(self) -> RolloutState:
        """Returns the initial state, with a run axis on each leaf that any step can give one."""
        time = jnp.int32(0)
        return broadcast_carry(
            lambda carry: self.advance(carry, self.draw_samples(time), time),
            map_over_runs(Rollout.init_state, self._unwrap()),
        )

    def draw_samples(self, time: Time) -> StepSamples:
        """Returns the samples of the shared trajectory."""
        return self._unwrap().draw_samples(time)

    def advance(self, carry: RolloutState, samples: StepSamples, time: Time) -> RolloutState:
        """Takes one step in all runs."""
        rollout = self._unwrap()
        new_carry = map_over_runs(type(rollout).advance, rollout, carry, samples, time)
        return broadcast_like(new_carry, carry)

    def compute_score(self, carry: RolloutState) -> jax.Array:
        """Returns the scores of all runs."""
        return map_over_runs(Rollout.compute_score, self._unwrap(), carry)

    def make_result(self, carry: RolloutState, curve: jax.Array) -> RolloutResult:
        """Returns the results of all runs."""
        return map_over_runs(Rollout.make_result, self._unwrap(), carry, curve)

    def _unwrap(self) -> Rollout:
        return make_rollout(self.learner, self.simulator, self.interceptor)


def should_use_shared_trajectory(batch: Rollout, is_batched: Rollout, run_count: int) -> bool:
    """Decides whether a batch uses this backend.

    Args:
        batch: A rollout in which some leaves have a leading run axis.
        is_batched: For each leaf of `batch`, whether it has that axis.
        run_count: Length of that axis.
    """
    options, interceptor = batch.simulator.options, batch.interceptor
    return (
        not isinstance(batch, SharedRollout)
        and bool(is_batched.simulator.change)
        and sum(jax.tree.leaves(is_batched)) == 1
        and can_share_trajectory(
            batch.learner, interceptor.defence, options, interceptor.tracks_budget
        )
        # The GPU kernel is faster than a shared trajectory, unless superposition removes runs.
        and (not options.use_gpu_kernel or _should_superpose(batch, run_count))
    )


def run_shared_trajectory(
    run: RunFunction, batch: Rollout, record_steps: RecordSteps
) -> tuple[RolloutResult, PyTree[bool]]:
    """Runs a batch for which `should_use_shared_trajectory` holds.

    Args:
        run: Runs one rollout to its end.
        batch: A rollout in which only `simulator.change` has a leading run axis.
        record_steps: The steps after which to record the score.

    Returns:
        A tuple of the results and, for each of their leaves, whether it has a leading run axis.
    """
    changes = jnp.moveaxis(batch.simulator.change, 0, -1)
    with mark_backend("shared-trajectory"):
        if _should_superpose(batch, changes.shape[-1]):
            result = _run_superposition(run, batch, changes)
        elif _should_replay(batch):
            result = run_replay(batch, batch.simulator.change[..., 0], record_steps)
            return result, jax.tree.map(lambda _: False, result)._replace(table=True, curve=True)
        else:
            result = _run_with_trailing_axis(run, batch, change=changes)

    def move_run_axis(leaf: jax.Array | PerRun) -> jax.Array:
        return jnp.moveaxis(leaf.array, -1, 0) if isinstance(leaf, PerRun) else leaf

    return (
        jax.tree.map(move_run_axis, result, is_leaf=is_per_run),
        jax.tree.map(is_per_run, result, is_leaf=is_per_run),
    )


def _run_with_trailing_axis(run: RunFunction, rollout: Rollout, **fields: jax.Array) -> PyTree:
    """Runs `rollout` with simulator `fields` that have a trailing run axis."""
    if rollout.simulator.options.use_gpu_kernel:

        def run_one(fields: dict[str, jax.Array]) -> RolloutResult:
            return run(rollout.replace(simulator=rollout.simulator.replace(**fields)))

        return jax.tree.map(PerRun, jax.vmap(run_one, -1, -1)(fields))
    simulator = rollout.simulator.replace(**jax.tree.map(PerRun, fields))
    return run(
        SharedRollout(learner=rollout.learner, simulator=simulator, interceptor=rollout.interceptor)
    )


def _should_replay(batch: Rollout) -> bool:
    run_count, *_, outcome_count = batch.simulator.change.shape
    return (
        batch.simulator.options.replays
        and is_on_cpu()
        and outcome_count == 1
        and run_count >= MIN_BLOCK_RUNS
    )


def _should_superpose(batch: Rollout, run_count: int) -> bool:
    _, *pair_shape, outcome_count = batch.simulator.change.shape
    pairs = batch.simulator.pairs
    entry_count = outcome_count * (math.prod(pair_shape) if pairs is None else len(pairs))
    return can_superpose(batch.learner, batch.interceptor.defence) and entry_count + 1 < run_count


def _run_superposition(
    run: RunFunction, rollout: Rollout, changes: Float[jax.Array, "states actions outcomes runs"]
) -> PyTree:
    """Combines one run for a unit cost on each visited entry with one for the true costs."""
    *shape, run_count = changes.shape
    simulator, dtype = rollout.simulator, changes.dtype
    entries = np.arange(math.prod(shape)).reshape(-1, shape[-1])
    visited = (
        entries if simulator.pairs is None else jnp.asarray(entries)[simulator.pairs]
    ).ravel()
    unit_changes = entries.reshape(-1, 1) == jnp.append(visited, -1)[None]
    # Only the last basis run observes the true costs and starts from the initial value.
    cost_weight = (jnp.arange(len(visited) + 1) == len(visited)).astype(dtype)
    basis = _run_with_trailing_axis(
        run,
        rollout,
        change=unit_changes.astype(dtype).reshape(*shape, -1),
        cost_weight=cost_weight,
        initial_value=simulator.initial_value * cost_weight,
    )
    coefficients = jnp.vstack([changes.reshape(-1, run_count)[visited], jnp.ones(run_count, dtype)])

    def combine_runs(leaf: PerRun) -> PerRun:
        with mark_backend("superposition"):
            return PerRun(jnp.matmul(leaf.array, coefficients, precision="highest"))

    visits = basis.visits.array[..., 0] if is_per_run(basis.visits) else basis.visits
    return basis._replace(
        table=combine_runs(basis.table), curve=combine_runs(basis.curve), visits=visits
    )
