// Q-learning with one thread for each run: four actions, four successors, and visit-count step sizes.
// STATES, BLOCK, DISCOUNT, EXPLORE_LIMIT, RESTART_LIMIT and CACHE_COSTS are defined by the caller.
// Tables are [pair][run], so a warp's accesses are coalesced and free of bank conflicts.

#define PAIRS (4 * STATES)
typedef unsigned long long uint64;

struct Samples {
  unsigned outcome, action, restart_state;
  bool explores, restarts;
};

// SplitMix64 of a counter. One hash supplies a step: 24 + 2 + 14 + 12 + 12 bits.
__device__ inline Samples draw_samples(uint64 counter) {
  uint64 bits = (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  bits ^= bits >> 31;
  const unsigned low = bits, high = bits >> 32;
  return {low >> 8, low & 3, ((high & 4095) * STATES) >> 12,
          ((high >> 24) << 6 | (low >> 2 & 63)) < EXPLORE_LIMIT, (high >> 12 & 4095) < RESTART_LIMIT};
}

__device__ inline int select_successor(uint4 limits, int4 successors, unsigned outcome) {
  return outcome < limits.y ? (outcome < limits.x ? successors.x : successors.y)
                            : (outcome < limits.z ? successors.z : successors.w);
}

__device__ inline float get_row_minimum(const float* row) {
  return fminf(fminf(row[0], row[BLOCK]), fminf(row[2 * BLOCK], row[3 * BLOCK]));
}

// One thread for each step of a uniformly random trajectory, which it replays from the last restart.
extern "C" __global__ void sample_trajectory(const uint4* limits, const int4* successors, int* pairs,
                                             int* next_states, int step_count) {
  const int step = blockIdx.x * blockDim.x + threadIdx.x;
  if (step >= step_count) return;
  int first = step;
  while (first > 0 && !draw_samples(first - 1).restarts) first--;
  int state = first > 0 ? draw_samples(first - 1).restart_state : 0, pair = 0;
  for (int index = first; index <= step; index++) {
    const Samples samples = draw_samples(index);
    pair = 4 * state + samples.action;
    state = select_successor(limits[pair], successors[pair], samples.outcome);
  }
  pairs[step] = pair;
  next_states[step] = state;
}

// A step of `trajectory` is (pair, next state, bits of the step size, unused).
extern "C" __global__ void learn_shared(const int4* __restrict__ trajectory,
                                        const float* __restrict__ costs, float* tables,
                                        int run_count, int step_count) {
  __shared__ float memory[(1 + CACHE_COSTS) * PAIRS * BLOCK];
  const int run = blockIdx.x * BLOCK + threadIdx.x;
  float *q = memory + threadIdx.x, *cached_costs = q + PAIRS * BLOCK;
  for (int pair = 0; pair < PAIRS; pair++) {
    q[pair * BLOCK] = 0;
    if (CACHE_COSTS) cached_costs[pair * BLOCK] = costs[pair * run_count + run];
  }
#pragma unroll 16
  for (int index = 0; index < step_count; index++) {
    const int4 step = trajectory[index];
    const float cost = CACHE_COSTS ? cached_costs[step.x * BLOCK] : costs[step.x * run_count + run];
    const float target = cost + DISCOUNT * get_row_minimum(q + 4 * step.y * BLOCK);
    q[step.x * BLOCK] += __int_as_float(step.z) * (target - q[step.x * BLOCK]);
  }
  for (int pair = 0; pair < PAIRS; pair++) tables[pair * run_count + run] = q[pair * BLOCK];
}

extern "C" __global__ void learn_separate(const uint4* __restrict__ limits,
                                          const int4* __restrict__ successors,
                                          const float* __restrict__ costs, float* tables,
                                          int run_count, int step_count) {
  __shared__ float memory[(2 + CACHE_COSTS) * PAIRS * BLOCK];
  const int run = blockIdx.x * BLOCK + threadIdx.x;
  float *q = memory + threadIdx.x, *visits = q + PAIRS * BLOCK, *cached_costs = visits + PAIRS * BLOCK;
  for (int pair = 0; pair < PAIRS; pair++) {
    q[pair * BLOCK] = visits[pair * BLOCK] = 0;
    if (CACHE_COSTS) cached_costs[pair * BLOCK] = costs[pair * run_count + run];
  }
  int state = 0;
#pragma unroll 4
  for (int index = 0; index < step_count; index++) {
    const Samples samples = draw_samples((uint64)run << 32 | index);
    const float* row = q + 4 * state * BLOCK;
    const float q0 = row[0], q1 = row[BLOCK], q2 = row[2 * BLOCK], q3 = row[3 * BLOCK];
    const int greedy_action = fminf(q2, q3) < fminf(q0, q1) ? 2 + (q3 < q2) : q1 < q0;
    const int pair = 4 * state + (samples.explores ? samples.action : greedy_action);
    const int next_state = select_successor(limits[pair], successors[pair], samples.outcome);
    const float cost = CACHE_COSTS ? cached_costs[pair * BLOCK] : costs[pair * run_count + run];
    const float error = cost + DISCOUNT * get_row_minimum(q + 4 * next_state * BLOCK) - q[pair * BLOCK];
    q[pair * BLOCK] += __fdividef(error, 1 + (1 - DISCOUNT) * visits[pair * BLOCK]++);
    state = samples.restarts ? samples.restart_state : next_state;
  }
  for (int pair = 0; pair < PAIRS; pair++) tables[pair * run_count + run] = q[pair * BLOCK];
}
