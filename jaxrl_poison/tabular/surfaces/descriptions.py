"""Describes an attack on transitions with the model's labels, for reports."""

from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.surfaces.transition_rows import Support

ROW_CHANGE_HEADER = ("state", "action", "moved from", "moved to", "L1 change")
"""The headings of `RowChange.format_cells`."""
_MAX_LISTED_SOURCES = 3


class RowChange(NamedTuple):
    """The change of one transition row. An outcome is its next state, and "(end)" if it terminates.

    Attributes:
        state: The state's label.
        action: The action's label.
        sources: The probability that each outcome loses, in descending order.
        destination: The outcome that gains it.
        size: The L1 change, which is twice the probability that is moved.
    """

    state: str
    action: str
    sources: dict[str, float]
    destination: str
    size: float

    def format_cells(self) -> tuple[str, ...]:
        """Formats the change as a row of a table."""
        sources = ", ".join([*self.sources][:_MAX_LISTED_SOURCES])
        if len(self.sources) > _MAX_LISTED_SOURCES:
            sources += f" and {len(self.sources) - _MAX_LISTED_SOURCES:,} more"
        return self.state, self.action, sources, self.destination, f"{self.size:.6g}"


def list_row_changes(mdp: MDP, attack: FixedTransitions) -> list[RowChange]:
    """Lists the rows that `attack` changes in `mdp`, from the largest change to the smallest."""

    def format_outcome(next_state: int, terminates: bool) -> str:
        return f"{mdp.states[next_state]} (end)" if terminates else mdp.states[next_state]

    removed, changes = np.asarray(attack.removed), []
    successor, terminates = np.asarray(mdp.successor), np.asarray(mdp.terminates)
    for state, action in np.argwhere(removed.any(-1)).tolist():
        masses, sources = removed[state, action], dict[str, float]()
        for outcome in np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]:
            index = (state, action, outcome)
            label = format_outcome(successor[index], terminates[index])
            sources[label] = sources.get(label, 0.0) + float(masses[outcome])
        ends = bool(attack.terminates[state, action])
        destination = format_outcome(int(attack.next_state[state, action]), ends)
        if ends and attack.payoff is None:  # The payoff is unchanged, so no final state applies.
            destination = "(end)"
        size = 2 * float(masses.sum())
        changes.append(
            RowChange(mdp.states[state], mdp.actions[action], sources, destination, size)
        )
    return sorted(changes, key=lambda change: -round(change.size, 12))


def describe_support(mdp: MDP, support: Support) -> str:
    """States in full sentences where the attacker may move probability."""
    if support == "nominal":
        return f"Probability moves only among a pair's own outcomes, which keep their {mdp.sense}s."
    payoff, is_possible = np.asarray(mdp.payoff), np.asarray(mdp.probability) > 0
    ends = " or to termination" if np.any(mdp.terminates) else ""
    text = f"Probability may move to any state{ends}, and each pair keeps its expected {mdp.sense}."
    max_payoff = payoff.max(-1, where=is_possible, initial=-np.inf, keepdims=True)
    if (is_possible & (payoff < max_payoff)).any():
        text += (
            f" This model's {mdp.sense}s depend on the outcome; --support nominal covers an "
            "attacker who reweights them, which may do more harm."
        )
    return text
