"""Estimates the empirical (maximum-likelihood) model of a log of steps."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.errors import InputError, format_items, prefix_errors
from jaxrl_poison.tabular.construction.labels import Labels
from jaxrl_poison.tabular.construction.limits import check_model_size
from jaxrl_poison.tabular.construction.packing import Start, pack_outcomes
from jaxrl_poison.tabular.construction.terminal_states import (
    TerminalPayoff,
    TerminalStates,
    apply_terminal_states,
    get_terminal_mask,
    list_terminal_states,
)
from jaxrl_poison.tabular.io.headings import Columns
from jaxrl_poison.tabular.io.log_rows import MergedRows, merge_rows, select_rows
from jaxrl_poison.tabular.io.log_steps import LOG_SCHEMA, check_similar_labels, parse_steps
from jaxrl_poison.tabular.io.logged_steps import LoggedSteps
from jaxrl_poison.tabular.io.sources import TableSource, format_source, read_table
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.norms import NORMS, check_norm
from jaxrl_poison.validation import COUNT, convert_numbers


@dataclass(frozen=True)
class Log:
    """The empirical model of a log, and the rows that it was estimated from.

    Attributes:
        mdp: The model, with each state-action pair's observed frequencies and mean payoffs. A pair
            without rows is unavailable.
        steps: The used rows, for `estimate_sampling_error`.
        rows: `[used rows]` line number in a CSV, or 0-based index in any other source.
        state: `[used rows]` index into `mdp.states`.
        action: `[used rows]` index into `mdp.actions`.
        start_episodes: Number of episodes whose first states are `mdp.start`. It is 0 if the start
            was specified, or is uniform because the log does not show where episodes start.
        min_count: The fewest steps that a pair of the model may have.
        rare_pairs: The step counts of the pairs that `min_count` dropped, by their labels.
        unseen_states: States without rows, which were dropped with the rows that enter them.
        unused_rows: Number of rows that the model does not use.
        unused_columns: Headings that do not affect the model.
        similar_labels: Labels that are treated as distinct although they differ only in case,
            spacing or punctuation.
        is_trajectory: Whether each successor was taken from the episode's next row.
        rows_without_successor: Number of unused rows that neither terminate nor have a successor.
    """

    mdp: MDP
    steps: LoggedSteps
    rows: Int[np.ndarray, " used_rows"]
    state: Int[np.ndarray, " used_rows"]
    action: Int[np.ndarray, " used_rows"]
    start_episodes: int
    min_count: int
    rare_pairs: dict[tuple[str, str], int]
    unseen_states: Labels
    unused_rows: int
    unused_columns: Labels
    similar_labels: Labels
    is_trajectory: bool
    rows_without_successor: int

    @property
    def payoff(self) -> Float[np.ndarray, " used_rows"]:
        """The cost or reward `[used rows]` of one step."""
        return self.steps.payoff

    @property
    def row_counts(self) -> Int[np.ndarray, " used_rows"]:
        """The number `[used rows]` of identical steps that each row represents."""
        return self.steps.count

    @property
    def counts(self) -> Int[np.ndarray, "states actions"]:
        """The visit counts `[states, actions]`: the number of logged steps of each pair."""
        counts = np.zeros(self.mdp.shape, np.int64)
        np.add.at(counts, (self.state, self.action), self.row_counts)
        return counts

    @property
    def unseen_pairs(self) -> list[tuple[str, str]]:
        """The labels of the state-action pairs of non-terminal states that have no logged step."""
        indices = np.argwhere(~self.mdp.available & ~self.mdp.terminal[:, None])
        pairs = [(self.mdp.states[state], self.mdp.actions[action]) for state, action in indices]
        return [pair for pair in pairs if pair not in self.rare_pairs]

    @property
    def _terminal_states(self) -> list[str]:
        return [self.mdp.states[state] for state in np.flatnonzero(self.mdp.terminal)]

    def weights(self, norm: str) -> Float[np.ndarray, "states actions"]:
        """Computes the weights that make a perturbation's norm a norm over the logged steps.

        This is the attack cost of Ma et al. (2019).

        Args:
            norm: "l1", "l2" or "linf".

        Returns:
            Weights `[states, actions]`. A pair with n steps has the weight n, sqrt(n) or 1
            respectively, and a pair without steps has the weight 1.

        Raises:
            InputError: If `norm` is unknown.
        """
        check_norm(norm)
        return np.maximum(self.counts, 1) ** (1 / NORMS[norm])

    def edits(self, delta: Float[np.ndarray, "states actions"]) -> Float[np.ndarray, " used_rows"]:
        """Computes the smallest edit of the log, in every norm, that implements a perturbation.

        Args:
            delta: `[states, actions]` perturbation of each pair's mean payoff.

        Returns:
            `[used rows]` perturbation of each row's payoff, which applies to each of its
            `row_counts` steps.

        Raises:
            InputError: If `delta` has any other shape.
        """
        if np.shape(delta) != self.mdp.shape:
            raise InputError(f"delta must have shape {self.mdp.shape}, got {np.shape(delta)}")
        return np.asarray(delta)[self.state, self.action]

    def get_summary(self) -> dict[str, object]:
        """Summarises the size of the log and the data that the model omits.

        Returns:
            The JSON-serialisable object that commands print under "log". "rows" and "steps" count
            the used rows and their steps, "terminal_states" lists labels, and "rare_pairs" lists
            (state, action, count). Each other key is the attribute of that name.
        """
        return {
            "rows": len(self.rows),
            "steps": int(self.row_counts.sum()),
            "terminal_states": self._terminal_states,
            "start_episodes": self.start_episodes,
            "min_count": self.min_count,
            "rare_pairs": [(*pair, count) for pair, count in self.rare_pairs.items()],
            "unseen_pairs": self.unseen_pairs,
            "unseen_states": self.unseen_states,
            "unused_rows": self.unused_rows,
            "unused_columns": self.unused_columns,
            "similar_labels": self.similar_labels,
            "is_trajectory": self.is_trajectory,
            "rows_without_successor": self.rows_without_successor,
        }

    def format_notes(self) -> list[str]:
        """Formats the sample sizes and omissions that qualify any result about the model.

        Returns:
            The lines of text that commands print with a result.
        """
        visit_counts = self.counts[self.mdp.available]
        step_count = int(self.row_counts.sum())
        unit = "rows" if step_count == len(self.rows) else "steps"
        lines = [
            f"The model is estimated from {step_count:,} logged {unit}, {visit_counts.min():,} to "
            f"{visit_counts.max():,} per visited pair. Sizes are norms over those {unit}."
        ]
        if self.is_trajectory:
            lines.append("Each row's next state is the state in the next row of its episode.")
        if self.start_episodes:
            lines.append(f"The start distribution is that of {self.start_episodes:,} episodes.")
        if self.rare_pairs:
            lines.append(
                f"Pairs with fewer than {self.min_count:,} steps, dropped with their "
                f"{sum(self.rare_pairs.values()):,} steps: "
                f"{format_items([*map('='.join, self.rare_pairs)])}. No result covers a learner "
                "that can still take them: it may have another policy and a smaller radius."
            )
        sections = {
            "Unvisited pairs, treated as unavailable": [*map("=".join, self.unseen_pairs)],
            "States without a usable row, dropped with the rows into them": self.unseen_states,
            "Terminal states": self._terminal_states,
            "Similar labels, treated as distinct": self.similar_labels,
            "Unused columns": self.unused_columns,
        }
        lines += [f"{title}: {format_items(items)}." for title, items in sections.items() if items]
        if self.unused_rows:
            reason = f" ({self.rows_without_successor:,} with no next state and no termination)"
            reason = reason if self.rows_without_successor else ""
            lines.append(f"Unused rows: {self.unused_rows:,}{reason}.")
        return lines


def read_log(
    path: TableSource,
    *,
    discount: float | None,
    start: Start = None,
    terminal: TerminalStates = (),
    terminal_payoff: TerminalPayoff | None = None,
    columns: Columns | None = None,
    drop_unseen: bool = False,
    min_count: int = 1,
    keep_similar_labels: bool = False,
) -> Log:
    """Estimates a model from logged steps.

    Args:
        path: A .csv, .csv.gz or .parquet file, or a pandas DataFrame. It has the columns `state`,
            `action`, and `reward` or `cost`. The columns `next_state`, `terminal`, `done`,
            `truncated`, `count`, `episode`, `step` and `time` are optional.
        discount: Discount factor in [0, 1]. At 1, every policy must terminate.
        start: A state's label or index, or a distribution over the model's states. By default the
            distribution of the episodes' first states, or if the log shows fewer than two, uniform
            over the states that have a logged action.
        terminal: States that end the episode, in addition to the rows that are flagged.
        terminal_payoff: Required if rows in a `terminal` state have non-zero payoffs. "once" counts
            them once and then ends the episode; "drop" discards them.
        columns: Maps column names to the log's headings, such as `{"state": "s"}`. The heading
            None declares that the log has no such column.
        drop_unseen: Whether to drop the rows that enter a state without rows, or that precede a
            missing step. Their successor's value is unknown, so by default they are an error.
        min_count: The fewest steps that a state-action pair may have. A pair with fewer is
            unavailable in the model, and is listed in `Log.rare_pairs`.
        keep_similar_labels: Whether a rare label such as "RUN" is distinct from "run". By default
            it is an error.

    Returns:
        The model, and the rows that it was estimated from.

    Raises:
        InputError: If the log is malformed, ambiguous or too large.
    """
    min_count = convert_numbers("min_count", min_count, int, COUNT)
    with prefix_errors(format_source(path)):
        schema = LOG_SCHEMA.override_headings(columns)
        table = read_table(path, schema)
        if discount is None:
            raise InputError("a log has no discount; pass one, such as --discount 0.9")
        steps, has_successor, episodes, unused_columns = parse_steps(
            table, schema.overrides or {}, allow_gaps=drop_unseen
        )
        is_trajectory = "next_state" not in table.columns
        table.columns.clear()  # Frees the text. Error messages need only `table.row_numbers`.
        check_model_size(*steps.shape, 1)
        similar_labels = check_similar_labels(steps, keep_similar_labels)

        terminal_states = list_terminal_states(steps.states, terminal)
        for terminal_state in terminal_states:
            _check_unambiguous_index("terminal", terminal_state, steps.states)
        is_declared = get_terminal_mask(steps.states, terminal_states)
        steps, is_discarded = apply_terminal_states(steps, is_declared, terminal_payoff)
        is_used = ~is_discarded[steps.state] & (steps.probability > 0)
        lacks_successor = is_used & ~has_successor & ~steps.terminates
        is_used, is_unseen, rare_counts = select_rows(
            steps, is_used & ~lacks_successor, drop_unseen, min_count
        )
        steps.check_numbers(is_used)
        merged = merge_rows(steps, is_used)

        _check_unambiguous_index("start", start, merged.outcomes.states)
        start_episodes = 0
        if start is None:
            has_rows = np.bincount(steps.state[is_used], minlength=len(steps.states)) > 0
            first_rows = episodes.first_rows[steps.probability[episodes.first_rows] > 0]
            start, start_episodes = _estimate_start(
                merged, has_rows & ~is_declared, steps.state[first_rows]
            )
        mdp = _build_model(merged, start, discount, bool(is_unseen.any()))
        indices = (merged.state_index[steps.state[is_used]], steps.action[is_used])
        return Log(
            mdp=mdp,
            steps=LoggedSteps(
                outcome=np.ravel_multi_index((*indices, merged.index_in_pair), mdp.payoff.shape),
                payoff=steps.payoff[is_used],
                count=steps.probability[is_used].astype(np.int64),
                episode=None
                if episodes.row_episode is None
                else np.unique(episodes.row_episode[is_used], return_inverse=True)[1],
            ),
            rows=table.row_numbers[is_used],
            state=indices[0],
            action=indices[1],
            start_episodes=start_episodes,
            min_count=min_count,
            rare_pairs={
                (steps.states[state], steps.actions[action]): int(rare_counts[state, action])
                for state, action in np.argwhere(rare_counts)
            },
            unseen_states=tuple(steps.states[index] for index in np.flatnonzero(is_unseen)),
            unused_rows=int((~is_used).sum()),
            unused_columns=unused_columns,
            similar_labels=similar_labels,
            is_trajectory=is_trajectory,
            rows_without_successor=int(lacks_successor.sum()),
        )


def _build_model(merged: MergedRows, start: Start, discount: float, has_unseen: bool) -> MDP:
    fields = pack_outcomes(merged.outcomes, start=start)
    try:
        return MDP(**fields, discount=discount)
    except InputError as error:
        if not str(error).startswith("discount 1 requires"):
            raise
        # A pair with few steps often has only successors that form a cycle.
        remedy = ", or drop rarely logged pairs with --min-count"
        if has_unseen:
            remedy = ". The rows that --drop-unseen dropped may have left the cycle"
        raise InputError(f"{error}{remedy}") from None


def _check_unambiguous_index(name: str, state: object, states: Labels) -> None:
    """Rejects an integer that is one state's index and another state's label."""
    is_label = isinstance(state, int | np.integer) and str(state) in states
    if is_label and states.index(str(state)) != state:
        raise InputError(
            f"{name}={state} is an index, but the log also has a state labelled "
            f"{str(state)!r} at another index; pass the label as a string"
        )


def _estimate_start(
    merged: MergedRows,
    is_initial: Bool[np.ndarray, " states"],
    first_states: Int[np.ndarray, " episodes"],
) -> tuple[Start, int]:
    """Returns the default start distribution, and the number of episodes that it comes from.

    Args:
        merged: The used rows.
        is_initial: Mask of the log's states in which an episode of the model can start.
        first_states: The log's index of each episode's first state.
    """
    first_states = first_states[is_initial[first_states]]
    # One episode is a continuing process, whose first state is arbitrary.
    episode_count = len(first_states) if len(first_states) > 1 else 0
    states = first_states if episode_count else np.flatnonzero(is_initial)
    counts = np.bincount(merged.state_index[states], minlength=len(merged.outcomes.states))
    return counts / len(states) if len(states) else None, episode_count
