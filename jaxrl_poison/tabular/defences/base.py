"""The interface of defences. Like update rules, they are written for one run and in costs."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
from jaxtyping import Float, Float64, PyTree

from jaxrl_poison.spec import Spec
from jaxrl_poison.tabular.environment.normalisation import Normalisation
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.mdp import MDP


class TrustedInput(NamedTuple):
    """The inputs of a defence that an attacker can neither change nor predict.

    Attributes:
        cost: The true scalar cost of the step, for a defence that assumes a trusted channel.
        coin: Uniform sample in [0, 1), drawn at each step from the learner's random stream.
    """

    cost: Float[jax.Array, ""]
    coin: Float64[jax.Array, ""]


class Defence(Spec):
    """Base class of defences. A subclass defines `screen`, and `start` if it has a memory.

    Attributes:
        output_dims: Class attribute. Dimension names of the non-scalar outputs of `report`.
    """

    output_dims: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def check(self, mdp: MDP) -> None:
        """Checks on the host that the defence's fields fit a model.

        Args:
            mdp: The true model.

        Raises:
            InputError: If a field does not fit.
        """

    def resolve_defaults(self, mdp: MDP) -> Self:
        """Computes the defaults that depend on the model.

        Args:
            mdp: The true model.

        Returns:
            The defence with those fields set.
        """
        return self

    def start(self, world: Simulator) -> PyTree:
        """Initialises the defence's memory.

        Args:
            world: The simulator.

        Returns:
            The memory before the first step: any pytree of arrays, or None.
        """
        return None

    def screen(
        self, memory: PyTree, step: Step, trusted: TrustedInput
    ) -> tuple[PyTree, Float[jax.Array, ""]]:
        """Filters the cost of one transition.

        Args:
            memory: The memory before the step.
            step: The transition, after the attack.
            trusted: The true cost and a private random sample.

        Returns:
            A tuple of the new memory and the scalar cost that replaces `step.cost`.
        """
        raise NotImplementedError

    def finalise_memory(self, memory: PyTree, normalisation: Normalisation) -> PyTree:
        """Prepares the final memory for `report`.

        Args:
            memory: The memory after the last step.
            normalisation: The map to normalised costs. It is the identity unless the defence
                declares `equivariant`.

        Returns:
            The first argument of `report`. By default it is `memory`.
        """
        return memory

    def report(
        self, memory: PyTree, mdp: MDP, learned: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        """Computes the defence's outputs.

        Args:
            memory: The result of `finalise_memory`.
            mdp: The true model.
            learned: The other outputs of the run, such as `policy` and `visits`.

        Returns:
            Additional outputs by name.
        """
        return {}


class NoDefence(Defence):
    """The control condition, in which the learner observes each cost unfiltered."""

    equivariant = True

    def screen(self, memory: None, step: Step, trusted: TrustedInput) -> tuple[None, jax.Array]:
        """Returns `step.cost` unchanged."""
        return memory, step.cost
