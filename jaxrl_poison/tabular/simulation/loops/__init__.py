"""Loops that compile into one CPU function or one GPU kernel."""
