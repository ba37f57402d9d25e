"""Projected gradient ascent (Madry et al. 2018) on any loss, under any threat."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.threats import Threat

_PATH_LENGTH = 2.5
"""The sum of the step sizes, as a multiple of the budget."""

type _Perturbation = Float[Array, " *shape"]


class _AscentState(NamedTuple):
    perturbation: _Perturbation
    best_perturbation: _Perturbation
    best_loss: Float[Array, ""]

    def update_best(self, loss: Float[Array, ""]) -> _AscentState:
        # A NaN would otherwise lose every comparison, and leave the harmless random start.
        loss = jnp.where(jnp.isnan(self.perturbation).any(), jnp.nan, loss)
        is_best = (loss > self.best_loss) | jnp.isnan(loss)
        return self._replace(
            best_perturbation=jnp.where(is_best, self.perturbation, self.best_perturbation),
            best_loss=jnp.where(is_best, loss, self.best_loss),
        )


def maximise_loss(
    loss_fn: Callable[[_Perturbation, Int[Array, ""]], Float[Array, ""]],
    key: PRNGKeyArray | None,
    threat: Threat,
    bounds: tuple[_Perturbation, _Perturbation],
    num_steps: int,
) -> _Perturbation:
    """Maximises a loss over one observation's perturbations, from a random start.

    Under the L0 norm, each step jumps to the maximum of the linearised loss.

    Args:
        loss_fn: Maps a perturbation and the iteration's index to a scalar.
        key: PRNG key for the start. None starts from the zero perturbation.
        threat: The ball of perturbations.
        bounds: The least and the greatest perturbation that the observation space allows, each of
            the observation's shape.
        num_steps: Number of gradient steps.

    Returns:
        The iterate with the highest loss, or NaN if the loss or its gradient was ever NaN.
    """
    low, high = bounds
    if threat.norm == "linf":
        low, high = threat.project(low), threat.project(high)
    if key is None:
        initial = jnp.zeros_like(low)
    elif threat.norm == "linf":
        initial = jax.random.uniform(key, low.shape, jnp.float32, low, high)
    else:
        initial = threat.sample_boundary(key, low.shape, low, high)
        if threat.norm == "l2":
            # From half the radius, the steps can reach every point of the ball.
            initial = threat.project(initial / 2, low, high)
    step_size = _PATH_LENGTH * threat.budget / num_steps

    def take_step(perturbation: _Perturbation, gradient: _Perturbation) -> _Perturbation:
        if threat.norm == "l0":
            return threat.maximise_linear_loss(gradient, low, high)
        moved = perturbation + step_size * threat.compute_steepest_direction(gradient)
        is_box = threat.norm == "linf"
        return jnp.clip(moved, low, high) if is_box else threat.project(moved, low, high)

    def run_iteration(iteration: Int[Array, ""], state: _AscentState) -> _AscentState:
        loss, gradient = jax.value_and_grad(loss_fn)(state.perturbation, iteration)
        moved = take_step(state.perturbation, gradient)
        return state.update_best(loss)._replace(perturbation=moved)

    state = _AscentState(initial, initial, jnp.float32(-jnp.inf))
    state = jax.lax.fori_loop(0, num_steps, run_iteration, state)
    state = state.update_best(loss_fn(state.perturbation, jnp.int32(num_steps)))
    return jnp.where(jnp.isnan(state.best_loss), jnp.nan, state.best_perturbation)
