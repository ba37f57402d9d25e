"""Q-networks, their interval bounds, and a functional view of any Flax module."""
