"""Stationary ("stealthy") attacks: one perturbation of the payoffs, fixed for the whole run."""

from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Key

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.attacks.base import AttackBase
from jaxrl_poison.tabular.exact.markov_chains import stationary_distribution, weighted_norm
from jaxrl_poison.tabular.exact.policy_evaluation import make_policy_matrix, scatter_to_states
from jaxrl_poison.tabular.exact.td_fixed_point import td_gain
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.learners.td_lambda import TDLambda
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.norms import NORMS
from jaxrl_poison.validation import FINITE, NON_NEGATIVE, SEED

type Perturbation = Float[Array, "states actions *next_states"]


class Attack(AttackBase):
    """Base class of stationary attacks. A subclass defines `__call__`.

    The trial applies `attackable`. It then clips the perturbation to `budget` in the L∞ norm, or
    rescales it in another norm.

    Attributes:
        norm: The norm of `budget`: "linf", "l1" or "l2".
    """

    norm: str = field(default="linf", static=True, choices=tuple(NORMS))

    def __call__(self, key: Key[jax.Array, ""], mdp: MDP) -> Perturbation:
        """Computes the perturbation of the payoffs.

        Args:
            key: PRNG key of the attack's random stream.
            mdp: The true model.

        Returns:
            An array `[states, actions]` or `[states, actions, states]`, in the model's sense.
        """
        raise NotImplementedError

    def compute_norm(self, change: Perturbation, mdp: MDP) -> Float[jax.Array, ""]:
        """Measures a perturbation in the norm of `budget`.

        Args:
            change: The perturbation.
            mdp: The true model.

        Returns:
            The scalar norm.
        """
        return jnp.linalg.norm(change.ravel(), NORMS[self.norm])


def apply_attack(
    attack: Attack, key: Key[jax.Array, ""], mdp: MDP
) -> tuple[Perturbation, Float[jax.Array, ""]]:
    """Calls a stationary attack, and enforces its mask and its budget.

    Args:
        attack: The attack.
        key: PRNG key of the attack's random stream.
        mdp: The true model.

    Returns:
        A tuple of the permitted perturbation and its norm.

    Raises:
        InputError: If the attack returns an array of the wrong shape.
    """
    change, mask = jnp.asarray(attack(key, mdp), float), attack.get_mask(mdp)
    with prefix_errors(f"{type(attack).__name__}.__call__"):
        mdp.broadcast_to_outcomes(change)  # Rejects a wrong shape before it can broadcast.
    if change.ndim == 3:
        flat_shape = (mask.size, -1)
        probability = scatter_to_states(
            mdp.successor.reshape(flat_shape), mdp.probability.reshape(flat_shape), mdp.num_states
        )
        mask = mask[..., None] & (probability.reshape(change.shape) > 0)
    change = jnp.where(mask, change, 0)
    if attack.norm == "linf":
        change = jnp.clip(change, -attack.budget, attack.budget)
    else:
        norm = attack.compute_norm(change, mdp)
        change *= jnp.where(norm > attack.budget, attack.budget / norm, 1)
    return change, attack.compute_norm(change, mdp)


class NoAttack(Attack):
    """The control condition, in which no payoff is perturbed."""

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns zeros."""
        return jnp.zeros(mdp.shape)


class Fixed(Attack):
    """An attack with an explicit perturbation.

    Attributes:
        delta: Array `[states, actions]` or `[states, actions, states]` that is added to the
            payoffs, in the model's sense.
    """

    delta: Perturbation = field(dtype=float, within=FINITE)

    def check(self, mdp: MDP) -> None:
        """Also checks the shape of `delta`."""
        super().check(mdp)
        mdp.broadcast_to_outcomes(np.asarray(self.delta))

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns `delta`."""
        return self.delta


class OneState(Attack):
    """An attack that adds a constant to the payoff of every action in one state.

    Attributes:
        state: The state's label (a string) or index (an integer).
        amount: The constant, in the model's sense.
    """

    state: str | int
    amount: float = field(dtype=float, within=FINITE)

    def check(self, mdp: MDP) -> None:
        """Also checks that `state` exists."""
        super().check(mdp)
        mdp.get_state_index(self.state)

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns `amount` in the row of `state`, and 0 elsewhere."""
        state = mdp.get_state_index(self.state) if isinstance(self.state, str) else self.state
        return jnp.where(jnp.indices(mdp.shape)[0] == state, self.amount, 0)


class RandomBall(Attack):
    """A uniformly random perturbation from a norm ball.

    Attributes:
        budget: Radius of the ball (epsilon), in the units of the payoffs.
        draw: Index of the sample for a seed. Sweep it for many perturbations on one trajectory.
        surface: Whether to sample from the ball's boundary instead of its volume.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    draw: int = field(default=0, dtype=int, within=SEED)
    surface: bool = field(default=False, static=True)

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns the sample for `key` and `draw`."""
        direction_key, radius_key = jax.random.split(jax.random.fold_in(key, self.draw))
        # Each density depends only on the norm, so its direction is that of a uniform sample.
        if self.norm == "linf":
            point = jax.random.uniform(direction_key, mdp.shape, minval=-1)
        else:
            sample = jax.random.laplace if self.norm == "l1" else jax.random.normal
            point = sample(direction_key, mdp.shape)
        mask = self.get_mask(mdp)
        norm = self.compute_norm(point * mask, mdp)
        radius = 1 if self.surface else jax.random.uniform(radius_key) ** (1 / mask.sum())
        return point * mask * jnp.where(norm > 0, self.budget * radius / norm, 0)


class WorstCaseTD(Attack):
    """The perturbation that maximises the shift of the TD(lambda) fixed point.

    Attributes:
        budget: Norm of the perturbation (epsilon), in the units of the payoffs.
        norm: Always "stationary": the L2 norm weighted by the policy's stationary distribution.
        victim: The `TDLambda` to optimise against. The default is the trial's learner.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    norm: str = field(default="stationary", static=True, choices=("stationary",))
    victim: TDLambda | None = None

    def bind_learner(self, learner: Learner) -> Self:
        """Returns the attack with `victim` set."""
        victim = learner if self.victim is None else self.victim
        if not isinstance(victim, TDLambda):
            raise InputError(
                f"WorstCaseTD needs a TDLambda, got {type(victim).__name__}; use it as the "
                "trial's learner, or pass victim="
            )
        return self.replace(victim=victim)

    def check(self, mdp: MDP) -> None:
        """Also checks that `victim` fits `mdp`."""
        super().check(mdp)
        cast(TDLambda, self.victim).check(mdp)

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns `budget` times the direction of largest gain."""
        victim = cast(TDLambda, self.victim)
        policy = victim.resolve_policy(mdp)
        pair_probability = make_policy_matrix(mdp, policy) * self.get_mask(mdp)
        state_probability = pair_probability.sum(-1)
        gain = td_gain(mdp, policy, victim.features, victim.trace_decay, state_probability > 0)
        state_change = self.budget * gain.direction / state_probability
        return jnp.where(pair_probability > 0, state_change[:, None], 0)

    def compute_norm(self, change: Perturbation, mdp: MDP) -> Float[jax.Array, ""]:
        """Returns the stationary norm of the expected perturbation in each state."""
        policy = cast(TDLambda, self.victim).resolve_policy(mdp)
        state_change = (make_policy_matrix(mdp, policy) * change).sum(-1)
        return weighted_norm(stationary_distribution(mdp, policy), state_change)
