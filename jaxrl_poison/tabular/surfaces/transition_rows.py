"""Rows of the transition matrix, and the greedy moves of probability that are optimal in L1."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.exact.array_types import StateArray
from jaxrl_poison.tabular.exact.gap_refinement import INPUT_ROUNDING
from jaxrl_poison.tabular.mdp import MDP

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Support = Literal["full", "nominal"]
"""Where probability may go. "full": to any state, or to termination if the model has any, while
each pair keeps its expected payoff. "nominal": to the pair's own outcomes, with their payoffs."""
type OutcomeArray = Float[np.ndarray, "rows outcomes"]
type RowArray = Float[np.ndarray, " rows"]

NEGLIGIBLE_PROBABILITY = 1e-13
"""An outcome that keeps less than this is removed, so that rounding cannot preserve termination."""


class Move(NamedTuple):
    """A move of probability in each row.

    Attributes:
        removed: Probability `[rows, outcomes]` that each outcome loses.
        destination: `[rows]` index of the outcome that gains it under the nominal support, or of
            the next state under the full support, where `num_states` denotes termination.
    """

    removed: OutcomeArray
    destination: Int[np.ndarray, " rows"]

    def merge(self, other: Move, mask: Bool[np.ndarray, " rows"]) -> Move:
        """Returns the move that is `other` in the rows of `mask`, and this one elsewhere."""
        return Move(
            np.where(mask[:, None], other.removed, self.removed),
            np.where(mask, other.destination, self.destination),
        )


