"""The true value that a falsification can cost: bounds for a budget, and the regret radius.

The regret of a policy is its occupancy measure times the true gaps. Along a ray of perturbations it
never decreases: if a policy is optimal at one size, every policy that is optimal at a larger size
has at least its regret.
"""
