"""The finite Markov decision process (MDP) that every tabular algorithm takes."""

from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.construction.arrays import Layout, Transitions, convert_arrays
from jaxrl_poison.tabular.construction.labels import (
    Labels,
    check_labels,
    format_pair,
    get_label_index,
)
from jaxrl_poison.tabular.construction.outcomes import Sense
from jaxrl_poison.tabular.construction.packing import Start, pack_outcomes
from jaxrl_poison.tabular.construction.rounding import find_invalid_rows
from jaxrl_poison.tabular.construction.terminal_states import TerminalPayoff, TerminalStates
from jaxrl_poison.tabular.construction.termination import check_termination
from jaxrl_poison.validation import FINITE, PROBABILITY, convert_numbers

_SUM_TOLERANCE = 1e-9


class MDP(Spec):
    """A finite Markov decision process.

    Build one with `from_arrays` or `load_model`. Each state-action pair has a list of outcomes,
    which is padded to the length of the longest list. A terminal state has no available action and
    the value 0. Payoffs, and the values computed from them, are costs or rewards as `sense` says.

    Attributes:
        states: State labels.
        actions: Action labels.
        sense: "cost" if payoffs are minimised, or "reward" if they are maximised.
        successor: int32 `[states, actions, outcomes]` index of each outcome's next state.
        probability: `[states, actions, outcomes]` probability of each outcome. It is 0 for padding,
            and for every outcome of an unavailable action.
        payoff: `[states, actions, outcomes]` cost or reward of each outcome.
        terminates: Bool `[states, actions, outcomes]`, true if the outcome ends the episode.
        start: `[states]` initial state distribution.
        discount: Discount factor in [0, 1]. At 1, every policy must terminate.
    """

    states: Labels = field(static=True)
    actions: Labels = field(static=True)
    sense: Sense = field(static=True, choices=("cost", "reward"))
    successor: Int[Array, "states actions outcomes"] = field(dtype=np.int32)
    probability: Float[Array, "states actions outcomes"] = field(dtype=float, within=PROBABILITY)
    payoff: Float[Array, "states actions outcomes"] = field(dtype=float, within=FINITE)
    terminates: Bool[Array, "states actions outcomes"] = field(dtype=bool)
    start: Float[Array, " states"] = field(dtype=float, within=PROBABILITY)
    discount: float = field(dtype=float, within=PROBABILITY)

    def validate(self) -> None:
        """Checks that the fields have consistent shapes, and define distributions and values."""
        check_labels("state", self.states)
        check_labels("action", self.actions)
        padded_shape = (*self.shape, *np.shape(self.successor)[2:3])
        shapes = dict.fromkeys(("successor", "probability", "payoff", "terminates"), padded_shape)
        for name, expected in {**shapes, "start": (self.num_states,), "discount": ()}.items():
            if (actual := np.shape(getattr(self, name))) != expected:
                raise InputError(f"{name} must have shape {expected}, got {actual}")
        if not 0 <= self.successor.min() <= self.successor.max() < self.num_states:
            raise InputError(
                f"successor must hold state indices from 0 to {self.num_states - 1}, got "
                f"{self.successor.min()} to {self.successor.max()}"
            )
        totals = self.probability.sum(-1)
        for state, action in np.argwhere((totals > 0) & (abs(totals - 1) > _SUM_TOLERANCE))[:1]:
            raise InputError(
                f"{format_pair(self.states[state], self.actions[action])}: probabilities must sum "
                f"to 1, got {totals[state, action]:.13g}"
            )
        if abs(self.start.sum() - 1) > _SUM_TOLERANCE:
            raise InputError(f"the start distribution must sum to 1, got {self.start.sum():.13g}")
        if (terminal := self.terminal).any():
            for state in np.flatnonzero(terminal & (self.start > 0))[:1]:
                raise InputError(
                    f"the start {self.states[state]!r} is terminal; choose a non-terminal state"
                )
            enters_terminal = terminal[self.successor] & (self.continuation_probability > 0)
            for state, action, _ in np.argwhere(enters_terminal)[:1]:
                raise InputError(
                    f"{format_pair(self.states[state], self.actions[action])}: an outcome that "
                    "enters a terminal state must end the episode; set terminates for it"
                )
        if self.discount == 1:
            outcomes = map(np.asarray, (self.successor, self.probability > 0, self.terminates))
            check_termination(self.states, self.actions, *outcomes)

    @staticmethod
    def from_arrays(
        p: Transitions,
        *,
        cost: ArrayLike | None = None,
        reward: ArrayLike | None = None,
        discount: float,
        layout: Layout,
        start: Start = None,
        terminal: TerminalStates = (),
        terminal_payoff: TerminalPayoff | None = None,
        available: ArrayLike | None = None,
        states: Sequence[object] | None = None,
        actions: Sequence[object] | None = None,
    ) -> MDP:
        """Builds a model from an array of transition probabilities.

        Args:
            p: Transition probabilities, with the axes that `layout` specifies.
            cost: Costs `[states]`, `[states, actions]`, or with the shape of `p`. Infinity marks a
                state-action pair as unavailable. Pass exactly one of `cost` and `reward`.
            reward: Rewards, with the same shapes. Minus infinity marks a pair as unavailable.
            discount: Discount factor in [0, 1]. At 1, every policy must terminate.
            layout: "sas" if `p` is `[states, actions, next states]`. "ass" if it is `[actions,
                states, next states]`, or a list of one SciPy sparse matrix per action.
            start: A state's label or index, or a distribution `[states]`. By default uniform over
                the non-terminal states.
            terminal: States that end the episode, listed or as a bool mask `[states]`.
            terminal_payoff: Required if a terminal state has non-zero payoffs. "once" counts them
                once and then ends the episode; "drop" discards them.
            available: Bool mask `[states, actions]`. By default every action is available.
            states: State labels. By default "0", "1" and so on.
            actions: Action labels, with the same default.

        Returns:
            The model.

        Raises:
            InputError: If the shapes are inconsistent, or a pair's total probability differs from 1
                by more than its rounding error.
        """
        outcomes = convert_arrays(
            p,
            cost=cost,
            reward=reward,
            layout=layout,
            available=available,
            states=states,
            actions=actions,
        )
        fields = pack_outcomes(
            outcomes, start=start, terminal=terminal, terminal_payoff=terminal_payoff
        )
        return MDP(**fields, discount=discount)

    @property
    def num_states(self) -> int:
        """The number of states, including terminal ones."""
        return len(self.states)

    @property
    def num_actions(self) -> int:
        """The number of actions, which need not all be available in every state."""
        return len(self.actions)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a Q table, `(num_states, num_actions)`."""
        return self.num_states, self.num_actions

    @property
    def sign(self) -> int:
        """The factor that converts payoffs to costs and back: 1 for costs, -1 for rewards."""
        return 1 if self.sense == "cost" else -1

    @property
    def available(self) -> Bool[Array, "states actions"]:
        """The bool mask `[states, actions]` of the actions that can be taken in each state."""
        return (self.probability > 0).any(-1)

    @property
    def terminal(self) -> Bool[Array, " states"]:
        """The bool mask `[states]` of the states that have no available action."""
        return ~self.available.any(-1)

    @property
    def continuation_probability(self) -> Float[Array, "states actions outcomes"]:
        """The probabilities `[states, actions, outcomes]`, with 0 for terminating outcomes."""
        return self.probability * ~self.terminates

    @property
    def mean_payoff(self) -> Float[Array, "states actions"]:
        """The expected one-step cost or reward `[states, actions]`."""
        return (self.probability * self.payoff).sum(-1)

    def broadcast_to_outcomes(
        self, table: Float[Array, "states actions ..."]
    ) -> Float[Array, "states actions #outcomes"]:
        """Reindexes a table by outcome, so that it broadcasts against `payoff`.

        Args:
            table: Values `[states, actions]` or `[states, actions, next states]`.

        Returns:
            The values as `[states, actions, 1]` or `[states, actions, outcomes]` respectively.

        Raises:
            InputError: If `table` has any other shape.
        """
        if table.shape == self.shape:
            return table[..., None]
        if table.shape != (*self.shape, self.num_states):
            raise InputError(
                f"a perturbation must have shape {self.shape}, by state and action, or "
                f"{(*self.shape, self.num_states)} with the next state, got {table.shape}"
            )
        state, action = np.ogrid[: self.num_states, : self.num_actions]
        if isinstance(self.successor, jax.Array):
            table = jnp.asarray(table)
        return table[state[..., None], action[..., None], self.successor]

    def falsified(self, delta: ArrayLike) -> Self:
        """Adds a perturbation to the payoffs, as a stationary poisoning attack does.

        Args:
            delta: Perturbation `[states, actions]` or `[states, actions, next states]`, in the
                model's payoff units.

        Returns:
            A copy of the model whose payoffs are `payoff + delta`.

        Raises:
            InputError: If `delta` has any other shape, or a perturbed payoff is not finite.
        """
        table = delta if isinstance(delta, jax.core.Tracer) else np.asarray(delta)
        return self.replace(payoff=self.payoff + self.broadcast_to_outcomes(table))

    def get_state_index(self, state: object) -> int:
        """Looks up a state.

        Args:
            state: A label (a string, bytes or a tuple), or an integer index.

        Returns:
            The index into `states`.

        Raises:
            InputError: If the label is unknown or the index is out of range.
        """
        return get_label_index("state", self.states, state)

    def get_action_index(self, action: object) -> int:
        """Looks up an action.

        Args:
            action: A label (a string, bytes or a tuple), or an integer index.

        Returns:
            The index into `actions`.

        Raises:
            InputError: If the label is unknown or the index is out of range.
        """
        return get_label_index("action", self.actions, action)

    def get_pair_index(self, state: object, action: object) -> tuple[int, int]:
        """Looks up an available state-action pair.

        Args:
            state: A state's label or index.
            action: An action's label or index.

        Returns:
            The indices into `states` and `actions`.

        Raises:
            InputError: If either is unknown, or `action` is unavailable in `state`.
        """
        state_index, action_index = self.get_state_index(state), self.get_action_index(action)
        is_available = (self.probability[state_index] > 0).any(-1)
        if not is_available[action_index]:
            labels = [self.actions[index] for index in np.flatnonzero(is_available)]
            remedy = f"choose from {format_items(labels)}" if labels else "the state is terminal"
            pair = format_pair(self.states[state_index], self.actions[action_index])
            raise InputError(f"{pair} is not available; {remedy}")
        return state_index, action_index

    def override_actions[State, Action](
        self, policy: Int[Array, " states"], choices: Mapping[State, Action]
    ) -> Int[np.ndarray, " states"]:
        """Overrides a deterministic policy in some states.

        Args:
            policy: Action indices `[states]`.
            choices: Maps states to their new actions, each as a label or an index.

        Returns:
            A copy of `policy` with the new actions.

        Raises:
            InputError: If a pair in `choices` is unknown or unavailable.
        """
        new_policy = np.array(policy)
        for state, action in choices.items():
            state_index, action_index = self.get_pair_index(state, action)
            new_policy[state_index] = action_index
        return new_policy

    def policy_labels(self, policy: Int[Array, " states"]) -> list[str | None]:
        """Converts a deterministic policy to action labels.

        Args:
            policy: Action indices `[states]`.

        Returns:
            The label of each state's action, or None for a terminal state.
        """
        return [
            None if is_terminal else self.actions[action]
            for action, is_terminal in zip(np.asarray(policy), self.terminal, strict=True)
        ]

    def check_policy(self, policy: ArrayLike, name: str = "policy") -> None:
        """Validates a deterministic or stochastic policy in the non-terminal states.

        Args:
            policy: Action indices `[states]`, or action probabilities `[states, actions]`.
            name: The argument's name, for error messages.

        Raises:
            InputError: If `policy` has any other shape, selects an unavailable action, or has
                probabilities of available actions that do not sum to 1 up to rounding.
        """
        if np.shape(policy) == (self.num_states,):
            actions = np.asarray(convert_numbers(name, policy, int))
            for state in np.flatnonzero(~self.terminal):
                self.get_pair_index(state, actions[state])
            return
        if np.shape(policy) != self.shape:
            raise InputError(
                f"{name} must have shape {(self.num_states,)} for action indices, or {self.shape} "
                f"for action probabilities, got {np.shape(policy)}"
            )
        probability = convert_numbers(name, policy, float, PROBABILITY) * self.available
        for state in np.flatnonzero(find_invalid_rows(probability) & ~self.terminal)[:1]:
            raise InputError(
                f"{name} gives the available actions of state {self.states[state]!r} a total "
                f"probability of {probability[state].sum():.6g}; make them sum to 1"
            )

    def __repr__(self) -> str:
        return (
            f"MDP({self.num_states} states, {self.num_actions} actions, "
            f"{self.sense}s, discount {self.discount})"
        )
