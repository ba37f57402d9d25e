"""Attacks on the payoffs, states and actions that a tabular learner observes."""
