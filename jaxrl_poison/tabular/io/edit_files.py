"""Writes the true and the falsified payoffs of an attack as a CSV."""

import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison._runtime.atomic_write import PathLike
from jaxrl_poison.tabular.io.model_files import make_label_columns, write_columns
from jaxrl_poison.tabular.io.transition_logs import Log
from jaxrl_poison.tabular.mdp import MDP


def write_pair_edits(
    path: PathLike, mdp: MDP, delta: Float[np.ndarray, "states actions"], overwrite: bool
) -> None:
    """Writes one line for each available pair. Raises InputError as `write_columns` does."""
    pairs = np.asarray(mdp.available).nonzero()
    payoff, change = np.asarray(mdp.mean_payoff)[pairs], delta[pairs]
    values = {mdp.sense: payoff, "change": change, "falsified": payoff + change}
    write_columns({**make_label_columns(mdp, *pairs), **values}, path, overwrite)


def write_log_edits(
    path: PathLike,
    log: Log,
    index: Int[np.ndarray, " lines"],
    count: Int[np.ndarray, " lines"],
    change: Float[np.ndarray, " lines"],
    falsified: Float[np.ndarray, " lines"],
    overwrite: bool,
) -> None:
    """Writes lines that refer to the rows of a log.

    Args:
        path: The output file.
        log: The true log.
        index: Each line's index into the log's used rows.
        count: The number of that row's steps to which the line applies.
        change: The change of each of those steps.
        falsified: Their new payoff.
        overwrite: Whether to replace an existing file that has different content.

    Raises:
        InputError: As `write_columns`.
    """
    columns = {
        "row": log.rows[index],
        **make_label_columns(log.mdp, log.state[index], log.action[index]),
        **({"count": count} if (log.row_counts != 1).any() else {}),
        log.mdp.sense: log.payoff[index],
        "change": change,
        "falsified": falsified,
    }
    write_columns(columns, path, overwrite)
