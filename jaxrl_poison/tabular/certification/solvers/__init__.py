"""Solvers for minimum-norm attacks."""
