"""Cluster launchers and the coordinator's address."""
