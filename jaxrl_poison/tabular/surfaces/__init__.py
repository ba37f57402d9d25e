"""Exact attacks on transitions, observations and actions."""
