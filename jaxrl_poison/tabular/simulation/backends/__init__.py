"""Strategies for running a batch of rollouts."""
