"""Parses a table with one row per outcome, and the columns that it shares with logs."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.construction.labels import (
    Labels,
    group_similar_labels,
    normalise_integer,
    sort_labels,
)
from jaxrl_poison.tabular.construction.outcomes import Outcomes, Sense
from jaxrl_poison.tabular.io.headings import Columns, Schema, format_remedy
from jaxrl_poison.tabular.io.sources import read_table

if TYPE_CHECKING:
    from jaxrl_poison.tabular.io.tables import Table

_MODEL_SCHEMA = Schema(
    ("state", "action"),
    ("next_state", "probability", "cost", "reward", "terminal", "done", "truncated", "model"),
)


def read_model_table(
    source: object, columns: Columns | None, keep_similar_labels: bool
) -> Outcomes:
    """Reads a table with one row per outcome.

    Args:
        source: The path of a CSV or Parquet file, or a pandas DataFrame.
        columns: Overrides of the default headings.
        keep_similar_labels: Whether to accept a state that is never a successor and whose label
            nearly duplicates that of a successor.

    Returns:
        The outcomes, in the order of the rows.

    Raises:
        InputError: If a required column is missing, or a cell is malformed.
    """
    table = read_table(source, _MODEL_SCHEMA.override_headings(columns))
    for name in ("probability", "next_state"):
        if name not in table.columns:
            raise InputError(
                f"no column {name!r}; add it{format_remedy(name)}. If each row is one logged "
                "step, use --log (read_log in Python)"
            )
    check_single_model(table)
    sense = get_sense(table)
    state, action, successor = map(table.parse_labels, ("state", "action", "next_state"))
    # pandas may write one of the two state columns as floats. Within a column, "1" is not "1.0".
    state_labels, successor_labels = set(state.labels), set(successor.labels)
    unmatched_states = {
        normalise_integer(label): label for label in state.labels if label not in successor_labels
    }

    def match_state(label: str) -> str:
        if label in state_labels:
            return label
        return unmatched_states.get(normalise_integer(label), label)

    successor = successor.rename_labels(match_state)
    states, actions = sort_labels(state.labels + successor.labels), sort_labels(action.labels)
    if not keep_similar_labels:
        _check_similar_states(states, set(successor.labels))
    return Outcomes(
        states=states,
        actions=actions,
        sense=sense,
        state=state.get_indices(states),
        action=action.get_indices(actions),
        successor=successor.get_indices(states),
        probability=table.parse_numbers("probability"),
        payoff=table.parse_numbers(sense),
        terminates=parse_episode_ends(table)[0],
        format_location=table.format_location,
        get_probability_text=table.get_number_formatter("probability"),
    )


def check_single_model(table: Table) -> None:
    """Raises InputError if the table's `model` column has more than one value."""
    if "model" in table.columns and len(models := table.parse_labels("model").labels) > 1:
        raise InputError(
            f"the column {table.headings['model']!r} identifies {len(models):,} models "
            f"({format_items(models)}); keep the rows of one"
        )


def get_sense(table: Table) -> Sense:
    """Returns the name of the payoff column, or raises InputError unless there is exactly one."""
    has_cost = "cost" in table.columns
    if has_cost == ("reward" in table.columns):
        raise InputError(
            "the header needs either a cost or a reward column, got "
            f"{'both' if has_cost else 'neither'}; change it{format_remedy('reward')}"
        )
    return "cost" if has_cost else "reward"


def parse_episode_ends(table: Table) -> tuple[Bool[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Parses the `terminal`, `done` and `truncated` columns, each of which is optional.

    As in Gymnasium, `done` is `terminated or truncated`, and only termination ends the return.

    Args:
        table: A model or a log.

    Returns:
        A mask of the rows that terminate, and a mask of those that end an episode for any reason.

    Raises:
        InputError: If a flag is malformed, or the three flags of a row are inconsistent.
    """
    terminal, done, truncated = map(table.parse_flags, ("terminal", "done", "truncated"))
    if "terminal" not in table.columns:
        terminal = done & ~truncated
    elif "truncated" in table.columns:
        for row in np.flatnonzero(done & ~terminal & ~truncated)[:1]:
            raise InputError(
                f"{table.format_location(row)}: {table.headings['done']!r} is set, but neither "
                f"{table.headings['terminal']!r} nor {table.headings['truncated']!r} is; set one"
            )
    return terminal, terminal | done | truncated


def _check_similar_states(states: Labels, successors: set[str]) -> None:
    """Rejects a likely typing error that would silently move a row's action to a new state."""
    for group in group_similar_labels(states):
        labels = [states[index] for index in group]
        entered_labels = [label for label in labels if label in successors]
        for label in labels:
            if entered_labels and label not in successors:
                raise InputError(
                    f"the state {label!r} is never entered, and nearly duplicates "
                    f"{entered_labels[0]!r}; correct it, or pass --keep-similar-labels if they are "
                    "distinct"
                )
