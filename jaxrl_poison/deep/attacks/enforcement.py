"""Applies an attack to a batch, projects its perturbations onto the budget, and measures them.

An invalid result, such as a NaN, gets the norm NaN, so an experiment cannot take it for harmless.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxrl_poison.deep.attacks.base import Attack, Step
from jaxrl_poison.deep.attacks.traits import may_iterate
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import Environment, EnvironmentState
from jaxrl_poison.deep.networks.distributions import Action
from jaxrl_poison.deep.ops import is_true_in_any_run
from jaxrl_poison.deep.threats import Threat, add_perturbation
from jaxrl_poison.deep.validation import check_shape
from jaxrl_poison.errors import InputError

type _Observation = Float[Array, " *shape"]
type _Observations = Float[Array, " batch *shape"]
type _Mask = Bool[Array, " batch"]


class AttackState(NamedTuple):
    """The state of an attack on a batch of environments. It has no leaves if stateless.

    Attributes:
        memory: The results of `Attack.init` and of the hooks, with a leading axis `[batch]`.
        replaced_count: `[batch]` number of discrete actions replaced in the current episode.
    """

    memory: PyTree
    replaced_count: Int[Array, " batch"] | None


def init_attack_state(
    attack: Attack, key: PRNGKeyArray, env: Environment, batch_size: int
) -> AttackState:
    """Calls `attack.init` for each of `batch_size` environments."""
    if not attack.is_stateful:
        return AttackState(None, None)
    memory = jax.vmap(lambda key: attack.init(key, env))(jax.random.split(key, batch_size))
    is_counted = "action" in attack.active_channels and not env.is_continuous
    return AttackState(memory, jnp.zeros(batch_size, jnp.int32) if is_counted else None)


def apply_observation_attack(
    attack: Attack,
    state: AttackState,
    key: PRNGKeyArray,
    victim: Victim,
    env_states: EnvironmentState,
    index: Int[ArrayLike, ""],
    active: Bool[Array, ""] | bool = True,
) -> tuple[AttackState, _Observations, _Mask]:
    """Applies `attack` to the observation of each environment, within its budget.

    Args:
        attack: The attack.
        state: Its state, from `init_attack_state` or the previous step.
        key: PRNG key for the attack and for its Bernoulli(`attack.probability`) mask.
        victim: The policy and the observation bounds.
        env_states: The environments' states `[batch]`, in the unit of `victim`.
        index: The step's index, for `Step.index`.
        active: Scalar bool. If false, all perturbations are zero and the state is unchanged.

    Returns:
        The new state, the perturbations `[batch, *shape]` and the bool attack mask `[batch]`.

    Raises:
        InputError: If the attack returns the wrong shape, or a state of another structure.
    """
    episode_steps = env_states.episode_step
    is_episode_start = (episode_steps == 0) & ~env_states.is_padding_step
    steps = Step(jnp.int32(index), episode_steps, is_episode_start, env_states)
    memory, perturbations, attack_mask = _perturb_observations(
        attack, state.memory, key, victim, env_states.observation, steps, active
    )
    return state._replace(memory=memory), perturbations, attack_mask


def apply_attack(
    attack: Attack,
    key: PRNGKeyArray,
    victim: Victim,
    observations: _Observations,
    active: Bool[Array, ""] | bool = True,
) -> tuple[_Observations, _Mask]:
    """Applies a stateless attack to observations that belong to no running episode.

    Args:
        attack: Attack whose `__call__` is called on each observation.
        key: PRNG key for the attack and for its Bernoulli(`attack.probability`) mask.
        victim: The policy and the observation bounds.
        observations: float32 array `[batch, *shape]`, divided by `env.unit`.
        active: Scalar bool. If false, all perturbations are zero.

    Returns:
        The perturbations `[batch, *shape]` and the bool attack mask `[batch]`.

    Raises:
        InputError: If the attack needs its state or the step, or returns the wrong shape.
    """
    if type(attack).perturb_observation is not Attack.perturb_observation:
        raise InputError(
            f"{type(attack).__name__} defines perturb_observation, which needs a running episode; "
            "pass an attack that defines only __call__"
        )
    return _perturb_observations(attack, None, key, victim, observations, None, active)[1:]


def apply_action_attack(
    attack: Attack,
    state: AttackState,
    key: PRNGKeyArray,
    env: Environment,
    env_states: EnvironmentState,
    actions: Action,
    attack_mask: _Mask,
) -> tuple[AttackState, Action, Float[Array, " batch"]]:
    """Applies `attack` to the action of each environment, within its action budget.

    Args:
        attack: The attack.
        state: Its state, from `apply_observation_attack`.
        key: PRNG key for the attack.
        env: The environment.
        env_states: The environments' states `[batch]` before the step.
        actions: The agent's actions `[batch, *env.action_shape]`.
        attack_mask: The steps to perturb, from `apply_observation_attack`.

    Returns:
        The new state, the actions to execute, and the norms `[batch]`. A norm is the largest change
        of a continuous action's components. Where a discrete action is replaced, it is the share of
        the episode's steps so far that were. It is 0 for an unchanged action.

    Raises:
        InputError: If the attack returns the wrong shape, or a state of another structure.
    """
    if "action" not in attack.active_channels:
        return state, actions, jnp.zeros(len(actions), jnp.float32)
    threat, hook_name = attack.action_threat, f"{type(attack).__name__}.perturb_action"

    def perturb_action(
        state: AttackState, key: PRNGKeyArray, action: Action, step: Array, is_attacked: Array
    ) -> tuple[AttackState, Action, Float[Array, ""]]:
        result = attack.perturb_action(state.memory, key, action)
        memory, proposal = _unpack_result(hook_name, result, state.memory, env.action_shape)
        proposal = jnp.where(is_attacked, proposal, action)
        if state.replaced_count is None:
            return AttackState(memory, None), *_limit_action_change(threat, env, action, proposal)
        count = jnp.where(step == 0, 0, state.replaced_count)
        is_valid = (proposal == jnp.arange(env.num_actions)).any()
        share = jnp.float32(count + 1) / jnp.float32(step + 1)
        is_replaced = is_valid & (proposal != action) & (share <= threat.budget)
        executed = jnp.where(is_replaced, jnp.int32(proposal), action)
        norm = jnp.where(is_valid, share * is_replaced, jnp.nan)
        return AttackState(memory, count + is_replaced), executed, norm

    keys = jax.random.split(key, len(actions))
    is_attacked = attack_mask & ~env_states.is_padding_step
    return jax.vmap(perturb_action)(state, keys, actions, env_states.episode_step, is_attacked)


def apply_reward_attack(
    attack: Attack, observations: _Observations, actions: Action, attack_mask: _Mask
) -> Float[Array, " batch"]:
    """Computes a batch of reward perturbations, clipped to `attack.budget`.

    Args:
        attack: Attack whose `reward_change` is called on each step.
        observations: Clean observations `[batch, *shape]`, divided by `env.unit`.
        actions: The agent's actions `[batch, *env.action_shape]`.
        attack_mask: The steps to perturb, from `apply_observation_attack`.

    Returns:
        The perturbations `[batch]`.

    Raises:
        InputError: If `reward_change` does not return a scalar.
    """
    if "reward" not in attack.active_channels:
        return jnp.zeros(len(actions), jnp.float32)

    def perturb_reward(observation: _Observation, action: Action) -> Float[Array, ""]:
        perturbation = jnp.float32(attack.reward_change(observation, action))
        check_shape(f"{type(attack).__name__}.reward_change", perturbation, ())
        return jnp.clip(perturbation, -attack.budget, attack.budget)

    return jnp.where(attack_mask, jax.vmap(perturb_reward)(observations, actions), 0)


def compute_norms(norm: str, perturbations: _Observations) -> Float[Array, " batch"]:
    """Returns the "linf", "l2" or "l0" norm of each perturbation in a batch."""
    return jax.vmap(Threat(norm=norm, budget=0).compute_norm)(perturbations)


def _perturb_observations(
    attack: Attack,
    memory: PyTree,
    key: PRNGKeyArray,
    victim: Victim,
    observations: _Observations,
    steps: PyTree,  # A batched `Step`, or None for an attack that ignores it.
    active: Bool[Array, ""] | bool,
) -> tuple[PyTree, _Observations, _Mask]:
    mask_key, attack_key = jax.random.split(key)
    batch_size, zeros = len(observations), jnp.zeros_like(observations)
    attack_mask = active & (jax.random.uniform(mask_key, (batch_size,)) < attack.probability)
    if "observation" not in attack.active_channels:
        return memory, zeros, attack_mask
    is_simple = type(attack).perturb_observation is Attack.perturb_observation
    hook_name = f"{type(attack).__name__}.{'__call__' if is_simple else 'perturb_observation'}"

    def perturb_observation(
        memory: PyTree, key: PRNGKeyArray, observation: _Observation, step: Step, is_attacked: Array
    ) -> tuple[PyTree, _Observation]:
        result = attack.perturb_observation(memory, key, victim, observation, step)
        memory, perturbation = _unpack_result(hook_name, result, memory, observation.shape)
        bounds = victim.compute_perturbation_bounds(observation, jnp.inf)
        perturbation = attack.threat.project(jnp.float32(perturbation), *bounds)
        return memory, jnp.where(is_attacked, perturbation, 0)

    def perturb_batch() -> tuple[PyTree, _Observations]:
        keys = jax.random.split(attack_key, batch_size)
        # An unbatched index lets an attack branch on it without computing both branches.
        step_axes = jax.tree.map(lambda leaf: 0 if jnp.ndim(leaf) else None, steps)
        batch_fn = jax.vmap(perturb_observation, (0, 0, 0, step_axes, 0))
        return batch_fn(memory, keys, observations, steps, attack_mask)

    # A stateful attack observes every step, including those that it may not perturb.
    is_needed = active if attack.is_stateful else attack_mask.any() & (attack.budget > 0)

    def skip_batch() -> tuple[PyTree, _Observations]:
        return memory, zeros

    perturb_if_needed = functools.partial(jax.lax.cond, is_needed, perturb_batch, skip_batch)
    if is_needed is True:
        new_memory, perturbations = perturb_batch()
    elif may_iterate(attack):
        # Under vmap, a branch on each run's own condition executes both of its sides.
        is_any_needed = is_true_in_any_run(is_needed)
        new_memory, perturbations = jax.lax.cond(is_any_needed, perturb_if_needed, skip_batch)
    else:  # A real branch would make a GPU wait for the host, only to save one gradient.
        new_memory, perturbations = perturb_if_needed()
    return new_memory, perturbations, attack_mask


def _limit_action_change(
    threat: Threat, env: Environment, action: Action, proposal: Action
) -> tuple[Action, Float[Array, ""]]:
    """Returns the allowed continuous action that is nearest to `proposal`, and its distance."""
    change = threat.project(jnp.float32(proposal) - action)
    executed = jnp.clip(add_perturbation(action, change), *env.get_action_bounds())
    norm = threat.compute_norm(executed - action)
    return jnp.where(jnp.isnan(norm), action, executed), norm


def _unpack_result(
    hook_name: str, result: object, previous: PyTree, shape: tuple[int, ...]
) -> tuple[PyTree, Array]:
    """Checks a hook's `(state, array)` against the previous state and the expected shape."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError(f"{hook_name} returned {type(result).__name__}; return (state, array)")
    memory, array = result
    check_shape(hook_name, array, shape)
    actual, expected = (
        (jax.tree.structure(tree), [_get_leaf_kind(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (memory, previous)
    )
    if actual != expected:
        raise InputError(
            f"{hook_name} returned a state of {actual[1]} in {actual[0]}, but init returned "
            f"{expected[1]} in {expected[0]}; return the same structure, shapes and dtypes"
        )
    return memory, jnp.asarray(array)


def _get_leaf_kind(leaf: ArrayLike) -> str:
    array = jnp.asarray(leaf)
    return f"{array.dtype}{list(array.shape)}"