@dataclass(frozen=True)
class TransitionRows:
    """The outcomes of some state-action pairs, in costs. The attacker maximises the cost.

    Attributes:
        mdp: The true model.
        support: Where probability may go.
        is_destination: Mask `[states + 1]` of the next states under the full support.
        state: `[rows]` state of each pair.
        action: `[rows]` action of each pair.
        probability: `[rows, outcomes]` true probabilities.
        successor: `[rows, outcomes]` next states, where `num_states` denotes termination.
        cost: `[rows, outcomes]` costs. Under the full support each is the pair's mean.
    """

    mdp: MDP
    support: Support
    is_destination: Bool[np.ndarray, " states_and_end"]
    state: Int[np.ndarray, " rows"]
    action: Int[np.ndarray, " rows"]
    probability: OutcomeArray
    successor: Int[np.ndarray, "rows outcomes"]
    cost: OutcomeArray

    @classmethod
    def from_mdp(cls, mdp: MDP, support: Support) -> Self:
        """Selects every available pair. Raises InputError if `support` is unknown."""
        if support not in ("full", "nominal"):
            raise InputError(f"support must be 'full' or 'nominal', got {support!r}")
        available = np.asarray(mdp.available)
        state, action = np.nonzero(available)
        probability, successor, terminates, payoff = (
            np.asarray(table)[state, action]
            for table in (mdp.probability, mdp.successor, mdp.terminates, mdp.payoff)
        )
        if support == "full":
            mean = np.vecdot(probability, payoff)
            # At discount 1, the sign of a rounding error would decide whether a cycle is unbounded.
            mean[abs(mean) <= INPUT_ROUNDING * np.vecdot(probability, abs(payoff))] = 0
            payoff = np.broadcast_to(mean[:, None], payoff.shape)
        is_destination = np.append(available.any(-1), (terminates & (probability > 0)).any())
        successor = np.where(terminates, mdp.num_states, successor)
        return cls(
            mdp, support, is_destination, state, action, probability, successor, mdp.sign * payoff
        )

    def select(self, mask: Bool[np.ndarray, "states actions"]) -> Self:
        """Returns the rows of the pairs in `mask`."""
        indices = np.flatnonzero(mask[self.state, self.action])
        names = ("state", "action", "probability", "successor", "cost")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def compute_gains(self, values: StateArray) -> tuple[OutcomeArray, Int[np.ndarray, " rows"]]:
        """Finds each row's worst destination.

        Args:
            values: Values `[states]` of the next state, in costs.

        Returns:
            The increase of Q per unit of probability that each outcome loses, `[rows, outcomes]`,
            and `Move.destination`.
        """
        next_values = np.append(self.mdp.discount * values, 0)
        outcome_values = next_values[self.successor]
        if self.support == "full":
            worst_state = np.where(self.is_destination, next_values, -np.inf).argmax()
            destination = np.full(len(self.state), worst_state)
        else:
            totals = np.where(self.probability > 0, self.cost + outcome_values, -np.inf)
            destination = totals.argmax(-1)
        next_state, cost = self.resolve_destination(destination)
        gains = (cost[:, None] - self.cost) + (next_values[next_state][:, None] - outcome_values)
        return np.where(self.probability > 0, gains.clip(0), 0), destination

    def resolve_destination(
        self, destination: Int[np.ndarray, " rows"]
    ) -> tuple[Int[np.ndarray, " rows"], RowArray]:
        """Returns the next state and the cost of each row's `Move.destination`."""
        if self.support == "full":
            return destination, self.cost[:, 0]
        rows = np.arange(len(destination))
        return self.successor[rows, destination], self.cost[rows, destination]

    def find_worst_move(self, values: StateArray, max_mass: RowArray) -> Move:
        """Returns the move of at most `max_mass` in each row that maximises Q under `values`."""
        gains, destination = self.compute_gains(values)
        removed = allocate_greedily(gains, self.probability * (gains > 0), max_mass)
        return self.make_move(removed, destination)

    def make_move(self, removed: OutcomeArray, destination: Int[np.ndarray, " rows"]) -> Move:
        """Returns the move, with outcomes removed whole if their remainder is negligible."""
        is_whole = (removed > 0) & (self.probability - removed < NEGLIGIBLE_PROBABILITY)
        return Move(np.where(is_whole, self.probability, removed), destination)

    def make_null_move(self) -> Move:
        """Returns the move that changes nothing."""
        return Move(np.zeros(self.probability.shape), np.zeros(len(self.state), int))

    def apply_move(self, move: Move) -> Self:
        """Returns the attacked rows, whose last outcome is the destination."""
        next_state, cost = self.resolve_destination(move.destination)
        return replace(
            self,
            probability=np.column_stack([self.probability - move.removed, move.removed.sum(-1)]),
            successor=np.column_stack([self.successor, next_state]),
            cost=np.column_stack([self.cost, cost]),
        )

    def compute_q(self, values: StateArray) -> tuple[RowArray, RowArray]:
        """Returns each row's Q-value under `values`, and the magnitude of the terms it sums."""
        next_values = np.append(self.mdp.discount * values, 0)[self.successor]
        return (
            np.vecdot(self.probability, self.cost + next_values),
            np.vecdot(self.probability, abs(self.cost) + abs(next_values)),
        )

    def build_matrix(self, is_used: Bool[np.ndarray, " rows"] | bool = True) -> csr_array:
        """Returns the probabilities `[states, states + 1]` of rows that have distinct states."""
        from scipy.sparse import csr_array

        rows, outcomes = np.nonzero(self.probability * np.reshape(is_used, (-1, 1)))
        indices, num_states = (
            (self.state[rows], self.successor[rows, outcomes]),
            self.mdp.num_states,
        )
        return csr_array((self.probability[rows, outcomes], indices), (num_states, num_states + 1))

    def make_attack(self, move: Move) -> FixedTransitions:
        """Converts a move to an attack on the whole model."""
        mdp, pairs = self.mdp, (self.state, self.action)
        next_state, cost = self.resolve_destination(move.destination)
        terminates = (next_state == mdp.num_states) & move.removed.any(-1)
        if self.support == "nominal":
            next_state = np.asarray(mdp.successor)[*pairs, move.destination]
        else:
            next_state = np.where(next_state == mdp.num_states, self.state, next_state)

        def scatter_rows(values: np.ndarray) -> np.ndarray:
            table = np.zeros((*mdp.shape, *values.shape[1:]), values.dtype)
            table[pairs] = values
            return table

        return FixedTransitions(
            removed=scatter_rows(move.removed),
            next_state=scatter_rows(next_state),
            terminates=scatter_rows(terminates),
            payoff=scatter_rows(mdp.sign * cost) if self.support == "nominal" else None,
        )


def allocate_greedily(
    priority: OutcomeArray, capacity: OutcomeArray, total: RowArray
) -> OutcomeArray:
    """Allocates up to `total` in each row to its entries, in descending order of `priority`.

    Args:
        priority: `[rows, outcomes]` order of the entries.
        capacity: `[rows, outcomes]` largest allocation of each entry.
        total: `[rows]` amount to allocate.

    Returns:
        The allocations `[rows, outcomes]`.
    """
    order = np.argsort(-priority, axis=-1, kind="stable")
    capacity = np.take_along_axis(capacity, order, -1)
    preceding = np.pad(capacity[:, :-1].cumsum(-1), ((0, 0), (1, 0)))
    allocation = np.empty(capacity.shape)
    np.put_along_axis(allocation, order, np.clip(total[:, None] - preceding, 0, capacity), -1)
    return allocation
