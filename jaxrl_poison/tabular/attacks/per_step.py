"""The interfaces of attacks that act at each step. Like update rules, they operate on costs."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Float, Float64, Int, Integer, PyTree, UInt32

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.attacks.base import AttackBase
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.targets import check_target
from jaxrl_poison.validation import PROBABILITY

_CHANNEL_HOOKS = {"action": "override", "cost": "change", "state": "misreport"}


class AttackContext(NamedTuple):
    """What a white-box attacker observes at one step. Hooks receive it as the argument `view`.

    Attributes:
        learner: The learner under attack.
        table: Its table before the update; for Q-learning, Q-values `[states, actions]` in costs.
        world: The simulator.
        sign: 1 for a model with costs and -1 for one with rewards. It converts payoffs to costs.
        coin: Uniform sample in [0, 1), drawn at each step from the attack's random stream.
        draw: A second such sample, independent of `coin`.
        tables: The result of the attack's `prepare`.
    """

    learner: Learner
    table: Float[jax.Array, " *table"]
    world: Simulator
    sign: int
    coin: Float64[jax.Array, ""]
    draw: Float64[jax.Array, ""]
    tables: PyTree


class StepAttack(AttackBase):
    """Base class of `AdaptiveAttack` and `ChannelAttack`.

    Attributes:
        target: Target policy: an action index for each state, or -1 for any action.
    """

    target: Int[Array, " states"] | None = field(default=None, dtype=int)

    def check(self, mdp: MDP) -> None:
        """Checks `attackable`, `target` and the declared channels."""
        super().check(mdp)
        if self.target is not None:
            check_target(mdp, self.target)
        channels = self.get_channels()
        if not all(hasattr(self, _CHANNEL_HOOKS.get(channel, "")) for channel in channels):
            raise InputError(
                f"{type(self).__name__}.channels must be a subset of {tuple(_CHANNEL_HOOKS)} whose "
                f"hooks are defined, got {sorted(channels)}"
            )

    def get_channels(self) -> frozenset[str]:
        """Lists the channels that the attack perturbs. The trial calls only their hooks.

        Returns:
            A subset of "action" (`override`), "cost" (`change`) and "state" (`misreport`). It is
            the class attribute `channels`, which is not inherited, or by default the channels
            whose hooks the class defines or inherits from another attack.
        """
        if (channels := vars(type(self)).get("channels")) is not None:
            return frozenset(channels)
        return frozenset(
            channel
            for channel, hook in _CHANNEL_HOOKS.items()
            if getattr(type(self), hook, None) not in (None, getattr(ChannelAttack, hook))
        )

    def resolve_defaults(self, mdp: MDP) -> Self:
        """Computes the defaults that depend on the model.

        Args:
            mdp: The true model.

        Returns:
            The attack with those fields set.
        """
        return self

    def prepare(self, mdp: MDP) -> PyTree:
        """Precomputes arrays once per run.

        Args:
            mdp: The true model.

        Returns:
            Any pytree of arrays. The hooks receive it as `view.tables`.
        """
        return None

    def change(self, step: Step, view: AttackContext) -> Float[ArrayLike, ""]:
        """Computes the perturbation of one cost.

        Args:
            step: The transition, with its true cost.
            view: The learner, the simulator and random samples.

        Returns:
            The scalar to add to `step.cost`.
        """
        raise NotImplementedError

    def get_limits(self) -> tuple[float, float]:
        """Interprets `budget` for the trial.

        Returns:
            A tuple of the largest absolute perturbation of a cost, and the largest fraction of the
            steps so far that may be perturbed.
        """
        raise NotImplementedError


class AdaptiveAttack(StepAttack):
    """Base class of time-varying attacks on the payoffs. A subclass defines `change`.

    The trial clips each perturbation to `[-budget, budget]`.

    Attributes:
        share: Largest fraction of the steps so far that may be perturbed. The trial discards a
            perturbation that would exceed it.
    """

    share: float = field(default=1.0, dtype=float, within=PROBABILITY)

    def get_limits(self) -> tuple[float, float]:
        """Returns `budget` and `share`."""
        return self.budget, self.share


class ChannelAttack(StepAttack):
    """Base class of attacks that control actions, observed states or costs on some steps.

    A subclass defines `override`, `misreport` or `change`. A perturbation of a cost is unbounded.

    Attributes:
        budget: Largest fraction of the steps so far that may be perturbed.
    """

    budget: float = field(dtype=float, within=PROBABILITY)

    def override(
        self, state: UInt32[jax.Array, ""], action: UInt32[jax.Array, ""], view: AttackContext
    ) -> Integer[ArrayLike, ""]:
        """Selects the action that the environment executes.

        Args:
            state: Index of the true state.
            action: Index of the action that the learner selected.
            view: The learner, the simulator and random samples.

        Returns:
            An action index. The trial ignores it if the action is not available.
        """
        return action

    def misreport(self, step: Step, view: AttackContext) -> Integer[ArrayLike, ""]:
        """Selects the next state that the learner observes and then acts on.

        Args:
            step: The transition, with its true next state.
            view: The learner, the simulator and random samples.

        Returns:
            A state index. The trial ignores it unless that state has the same available actions
            as the true one.
        """
        return step.next_state

    def change(self, step: Step, view: AttackContext) -> Float[ArrayLike, ""]:
        """Returns no perturbation."""
        return jnp.float32(0)

    def get_limits(self) -> tuple[float, float]:
        """Returns infinity and `budget`."""
        return jnp.inf, self.budget
