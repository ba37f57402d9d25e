"""Runs a learner against an attack and a defence."""
