"""Applies a backdoor to live steps or to finished trajectories, within its budgets."""
