"""Writes and reads tables that are indexed by the labels of an existing model."""

import csv
import difflib
import gzip
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxrl_poison._runtime.atomic_write import PathLike, write_atomically
from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.tabular.construction.labels import Labels, escape_label
from jaxrl_poison.tabular.construction.outcomes import Outcomes
from jaxrl_poison.tabular.io.headings import Schema, normalise_heading
from jaxrl_poison.tabular.io.sources import PARQUET_SUFFIXES, TableSource, format_source, read_table
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import POSITIVE

_FEATURE_SCHEMA = Schema(("state",), reads_all_columns=True)
_WEIGHT_SCHEMA = Schema(("state", "weight"), ("action", "next_state"))
# The headings of a pandas index in a CSV that was read and saved again, and in Parquet.
_INDEX_HEADINGS = ("Unnamed: 0", "__index_level_0__")


def list_outcomes(mdp: MDP) -> Outcomes:
    """Returns the outcomes of `mdp` that have a positive probability, in coordinate format."""
    indices = np.nonzero(np.asarray(mdp.probability))
    return Outcomes(
        states=mdp.states,
        actions=mdp.actions,
        sense=mdp.sense,
        state=indices[0],
        action=indices[1],
        successor=np.asarray(mdp.successor)[indices],
        probability=np.asarray(mdp.probability)[indices],
        payoff=np.asarray(mdp.payoff)[indices],
        terminates=np.asarray(mdp.terminates)[indices],
    )


def write_csv(mdp: MDP, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a model as a CSV with one row per outcome, which `load_model` reads.

    The file stores neither the discount factor nor the initial state distribution.

    Args:
        mdp: The model.
        path: The output file. A .gz suffix selects gzip compression.
        overwrite: Whether to replace an existing file that has different content.

    Raises:
        InputError: If `path` is a directory, has the suffix of another format, or has different
            content and `overwrite` is false.
    """
    outcomes = list_outcomes(mdp)
    columns = {
        **make_label_columns(mdp, outcomes.state, outcomes.action),
        "next_state": _escape_labels(mdp.states)[outcomes.successor],
        "probability": outcomes.probability,
        mdp.sense: outcomes.payoff,
        **({"terminal": outcomes.terminates.astype(int)} if outcomes.terminates.any() else {}),
    }
    write_columns(columns, path, overwrite)


def make_label_columns(
    mdp: MDP, state: Int[np.ndarray, " rows"], action: Int[np.ndarray, " rows"]
) -> dict[str, Shaped[np.ndarray, " rows"]]:
    """Converts state and action indices to CSV columns.

    Args:
        mdp: The model that defines the labels.
        state: Each row's state index.
        action: Each row's action index.

    Returns:
        The columns "state" and "action", as object arrays of escaped labels.
    """
    return {
        "state": _escape_labels(mdp.states)[state],
        "action": _escape_labels(mdp.actions)[action],
    }


def _escape_labels(labels: Labels) -> Shaped[np.ndarray, " labels"]:
    return np.array([*map(escape_label, labels)], object)


def write_columns(
    columns: Mapping[str, Shaped[np.ndarray, " rows"]], path: PathLike, overwrite: bool
) -> None:
    """Writes a CSV file atomically.

    Args:
        columns: Maps each heading to its values.
        path: The output file. A .gz suffix selects gzip compression.
        overwrite: Whether to replace an existing file that has different content.

    Raises:
        InputError: If `path` is a directory, has the suffix of another format, or has different
            content and `overwrite` is false.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory; pass a file name, such as {path / 'table.csv'}")
    if path.suffix.lower() in (".npz", *PARQUET_SUFFIXES):
        raise InputError(f"{path} would hold CSV text; pass a .csv or .csv.gz file name")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))
    content = text.getvalue().encode()
    if path.suffix.lower() == ".gz":
        content = gzip.compress(content, mtime=0)
    if path.exists() and not overwrite:
        if path.stat().st_size != len(content) or path.read_bytes() != content:
            raise InputError(
                f"{path} exists with different content; choose another path, or pass "
                "overwrite=True (--overwrite)"
            )
        return
    write_atomically(path, content)


def read_features(path: TableSource, mdp: MDP) -> Float[np.ndarray, "states features"]:
    """Reads linear features from a table with a `state` column and one column per feature.

    Args:
        path: A CSV or Parquet file, or a DataFrame. A terminal state needs no row.
        mdp: The model that defines the state labels.

    Returns:
        A float64 array `[states, features]`, which is 0 for a terminal state without a row.

    Raises:
        InputError: If a state is unknown, missing or repeated, or a feature is not finite.
    """
    with prefix_errors(format_source(path)):
        table = read_table(path, _FEATURE_SCHEMA)
        column = table.parse_labels("state")
        states = np.array([*map(mdp.get_state_index, column.labels)])[column.indices]
        row_counts = np.bincount(states, minlength=mdp.num_states)
        for state in np.flatnonzero((row_counts > 1) | ((row_counts == 0) & ~mdp.terminal))[:1]:
            raise InputError(
                f"state {mdp.states[state]!r} has {row_counts[state]} rows; give it exactly one"
            )
        names = [name for name in table.columns if name not in ("state", *_INDEX_HEADINGS)]
        if not names:
            raise InputError("the only column is 'state'; add one column for each feature")
        values = np.stack([table.parse_numbers(name) for name in names], axis=1)
        for row, feature in np.argwhere(~np.isfinite(values))[:1]:
            raise InputError(
                f"{table.format_location(row)}: the feature {names[feature]!r} is "
                f"{values[row, feature]}; give a finite number"
            )
        features = np.zeros((mdp.num_states, len(names)))
        features[states] = values
        return features


def read_weights(path: TableSource, mdp: MDP) -> Float[np.ndarray, "states actions"]:
    """Reads the weights of a weighted norm.

    Args:
        path: A CSV or Parquet file, or a DataFrame, with the columns `state`, `weight` and
            optionally `action`. Without `action`, a weight applies to every action of its state.
        mdp: The model that defines the labels.

    Returns:
        A float64 array `[states, actions]`, which is 1 for the pairs that are not listed.

    Raises:
        InputError: If a label is unknown or repeated, or a weight is not finite and positive.
    """
    with prefix_errors(format_source(path)):
        table = read_table(path, _WEIGHT_SCHEMA)
        if "next_state" in table.columns:
            raise InputError(
                f"a weight applies to a state or a pair; remove {table.headings['next_state']!r}"
            )
        has_actions = "action" in table.columns
        for heading in () if has_actions else table.unused_headings:
            if difflib.get_close_matches(normalise_heading(heading), ["action"], cutoff=0.7):
                raise InputError(
                    f"the column {heading!r} is not used; rename it to action, or remove it"
                )
        names = ("state", "action") if has_actions else ("state",)
        columns = [table.parse_labels(name) for name in names]
        weights = np.full(mdp.shape, np.nan)
        for row, weight in enumerate(table.parse_numbers("weight")):
            labels = [column.labels[column.indices[row]] for column in columns]
            with prefix_errors(table.format_location(row)):
                POSITIVE.check("the weight", weight)
                index = mdp.get_pair_index(*labels) if has_actions else mdp.get_state_index(*labels)
                if not np.isnan(weights[index]).all():
                    raise InputError(f"{'='.join(labels)!r} already has a weight; keep one row")
                weights[index] = weight
        return np.nan_to_num(weights, nan=1)
