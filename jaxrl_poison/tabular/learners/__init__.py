"""Tabular update rules."""
