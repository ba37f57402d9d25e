"""Reads agents that other libraries saved, without running code from their files."""
