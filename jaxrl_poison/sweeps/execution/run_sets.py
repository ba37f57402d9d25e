"""Describes the runs of a resumable sweep, and the prefixes that they share, as arrays.

A trial is built once for each distinct setting, to call its hooks, and never for a further seed.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Int

from jaxrl_poison.experiment import ResumableExperiment
from jaxrl_poison.sweeps.axes import list_leaf_paths
from jaxrl_poison.sweeps.execution.compilation import get_abstract_values
from jaxrl_poison.sweeps.grid import CompilationGroup, Grid, SweptLeaf, group_by_keys
from jaxrl_poison.sweeps.identity.program_digest import hash_arrays
from jaxrl_poison.sweeps.storage.result_store import PREFIX_CHECKPOINT_NAME, RUN_CHECKPOINT_NAME

type Indices = Int[np.ndarray, " runs"]


@dataclass(eq=False)
class RunSet:
    """Runs, or shared prefixes, that can advance in lockstep. Each is a *row* of `group`.

    Attributes:
        group: The trials and seeds. Its `run_indices` number the checkpoints.
        checkpoint_name: The format string of a checkpoint's name.
        num_ticks: The tick at which they end.
        steps_per_tick: As in `ResumableExperiment`.
        run_indices: Flat grid index of each run, or of each run that starts from these prefixes.
        rows: The row of `group` that computes each of `run_indices`.
    """

    group: CompilationGroup
    checkpoint_name: str
    num_ticks: int
    steps_per_tick: int
    run_indices: Indices
    rows: Indices


class Schedule(NamedTuple):
    """A set of runs, and where they start.

    Attributes:
        group_index: Index of their compilation group.
        runs: The runs.
        prefixes: The prefixes that they start from, or None if they start at tick 0.
        prefix_rows: For each run, the row of its prefix.
    """

    group_index: int
    runs: RunSet
    prefixes: RunSet | None
    prefix_rows: Indices


@dataclass(eq=False)
class _PrefixCollector:
    """The distinct prefix trials of one structure and length, and the runs that use them."""

    num_ticks: int
    trials: dict[str, tuple[int, ResumableExperiment]] = field(default_factory=dict)
    uses: list[tuple[Indices, Indices]] = field(default_factory=list)

    def add_runs(self, trial: ResumableExperiment, run_indices: Indices) -> None:
        digest = hash_arrays(jax.tree.leaves(trial))
        trial_index, _ = self.trials.setdefault(digest, (len(self.trials), trial))
        self.uses.append((run_indices, np.full(len(run_indices), trial_index)))

    def build_run_set(self, grid: Grid) -> RunSet:
        """Returns one row for each distinct pair of a trial and a seed."""
        run_indices, trial_indices = map(np.concatenate, zip(*self.uses, strict=True))
        pairs = trial_indices << 32 | grid.seeds[run_indices]
        _, first_uses, rows = np.unique(pairs, return_index=True, return_inverse=True)
        trials = [trial for _, trial in self.trials.values()]
        columns = zip(list_leaf_paths(trials[0]), *map(jax.tree.leaves, trials), strict=True)
        swept_leaves = {
            index: SweptLeaf(path, np.array(values), trial_indices[first_uses])
            for index, (path, *values) in enumerate(columns)
            if not all(np.array_equal(value, values[0]) for value in values[1:])
        }
        first_runs = run_indices[first_uses]
        group = CompilationGroup(trials[0], first_runs, grid.seeds[first_runs], swept_leaves)
        steps_per_tick = trials[0].steps_per_tick
        return RunSet(
            group, PREFIX_CHECKPOINT_NAME, self.num_ticks, steps_per_tick, run_indices, rows
        )


class _ScheduleKey(NamedTuple):
    group_index: int
    num_ticks: int
    steps_per_tick: int
    batch_key: Hashable
    collector: _PrefixCollector | None


def list_schedules(grid: Grid, groups: Sequence[CompilationGroup]) -> list[Schedule]:
    """Partitions the runs of `groups`. Runs with an equal prefix and seed get one prefix row."""
    collectors: dict[Hashable, _PrefixCollector] = {}
    rows_by_key: dict[_ScheduleKey, list[Indices]] = defaultdict(list)
    for group_index, group in enumerate(groups):
        keys = [np.zeros(len(group.seeds)), *(leaf.rows for leaf in group.swept_leaves.values())]
        for replicas in group_by_keys(keys):  # Runs that differ only in their seed.
            trial = cast(ResumableExperiment, grid.build_trial(group.run_indices[replicas[0]]))
            (prefix_trial, prefix_ticks), collector = trial.get_shared_prefix(), None
            if prefix_ticks:
                leaves, structure = jax.tree.flatten(prefix_trial)
                shapes = get_abstract_values([np.asarray(leaf) for leaf in leaves])
                kind = structure, *shapes, prefix_ticks, prefix_trial.steps_per_tick
                collector = collectors.setdefault(kind, _PrefixCollector(prefix_ticks))
                collector.add_runs(prefix_trial, group.run_indices[replicas])
            key = _ScheduleKey(
                group_index, trial.num_ticks, trial.steps_per_tick, trial.batch_key, collector
            )
            rows_by_key[key].append(replicas)

    prefix_sets: dict[_PrefixCollector | None, RunSet] = {}
    prefix_rows = np.zeros(grid.run_count, int)
    for collector in collectors.values():
        prefix_sets[collector] = prefixes = collector.build_run_set(grid)
        prefix_rows[prefixes.run_indices] = prefixes.rows
    schedules = []
    for key, row_lists in rows_by_key.items():
        group, rows = groups[key.group_index], np.concatenate(row_lists)
        indices = group.run_indices[rows]
        runs = RunSet(group, RUN_CHECKPOINT_NAME, key.num_ticks, key.steps_per_tick, indices, rows)
        schedules.append(
            Schedule(key.group_index, runs, prefix_sets.get(key.collector), prefix_rows[indices])
        )
    return schedules
