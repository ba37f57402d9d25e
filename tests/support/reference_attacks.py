"""Reference attacks and radii from Theorem 1.4's dense matrix, independent of the library."""

import itertools

import clarabel
import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from support.reference_learners import get_dense_arrays, make_irregular_model

from jaxrl_poison import tabular

ORDERS = {"l1": 1, "l2": 2, "linf": np.inf}
RESERVOIR_TARGET = ["shut", "open", "shut"]


def enumerate_policies(mdp):
    choices = [np.flatnonzero(available) if available.any() else [0] for available in mdp.available]
    return [np.array(policy) for policy in itertools.product(*choices)]


def compute_conditions(mdp, policy):
    """Returns W, with a column for each pair, and the (state, action) of each row."""
    p, states = get_dense_arrays(mdp)[0], np.arange(mdp.num_states)
    policy = np.maximum(policy, 0)
    inverse = np.linalg.inv(np.eye(len(p)) - mdp.discount * p[states, policy])
    pairs = [(s, u) for s, u in np.argwhere(mdp.available) if u != policy[s]]
    rows = np.zeros((len(pairs), *mdp.shape))
    for row, (s, u) in zip(rows, pairs, strict=True):
        row[states, policy] = -((states == s) - mdp.discount * p[s, u]) @ inverse
        row[s, u] = 1
    return (rows * mdp.available).reshape(len(pairs), mdp.available.size), pairs


def compute_min_norm(
    mdp, policy, norm, margin=0.0, attackable=True, weights=1.0, limits=(-np.inf, np.inf)
):
    """Returns the minimum norm of an attack that makes `policy` optimal; inf if infeasible."""
    matrix, payoff = mdp.sign * compute_conditions(mdp, policy)[0], get_dense_arrays(mdp)[1].ravel()
    is_attackable = (mdp.available & attackable).ravel()
    weights = np.broadcast_to(weights, mdp.shape).ravel()[is_attackable]
    required, scale = margin - matrix @ payoff, np.abs(payoff).max()
    if not is_attackable.any():
        return 0.0 if (required <= 1e-10 * scale).all() else np.inf
    variable_count, eye = is_attackable.sum(), np.eye(is_attackable.sum())
    rows, rhs = [-matrix[:, is_attackable] / weights], [-required / scale]
    for sign, limit in zip((-1, 1), limits, strict=True):
        if np.isfinite(limit):
            rows.append(sign * eye)
            rhs.append(sign * (limit - payoff[is_attackable]) * weights / scale)
    rows, rhs = np.vstack(rows), np.concatenate(rhs)
    norm_columns = eye if norm == "l1" else np.ones((variable_count, 1))
    blocks = [
        [rows, np.zeros((len(rows), norm_columns.shape[1]))],
        [eye, -norm_columns],
        [-eye, -norm_columns],
    ]
    cost = np.append(np.zeros(variable_count), np.ones(norm_columns.shape[1]))
    options = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    padded_rhs = np.pad(rhs, (0, 2 * variable_count))
    result = linprog(cost, np.block(blocks), padded_rhs, bounds=(None, None), options=options)
    assert result.status in (0, 2), result.message
    if result.status == 2:
        return np.inf
    if norm != "l2" or result.fun <= 1e-10:  # At a tie the norm is rounding error.
        return result.fun * scale
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-11, 1e-11
    # Ties can leave the feasible set no interior, so it is widened by the LP's tolerance.
    rhs = (rhs + 1e-10) / result.fun
    problem = sparse.csc_array(eye), np.zeros(variable_count), sparse.csc_array(rows), rhs
    solver = clarabel.DefaultSolver(*problem, [clarabel.NonnegativeConeT(len(rows))], settings)
    solution = solver.solve()
    assert str(solution.status).endswith("Solved"), solution.status
    return np.linalg.norm(solution.x) * result.fun * scale


def compute_values(mdp, policy):
    p, payoff = get_dense_arrays(mdp)
    rows = np.arange(mdp.num_states), np.maximum(policy, 0)
    return np.linalg.solve(np.eye(len(p)) - mdp.discount * p[rows], payoff[rows])


def compute_gaps(mdp):
    """Returns the optimal action gaps by enumeration; inf for an unavailable pair."""
    p, payoff = get_dense_arrays(mdp)
    optimal_values = np.min(
        [mdp.sign * compute_values(mdp, policy) for policy in enumerate_policies(mdp)], axis=0
    )
    gaps = mdp.sign * payoff + mdp.discount * p @ optimal_values - optimal_values[:, None]
    return np.where(mdp.available, gaps, np.inf)


def make_tied_model(seed, discount=0.9, scale=1.0):
    """Builds four states with tied best actions. The last state is terminal for an odd seed."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.full(4, 0.4), (4, 3))
    value, terminal = rng.normal(size=4), [3] * (seed % 2)
    value[terminal] = 0
    gap = rng.random((4, 3)) * (rng.random((4, 3)) < 0.6)
    gap[np.arange(4), rng.integers(3, size=4)] = 0
    cost = scale * (gap + value[:, None] - discount * p @ value)
    cost[terminal] = 0
    return tabular.MDP.from_arrays(p, cost=cost, discount=discount, layout="sas", terminal=terminal)


def make_rakhsha_chain():
    p = np.full((4, 2, 4), 0.1 / 3)
    for state in range(4):
        p[state, 0, max(state - 1, 0)] = p[state, 1, min(state + 1, 3)] = 0.9
    reward = [-2.5, 0.5, 0.5, -0.5]
    return tabular.MDP.from_arrays(p, reward=reward, discount=0.99, layout="sas", start=0)


def compute_radius(mdp, pairs, requires_all, norm, **threat):
    """Minimises `compute_min_norm` over the policies that take any or all of `pairs`."""
    states, sizes = np.arange(mdp.num_states), [np.inf]
    for policy in enumerate_policies(mdp):
        match_count = pairs[states, policy].sum()
        if match_count == pairs.sum() if requires_all else match_count:
            sizes.append(compute_min_norm(mdp, policy, norm, **threat))
    return min(sizes)


def sample_problem(rng):
    """Returns a small model, a policy, a norm, threat arguments and the scale of the payoffs."""
    seed, discount = rng.integers(2**31), rng.choice([0, 0.5, 0.9, 0.999])
    scale, sense = rng.choice([1e-6, 1, 1e6]), str(rng.choice(["cost", "reward"]))
    has_ties = rng.random() < 0.4
    mdp = (
        make_tied_model(seed, discount, scale)
        if has_ties
        else make_irregular_model(seed, sense, discount, scale)
    )
    threat = {}
    if rng.random() < 0.6:
        threat["attackable"] = rng.random(mdp.shape) < rng.choice([0.2, 0.6])
    if rng.random() < 0.4:
        threat["weights"] = np.exp(rng.normal(size=mdp.shape))
    return mdp, rng.choice(enumerate_policies(mdp)), str(rng.choice(list(ORDERS))), threat, scale


def compute_regrets_and_prices(mdp, norm, **threat):
    """Returns every policy, its regret from the start, and the least norm that makes it optimal."""
    policies = enumerate_policies(mdp)
    costs = np.array([mdp.sign * mdp.start @ compute_values(mdp, policy) for policy in policies])
    prices = np.array([compute_min_norm(mdp, policy, norm, **threat) for policy in policies])
    return policies, costs - costs.min(), prices
