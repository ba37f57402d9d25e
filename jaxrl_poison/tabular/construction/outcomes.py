"""The coordinate-format list of transitions that every reader produces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, SupportsIndex

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.construction.labels import Labels, format_pair

Sense = Literal["cost", "reward"]

UNAVAILABLE_PAYOFF = {"cost": np.inf, "reward": -np.inf}
"""The payoff that marks a state-action pair as unavailable, as in QuantEcon."""


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """Unvalidated transitions in coordinate (COO) format.

    Attributes:
        states: State labels.
        actions: Action labels.
        sense: Whether `payoff` holds costs or rewards.
        state: Index into `states` of each outcome's origin.
        action: Index into `actions`.
        successor: Index into `states` of the next state.
        probability: Probability of the outcome, given its state and action.
        payoff: Cost or reward of the outcome.
        terminates: Whether the outcome ends the episode.
        required_pairs: Mask of the state-action pairs that must have outcomes. By default, the
            pairs that are listed.
        pair_payoff: Payoffs that the source specifies per pair, independently of the outcomes.
        format_location: Maps an outcome's index to its location in the source, such as "row 7".
        get_probability_text: Maps outcome indices to their probabilities as written in the source.
    """

    states: Labels
    actions: Labels
    sense: Sense
    state: Int[np.ndarray, " outcomes"]
    action: Int[np.ndarray, " outcomes"]
    successor: Int[np.ndarray, " outcomes"]
    probability: Float[np.ndarray, " outcomes"]
    payoff: Float[np.ndarray, " outcomes"]
    terminates: Bool[np.ndarray, " outcomes"]
    required_pairs: Bool[np.ndarray, "states actions"] | None = None
    pair_payoff: Float[np.ndarray, "states actions"] | None = None
    format_location: Callable[[int], str] | None = None
    get_probability_text: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""
        return len(self.states), len(self.actions)

    @property
    def pair_index(self) -> Int[np.ndarray, " outcomes"]:
        """Each outcome's index into a flattened `[states, actions]` array."""
        return self.state.astype(np.int64) * len(self.actions) + self.action

    def make_pair_mask(
        self, selection: Bool[np.ndarray, " outcomes"] | slice
    ) -> Bool[np.ndarray, "states actions"]:
        """Returns a mask of the state-action pairs that have an outcome in `selection`."""
        mask = np.zeros(self.shape, bool)
        mask[self.state[selection], self.action[selection]] = True
        return mask

    def format_outcome(self, index: SupportsIndex) -> str:
        """Formats the location, state and action of outcome `index`, for an error message."""
        pair = format_pair(self.states[self.state[index]], self.actions[self.action[index]])
        return f"{self.format_location(int(index))} ({pair})" if self.format_location else pair

    def check_numbers(self, is_used: Bool[np.ndarray, " outcomes"]) -> None:
        """Validates the probabilities and payoffs of the outcomes that the model uses.

        Args:
            is_used: Mask of the outcomes to validate.

        Raises:
            InputError: If a number is not finite, or a probability is negative.
        """
        for name, values in (("probability", self.probability), (self.sense, self.payoff)):
            for index in np.flatnonzero(is_used & ~np.isfinite(values))[:1]:
                raise InputError(
                    f"{self.format_outcome(index)}: the {name} is {values[index]}; give a "
                    "finite number"
                )
        for index in np.flatnonzero(is_used & (self.probability < 0))[:1]:
            raise InputError(
                f"{self.format_outcome(index)}: the probability {self.probability[index]:g} "
                "is negative; give a number from 0 to 1"
            )
