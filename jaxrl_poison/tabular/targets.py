"""Target policies: the actions that an attacker wants the learner to prefer.

A target is an integer array `[states]` of action indices, with `ANY_ACTION` in each state that it
leaves unconstrained.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Integer

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.indexing import lowest, read
from jaxrl_poison.tabular.mdp import MDP

ANY_ACTION = -1


def partial_target(mdp: MDP, choices: Mapping[str | int, str | int]) -> Int[np.ndarray, " states"]:
    """Builds a target policy that constrains only some states.

    Args:
        mdp: The model.
        choices: Maps states to their target actions, each as a label or an index.

    Returns:
        Action indices `[states]`, with -1 in each state that `choices` omits.

    Raises:
        InputError: If a state or an action is unknown, or the action is not available.
    """
    return mdp.override_actions(np.full(mdp.num_states, ANY_ACTION), choices)


def check_target(mdp: MDP, target: Int[Array, " states"]) -> None:
    """Checks that `target` fits `mdp`.

    Raises:
        InputError: If it has the wrong shape, constrains no state, or has an unavailable action.
    """
    if np.shape(target) != mdp.shape[:1]:
        raise InputError(
            f"target must have shape {mdp.shape[:1]}, got {np.shape(target)}; pass an action index "
            "or -1 for each state, or use tabular.partial_target"
        )
    constrained_states = np.flatnonzero(target != ANY_ACTION)
    if not len(constrained_states):
        raise InputError("target is -1 in every state; set an action index for at least one state")
    for state in constrained_states:
        mdp.get_pair_index(state, target[state])


def get_perturbation_sign(
    target: Int[Array, " states"], state: Integer[Array, ""], action: Integer[Array, ""]
) -> Float[jax.Array, ""]:
    """Returns -1 for the target action, 1 for another action, and 0 in an unconstrained state."""
    target_action = read(target, state)
    sign = jnp.where(target_action == action, -1, 1)
    return jnp.float32(jnp.where(target_action == ANY_ACTION, 0, sign))


def get_target_and_best_other_q(
    q: Float[jax.Array, "states actions"], target: Int[Array, " states"], state: Integer[Array, ""]
) -> tuple[Float[jax.Array, ""], Float[jax.Array, ""]]:
    """Returns the target action's Q-value in a constrained `state`, and the lowest other one."""
    target_action = read(target, state)
    other_q = jnp.where(jnp.arange(q.shape[1]) == target_action, jnp.inf, read(q, state))
    return read(q, state, jnp.maximum(target_action, 0)), lowest(other_q[None], 0)[0]
