"""The tabular learners in optimised Numba, with a `prange` loop over runs.

All use float32, `fastmath`, the library's default step sizes and a table of zeros at the start. On
a shared trajectory, the transitions, step sizes and all else that runs share are precomputed.

`costs` is `[runs, states, actions]`. `thresholds` holds the cumulative probabilities of
`successor`, `[states, actions, outcomes]`, times 2**32.
"""

import numba
import numpy as np

jit = numba.njit(fastmath=True, error_model="numpy")
jit_parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)
ONE, UINT32, UINT64 = np.float32(1), np.uint32, np.uint64
# Q-learning has these as constants, so that LLVM unrolls their loops.
ACTION_COUNT = OUTCOME_COUNT = 4
BLOCK_RUNS, GROUP_RUNS = 256, 16


@jit
def _select(condition, if_true, if_false):
    mask = UINT32(-np.int32(condition))
    return UINT32(if_true & mask | if_false & ~mask)


@jit
def _sample_bits(rng_state: np.uint64) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Returns the next SplitMix64 state and two 32-bit samples; faster than Numba's generator."""
    rng_state += UINT64(0x9E3779B97F4A7C15)
    bits = (rng_state ^ (rng_state >> UINT64(30))) * UINT64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> UINT64(27))) * UINT64(0x94D049BB133111EB)
    bits ^= bits >> UINT64(31)
    return rng_state, bits >> UINT64(32), bits & UINT64(0xFFFFFFFF)


@jit
def _sample_successor(successor, thresholds, state, action, uniform):
    outcome = 0
    for index in range(successor.shape[2] - 1):
        outcome += uniform >= thresholds[state, action, index]
    return successor[state, action, outcome]


