"""Backdoor attacks on training: triggers, poisoning rules, and the enforcement of their budgets."""
