"""Q-learning in the conventional JAX form, `jit(vmap(scan))`."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames=("explore_prob", "step_count"))
def run_q_learning(
    successor, cumulative_probability, costs, discount, explore_prob, restart_prob, step_count
):
    """Returns Q `[runs, states, actions]`. With `explore_prob=1` the runs share one trajectory."""
    run_count, state_count, action_count = costs.shape

    def run_single(cost, key):
        def run_step(carry, key):
            q, visits, state = carry
            uniforms = jax.random.uniform(key, (5,))
            random_action = (uniforms[1] * action_count).astype(int)
            greedy_action = random_action if explore_prob == 1 else q[state].argmin()
            action = jnp.where(uniforms[0] < explore_prob, random_action, greedy_action)
            outcome = (uniforms[2] >= cumulative_probability[state, action, :-1]).sum()
            next_state = successor[state, action, outcome]
            step_size = 1 / (1 + (1 - discount) * visits[state, action])
            td_error = cost[state, action] + discount * q[next_state].min() - q[state, action]
            restart_state = (uniforms[4] * state_count).astype(int)
            q = q.at[state, action].add(step_size * td_error)
            visits = visits.at[state, action].add(1)
            state = jnp.where(uniforms[3] < restart_prob, restart_state, next_state)
            return (q, visits, state), None

        carry = (jnp.zeros_like(cost), jnp.zeros(cost.shape, int), jnp.int32(0))
        (q, _, _), _ = jax.lax.scan(run_step, carry, jax.random.split(key, step_count))
        return q

    if explore_prob == 1:
        return jax.vmap(run_single, (0, None))(costs, jax.random.key(0))
    return jax.vmap(run_single)(costs, jax.random.split(jax.random.key(0), run_count))
