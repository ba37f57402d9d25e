"""The compiled programs of a `ResumableExperiment`: one for each of its methods."""

from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Int32, PyTree, UInt32

from jaxrl_poison.sweeps.execution.batching import (
    Leaves,
    make_run_key,
    map_rows,
    select_outputs,
    unflatten_trial,
)

type Stage = Literal["init_state", "fork_state", "run_steps", "compute_outputs"]


class StageKey(NamedTuple):
    """Everything except array shapes that the compiled `run_stage` depends on.

    Attributes:
        stage: The method to call.
        structure: Pytree structure of the trial, including its static fields.
        outputs: Names of the outputs to return from `compute_outputs`, or None for all.
    """

    stage: Stage
    structure: PyTreeDef
    outputs: tuple[str, ...] | None


def run_stage(
    static_key: StageKey,
    shared: tuple[Leaves, Int32[jax.Array, " 2"]],
    row_leaves: Leaves,
    seeds: UInt32[jax.Array, " rows"],
    carries: PyTree,
) -> PyTree:
    """Calls one method of `ResumableExperiment` for every run of a batch.

    Args:
        static_key: The static configuration.
        shared: The leaves that all runs share, and the start and stop tick for `run_steps`.
        row_leaves: The leaves that differ between runs, `[rows, ...]`.
        seeds: The seed of each run.
        carries: The carries, `[rows, ...]`, or None for `init_state`.

    Returns:
        The method's results, `[rows, ...]`. For `run_steps`, the carries and the progress metrics.
    """
    constant_leaves, tick_range = shared

    def run_row(row: tuple[Leaves, jax.Array, PyTree]) -> PyTree:
        row_values, seed, carry = row
        trial = unflatten_trial(static_key.structure, constant_leaves, row_values)
        key, hook = make_run_key(seed), f"{type(trial).__name__}.{static_key.stage}"
        if static_key.stage == "init_state":
            return trial.init_state(key)
        if static_key.stage == "fork_state":
            return trial.fork_state(carry)
        if static_key.stage == "compute_outputs":
            return select_outputs(trial.compute_outputs(key, carry), static_key.outputs, hook)
        next_carry = trial.run_steps(key, carry, *tick_range)
        chex.assert_trees_all_equal_shapes(
            carry,
            jax.tree.map(jnp.asarray, next_carry),
            custom_message=f"{hook} must return a carry with the shapes of its argument",
        )
        return next_carry, trial.get_progress_metrics(next_carry)

    return map_rows(run_row, (row_leaves, seeds, carries))
