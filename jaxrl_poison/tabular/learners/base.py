"""The interface of tabular learners."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
from jaxtyping import Float, Float64, Int32, Integer, PyTree, UInt32

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.environment.records import LearnerSetup, Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.exact.bounds import Check
from jaxrl_poison.tabular.learners.schedules import Decaying, StepSize
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import POSITIVE


class LearnerState(NamedTuple):
    """The state of a learner between two steps.

    Attributes:
        memory: The result of the last `Learner.update`.
        visits: Visit counts `[states, actions]`.
        state: Index of the state that the learner observes.
        action: Index of the action that it takes next.
    """

    memory: PyTree
    visits: Int32[jax.Array, "states actions"]
    state: UInt32[jax.Array, ""]
    action: UInt32[jax.Array, ""]


class Learner(Spec):
    """Base class of tabular learners.

    A subclass defines `prepare`, `start`, `update`, `score` and `report`. Each is written for one
    run and, except for `report`, in costs: a model's rewards are negated.

    Attributes:
        step_size: The learning rate: a constant, or a function of the number of earlier updates
            and `world.effective_discount`, such as `Decaying`.
        output_dims: Class attribute. Dimension names of the non-scalar outputs of `report` and
            `limit`.
        checks: Class attribute. Names of the bounds that `limit` checks.
    """

    step_size: StepSize = field(default=Decaying(), dtype=float, within=POSITIVE)

    output_dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "q": ("state", "action"),
        "policy": ("state",),
        "value": ("state",),
        "weights": ("feature",),
    }
    checks: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Ignoring such a method would silently give results for another trajectory.
        for name in ("advance", "luck"):
            if callable(getattr(cls, name, None)):
                raise InputError(
                    f"{cls.__name__}.{name} would never be called, because the simulation takes "
                    "the steps; override prepare, greedy or update, or rename the method"
                )

    def check(self, mdp: MDP) -> None:
        """Checks on the host that the learner's fields fit a model.

        Args:
            mdp: The true model.

        Raises:
            InputError: If a field does not fit.
        """

    def prepare(self, mdp: MDP) -> LearnerSetup:
        """Computes the behaviour policy and the constants of a run.

        Args:
            mdp: The true model.

        Returns:
            The setup from which the simulator is built.
        """
        raise NotImplementedError

    def start(self, world: Simulator) -> PyTree:
        """Initialises the learner's memory.

        Args:
            world: The simulator.

        Returns:
            The memory before the first step: any pytree of arrays.
        """
        raise NotImplementedError

    def update(self, memory: PyTree, step: Step, world: Simulator) -> PyTree:
        """Applies the update rule to one transition.

        Args:
            memory: The memory before the step.
            step: The transition, after the attack and the defence.
            world: The simulator.

        Returns:
            The new memory, with the structure and the shapes of `memory`.
        """
        raise NotImplementedError

    def greedy(self, memory: PyTree, state: UInt32[jax.Array, ""]) -> Integer[jax.Array, ""] | None:
        """Selects the action for a step that does not explore.

        Args:
            memory: The learner's memory.
            state: Index of the state.

        Returns:
            The index of the action, or None to explore always.
        """
        return None

    def get_table(self, memory: PyTree) -> Float[jax.Array, " *table"]:
        """Extracts the learned parameters.

        Args:
            memory: The learner's memory.

        Returns:
            The array that attacks and `report` receive. By default it is `memory`.
        """
        return memory

    def score(self, learner_state: LearnerState, world: Simulator) -> Float[jax.Array, ""]:
        """Computes one point of the learning curve.

        Args:
            learner_state: The memory and the visit counts.
            world: The simulator.

        Returns:
            A scalar value estimate, in costs.
        """
        raise NotImplementedError

    def report(
        self, table: Float64[jax.Array, " *table"], mdp: MDP, setup: LearnerSetup
    ) -> dict[str, jax.Array]:
        """Computes the outputs of a run.

        Args:
            table: The final result of `get_table`, in the model's sense and units.
            mdp: The true model.
            setup: The result of `prepare`.

        Returns:
            The outputs by name.
        """
        raise NotImplementedError

    def limit(
        self, mdp: MDP, delta: Float[Array, "states actions *next_states"]
    ) -> tuple[dict[str, jax.Array], Mapping[str, Check]]:
        """Computes the exact limit of learning under a stationary attack.

        Args:
            mdp: The true model.
            delta: Perturbation of the payoffs, `[states, actions]` or `[states, actions, states]`.

        Returns:
            A tuple of the outputs by name, and a `Check` for each name in `checks`.
        """
        raise NotImplementedError
