"""Reads a policy, and the lists of what an attacker may substitute for a state or an action."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.tabular.construction.labels import Labels, get_label_index, get_lookup_key
from jaxrl_poison.tabular.io.headings import Schema
from jaxrl_poison.tabular.io.sources import TableSource, format_source, read_table
from jaxrl_poison.tabular.mdp import MDP

if TYPE_CHECKING:
    from jaxrl_poison.tabular.io.tables import Table

_POLICY_SCHEMA = Schema(("state", "action"), ("probability",))
_OBSERVATION_SCHEMA = Schema(("state", "shown_state"), ("action", "probability"))
_ACTION_SCHEMA = Schema(("state",), ("action", "executed_action", "probability"))


def read_policy(
    path: TableSource, mdp: MDP, *, ignore_unknown_states: bool = False
) -> Int[np.ndarray, " states"]:
    """Reads a deterministic policy from a table with the columns `state` and `action`.

    Args:
        path: A CSV or Parquet file, or a DataFrame. A state with at most one available action needs
            no row, and the action of a terminal state is ignored.
        mdp: The model that defines the labels.
        ignore_unknown_states: Whether to skip the rows of states that the model lacks, as that of a
            log may.

    Returns:
        Action indices `[states]`, with -1 in a terminal state.

    Raises:
        InputError: If a label is unknown, an action is unavailable, or a state has no action or
            several.
    """
    with prefix_errors(format_source(path)):
        table, available = read_table(path, _POLICY_SCHEMA), np.asarray(mdp.available)
        table.parse_labels("state")  # An empty label is an error even if an unknown one is not.
        states = _parse_indices(table, "state", mdp.states, not ignore_unknown_states)
        is_used = available.any(-1)[states] & (states >= 0)
        if "probability" in table.columns:
            probability = table.parse_numbers("probability", allow_blank=~is_used)
            for row in np.flatnonzero(is_used & (probability != 0) & (probability != 1))[:1]:
                raise InputError(
                    f"{table.format_location(row)}: the probability is {probability[row]:g}, but "
                    "the policy must be deterministic; give each state one action"
                )
            is_used &= probability == 1
        actions = _parse_indices(table, "action", mdp.actions, is_used)
        _check_available(table, mdp, states, actions, is_used)
        policy = np.where(available.sum(-1) == 1, available.argmax(-1), -1)
        policy[states[is_used]] = actions[is_used]
        for row in np.flatnonzero(is_used & (policy[states] != actions))[:1]:
            raise InputError(
                f"{table.format_location(row)}: state {mdp.states[states[row]]!r} has two actions, "
                f"{mdp.actions[actions[row]]!r} and {mdp.actions[policy[states[row]]]!r}; keep one"
            )
        if (missing := np.flatnonzero(available.any(-1) & (policy < 0))).size:
            labels = format_items([mdp.states[state] for state in missing])
            raise InputError(f"the policy has no action in {labels}; add a row for each state")
        return policy


def read_shown_states(path: TableSource, mdp: MDP) -> Int[np.ndarray, "rows 2"]:
    """Reads which states an observation attack may show in each true state.

    Args:
        path: A CSV or Parquet file, or a DataFrame, with the columns `state` and `shown_state`.
        mdp: The model that defines the labels.

    Returns:
        Indices `[rows, 2]` of the true state and the shown state.

    Raises:
        InputError: If a label is unknown, or the table has an action or a probability.
    """
    with prefix_errors(format_source(path)):
        table = read_table(path, _OBSERVATION_SCHEMA)
        _check_absent_columns(table, "action", "probability")
        names = ("state", "shown_state")
        return np.stack([_parse_indices(table, name, mdp.states) for name in names], axis=1)


def read_executed_actions(path: TableSource, mdp: MDP) -> Int[np.ndarray, "rows columns"]:
    """Reads which actions an action attack may execute in each state.

    Args:
        path: A CSV or Parquet file, or a DataFrame, with the columns `state` and `executed_action`.
            With a further column `action`, a row applies only if the agent selects that action. In
            a table of two columns, `action` is the executed action.
        mdp: The model that defines the labels.

    Returns:
        Indices `[rows, 2]` of the state and the executed action, or `[rows, 3]` of the state, the
        selected action and the executed action.

    Raises:
        InputError: If a column is missing or ambiguous, a label is unknown, or an action is
            unavailable.
    """
    with prefix_errors(format_source(path)):
        table = read_table(path, _ACTION_SCHEMA)
        _check_absent_columns(table, "probability")
        names = [name for name in ("action", "executed_action") if name in table.columns]
        # An unrecognised heading may be that of the executed action.
        if not names or (names == ["action"] and table.unused_headings):
            headings = format_items([*table.headings.values(), *table.unused_headings])
            raise InputError(
                f"no column 'executed_action'; the headings are {headings}. Rename one"
            )
        columns = [_parse_indices(table, "state", mdp.states)]
        for name in names:
            columns.append(_parse_indices(table, name, mdp.actions))
            _check_available(table, mdp, columns[0], columns[-1])
        return np.stack(columns, axis=1)


def _parse_indices(
    table: Table, name: str, labels: Labels, is_used: bool | Bool[np.ndarray, " rows"] = True
) -> Int[np.ndarray, " rows"]:
    """Returns each row's index into `labels`. It is -1 if unknown, which is an error if used."""
    column = table.parse_labels(name, allow_blank=~np.asarray(is_used))
    # `get_label_index` scans the labels, which is quadratic in a table of every state.
    index_by_label = {label: index for index, label in enumerate(labels)}
    index_by_key: dict[str, int | None] = {}
    for label, index in index_by_label.items():
        key = get_lookup_key(label)
        index_by_key[key] = None if key in index_by_key else index
    matches = [
        index_by_label.get(label, index_by_key.get(get_lookup_key(label)))
        for label in column.labels
    ]
    indices = np.array([-1 if match is None else match for match in (*matches, None)])[
        column.indices
    ]
    for row in np.flatnonzero((indices < 0) & is_used)[:1]:
        with prefix_errors(table.format_location(row)):
            get_label_index(name.rpartition("_")[2], labels, column.labels[column.indices[row]])
    return indices


def _check_available(
    table: Table,
    mdp: MDP,
    states: Int[np.ndarray, " rows"],
    actions: Int[np.ndarray, " rows"],
    is_used: bool | Bool[np.ndarray, " rows"] = True,
) -> None:
    for row in np.flatnonzero(~np.asarray(mdp.available)[states, actions] & is_used)[:1]:
        with prefix_errors(table.format_location(row)):
            mdp.get_pair_index(states[row], actions[row])


def _check_absent_columns(table: Table, *names: str) -> None:
    """Rejects a column that suggests a restriction which the attack would not obey."""
    for name in names:
        if name in table.columns:
            raise InputError(f"the column {table.headings[name]!r} is not supported; remove it")
