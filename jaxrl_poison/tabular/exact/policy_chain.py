"""The recurrent class and the stationary distribution of one policy, by sparse methods on the host.

After a termination the chain restarts from the start distribution.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.array_types import PairArray, StateArray
from jaxrl_poison.tabular.exact.host_solver import LinearSolver
from jaxrl_poison.tabular.exact.markov_chains import Recurrence
from jaxrl_poison.tabular.mdp import MDP

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_RETURN_TIME = 1e9
"""The longest expected time to reach the root state, which bounds a solve's condition number."""
_BALANCE_TOLERANCE = 1e-9
_ROOT_SEARCH_STEPS = 64


class PolicyChain(NamedTuple):
    """A policy, and the long-run behaviour of its Markov chain.

    Attributes:
        policy: Action indices `[states]`, or probabilities `[states, actions]`.
        classes: A recurrent class, and the reachable states that have no path to it.
        distribution: The stationary distribution `[states]` on that class.
    """

    policy: Real[Array, " states *actions"]
    classes: Recurrence
    distribution: Float[Array, " states"]


def make_policy_weights(mdp: MDP, policy: Real[Array, " states *actions"]) -> PairArray:
    """Computes `make_policy_matrix` on the host.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or weights `[states, actions]`.

    Returns:
        Probabilities `[states, actions]`. A row sums to 1, or to 0 in a terminal state.
    """
    if policy.ndim == 1:
        policy = policy[:, None] == np.arange(mdp.num_actions)
    weights = np.where(mdp.available, policy, 0.0)
    totals = weights.sum(-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def build_restart_chain(mdp: MDP, weights: PairArray) -> csr_array:
    """Builds a policy's transition matrix, with one last state that every termination enters.

    Args:
        mdp: The model.
        weights: Action probabilities `[states, actions]`.

    Returns:
        Probabilities `[states + 1, states + 1]`. The last row is the start distribution.
    """
    from scipy.sparse import csr_array

    states, actions = np.nonzero(weights)
    probability = weights[states, actions, None] * mdp.probability[states, actions]
    successor = np.where(
        mdp.terminates[states, actions], mdp.num_states, mdp.successor[states, actions]
    )
    outcomes, starts = np.nonzero(probability), np.flatnonzero(mdp.start)
    rows = np.append(states[outcomes[0]], np.full(len(starts), mdp.num_states))
    entries = np.append(probability[outcomes], mdp.start[starts])
    shape = (mdp.num_states + 1,) * 2
    return csr_array((entries, (rows, np.append(successor[outcomes], starts))), shape)


def find_recurrence(matrix: csr_array) -> Recurrence:
    """Computes `recurrence` on the host.

    Args:
        matrix: The result of `build_restart_chain`.

    Returns:
        The reachable recurrent class with the lowest state, and the states with no path to it.
    """
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    def find_descendants(graph: csr_array, root: int) -> np.ndarray:
        mask = np.zeros(graph.shape[0], bool)
        mask[breadth_first_order(graph, root, return_predecessors=False)] = True
        return mask

    is_reachable = find_descendants(matrix, matrix.shape[0] - 1)
    _, components = connected_components(matrix, connection="strong")
    sources, targets = (components[index] for index in matrix.nonzero())
    root = int((is_reachable & ~np.isin(components, sources[sources != targets])).argmax())
    unconnected = is_reachable & ~find_descendants(matrix.T.tocsr(), root)
    return Recurrence((components == components[root])[:-1], unconnected[:-1])


def analyse_chain(mdp: MDP, policy: Real[Array, " states *actions"]) -> PolicyChain | None:
    """Finds the recurrent class and the stationary distribution of a policy.

    Args:
        mdp: The model.
        policy: Action indices `[states]`, or probabilities `[states, actions]`.

    Returns:
        The chain, or None if the class is not unique or the chain is so nearly decomposable that
        only the elimination of `stationary_distribution` is accurate.
    """
    matrix = build_restart_chain(mdp, make_policy_weights(mdp, policy))
    classes = find_recurrence(matrix)
    if not classes.unique:
        return None
    members = np.flatnonzero(classes.recurrent)
    nodes = np.append(members, mdp.num_states) if matrix[members][:, [-1]].nnz else members
    if (visits := _compute_cycle_visits(matrix[nodes][:, nodes])) is None:
        return None
    distribution = np.zeros(mdp.num_states)
    distribution[members] = visits[: len(members)]
    return PolicyChain(policy, classes, distribution / distribution.sum())


def _compute_cycle_visits(matrix: csr_array) -> StateArray | None:
    """Computes the expected visits to each state of an irreducible chain between two to a root."""
    state_count = matrix.shape[0]
    # The system is best conditioned for a frequently visited root.
    mass = np.ones(state_count)
    for _ in range(_ROOT_SEARCH_STEPS):
        mass = (mass + matrix.T @ mass) / 2
    is_root = np.arange(state_count) == mass.argmax()
    solve = LinearSolver().make_solve_function(matrix.multiply(~is_root).tocsr())
    return_times = solve(np.ones(state_count), False)
    if not ((return_times > 0) & (return_times < _MAX_RETURN_TIME)).all():
        return None
    visits = solve(1.0 * is_root, True)
    is_balanced = np.abs(matrix.T @ visits - visits) < _BALANCE_TOLERANCE * visits
    return visits if is_balanced.all() else None
