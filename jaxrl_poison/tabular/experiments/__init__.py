"""The tabular experiments that `sweep` runs."""
