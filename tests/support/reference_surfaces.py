"""Oracles for attacks on transitions, observations and actions: enumeration and linear programs."""

import itertools

import numpy as np
from scipy.optimize import linprog

from jaxrl_poison import tabular

NEAR_ONE = 1 - 1e-9
"""The discount that stands for 1, so that a cycle has a finite value."""


def make_model(seed, discount, payoffs=(-1.0, -0.3, 0.0, 0.6, 1.0), sense="cost"):
    """Builds three sparse states and a terminal one, which every policy reaches."""
    rng = np.random.default_rng(seed)
    p = rng.random((4, 2, 4)) * (rng.random((4, 2, 4)) < 0.6)
    p[np.arange(3), :, np.arange(1, 4)] += 0.2
    p[3] = np.eye(4)[3]
    payoff = rng.choice(payoffs, p.shape)
    payoff[:, :, 3] = rng.normal(size=(4, 2))
    payoff[3] = 0
    return tabular.MDP.from_arrays(
        p / p.sum(-1, keepdims=True), **{sense: payoff}, discount=discount, layout="sas", terminal=3
    )


def get_dense_arrays(mdp, support):
    """Returns probabilities and costs `[3, 2, 4]`, whose last column is termination."""
    p, weighted_cost = np.zeros((2, 3, 2, 4))
    for state, action, outcome in np.argwhere(mdp.probability > 0):
        index = (state, action, outcome)
        column = 3 if mdp.terminates[index] else mdp.successor[index]
        p[state, action, column] += mdp.probability[index]
        weighted_cost[state, action, column] += mdp.probability[index] * mdp.payoff[index]
    if support == "full":
        return p, mdp.sign * weighted_cost.sum(-1, keepdims=True) * np.ones(4)
    return p, mdp.sign * weighted_cost / np.where(p > 0, p, 1)


def evaluate_chains(p, cost, discount):
    """Returns the values `[..., 3]` of chains `[..., 3, 4]`. An unbounded value exceeds 1e4."""
    matrix = np.eye(3) - min(discount, NEAR_ONE) * p[..., :3]
    return np.linalg.solve(matrix, (p * cost).sum(-1, keepdims=True))[..., 0]


def list_vertices(row, radius, support):
    """Lists the extreme points of the L1 ball around `row` within the simplex."""
    vertices = []
    for destination, *sources in itertools.permutations(np.flatnonzero(row + (support == "full"))):
        vertex, remaining = row.copy(), radius / 2
        for source in sources:
            moved = min(remaining, vertex[source])
            vertex[source] -= moved
            vertex[destination] += moved
            remaining -= moved
        vertices.append(vertex)
    return np.unique(vertices, axis=0)


def enumerate_transition_attacks(mdp, policy, radius, support, attackable=(True,) * 3):
    p, cost = (table[np.arange(3), policy[:3]] for table in get_dense_arrays(mdp, support))
    rows = [list_vertices(p[state], radius * attackable[state], support) for state in range(3)]
    return evaluate_chains(np.array(list(itertools.product(*rows))), cost, mdp.discount).max(0)


def enumerate_substitutions(mdp, policy, executable, probability):
    """Returns the largest costs `[3]`, where `executable` lists the actions of each state."""
    p, cost = get_dense_arrays(mdp, "full")
    selected, values = (np.arange(3), policy[:3]), []
    for actions in itertools.product(*executable):
        mixtures = (
            (1 - probability) * table[selected] + probability * table[np.arange(3), actions]
            for table in (p, cost)
        )
        values.append(evaluate_chains(*mixtures, mdp.discount))
    return np.max(values, axis=0)


def solve_row_program(row, outcome_costs, min_cost, support, retained):
    """Returns the least L1 change that raises the row's mean to `min_cost`, or inf."""
    identity = np.eye(4)
    result = linprog(
        np.r_[np.zeros(4), np.ones(4)],
        np.block([[identity, -identity], [-identity, -identity], [-outcome_costs, np.zeros(4)]]),
        np.r_[row, -row, -min_cost],
        [np.r_[np.ones(4), np.zeros(4)]],
        [1],
        [(retained * p, 1 if p or support == "full" else 0) for p in row] + [(0, None)] * 4,
    )
    return result.fun if result.status == 0 else np.inf
