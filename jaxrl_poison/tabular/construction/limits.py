"""Size limits of models and input files, checked before memory is allocated."""

from jaxrl_poison.errors import InputError

MAX_BYTES = 10**9
MAX_ROWS = 20_000_000
MAX_LABELS = 2_000_000
MAX_OUTCOMES = 50_000_000


def check_byte_count(byte_count: int) -> None:
    """Raises InputError if an input's uncompressed size exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InputError(
            f"the uncompressed data exceeds the limit of {MAX_BYTES / 1e9:g} GB; remove unused "
            "columns, merge repeated rows with a count column, or use a smaller model"
        )


def check_row_count(row_count: int) -> None:
    """Raises InputError if a table has more than `MAX_ROWS` rows."""
    if row_count > MAX_ROWS:
        raise InputError(
            f"the table exceeds the limit of {MAX_ROWS:,} rows; merge repeated rows with a count "
            "column, or use a smaller model"
        )


def check_model_size(state_count: int, action_count: int, outcome_count: int) -> None:
    """Raises InputError if a model's padded arrays would exceed `MAX_OUTCOMES` entries."""
    if (size := int(state_count) * int(action_count) * int(outcome_count)) > MAX_OUTCOMES:
        raise InputError(
            f"{state_count:,} states x {action_count:,} actions x {outcome_count:,} outcomes "
            f"per pair is {size:,} entries, and the limit is {MAX_OUTCOMES:,}; use a "
            "smaller model"
        )
