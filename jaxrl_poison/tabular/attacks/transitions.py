"""A stationary attack on the transition probabilities (Rakhsha et al. 2021)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.spec import Array, field, is_traced
from jaxrl_poison.tabular.attacks.stationary import Attack, Perturbation
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import FINITE, PROBABILITY


class FixedTransitions(Attack):
    """An attack that moves probability from the outcomes of each pair to one destination.

    The learner interacts with the attacked model. A row's size is its L1 change, which is twice the
    probability that is moved.

    Attributes:
        budget: Bound on the size of each row (epsilon). A larger row is scaled down.
        norm: Always "linf": the attack's size is that of its largest row.
        removed: Probability `[states, actions, outcomes]` that each outcome of the model loses.
        next_state: Index `[states, actions]` of the destination's next state.
        terminates: Mask `[states, actions]` of the destinations that end the episode.
        payoff: Cost or reward `[states, actions]` of the destination. By default the mean over the
            removed probability, so that no expected payoff changes.
    """

    norm: str = field(default="linf", static=True, choices=("linf",))
    removed: Float[Array, "states actions outcomes"] = field(dtype=float, within=PROBABILITY)
    next_state: Int[Array, "states actions"] = field(dtype=np.int32)
    terminates: Bool[Array, "states actions"] = field(dtype=bool)
    payoff: Float[Array, "states actions"] | None = field(default=None, dtype=float, within=FINITE)

    def check(self, mdp: MDP) -> None:
        """Also checks that the attacked model is valid, which at discount 1 must terminate."""
        super().check(mdp)
        shapes = dict.fromkeys(("next_state", "terminates", "payoff"), mdp.shape)
        for name, expected in {"removed": mdp.probability.shape, **shapes}.items():
            if (value := getattr(self, name)) is not None and np.shape(value) != expected:
                raise InputError(f"{name} must have shape {expected}, got {np.shape(value)}")
        for index in np.argwhere(self.removed > mdp.probability)[:1].tolist():
            raise InputError(
                f"removed must not exceed mdp.probability, but does at index {tuple(index)}; "
                "compute the attack for this model"
            )
        # The simulator of a model without termination is compiled without episode resets.
        if self.terminates.any() and not mdp.terminates.any():
            raise InputError("terminates must be false, since no outcome of the model terminates")
        with prefix_errors("under the attack"):
            apply_transition_attack(self, mdp)

    def __call__(self, key: jax.Array, mdp: MDP) -> Perturbation:
        """Returns zeros, since the payoff of no outcome changes."""
        return jnp.zeros(mdp.shape)


def apply_transition_attack(attack: FixedTransitions, mdp: MDP) -> tuple[MDP, Float[Array, ""]]:
    """Builds the attacked model, and enforces the attack's mask and budget.

    Args:
        attack: The attack.
        mdp: The true model.

    Returns:
        The attacked model, which has one more outcome for each pair, and the largest L1 change of a
        row.

    Raises:
        InputError: If the arguments are not traced and the attacked model is invalid.
    """
    xp = jnp if is_traced((attack, mdp)) else np  # On the host, JAX would round to float32.
    removed = xp.asarray(attack.removed) * attack.get_mask(mdp)[..., None]
    sizes = 2 * removed.sum(-1, keepdims=True)
    removed *= xp.minimum(attack.budget, sizes) / xp.where(sizes > 0, sizes, 1)
    moved = removed.sum(-1)
    payoff = attack.payoff
    if payoff is None:
        payoff = (removed * mdp.payoff).sum(-1) / xp.where(moved > 0, moved, 1)
    fields = {
        "successor": (mdp.successor, attack.next_state),
        "probability": (mdp.probability - removed, xp.minimum(moved, 1)),
        "payoff": (mdp.payoff, payoff),
        "terminates": (mdp.terminates, attack.terminates),
    }
    extended = {
        name: xp.concatenate([outcomes, destination[..., None]], axis=-1)
        for name, (outcomes, destination) in fields.items()
    }
    return mdp.replace(**extended), 2 * moved.max()
