"""Proofs that no perturbation within a budget changes the greedy action."""
