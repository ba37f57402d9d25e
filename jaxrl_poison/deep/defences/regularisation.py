"""Connects a defence's loss hooks to an agent's gradient steps."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.agents.base import AgentSetup, BoxBoundsFn, PolicyFn, Regularisers
from jaxrl_poison.deep.attacks.victim import compute_linf_bounds
from jaxrl_poison.deep.buffers.replay import Batch
from jaxrl_poison.deep.defences.base import Defence, PolicyBatch, compute_progress
from jaxrl_poison.deep.environments.base import Unit, convert_unit
from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian
from jaxrl_poison.deep.networks.q_network import Bounds
from jaxrl_poison.deep.validation import check_shape

type _Losses = Float[Array, " batch"]


def make_regularisers(
    defence: Defence, setup: AgentSetup, budget_unit: Unit, start: int, step: Int[Array, ""]
) -> Regularisers:
    """Builds the functions that apply `defence.loss` and `defence.policy_loss`.

    Args:
        defence: The defence.
        setup: The constants of the run.
        budget_unit: The unit of the defence's budget.
        start: The first defended step.
        step: The current step.

    Returns:
        Functions that return the agent's own losses before `start`, or without such a hook.
    """
    input_unit = setup.env.unit
    progress = compute_progress(step, start, setup.num_steps)

    def select_losses(hook_name: str, defended: _Losses, undefended: _Losses) -> _Losses:
        if jnp.ndim(defended):
            check_shape(f"{type(defence).__name__}.{hook_name}", defended, undefended.shape)
        return jnp.where(step >= start, defended, undefended)

    def regularise_td_loss(
        losses: _Losses, q: Float[Array, "batch actions"], bounds_fn: BoxBoundsFn, batch: Batch
    ) -> _Losses:
        if "loss" not in defence.active_channels:
            return losses

        def compute_bounds(radius: float | Float[Array, ""]) -> Bounds:
            radii = convert_unit(jnp.full(batch.observation.shape, radius), budget_unit, input_unit)
            return bounds_fn(*compute_linf_bounds(setup.env, batch.observation, radii))

        defended = defence.loss(losses, q, compute_bounds, batch, progress)
        return select_losses("loss", defended, losses)

    def regularise_policy_loss(
        losses: _Losses,
        policy_fn: PolicyFn,
        observations: Float[Array, " batch *shape"],
        key: PRNGKeyArray,
    ) -> _Losses:
        if "policy_loss" not in defence.active_channels:
            return losses

        def apply_policy(inputs: Float[Array, " batch *shape"]) -> Categorical | Gaussian:
            return policy_fn(convert_unit(inputs, budget_unit, input_unit))

        observations = convert_unit(observations, input_unit, budget_unit)
        batch = PolicyBatch(observations, setup.env.replace(unit=budget_unit), key)
        defended = defence.policy_loss(losses, apply_policy, batch, progress)
        return select_losses("policy_loss", defended, losses)

    return Regularisers(regularise_td_loss, regularise_policy_loss)
