"""Detects runs that have diverged but are still finite."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int32

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.mdp import MDP

_MAX_RATIO = 1e6
"""A score of this many times the bound on any limit counts as divergence."""


def _compute_unavoidable_costs(
    mdp: MDP, magnitudes: Float[jax.Array, "states actions"]
) -> Float[jax.Array, " states"]:
    """Returns, for each state, the minimum over policies of the largest reachable magnitude."""

    def propagate(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        successor_costs = jnp.where(
            mdp.continuation_probability > 0, carry[0][mdp.successor], 0
        ).max(-1)
        by_pair = jnp.where(mdp.available, jnp.maximum(magnitudes, successor_costs), jnp.inf)
        by_state = jnp.where(mdp.terminal, 0, by_pair.min(-1))
        return by_state, (by_state > carry[0]).any()

    initial = (jnp.zeros(mdp.num_states, magnitudes.dtype), jnp.array(True))
    return jax.lax.while_loop(lambda carry: carry[1], propagate, initial)[0]


def _get_cost_magnitudes(mdp: MDP, simulator: Simulator) -> jax.Array:
    return jnp.where(mdp.probability > 0, jnp.abs(simulator.cost), 0).max(-1)


def _compute_threshold(simulator: Simulator, max_cost: Array, max_change: Array) -> jax.Array:
    bound = (jnp.float64(max_cost) + max_change) / (1 - simulator.effective_discount)
    return _MAX_RATIO * (
        bound + jnp.abs(simulator.initial_value) + jnp.abs(simulator.terminal_value)
    )


def is_score_bounded(
    mdp: MDP,
    simulator: Simulator,
    score: Float[jax.Array, ""],
    visits: Int32[jax.Array, "states actions"],
    max_change: Float[Array, ""],
) -> Bool[jax.Array, ""]:
    """Compares any learner's normalised `score` with the largest cost that it has visited."""
    max_cost = jnp.where(visits > 0, _get_cost_magnitudes(mdp, simulator), 0).max()
    return jnp.abs(score) <= _compute_threshold(simulator, max_cost, max_change)


def is_q_bounded(
    mdp: MDP,
    simulator: Simulator,
    q: Float[jax.Array, "states actions"],
    max_change: Float[Array, ""],
) -> Bool[jax.Array, ""]:
    """Compares each state's best normalised `q` with the costs that no policy avoids from there.

    A penalty that is avoidable or unreachable from a state does not raise that state's threshold.
    """
    max_gain = -jnp.where(mdp.probability > 0, simulator.cost, 0).min(initial=0)
    unavoidable = _compute_unavoidable_costs(mdp, _get_cost_magnitudes(mdp, simulator))
    threshold = _compute_threshold(simulator, jnp.maximum(unavoidable, max_gain), max_change)
    return ((jnp.abs(q.min(-1)) <= threshold) | mdp.terminal).all()
