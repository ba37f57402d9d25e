"""Finds the episodes of a log, and each row's successor if it has no `next_state` column."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import normalise_integer

if TYPE_CHECKING:
    from jaxrl_poison.tabular.io.tables import Table

NO_ROW = -1


class RowOrder(NamedTuple):
    """The order of the rows of a log.

    Attributes:
        rows: Row indices, grouped by episode and ordered in time.
        episode: `[rows]` identifier from the `episode` column, or from restarts of `step`.
        step: `[rows]` values of the `step` column, if there is one.
    """

    rows: Int[np.ndarray, " rows"]
    episode: Int[np.ndarray, " rows"]
    step: Shaped[np.ndarray, " rows"] | None


class Episodes(NamedTuple):
    """The episodes of a log.

    Attributes:
        row_episode: `[rows]` index of each row's episode, or None if that is unknown.
        first_rows: Indices of the rows that are known to start an episode.
    """

    row_episode: Int[np.ndarray, " rows"] | None
    first_rows: Int[np.ndarray, " episodes"]


def order_rows(table: Table, optional_names: Collection[str] = ()) -> RowOrder:
    """Groups the rows by `episode`, and orders them by `step`, or else `time`, or else position.

    Args:
        table: The log.
        optional_names: Columns that are removed from `table.columns` if they are malformed.

    Returns:
        The order.

    Raises:
        InputError: If another of these columns is malformed.
    """

    def parse_column(name: str) -> Shaped[np.ndarray, " rows"] | None:
        if name not in table.columns:
            return None
        try:
            if name == "episode":
                return table.parse_labels(name).rename_labels(normalise_integer).indices
            return _parse_order(table, name)
        except InputError:
            if name not in optional_names:
                raise
        del table.columns[name]
        return None

    step, episode = parse_column("step"), parse_column("episode")
    if episode is None and step is not None and len(np.unique(step)) < len(step):
        episode = np.cumsum(step == step.min())  # The step counter restarts in each episode.
    elif episode is None:
        episode = np.zeros(table.row_count, np.int32)
    time = parse_column("time") if step is None else step
    return RowOrder(np.lexsort((episode,) if time is None else (time, episode)), episode, step)


def find_episodes(
    table: Table,
    order: RowOrder,
    is_boundary: Bool[np.ndarray, " rows"],
    state: Int[np.ndarray, " rows"],
    successor: Int[np.ndarray, " rows"] | None,
) -> Episodes:
    """Splits the rows into episodes.

    A log with a `next_state` column may be shuffled or incomplete. Its order counts as evidence
    only if, within every episode, each row starts where the previous one ended.

    Args:
        table: The log.
        order: The order of its rows.
        is_boundary: Mask of the rows that a flag marks as the last of an episode.
        state: Each row's state.
        successor: Each row's `next_state`, or None if the log has no such column.

    Returns:
        The episodes.
    """
    current, following = order.rows[:-1], order.rows[1:]
    has_identifiers = "episode" in table.columns
    is_linked = order.episode[current] == order.episode[following]
    if not has_identifiers:
        is_linked &= ~is_boundary[current]
    is_chained = successor is None or (successor[current] == state[following])[is_linked].all()
    if is_chained and (has_identifiers or ("count" not in table.columns and not is_linked.all())):
        is_first = np.append(True, ~is_linked)
        index = np.empty(table.row_count, np.int32)
        index[order.rows] = np.cumsum(is_first) - 1
        return Episodes(index, order.rows[is_first])
    if not has_identifiers:
        return Episodes(None, np.zeros(0, int))
    is_first = np.zeros(0, bool) if order.step is None else order.step == order.step.min()
    return Episodes(order.episode, np.flatnonzero(is_first))


def link_rows(
    table: Table, order: RowOrder, is_boundary: Bool[np.ndarray, " rows"], allow_gaps: bool
) -> Int[np.ndarray, " rows"]:
    """Links each row to the next row of its episode.

    Args:
        table: The log.
        order: The order of its rows.
        is_boundary: Mask of the rows that a flag marks as the last of an episode.
        allow_gaps: If true, a row before a missing step has no successor. If false, it is an error.

    Returns:
        The index of each row's next row, or `NO_ROW`.

    Raises:
        InputError: If the steps of an episode repeat, or have a gap.
    """
    rows, episode, step = order
    current, following = rows[:-1], rows[1:]
    is_linked = episode[current] == episode[following]
    if step is not None:
        _check_distinct_steps(table, current, is_linked & (step[current] == step[following]))
    is_linked &= ~is_boundary[current]
    if step is not None and is_linked.any() and _is_counter(step):
        increment = step[following] - step[current]
        is_gap = is_linked & (increment != increment[is_linked].min())
        if is_gap.any() and not allow_gaps:
            before, after = current[is_gap][0], following[is_gap][0]
            heading = table.headings["step"]
            raise InputError(
                f"{table.format_location(before)}: {heading!r} jumps from {step[before]:.0f} to "
                f"{step[after]:.0f}, so the next state is unknown; use --drop-unseen to drop "
                f"such rows, or --columns time={heading} if no row is missing"
            )
        is_linked &= ~is_gap
    next_row = np.full(len(rows), NO_ROW, np.int32)
    next_row[current[is_linked]] = following[is_linked]
    return next_row


def _parse_order(table: Table, name: str) -> Shaped[np.ndarray, " rows"]:
    try:
        values = table.parse_times(name)
    except InputError as error:
        raise InputError(
            f"{error}, or an ISO 8601 time, or pass --columns {name}= to keep the rows' order"
        ) from None
    for row in np.flatnonzero(values != values)[:1]:
        raise InputError(f"{table.format_location(row)}: the {name} is nan; give a number")
    return values


def _is_counter(step: Shaped[np.ndarray, " rows"]) -> bool:
    return step.dtype.kind in "iuf" and bool((step == np.floor(step)).all())


def _check_distinct_steps(
    table: Table, rows: Int[np.ndarray, " links"], is_repeated: Bool[np.ndarray, " links"]
) -> None:
    for row in rows[is_repeated][:1]:
        raise InputError(
            f"{table.format_location(row)}: {table.headings['step']!r} is "
            f"{table.get_cell('step', row)} twice in one episode; give each episode a unique "
            "identifier, and name that column with --columns episode=HEADING"
        )
