"""Validates the policies, margins and substitutions that callers pass."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Int

from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.tabular.certification.arguments import Label, Target, parse_target
from jaxrl_poison.tabular.certification.minimum_attack import DEFAULT_RELATIVE_MARGIN
from jaxrl_poison.tabular.construction.labels import get_label_index
from jaxrl_poison.tabular.exact.array_types import Policy
from jaxrl_poison.tabular.exact.payoff_scale import compute_payoff_scale
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, convert_numbers

type Substitutions = Collection[Sequence[Label]] | Int[np.ndarray, "rows columns"]
"""Tuples of labels or indices, each of which starts with a true state."""


def complete_policy(model: SparseModel, policy: Target | None) -> Policy:
    """Converts a deterministic policy to action indices, with 0 in each terminal state.

    Args:
        model: The true model.
        policy: An action for each state, or a dict from state to action. States that are omitted
            get their first optimal action.

    Returns:
        Action indices `[states]`.

    Raises:
        InputError: If `policy` has the wrong length, or an unknown or unavailable action.
    """
    actions = np.where(
        model.nonterminal, parse_target(model.mdp, {} if policy is None else policy), 0
    )
    for state in np.flatnonzero(model.nonterminal & ~model.make_policy_mask(actions).any(-1))[:1]:
        model.mdp.get_pair_index(state, actions[state])
    return actions


def parse_margin(mdp: MDP, margin: float | None) -> float:
    """Validates `margin`, or computes the default that `cheapest_attack` uses."""
    if margin is None:
        return DEFAULT_RELATIVE_MARGIN * compute_payoff_scale(mdp)
    return convert_numbers("margin", margin, float, NON_NEGATIVE)


def parse_substitutions(
    mdp: MDP, allowed: Substitutions, kind: str
) -> Int[np.ndarray, "rows columns"]:
    """Converts the argument `allowed` to indices.

    Args:
        mdp: The model that defines the labels.
        allowed: Tuples of a true state and a substitute. Those of actions may have the selected
            action between the two.
        kind: What is substituted: "state" or "action".

    Returns:
        Indices `[rows, 2]` or `[rows, 3]`.

    Raises:
        InputError: If there is no tuple, the lengths are wrong, or a label is unknown.
    """
    lengths = {-1 if np.isscalar(item) else len(item) for item in allowed}
    if lengths != {2} and (lengths != {3} or kind == "state"):
        raise InputError(
            f"allowed must list one or more (state, {kind}) tuples"
            + (", or (state, selected action, action) tuples" if kind == "action" else "")
        )
    labels = mdp.states if kind == "state" else mdp.actions
    with prefix_errors("allowed"):
        return np.array(
            [
                [mdp.get_state_index(state), *(get_label_index(kind, labels, x) for x in others)]
                for state, *others in allowed
            ]
        )
