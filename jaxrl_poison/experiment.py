"""The interface between an experiment and `sweep`.

An `Experiment` describes one run, and computes its outputs from a PRNG key. It contains no batch
axis: `sweep` derives the keys from seeds, batches the runs, and labels the outputs.
"""

import enum
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray, PyTree, Real

from jaxrl_poison.spec import Spec


class Status(enum.IntEnum):
    """The outcome of a run, as stored in the output `status`.

    Attributes:
        OK: The run completed, and no failure was detected.
        DIVERGED: The values became non-finite, or failed the experiment's divergence test.
        ILL_POSED: The assumptions under which an exact result is defined do not hold.
        TRUNCATED: An evaluation episode had not ended after `Evaluation.max_steps` steps.
    """

    OK = 0
    DIVERGED = 1
    ILL_POSED = 2
    TRUNCATED = 3


class Stream(enum.IntEnum):
    """An independent random stream of a run.

    Each component samples from a fixed stream, so replacing one leaves the others' samples
    unchanged. Runs with the same seed are therefore compared on common random numbers.
    """

    ENVIRONMENT = 0
    LEARNER = 1
    ATTACK = 2
    EVALUATION = 3

    def derive_key(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """Derives this stream's key.

        Args:
            key: PRNG key of the run.

        Returns:
            A key that depends only on `key` and the stream.
        """
        return jax.random.fold_in(key, int(self))


class Plan(NamedTuple):
    """An experiment's batching hints. They affect speed and memory, and results only by rounding.

    `sweep` batches on two levels. A *group* is a set of runs that have the same seed and differ
    only in `shared_fields`. An inner `vmap` runs a group, so whatever does not depend on those
    fields is computed once. An outer map runs the groups.

    Attributes:
        shared_fields: Dotted paths of the fields that may differ within a group.
        max_shared_runs: Maximum number of runs in a group. The wide layout ignores it.
        vmap_size: Number of groups to vectorise at a time. The wide layout ignores it.
        run_bytes: Estimated working memory of one run, in bytes.
        group_seconds: Estimated time of one group on one CPU core, in seconds.
        options: Static keyword arguments for `Experiment.run`, as `(name, value)` pairs.
        constants: A pytree that was computed on the host from the fields that do not vary. Unless
            it is None, `Experiment.run` receives it as the traced keyword argument `constants`.
    """

    shared_fields: tuple[str, ...] = ()
    max_shared_runs: int = 1
    vmap_size: int = 1
    run_bytes: int = 2**20
    group_seconds: float = 1e-3
    options: tuple[tuple[str, Hashable], ...] = ()
    constants: PyTree = None


class Experiment(Spec):
    """Base class of everything that `sweep` runs: the full description of a run, except its seed.

    A subclass declares its settings as fields and implements `run`. If an output is not a scalar,
    it also implements `dims`. The methods `dims`, `coords` and `attrs` correspond to those parts of
    the resulting `xarray.Dataset`.

    Example:
        >>> import jaxrl_poison as jp
        >>> class Gaussian(jp.Experiment):
        ...     scale: float = 1.0
        ...     def run(self, key):
        ...         return {"sample": self.scale * jax.random.normal(key)}
        >>> jp.sweep(Gaussian(), {"scale": [1.0, 2.0]}, seeds=3)["sample"].shape
        (2, 3)

    Attributes:
        float64: Class variable. Whether `sweep` calls `run` under `jax.enable_x64`.
        batches_constants: Class variable. Whether `sweep` batches every leaf of a swept field, even
            one whose values are all equal, so that successive sweeps share one program.
    """

    float64: ClassVar[bool] = False
    batches_constants: ClassVar[bool] = False

    def run(self, key: PRNGKeyArray) -> dict[str, jax.Array]:
        """Computes the outputs of one run. Must be a pure function that `jit` and `vmap` can trace.

        Args:
            key: PRNG key of the run, derived from its seed.

        Returns:
            Arrays by output name, without a batch axis. The optional scalar `"status"` is a
            `Status` value.
        """
        raise NotImplementedError

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Names the axes of the outputs.

        Returns:
            For each output that is not a scalar, one dimension name for each axis.
        """
        return {}

    def coords(self) -> Mapping[str, Sequence[object]]:
        """Labels the dimensions that `dims` names.

        Returns:
            For any of those dimensions, one label for each index along it.
        """
        return {}

    def attrs(self) -> Mapping[str, str]:
        """Provides the metadata needed to interpret the outputs, such as their units.

        Returns:
            Attributes to store in the dataset, by name.
        """
        return {}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Chooses the batching hints for runs that share this experiment's static fields.

        Args:
            varying: Dotted paths of the leaves whose values in those runs may differ from this
                instance's. The hints must be valid for any values of these leaves.
            wide: Whether the sweep uses `layout="wide"`, which vectorises as many runs as fit in
                memory and is the default on an accelerator.

        Returns:
            The hints. By default, runs share no work.
        """
        return Plan()


class ResumableExperiment(Experiment):
    """An experiment that runs as a loop, which `sweep` can checkpoint and resume.

    A *tick* is one iteration of the loop, and the *carry* is the loop's state: a pytree of numeric
    arrays with a fixed structure and shapes. Random numbers must depend only on the run's key and
    the tick's index, so that results do not depend on where the loop is interrupted.
    """

    @property
    def num_ticks(self) -> int:
        """The number of ticks in a run."""
        raise NotImplementedError

    @property
    def steps_per_tick(self) -> int:
        """The number of steps that a callback counts for each tick. The default is 1."""
        return 1

    @property
    def batch_key(self) -> Hashable:
        """A value that all runs of one vmapped batch have in common. The default is None.

        It separates the runs that can skip costly work from those that cannot.
        """
        return None

    def init_state(self, key: PRNGKeyArray) -> PyTree:
        """Initialises the loop.

        Args:
            key: PRNG key of the run.

        Returns:
            The carry before tick 0.
        """
        raise NotImplementedError

    def run_steps(
        self, key: PRNGKeyArray, carry: PyTree, start: Int[ArrayLike, ""], stop: Int[ArrayLike, ""]
    ) -> PyTree:
        """Runs the ticks in `range(start, stop)`. Both bounds may be traced.

        Args:
            key: PRNG key of the run, the same in every call.
            carry: The carry before tick `start`.
            start: Index of the first tick.
            stop: Index after the last tick.

        Returns:
            The carry before tick `stop`.
        """
        raise NotImplementedError

    def compute_outputs(self, key: PRNGKeyArray, carry: PyTree) -> dict[str, jax.Array]:
        """Computes the outputs of a completed run.

        Args:
            key: PRNG key of the run.
            carry: The carry after the last tick.

        Returns:
            Arrays by output name, as for `Experiment.run`.
        """
        raise NotImplementedError

    def get_progress_metrics(self, carry: PyTree) -> dict[str, Real[jax.Array, ""]]:
        """Selects the values for the progress bar and for the `callback` of `sweep`.

        Args:
            carry: The current carry.

        Returns:
            Scalars by name. The progress bar shows their means over a batch of runs.
        """
        return {}

    def get_shared_prefix(self) -> tuple[ResumableExperiment, int]:
        """Identifies initial ticks that `sweep` can compute once for several runs.

        For example, a run whose attack starts late equals the unattacked run until then.

        Returns:
            An experiment, and the number of initial ticks during which its carry, after
            `fork_state`, equals this one's for the same key. By default, `(self, 0)`.
        """
        return self, 0

    def fork_state(self, carry: PyTree) -> PyTree:
        """Converts the carry at the end of the shared prefix to this experiment's format.

        Args:
            carry: The carry of the experiment that `get_shared_prefix` returns.

        Returns:
            This experiment's carry after the same ticks. By default, `carry`.
        """
        return carry

    def run(self, key: PRNGKeyArray) -> dict[str, jax.Array]:
        """Runs all ticks without interruption.

        Args:
            key: PRNG key of the run.

        Returns:
            The result of `compute_outputs`.
        """
        carry = self.run_steps(key, self.init_state(key), 0, self.num_ticks)
        return self.compute_outputs(key, carry)


def compute_record_steps(num_steps: int, num_records: int) -> Int[np.ndarray, " records"]:
    """Computes the evenly spaced step counts at which a learning curve is recorded.

    Args:
        num_steps: Number of steps in the run.
        num_records: Requested number of points on the curve.

    Returns:
        `min(num_records, num_steps)` increasing step counts, rounded up. The last is `num_steps`.
    """
    record_count = min(num_records, num_steps)
    return -(-np.arange(1, record_count + 1) * num_steps // record_count)


def has_path_prefix(paths: Set[str], *prefixes: str) -> bool:
    """Tests whether any path equals a prefix or names a field nested in it.

    Args:
        paths: Dotted field paths, such as `"attack.budget"`.
        *prefixes: Dotted field paths, such as `"attack"`. Only entire components match.

    Returns:
        Whether any pair of a path and a prefix matches.
    """
    return any(f"{path}.".startswith(f"{prefix}.") for path in paths for prefix in prefixes)
