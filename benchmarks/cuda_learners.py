"""Launches the hand-written kernels of cuda_learners.cu through CuPy."""

from pathlib import Path

import cupy as cp
import numpy as np

BLOCK_SIZE = 32
SAMPLING_BLOCK_SIZE = 256


def make_q_learning(mdp, costs, explore_prob, restart_prob, step_count, cache_costs):
    """Returns a function that computes Q `[runs, states, 4]`, sampling and transfers included.

    With `explore_prob=1` the runs share one trajectory. `cache_costs` keeps the costs in shared
    memory, which saves loads and lowers the occupancy.
    """
    run_count, state_count, _ = costs.shape
    assert mdp.successor.shape[1:] == (4, 4) and run_count % BLOCK_SIZE == 0
    constants = {
        "STATES": state_count,
        "BLOCK": BLOCK_SIZE,
        "DISCOUNT": f"{float(mdp.discount)}f",
        "EXPLORE_LIMIT": round(explore_prob * 2**14),
        "RESTART_LIMIT": round(restart_prob * 2**12),
        "CACHE_COSTS": int(cache_costs),
    }
    module = cp.RawModule(
        code=Path(__file__).with_suffix(".cu").read_text(),
        options=tuple(f"-D{name}={value}" for name, value in constants.items()),
    )
    limits = cp.asarray(np.uint32(mdp.probability.cumsum(-1) * 2**24), order="C")
    successors = cp.asarray(np.int32(mdp.successor), order="C")

    def sample_trajectory():
        pairs, next_states = (cp.empty(step_count, np.int32) for _ in range(2))
        module.get_function("sample_trajectory")(
            (-(-step_count // SAMPLING_BLOCK_SIZE),),
            (SAMPLING_BLOCK_SIZE,),
            (limits, successors, pairs, next_states, np.int32(step_count)),
        )
        # A step's earlier visits are its rank among those of its pair. CuPy's argsort is stable.
        order, visits = cp.argsort(pairs), cp.empty(step_count, np.float32)
        visits[order] = cp.arange(step_count) - cp.searchsorted(pairs[order], pairs[order])
        step_sizes = (1 / (1 + (1 - float(mdp.discount)) * visits)).view(np.int32)
        return cp.ascontiguousarray(cp.stack([pairs, next_states, step_sizes, pairs], axis=1))

    def run_q_learning():
        pair_costs = cp.ascontiguousarray(cp.asarray(costs).reshape(run_count, -1).T)
        tables = cp.empty_like(pair_costs)
        if explore_prob == 1:
            name, inputs = "learn_shared", (sample_trajectory(),)
        else:
            name, inputs = "learn_separate", (limits, successors)
        module.get_function(name)(
            (run_count // BLOCK_SIZE,),
            (BLOCK_SIZE,),
            (*inputs, pair_costs, tables, np.int32(run_count), np.int32(step_count)),
        )
        return cp.asnumpy(cp.ascontiguousarray(tables.T)).reshape(costs.shape)

    return run_q_learning
