"""Values, gaps and attack norms of small models in exact rational arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np


def to_fractions(array):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(array, float))


def pivot_on(table, row, column):
    table[row] = table[row] / table[row, column]
    for other in range(len(table)):
        if other != row and table[other, column]:
            table[other] = table[other] - table[other, column] * table[row]


def invert_matrix(matrix):
    table = np.hstack([matrix, to_fractions(np.eye(len(matrix)))])
    for index in range(len(matrix)):
        pivot_on(table, index, index)
    return table[:, len(matrix) :]


def maximise_linear(objective, matrix, limits):
    """Maximises `objective @ x` over x >= 0 with `matrix @ x <= limits`, by Bland's rule."""
    row_count, column_count = matrix.shape
    body = np.hstack([matrix, to_fractions(np.eye(row_count)), to_fractions(limits)[:, None]])
    table = np.vstack([body, np.append(-objective, to_fractions(np.zeros(row_count + 1)))])
    basis = list(range(column_count, column_count + row_count))
    while columns := [index for index, cost in enumerate(table[-1, :-1]) if cost < 0]:
        rows = [row for row in range(row_count) if table[row, columns[0]] > 0]
        if not rows:
            return math.inf
        row = min(rows, key=lambda row: (table[row, -1] / table[row, columns[0]], basis[row]))
        pivot_on(table, row, columns[0])
        basis[row] = columns[0]
    return table[-1, -1]


class RationalModel:
    """A model in costs whose float64 numbers are exact, with probabilities that sum to 1."""

    def __init__(self, mdp):
        self.mdp, self.states = mdp, np.arange(mdp.num_states)
        probability = to_fractions(mdp.probability)
        probability /= np.where(mdp.available, probability.sum(-1), 1)[..., None]
        self.costs = mdp.sign * (probability * to_fractions(mdp.payoff)).sum(-1)
        self.transitions = to_fractions(np.zeros((*mdp.shape, mdp.num_states)))
        for index in map(tuple, np.argwhere(~mdp.terminates)):
            entry = (*index[:2], mdp.successor[index])
            self.transitions[entry] += Fraction(mdp.discount) * probability[index]
        choices = [np.flatnonzero(row).tolist() or [0] for row in mdp.available]
        identity = to_fractions(np.eye(mdp.num_states))
        self.inverses = {
            policy: invert_matrix(identity - self.transitions[self.states, policy])
            for policy in itertools.product(*choices)
        }
        self.values = np.min([self.compute_values(policy) for policy in self.inverses], axis=0)
        self.gaps = self.compute_gaps(self.values)

    def compute_values(self, policy, delta=0):
        return self.inverses[policy] @ (self.costs + delta)[self.states, policy]

    def compute_gaps(self, values, delta=0):
        gaps = self.costs + delta + self.transitions @ values - values[:, None]
        return np.where(self.mdp.available, gaps, 0)

    def compute_falsified_gaps(self, delta):
        delta = self.mdp.sign * to_fractions(delta)
        values = np.min([self.compute_values(policy, delta) for policy in self.inverses], axis=0)
        return self.compute_gaps(values, delta)

    def compute_regret(self, policy):
        return to_fractions(self.mdp.start) @ (self.compute_values(policy) - self.values)

    def compute_price(self, policy, norm, attackable, margin=0.0):
        """Returns the minimum norm that makes `policy` optimal, from the dual of Theorem 1.4."""
        other_pairs = [(s, a) for s, a in np.argwhere(self.mdp.available) if a != policy[s]]
        conditions = to_fractions(np.zeros((len(other_pairs), *self.mdp.shape)))
        for row, (state, action) in zip(conditions, other_pairs, strict=True):
            inverse = self.inverses[policy]
            row[self.states, policy] = self.transitions[state, action] @ inverse - inverse[state]
            row[state, action] = Fraction(1)
        required = Fraction(margin) - (conditions * self.costs).sum((1, 2))
        adjoint = conditions[:, attackable & self.mdp.available].T
        variable_count = len(adjoint)
        if norm == "l1":
            return maximise_linear(
                required, np.vstack([adjoint, -adjoint]), np.ones(2 * variable_count)
            )
        slack = -to_fractions(np.eye(variable_count))
        total = to_fractions([[0] * len(other_pairs) + [1] * variable_count])
        matrix = np.vstack([np.hstack([adjoint, slack]), np.hstack([-adjoint, slack]), total])
        objective = np.append(required, [Fraction(0)] * variable_count)
        return maximise_linear(objective, matrix, [0] * (2 * variable_count) + [1])
