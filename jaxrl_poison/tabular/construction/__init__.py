"""Validates lists of outcomes and packs them into the arrays from which an `MDP` is built."""
