"""Loads a model by name, or from a file, a DataFrame or an environment."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.tabular import builtin_models
from jaxrl_poison.tabular.construction.packing import Start, pack_outcomes
from jaxrl_poison.tabular.construction.rounding import find_invalid_rows
from jaxrl_poison.tabular.construction.terminal_states import (
    TerminalPayoff,
    TerminalStates,
    get_terminal_mask,
)
from jaxrl_poison.tabular.io.headings import Columns
from jaxrl_poison.tabular.io.model_files import list_outcomes
from jaxrl_poison.tabular.io.model_tables import read_model_table
from jaxrl_poison.tabular.io.npz import read_npz
from jaxrl_poison.tabular.io.sources import (
    ParsedModel,
    TableSource,
    check_regular_file,
    format_source,
)
from jaxrl_poison.tabular.io.toy_text import read_environment
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import PROBABILITY, convert_numbers

if TYPE_CHECKING:
    from gymnasium import Env

type ModelSource = TableSource | Env

BUILTIN_MODELS: dict[str, Callable[[], MDP]] = {
    "random-walk": builtin_models.random_walk,
    "reservoir": builtin_models.reservoir,
    "gridworld": builtin_models.gridworld,
    "garnet": builtin_models.garnet,
}


def load_model(
    source: ModelSource,
    *,
    discount: float | None = None,
    start: Start = None,
    terminal: TerminalStates = (),
    terminal_payoff: TerminalPayoff | None = None,
    columns: Columns | None = None,
    keep_similar_labels: bool = False,
) -> MDP:
    """Loads a model by name, or from a file, a DataFrame or an environment.

    Args:
        source: "reservoir", "random-walk", "gridworld" or "garnet"; a .csv, .csv.gz, .parquet or
            .npz file; a pandas DataFrame; "gymnasium:ENV_ID"; or a Gymnasium environment.
        discount: Discount factor in [0, 1], which overrides that of the source. Required if the
            source has none. At 1, every policy must terminate.
        start: A state's label or index, or a distribution `[states]`. By default that of the
            source, or else uniform over the non-terminal states.
        terminal: Additional states that end the episode, listed or as a bool mask `[states]`.
        terminal_payoff: Required if a terminal state has non-zero payoffs. "once" counts them once
            and then ends the episode; "drop" discards them.
        columns: Maps column names to the source's headings or array names, such as
            `{"state": "s"}`.
        keep_similar_labels: Whether a table's state "IDLE" that is never entered is distinct
            from "idle". By default it is an error.

    Returns:
        The model.

    Raises:
        InputError: If the source is malformed or too large, or an argument does not apply to it.
    """
    with prefix_errors(format_source(source)):
        parsed = _read_source(source, columns, keep_similar_labels)
        discount = parsed.discount if discount is None else discount
        if discount is None:
            raise InputError("this model has no discount; pass one, such as --discount 0.9")
        states = parsed.outcomes.states
        is_declared = get_terminal_mask(states, terminal)
        fields = pack_outcomes(
            parsed.outcomes,
            start=_exclude_states(parsed.start, is_declared) if start is None else start,
            terminal=is_declared | get_terminal_mask(states, parsed.terminal),
            terminal_payoff=terminal_payoff,
        )
        return MDP(**fields, discount=discount)


def _exclude_states(start: Start, is_excluded: Bool[np.ndarray, " states"]) -> Start:
    """Conditions a valid start distribution on the states that are not excluded."""
    if np.asarray(start).shape != is_excluded.shape:
        return start
    distribution = np.asarray(convert_numbers("start", start, float, PROBABILITY))
    is_valid = not find_invalid_rows(distribution[None])[0]
    if is_valid and distribution[is_excluded].any() and distribution[~is_excluded].any():
        return distribution * ~is_excluded / distribution[~is_excluded].sum()
    return distribution


def _read_source(
    source: ModelSource, columns: Columns | None, keep_similar_labels: bool
) -> ParsedModel:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    is_environment = hasattr(source, "unwrapped") or (name or "").startswith("gymnasium:")
    is_archive = (name or "").lower().endswith(".npz")
    if columns and (is_environment or name in BUILTIN_MODELS):
        raise InputError("--columns (columns=) applies to files and DataFrames; remove it")
    if keep_similar_labels and (is_environment or name in BUILTIN_MODELS or is_archive):
        raise InputError("--keep-similar-labels applies to tables and logs; remove it")
    if is_environment:
        return read_environment(name.removeprefix("gymnasium:") if name else source)
    if name in BUILTIN_MODELS:
        mdp = BUILTIN_MODELS[name]()
        return ParsedModel(list_outcomes(mdp), discount=mdp.discount, start=mdp.start)
    if name is not None:
        check_regular_file(
            Path(name),
            "a .csv, .csv.gz, .parquet or .npz file, gymnasium:ENV_ID, or one of "
            + ", ".join(BUILTIN_MODELS),
        )
        if is_archive:
            return read_npz(Path(name), columns)
    return ParsedModel(read_model_table(source, columns, keep_similar_labels))
