"""Environments as agents and attacks use them: normalised, with sticky actions."""