@jit
def _apply_restart(state, state_count, restart_threshold, uniform):
    if uniform < restart_threshold:
        return np.int32(uniform * UINT64(state_count) // restart_threshold)
    return state


@jit
def sample_trajectory(successor, thresholds, policy, restart_prob, step_count):
    """Returns rows of (state, action, next state, visit count). An empty `policy` is uniform."""
    state_count, action_count, _ = successor.shape
    trajectory = np.empty((step_count, 4), np.uint32)
    visits = np.zeros((state_count, action_count), np.uint32)
    rng_state, state, restart_threshold = UINT64(1), np.int32(0), UINT64(restart_prob * 2**32)
    for step in range(step_count):
        rng_state, action_bits, outcome_bits = _sample_bits(rng_state)
        rng_state, restart_bits, _ = _sample_bits(rng_state)
        if len(policy):
            action = policy[state]
        else:
            action = np.int64((action_bits * UINT64(action_count)) >> UINT64(32))
        next_state = _sample_successor(successor, thresholds, state, action, outcome_bits)
        trajectory[step, 0], trajectory[step, 1], trajectory[step, 2] = state, action, next_state
        trajectory[step, 3] = visits[state, action]
        visits[state, action] += 1
        state = _apply_restart(next_state, state_count, restart_threshold, restart_bits)
    return trajectory


@jit_parallel
def run_shared_q(trajectory, costs, discount):
    """Updates a block of runs at each step, with the runs on the innermost axis."""
    step_sizes = ONE / (ONE + (ONE - discount) * trajectory[:, 3].astype(np.float32))
    tables = np.zeros_like(costs)
    for block in numba.prange(len(costs) // BLOCK_RUNS):
        runs = slice(block * BLOCK_RUNS, (block + 1) * BLOCK_RUNS)
        cost = np.ascontiguousarray(costs[runs].transpose(1, 2, 0))
        q, targets = np.zeros_like(cost), np.empty(BLOCK_RUNS, np.float32)
        for step in range(len(trajectory)):
            state, action = trajectory[step, 0], trajectory[step, 1]
            next_state, step_size = trajectory[step, 2], step_sizes[step]
            # Two loops, since LLVM cannot rule out that the rows overlap.
            for run in range(BLOCK_RUNS):
                min_q = q[next_state, 0, run]
                for index in range(1, ACTION_COUNT):
                    min_q = min(min_q, q[next_state, index, run])
                targets[run] = cost[state, action, run] + discount * min_q
            for run in range(BLOCK_RUNS):
                q[state, action, run] += step_size * (targets[run] - q[state, action, run])
        tables[runs] = q.transpose(2, 0, 1)
    return tables


@jit_parallel
def run_shared_tabular_td(trajectory, costs, discount, trace_decay):
    decay = discount * trace_decay
    step_sizes = (ONE - decay) / (ONE + (ONE - discount) * trajectory[:, 3].astype(np.float32))
    state_count = costs.shape[1]
    tables = np.zeros((len(costs), state_count), np.float32)
    for run in numba.prange(len(costs)):
        values, cost = tables[run], costs[run]
        trace = np.zeros(state_count, np.float32)
        state_step_sizes = np.zeros(state_count, np.float32)
        for step in range(len(trajectory)):
            state, action = trajectory[step, 0], trajectory[step, 1]
            next_state = trajectory[step, 2]
            td_error = cost[state, action] + discount * values[next_state] - values[state]
            trace[state] += ONE
            state_step_sizes[state] = step_sizes[step]
            for index in range(state_count):
                values[index] += state_step_sizes[index] * trace[index] * td_error
                # The floor avoids slow subnormal numbers, which XLA flushes to zero.
                trace[index] = max(decay * trace[index], np.float32(1e-20))
    return tables


@jit_parallel
def run_shared_linear_td(trajectory, costs, features, discount, trace_decay):
    decay, feature_count = discount * trace_decay, features.shape[1]
    directions = np.empty((len(trajectory), feature_count), np.float32)
    differences = np.empty_like(directions)
    trace = np.zeros(feature_count, np.float32)
    for step in range(len(trajectory)):
        state_features = features[trajectory[step, 0]]
        step_size = ONE / (ONE + (ONE - discount) * np.float32(step))
        squared_norm = np.float32(0)
        for feature in range(feature_count):
            squared_norm += state_features[feature] ** 2
        normaliser = max(ONE, step_size * squared_norm)
        for feature in range(feature_count):
            trace[feature] = decay * trace[feature] + state_features[feature] / normaliser
            directions[step, feature] = step_size * (ONE - decay) * trace[feature]
            differences[step, feature] = (
                discount * features[trajectory[step, 2], feature] - state_features[feature]
            )
    tables = np.zeros((len(costs), feature_count), np.float32)
    for run in numba.prange(len(costs)):
        weights, cost = np.zeros(feature_count, np.float32), costs[run]
        for step in range(len(trajectory)):
            td_error = cost[trajectory[step, 0], trajectory[step, 1]]
            for feature in range(feature_count):
                td_error += differences[step, feature] * weights[feature]
            for feature in range(feature_count):
                weights[feature] += directions[step, feature] * td_error
        tables[run] = weights
    return tables


@jit_parallel
def run_independent_q(
    successor, thresholds, costs, discount, explore_prob, restart_prob, step_count
):
    """Interleaves a group of runs and has no branch, which hides the latency of each step."""
    run_count, state_count, _ = costs.shape
    # One 64-bit sample gives 16 bits for exploring, 24 for the outcome and 24 for the restart.
    explore_threshold, restart_threshold = (
        UINT32(explore_prob * 2**16),
        UINT32(restart_prob * 2**24),
    )
    action_scale = np.float32(ACTION_COUNT / explore_threshold)
    state_scale = np.float32(state_count / restart_threshold)
    tables = np.zeros_like(costs)
    for group in numba.prange(run_count // GROUP_RUNS):
        runs = slice(group * GROUP_RUNS, (group + 1) * GROUP_RUNS)
        q, cost, states = tables[runs], costs[runs], np.zeros(GROUP_RUNS, np.uint32)
        visits, rng_state = np.zeros_like(q), UINT64(group) << UINT64(40)
        for _ in range(step_count):
            for run in range(GROUP_RUNS):
                rng_state, high_bits, low_bits = _sample_bits(rng_state)
                explore_bits = UINT32((high_bits & 0xFF) << 8 | low_bits & 0xFF)
                restart_bits, state = UINT32(low_bits >> UINT64(8)), states[run]
                greedy_action, min_q = UINT32(0), q[run, state, 0]
                for index in range(1, ACTION_COUNT):
                    is_lower = q[run, state, index] < min_q
                    greedy_action = _select(is_lower, UINT32(index), greedy_action)
                    min_q = min(min_q, q[run, state, index])
                random_action = UINT32(np.float32(explore_bits) * action_scale)
                action = _select(explore_bits < explore_threshold, random_action, greedy_action)
                outcome = UINT32(0)
                for index in range(OUTCOME_COUNT - 1):
                    outcome = UINT32(outcome + (high_bits >= thresholds[state, action, index]))
                next_state = UINT32(successor[state, action, outcome])
                min_q = q[run, next_state, 0]
                for index in range(1, ACTION_COUNT):
                    min_q = min(min_q, q[run, next_state, index])
                td_error = cost[run, state, action] + discount * min_q - q[run, state, action]
                q[run, state, action] += td_error / (
                    ONE + (ONE - discount) * visits[run, state, action]
                )
                visits[run, state, action] += ONE
                restart_state = min(
                    UINT32(np.float32(restart_bits) * state_scale), UINT32(state_count - 1)
                )
                states[run] = _select(restart_bits < restart_threshold, restart_state, next_state)
    return tables
