"""The base class of defences, and the checked calls of its hooks."""

from collections.abc import Callable, Set
from typing import ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.agents.base import PolicyFn
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.buffers.replay import Batch
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.q_network import Bounds
from jaxrl_poison.deep.threats import Threat
from jaxrl_poison.deep.validation import check_channels, check_shape, infer_channels
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import NON_NEGATIVE, PROBABILITY, STEP

_CHANNEL_HOOKS = {"observation": "filter", "loss": "loss", "policy_loss": "policy_loss"}

type RadiusBoundsFn = Callable[[float | Float[Array, ""]], Bounds]
"""Maps an L-infinity radius to the bounds on Q around each observation of a batch."""


class PolicyBatch(NamedTuple):
    """A minibatch of a policy-gradient agent.

    Attributes:
        observation: `[batch, *shape]` normalised observations.
        env: The environment.
        key: PRNG key for this minibatch.
    """

    observation: Float[Array, " batch *shape"]
    env: Environment
    key: PRNGKeyArray


class Defence(Spec):
    """Base class of defences. Define any of `loss`, `policy_loss`, `filter` and `rehearsal`.

    Attributes:
        start: The first defended training step. Defaults to `start_fraction` of the run.
        start_fraction: Class attribute: the default `start`, as a fraction of the run's steps. It
            is a half, and an eighth for `ATLA`.
        needs_bounds: Class attribute: whether `loss` calls `bounds`.
        monotone: Class attribute: whether no entry of the output of `filter` decreases as any entry
            of its input increases. A certificate requires this of a filter.
    """

    start: int | None = field(default=None, dtype=int, within=STEP)

    start_fraction: ClassVar[float] = 0.5
    needs_bounds: ClassVar[bool] = False
    monotone: ClassVar[bool] = False

    def loss(
        self,
        td_loss: Float[Array, " batch"],
        q: Float[Array, "batch actions"],
        bounds: RadiusBoundsFn,
        batch: Batch,
        progress: Float[Array, ""],
    ) -> Float[Array, " batch"]:
        """Computes the loss that a `DQN` minimises.

        Args:
            td_loss: `[batch]` Huber loss of each TD error.
            q: `[batch, actions]` Q-values of `batch.observation`.
            bounds: Maps an L-infinity radius, as a multiple of `env.unit`, to the `Bounds` on Q
                around each observation.
            batch: The sampled transitions.
            progress: Scalar that rises from 0 at `start` to 1 at the end of the run.

        Returns:
            The loss of each transition `[batch]`, or one scalar for the batch.
        """
        return td_loss

    def policy_loss(
        self,
        ppo_loss: Float[Array, " batch"],
        policy: PolicyFn,
        batch: PolicyBatch,
        progress: Float[Array, ""],
    ) -> Float[Array, " batch"]:
        """Computes the loss that a `PPO` minimises.

        Args:
            ppo_loss: `[batch]` surrogate, value and entropy loss of each step.
            policy: Maps normalised observations `[batch, *shape]` to the distribution over actions,
                differentiably in the weights.
            batch: The sampled steps.
            progress: Scalar that rises from 0 at `start` to 1 at the end of the run.

        Returns:
            The loss of each step `[batch]`, or one scalar for the batch.
        """
        return ppo_loss

    def filter(self, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Preprocesses one observation for the network, in training and in evaluation.

        Args:
            observation: Normalised observation `[*shape]`, after any perturbation.

        Returns:
            The network's input `[*shape]`.
        """
        return observation

    def rehearsal(self) -> Attack | None:
        """Builds the attack for adversarial training.

        Returns:
            An attack on observations that is applied from `start` on, or None.
        """
        return None

    def check(self, env: Environment) -> None:
        """Checks that the defence applies to an environment.

        Args:
            env: The environment.

        Raises:
            InputError: If it does not.
        """

    @property
    def active_channels(self) -> Set[str]:
        """What the defence changes: a subset of `{"observation", "loss", "policy_loss"}`.

        By default, "observation" if the subclass defines `filter`, and each loss that it defines.
        A subclass may declare the set as a class attribute or a property. The method of any other
        channel is never called.
        """
        return infer_channels(self, Defence, _CHANNEL_HOOKS)

    @property
    def filters(self) -> bool:
        """Whether `filter` is applied, so that the defence is part of the trained policy."""
        return "observation" in self.active_channels


class NoDefence(Defence):
    """The control condition, which changes nothing."""


class RampedDefence(Defence):
    """Base class of the defences whose radius rises linearly from 0 to `budget`.

    Attributes:
        budget: The final L-infinity radius, as a multiple of `env.unit`.
        ramp: Fraction of the defended steps over which the radius rises.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    ramp: float = field(default=0.75, dtype=float, within=PROBABILITY)

    def make_threat(self, progress: Float[Array, ""]) -> Threat:
        """Builds the current ball of perturbations.

        Args:
            progress: Scalar that rises from 0 at `start` to 1 at the end of the run.

        Returns:
            The L-infinity ball, whose `budget` is the radius as a multiple of `env.unit`.
        """
        radius = self.budget * jnp.where(progress < self.ramp, progress / self.ramp, 1)
        return Threat(budget=cast(float, radius))


def compute_progress(step: Int[Array, ""], start: int, num_steps: int) -> Float[Array, ""]:
    """Returns the fraction of the steps from `start` to `num_steps` that precede `step`."""
    return jnp.maximum(step - start, 0) / jnp.maximum(num_steps - start, 1)


def check_defence_channels(defence: Defence) -> None:
    """Raises InputError if `defence` declares an unknown channel."""
    check_channels(defence, defence.active_channels, _CHANNEL_HOOKS)


def apply_filter(defence: Defence, observation: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """Applies the filter of `defence`, if it is active, and checks the result's shape."""
    if not defence.filters:
        return observation
    filtered = defence.filter(observation)
    check_shape(f"{type(defence).__name__}.filter", filtered, observation.shape)
    return filtered
