"""Detection of backdoors in a trained policy, and their removal."""
