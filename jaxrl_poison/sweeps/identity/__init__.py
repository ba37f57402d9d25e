"""Detects user code and hashes traced programs."""
