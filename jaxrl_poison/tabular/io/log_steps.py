"""Converts the rows of a log, whether transitions or trajectories, to a list of steps."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.tabular.construction.labels import (
    group_similar_labels,
    normalise_integer,
    sort_labels,
)
from jaxrl_poison.tabular.construction.outcomes import Outcomes
from jaxrl_poison.tabular.construction.rounding import MAX_ROUNDING_ERROR
from jaxrl_poison.tabular.io.headings import (
    ORDER_COLUMNS,
    Columns,
    Schema,
    format_remedy,
    normalise_heading,
)
from jaxrl_poison.tabular.io.model_tables import check_single_model, get_sense, parse_episode_ends
from jaxrl_poison.tabular.io.trajectories import (
    NO_ROW,
    Episodes,
    find_episodes,
    link_rows,
    order_rows,
)

if TYPE_CHECKING:
    from jaxrl_poison.tabular.io.tables import Table

_POSSIBLE_COUNT_HEADINGS = ("n", "freq", "frequency", "visits")
_MAX_COUNT = 10**11  # Keeps the sum over the largest table within int64.
LOG_SCHEMA = Schema(
    ("state", "action"),
    (
        *("next_state", "cost", "reward", "terminal", "done", "truncated", "count"),
        *(*ORDER_COLUMNS, "probability", "model"),
    ),
)


class Steps(NamedTuple):
    """A parsed log, with one outcome per row.

    Attributes:
        outcomes: The rows. `probability` holds each row's count, which is 0 if it has no action.
        has_successor: Mask of the rows whose next state is known. For the other rows,
            `outcomes.successor` equals `outcomes.state`.
        episodes: The episodes, as far as the log shows them.
        unused_columns: Headings that do not affect the model.
    """

    outcomes: Outcomes
    has_successor: Bool[np.ndarray, " rows"]
    episodes: Episodes
    unused_columns: tuple[str, ...]


def parse_steps(table: Table, columns: Columns, allow_gaps: bool) -> Steps:
    """Parses a log. Without a `next_state` column, a row's successor is the episode's next row.

    Args:
        table: The columns of `LOG_SCHEMA`.
        columns: The user's overrides of the default headings.
        allow_gaps: If true, a row before a missing step has no successor. If false, it is an error.

    Returns:
        The steps, in the order of the rows.

    Raises:
        InputError: If the header is ambiguous, a cell is malformed, or the table is a model.
    """
    is_trajectory = "next_state" not in table.columns
    unused_columns = _check_columns(table, columns, is_trajectory)
    sense = get_sense(table)
    terminates, is_boundary = parse_episode_ends(table)
    state_column = table.parse_labels("state").rename_labels(normalise_integer)
    # A log with `next_state` defines its model without the order, so a guessed column is optional.
    order = order_rows(table, () if is_trajectory else {*ORDER_COLUMNS} - columns.keys())
    if is_trajectory:
        next_row = link_rows(table, order, is_boundary, allow_gaps)
        states = sort_labels(state_column.labels)
        state = state_column.get_indices(states)
        has_successor, successor = next_row != NO_ROW, state[next_row]
    else:
        next_column = table.parse_labels("next_state", is_boundary).rename_labels(normalise_integer)
        states = sort_labels(state_column.labels + next_column.labels)
        state, successor = state_column.get_indices(states), next_column.get_indices(states)
        has_successor = successor >= 0

    # A trajectory's last row may give only the final state.
    action_column = table.parse_labels("action", allow_blank=is_trajectory & ~has_successor)
    action_column = action_column.rename_labels(normalise_integer)
    actions = sort_labels(action_column.labels)
    action = action_column.get_indices(actions)
    has_action = action >= 0
    payoff = table.parse_numbers(sense, allow_blank=~has_action)
    for row in np.flatnonzero(~has_action & (abs(payoff) > 0))[:1]:
        raise InputError(
            f"{table.format_location(row)}: the {sense} {payoff[row]:g} has no action; put each "
            f"{sense} in the row of the action that produced it"
        )
    if is_trajectory:
        terminates = terminates | (has_successor & (terminates & ~has_action)[next_row])
    outcomes = Outcomes(
        states=states,
        actions=actions,
        sense=sense,
        state=state,
        action=np.maximum(action, 0),
        successor=np.where(has_successor, successor, state),
        probability=_parse_counts(table) * has_action,
        payoff=payoff,
        terminates=terminates,
        format_location=table.format_location,
    )
    if "probability" in table.columns and not is_trajectory:
        _check_not_model(table, outcomes)
    episodes = find_episodes(table, order, is_boundary, state, None if is_trajectory else successor)
    for name in () if is_trajectory else ORDER_COLUMNS:
        if name in table.headings and (name not in table.columns or episodes.row_episode is None):
            _check_unmapped(columns, name)
            unused_columns += (table.headings[name],)
    return Steps(outcomes, has_successor, episodes, unused_columns)


def _check_columns(table: Table, columns: Columns, is_trajectory: bool) -> tuple[str, ...]:
    """Rejects headers that could be misread, and returns the unused headings."""
    check_single_model(table)
    ignored_names = ("probability", "model")
    for name in ignored_names:
        _check_unmapped(columns, name)
    if "count" not in table.columns and "count" not in columns:
        for heading in table.unused_headings:
            if normalise_heading(heading) in _POSSIBLE_COUNT_HEADINGS:
                raise InputError(
                    f"the column {heading!r} may count repeated steps; pass --columns "
                    f"count={heading} if it does, or --columns count= if it does not"
                )
    if is_trajectory and "count" in table.columns:
        raise InputError(
            f"no column 'next_state', which rows with a count ({table.headings['count']!r}) "
            f"need; add it{format_remedy('next_state')}"
        )
    ignored_headings = [table.headings[name] for name in ignored_names if name in table.columns]
    unused_headings = [*table.unused_headings, *ignored_headings]
    is_ordered = "episode" in table.columns or "step" in table.columns
    if is_trajectory and unused_headings and not is_ordered and "next_state" not in columns:
        raise InputError(
            f"no column 'next_state'; if it is among {format_items(unused_headings)}, pass "
            "--columns next_state=HEADING. If consecutive rows are consecutive steps, pass "
            "--columns next_state= (and episode=HEADING if there are several episodes)"
        )
    return tuple(unused_headings)


def _check_unmapped(columns: Columns, name: str) -> None:
    if columns.get(name):
        raise InputError(f"--columns {name}={columns[name]!r} has no effect on this log; remove it")


def _parse_counts(table: Table) -> Float[np.ndarray, " rows"]:
    if "count" not in table.columns:
        return np.ones(table.row_count)
    counts = table.parse_numbers("count")
    is_valid = (counts >= 0) & (counts <= _MAX_COUNT) & (counts == np.floor(counts))
    for row in np.flatnonzero(~is_valid)[:1]:
        raise InputError(
            f"{table.format_location(row)}: the count is {counts[row]:g}; give an integer from 0 "
            f"to {_MAX_COUNT:,}"
        )
    return counts


def _check_not_model(table: Table, outcomes: Outcomes) -> None:
    """Rejects a model. A log may still record the probability of each action or transition."""
    if "count" in table.columns:
        return
    try:
        probability = table.parse_numbers("probability")
    except InputError:
        return  # A short heading such as `p` may denote a non-numeric column.
    totals = np.bincount(np.unique(outcomes.pair_index, return_inverse=True)[1], probability)
    if (abs(totals - 1) <= MAX_ROUNDING_ERROR).all():
        raise InputError(
            "each pair's probabilities sum to 1, so this is a model, not a log; omit --log "
            "(load_model in Python), or pass --columns probability= to ignore them"
        )


def check_similar_labels(steps: Outcomes, keep_similar_labels: bool) -> tuple[str, ...]:
    """Checks for labels that nearly duplicate another, such as "RUN" and "run".

    Args:
        steps: The rows of a log, with their counts as `probability`.
        keep_similar_labels: Whether to accept all such labels as distinct.

    Returns:
        The similar labels that were accepted.

    Raises:
        InputError: Unless `keep_similar_labels`, if one spelling occurs once or at most half as
            often as another, since it is then likely to be a typing error.
    """
    similar_labels: list[str] = []
    for kind, labels, columns in (
        ("state", steps.states, (steps.state, steps.successor)),
        ("action", steps.actions, (steps.action,)),
    ):
        if not (groups := group_similar_labels(labels)):
            continue
        counts = np.max(
            [np.bincount(column, steps.probability, len(labels)) for column in columns], axis=0
        )
        for group in groups:
            similar_labels += [labels[index] for index in group]
            common_index, *_, rare_index = sorted(group, key=lambda index: -counts[index])
            if not keep_similar_labels and counts[rare_index] <= max(1, counts[common_index] / 2):
                row = int(np.argmax(np.any([column == rare_index for column in columns], axis=0)))
                raise InputError(
                    f"{steps.format_outcome(row)}: the {kind} {labels[rare_index]!r} (count "
                    f"{counts[rare_index]:,.0f}) nearly duplicates {labels[common_index]!r} (count "
                    f"{counts[common_index]:,.0f}); correct it, or pass --keep-similar-labels if "
                    "they are distinct"
                )
    return tuple(similar_labels)
