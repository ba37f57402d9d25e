"""Batches, compiles and runs the experiments of a sweep."""
