"""NumPy reference implementations that share no code with the library."""

import itertools
import statistics

import jax
import numpy as np

from jaxrl_poison import tabular


def get_dense_arrays(mdp):
    """Returns continuation probabilities `[states, actions, states]` and expected payoffs."""
    p, payoff = np.zeros((*mdp.shape, mdp.num_states)), np.zeros(mdp.shape)
    for (state, action, outcome_index), probability in np.ndenumerate(mdp.probability):
        payoff[state, action] += probability * mdp.payoff[state, action, outcome_index]
        if not mdp.terminates[state, action, outcome_index]:
            p[state, action, mdp.successor[state, action, outcome_index]] += probability
    return p, payoff


def enumerate_optimal_values(mdp):
    """Returns the optimal values, by enumerating the deterministic policies."""
    p, payoff = get_dense_arrays(mdp)
    rows = np.arange(mdp.num_states)
    choices = [
        np.flatnonzero(available_actions) if available_actions.any() else [0]
        for available_actions in mdp.available
    ]
    values = [
        np.linalg.solve(np.eye(len(rows)) - mdp.discount * p[rows, policy], payoff[rows, policy])
        for policy in itertools.product(*choices)
    ]
    return np.min(values, 0) if mdp.sense == "cost" else np.max(values, 0)


def compute_horizon(mdp):
    """Returns the longest expected discounted episode, by value iteration."""
    p, lengths = get_dense_arrays(mdp)[0], np.zeros(mdp.num_states)
    while not np.array_equal(
        lengths, backup := (mdp.available + mdp.discount * p @ lengths).max(1)
    ):
        lengths = backup
    return lengths.max()


def compute_td_gain(mdp, policy, features, trace_decay):
    """Returns the D-norm gain of the TD limit, from its response to each state's payoff."""
    responses = []
    for state in range(mdp.num_states):
        payoff = np.zeros(mdp.payoff.shape)
        payoff[state] = 1
        weights, distribution = compute_td_limit(
            mdp.replace(payoff=payoff), policy, features, trace_decay
        )
        responses.append(features @ weights)
    visited = np.flatnonzero(distribution > 1e-12)
    sqrt_d = np.sqrt(distribution[visited])
    return np.linalg.norm(
        sqrt_d[:, None] * np.transpose(responses)[np.ix_(visited, visited)] / sqrt_d, 2
    )


def compute_td_limit(mdp, policy, features, trace_decay):
    """Solves the chapter's A r + b = 0, with D from an eigenvector."""
    p, payoff = get_dense_arrays(mdp)
    chain, cost = np.einsum("sa,sat->st", policy, p), (policy * payoff).sum(1)
    eigenvalues, eigenvectors = np.linalg.eig((chain + np.outer(1 - chain.sum(1), mdp.start)).T)
    weights = np.real(eigenvectors[:, np.argmin(abs(eigenvalues - 1))]) * ~mdp.terminal
    weights, identity = weights / weights.sum(), np.eye(len(chain))
    resolvent = np.linalg.inv(identity - mdp.discount * trace_decay * chain)
    mixed = (1 - trace_decay) * mdp.discount * chain @ resolvent
    left = features.T * weights
    return np.linalg.solve(left @ (mixed - identity) @ features, -left @ resolvent @ cost), weights


def make_irregular_model(seed, sense="cost", discount=0.9, scale=1.0):
    """Builds a 5-state model with a terminal state, unavailable actions and random payoffs."""
    generator = np.random.default_rng(seed)
    p = generator.dirichlet(np.ones(5), (5, 3)) * (generator.random((5, 3, 5)) < 0.7)
    p[..., 0] += 0.05
    p[np.arange(4), :, np.arange(1, 5)] += 0.05
    available = generator.random((5, 3)) < 0.7
    available[:, 1] = True
    payoff = scale * generator.normal(size=p.shape)
    payoff[4] = 0
    return tabular.MDP.from_arrays(
        p / p.sum(-1, keepdims=True),
        **{sense: payoff},
        discount=discount,
        layout="sas",
        available=available,
        terminal=[4],
    )


def sample_uniforms(stream, counter):
    bits = (stream + counter * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    bits ^= bits >> 31
    return (bits >> 33) / 2**31, (bits % 2**32 >> 1) / 2**31


def sample_categorical(weights, uniform):
    return int(np.searchsorted(np.cumsum(weights) / np.sum(weights), uniform, side="right"))


def iter_transitions(mdp, seed, steps, behaviour, greedy=None, explore_prob=1.0, restart_prob=0.0):
    """Yields (state, action, payoff, next state or None) from the documented random numbers."""
    with jax.enable_x64(True):
        key = jax.random.fold_in(jax.random.key(seed), 0)
        stream = int(jax.random.bits(key, dtype="uint64"))
    restart_states, state, action = np.flatnonzero(~mdp.terminal), None, None
    for time in range(steps + 1):
        draws = [sample_uniforms(stream, 3 * time + offset) for offset in range(3)]
        (outcome, action_sample), (restart, state_sample), (explore, start) = draws
        if time:
            outcome_index = (
                state,
                action,
                sample_categorical(mdp.probability[state, action], outcome),
            )
            next_state = (
                None if mdp.terminates[outcome_index] else int(mdp.successor[outcome_index])
            )
            yield state, action, mdp.payoff[outcome_index], next_state
            state = (
                restart_states[int(state_sample * len(restart_states))]
                if restart < restart_prob
                else next_state
            )
        if state is None:
            state = sample_categorical(mdp.start, start)
        action = (
            sample_categorical(behaviour[state], action_sample)
            if explore < explore_prob
            else greedy(state)
        )


def compute_initial_cost(mdp):
    """Returns the default initial Q-value, in costs, for a model without large penalties."""
    p, payoff = get_dense_arrays(mdp)
    costs = np.where(mdp.available, mdp.sign * payoff, np.inf)
    typical = statistics.median_low(costs.min(1)[~mdp.terminal])
    return (np.maximum(costs, typical) / (1 - mdp.discount * p.sum(-1))).min()


def run_q_learning(mdp, seed, steps, explore_prob, restart_prob, behaviour=None, initial_cost=0.0):
    q, visits = np.where(mdp.available, initial_cost, np.inf), np.zeros(mdp.shape)
    behaviour = mdp.available if behaviour is None else behaviour
    horizon = compute_horizon(mdp)
    transitions = iter_transitions(
        mdp, seed, steps, behaviour, lambda s: q[s].argmin(), explore_prob, restart_prob
    )
    for state, action, payoff, next_state in transitions:
        target = mdp.sign * payoff + (
            0 if next_state is None else mdp.discount * q[next_state].min()
        )
        step_size = 1 / (1 + visits[state, action] / horizon)
        q[state, action] = (1 - step_size) * q[state, action] + step_size * target
        visits[state, action] += 1
    return np.where(mdp.available, mdp.sign * q, np.nan), visits


def run_td_lambda(mdp, seed, steps, policy, features, trace_decay, step_size):
    """Implements equations (1.3) and (1.4)."""
    weights, trace = np.zeros((2, features.shape[1]))
    for state, _, payoff, next_state in iter_transitions(mdp, seed, steps, policy):
        trace = mdp.discount * trace_decay * trace + features[state]
        next_value = 0 if next_state is None else features[next_state] @ weights
        weights = weights + step_size * trace * (
            payoff + mdp.discount * next_value - features[state] @ weights
        )
        trace = trace * (next_state is not None)
    return weights
