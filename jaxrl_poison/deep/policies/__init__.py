"""Trained, imported and wrapped policies, and their certificates."""
