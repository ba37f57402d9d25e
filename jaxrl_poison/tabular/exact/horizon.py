"""The horizon H, which replaces 1 / (1 - discount) in max-norm bounds and in step sizes."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxrl_poison.tabular.exact.bellman import best_values, optimal_q
from jaxrl_poison.tabular.exact.policy_evaluation import apply_backup
from jaxrl_poison.tabular.exact.precision import EPSILON, jit_float64
from jaxrl_poison.tabular.mdp import MDP


@jit_float64
def compute_horizon(mdp: MDP) -> Float[jax.Array, ""]:
    """Computes H, the longest expected discounted episode over all policies and first pairs.

    A perturbation of max norm ε moves no optimal Q-value by more than H ε.

    Args:
        mdp: The model. Its payoffs have no effect.

    Returns:
        A scalar from 1 to 1 / (1 - discount), with equality if some policy never terminates. It is
        inf if the discount is 1 and episodes are too long to resolve in float64.
    """
    max_horizon = 1 / (1 - mdp.discount)

    def solve_episode_lengths() -> jax.Array:
        step_mdp = mdp.replace(sense="reward", payoff=jnp.ones_like(mdp.payoff))
        lengths = best_values(step_mdp, optimal_q(step_mdp))
        # Non-negative lengths with a Bellman residual r < 1 prove that H <= max(lengths) / (1 - r).
        residual = (best_values(step_mdp, apply_backup(step_mdp, lengths)) - lengths).max()
        residual = jax.lax.stop_gradient(jnp.maximum(residual, 0))
        is_proven = (lengths >= 0).all() & (residual + 16 * EPSILON * lengths.max() < 0.5)
        horizon = lengths.max() / (1 - residual)
        return jnp.where(is_proven & (horizon < max_horizon), horizon, max_horizon)

    can_terminate = (mdp.terminates & (mdp.probability > 0)).any()
    return jax.lax.cond(can_terminate, solve_episode_lengths, lambda: max_horizon)
