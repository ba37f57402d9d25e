"""Attacks on observations and rewards, and the enforcement of their budgets."""
