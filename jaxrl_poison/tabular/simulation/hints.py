"""Performance properties of learners and defences. They affect speed and memory, never results."""

from collections.abc import Set
from typing import Literal

from jaxrl_poison.experiment import has_path_prefix
from jaxrl_poison.spec import Spec
from jaxrl_poison.tabular.defences.base import Defence, NoDefence
from jaxrl_poison.tabular.defences.known_budget import KnownBudget
from jaxrl_poison.tabular.defences.running_median import RunningMedian
from jaxrl_poison.tabular.defences.spot_check import SpotCheck
from jaxrl_poison.tabular.environment.simulator import StaticOptions
from jaxrl_poison.tabular.hooks import is_declared
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.learners.q_learning import QLearning, SynchronousQLearning
from jaxrl_poison.tabular.learners.sparse_trace import select_trace_length
from jaxrl_poison.tabular.learners.td_lambda import TDLambda
from jaxrl_poison.tabular.mdp import MDP

type Hint = Literal["broadcasts", "linear", "local"]

_MIN_SKIPPED_ACTIONS = 4
_MIN_REPLAYED_PAIRS = 256
_BUILTIN_HINTS: dict[type[Spec], set[Hint]] = {
    QLearning: {"broadcasts", "local"},
    SynchronousQLearning: {"broadcasts"},
    TDLambda: {"broadcasts", "linear"},
    NoDefence: {"broadcasts"},
    RunningMedian: {"broadcasts"},
    SpotCheck: {"broadcasts"},
    KnownBudget: {"broadcasts"},
}
# Overriding these cannot change the exploration that `prepare` sets up.
_TRAJECTORY_NEUTRAL_METHODS = frozenset(
    """check get_table greedy limit replace report require_limit revised score start update
    validate""".split()  # noqa: SIM905
)


def has_hint(component: Learner | Defence, hint: Hint) -> bool:
    """Returns whether the exact class of `component` has a property. Hints are never inherited.

    Args:
        component: A built-in rule, or one whose class sets the attribute `hint` to True.
        hint: `"broadcasts"`: no index or loop bound depends on the costs, so that a trailing run
            axis is efficient. `"linear"`: the table and the score are linear in the costs and the
            initial value. `"local"`: a step changes only the table's row of its state.
    """
    return hint in _BUILTIN_HINTS.get(type(component), ()) or is_declared(component, hint)


def infer_static_options(learner: Learner, mdp: MDP, swept_paths: Set[str]) -> StaticOptions:
    """Determines the facts about the trajectory that hold in every run of a batch.

    Args:
        learner: The learner of one of the runs.
        mdp: The model of that run.
        swept_paths: The trial's fields that differ between the runs, such as `"mdp.start"`.

    Returns:
        The options, with the defaults for those that select a backend.
    """
    open_loop = uniform = False
    if isinstance(learner, QLearning) and _inherits_trajectory(learner, QLearning):
        is_swept = has_path_prefix(swept_paths, "learner.explore_prob")
        open_loop = bool(learner.explore_prob == 1) and not is_swept
        uniform = learner.behaviour is None
    else:
        open_loop = any(
            _inherits_trajectory(learner, base) for base in (SynchronousQLearning, TDLambda)
        )
    has_fixed_actions = not has_path_prefix(swept_paths, "mdp.probability")
    has_fixed_episodes = not has_path_prefix(swept_paths, "mdp.terminates", "mdp.start")
    return StaticOptions(
        open_loop=open_loop,
        uniform=uniform and has_fixed_actions and bool(mdp.available.all()),
        is_continuing=has_fixed_episodes and not mdp.terminates.any(),
        has_single_start=has_fixed_episodes and int((mdp.start > 0).sum()) == 1,
    )


def add_cpu_options(
    options: StaticOptions,
    learner: Learner,
    defence: Defence,
    mdp: MDP,
    swept_paths: Set[str],
    dtype: str,
) -> StaticOptions:
    """Enables the loops that save time for large models on a CPU.

    Args:
        options: The result of `infer_static_options`.
        learner: The learner of one of the runs.
        defence: Its defence.
        mdp: Its model.
        swept_paths: The trial's fields that differ between the runs.
        dtype: The floating-point type of the learner's table.

    Returns:
        The options, with `has_sparse_actions`, `trace_length` and `replays` set.
    """
    if type(learner) is QLearning:
        unavailable_count = mdp.num_actions - mdp.available.sum() / mdp.num_states
        is_sparse = unavailable_count >= max(_MIN_SKIPPED_ACTIONS, mdp.num_actions / 2)
        replays = type(defence) is NoDefence and mdp.available.sum() >= _MIN_REPLAYED_PAIRS
        return options._replace(has_sparse_actions=bool(is_sparse), replays=bool(replays))
    has_fixed_decay = not has_path_prefix(swept_paths, "mdp.discount", "learner.trace_decay")
    if type(learner) is TDLambda and learner.features is None and has_fixed_decay:
        decay = float(mdp.discount * learner.trace_decay)
        return options._replace(trace_length=select_trace_length(decay, dtype, mdp.num_states))
    return options


def _inherits_trajectory(learner: Learner, base: type[Learner]) -> bool:
    """Whether `learner` is a `base` in which no subclass or mixin can change the exploration."""
    return isinstance(learner, base) and not any(
        hasattr(base, name) and hasattr(member, "__get__")
        for cls in type(learner).__mro__
        if cls not in base.__mro__
        for name, member in vars(cls).items()
        if name not in _TRAJECTORY_NEUTRAL_METHODS and not name.startswith("__")
    )


def estimate_table_size(learner: Learner, mdp: MDP) -> int:
    """Returns the number of entries in the learner's table."""
    if isinstance(learner, TDLambda):
        return mdp.num_states if learner.features is None else learner.features.shape[1]
    return mdp.num_states * mdp.num_actions


def estimate_step_work(learner: Learner, mdp: MDP, options: StaticOptions) -> int:
    """Returns the number of table entries that one step writes."""
    if options.trace_length is not None:
        return options.trace_length
    writes_all_entries = isinstance(learner, SynchronousQLearning | TDLambda)
    return estimate_table_size(learner, mdp) if writes_all_entries else 1


def estimate_dense_bytes(mdp: MDP) -> int:
    """Returns the working memory of one exact solution of `mdp`, in bytes."""
    return 32 * mdp.num_states**2 + 64 * mdp.payoff.size


def estimate_defence_bytes(defence: Defence, mdp: MDP) -> int:
    """Returns the working memory of `defence` in one run, in bytes."""
    entries_per_pair = 0 if isinstance(defence, NoDefence) else 4
    if isinstance(defence, RunningMedian):
        entries_per_pair = 2 * defence.window + 1
    solve_count = mdp.num_actions if isinstance(defence, KnownBudget) else 0
    return 8 * mdp.available.size * entries_per_pair + solve_count * estimate_dense_bytes(mdp)
