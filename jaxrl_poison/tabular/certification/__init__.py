"""Minimum-norm attacks on a known model, and certified bounds on its attack radius and regret.

Inside this package payoffs are costs. Public results are converted back to the model's sense.
A pair is a (state, action), and a pair's gap is its Q-value minus the value of its state.
"""
