"""The attacker's goal in an audit."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.certification.arguments import (
    PairSelection,
    Target,
    parse_pair_mask,
    parse_target,
)
from jaxrl_poison.tabular.certification.baseline import Baseline
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask
from jaxrl_poison.tabular.exact.gap_refinement import refine_gaps


class Goal(NamedTuple):
    """The pairs that the attacker must make optimal, possibly tied with others.

    Attributes:
        pairs: Mask `[states, actions]` of the pairs.
        requires_all: Whether all of them must be optimal at once, or any one suffices.
    """

    pairs: PairMask
    requires_all: bool

    def reduce_over_pairs(self, table: PairArray) -> float:
        """Reduces a requirement of each pair, such as its gap, to that of the goal.

        Args:
            table: Array `[states, actions]`.

        Returns:
            The maximum over `pairs` if `requires_all`, and otherwise the minimum.
        """
        entries = table[self.pairs]
        return float(entries.max() if self.requires_all else entries.min(initial=np.inf))

    def get_allowed_pairs(self, available: PairMask) -> PairMask:
        """Returns the `available` pairs that contain an optimal policy until the goal is met."""
        return available if self.requires_all else available & ~self.pairs

    def compute_residuals(self, baseline: Baseline, delta: PairArray) -> PairArray:
        """Solves the falsified model, and measures how far each pair is from being optimal.

        Args:
            baseline: The solution of the true model.
            delta: The perturbation `[states, actions]` of the costs.

        Returns:
            Each pair's falsified gap to the best action outside `pairs`, as a fraction of its true
            gap, `[states, actions]`. It is negative for a pair that is strictly better.
        """
        model, scales = baseline.model, baseline.gaps
        falsified = refine_gaps(model, baseline.gaps + delta)
        other_gaps = np.where(model.available & ~self.pairs, falsified.gaps, np.inf)
        remaining_gaps = falsified.gaps - other_gaps.min(-1, keepdims=True)
        if self.requires_all:
            # A tied pair has no true gap, so its scale is the shift that `delta` can cause in it.
            shifts = model.bound_gap_shift(falsified.policy, np.abs(delta))
            scales = np.maximum(scales, np.minimum(shifts, self.reduce_over_pairs(scales)))
        return remaining_gaps / np.where(scales > 0, scales, scales[scales > 0].min())

    def is_undecided(self, baseline: Baseline) -> bool:
        """Returns whether rounding of the input can decide if the goal is met without an attack."""
        is_optimal = baseline.model.available & (baseline.gaps == 0)
        has_undecided_gap = baseline.undecided.any(-1, keepdims=True)
        is_uncertain = baseline.undecided | (is_optimal & has_undecided_gap)
        is_certainly_met, is_possibly_met = (
            self.reduce_over_pairs(1.0 * ~mask) == 0
            for mask in (is_optimal & ~is_uncertain, is_optimal | is_uncertain)
        )
        return is_possibly_met and not is_certainly_met


def check_single_goal(target: object, unsafe: object) -> None:
    """Checks that at most one kind of goal is specified.

    Args:
        target: The argument of `attack_radius`.
        unsafe: The argument of `attack_radius`.

    Raises:
        InputError: If neither is None.
    """
    if target is not None and unsafe is not None:
        raise InputError("target and unsafe are mutually exclusive, got both; pass one of them")


def parse_goal(baseline: Baseline, target: Target | None, unsafe: PairSelection | None) -> Goal:
    """Converts the arguments of `attack_radius` to a goal.

    Args:
        baseline: The solution of the true model.
        target: Actions that must all become optimal, or None.
        unsafe: Pairs of which any one must become optimal, or None.

    Returns:
        The goal. If both are None, it is any pair whose gap is positive or undecided.

    Raises:
        InputError: If both are specified, or one is invalid or selects no available pair.
    """
    model, mdp = baseline.model, baseline.model.mdp
    if target is None and unsafe is None:
        return Goal((baseline.gaps > 0) | baseline.undecided, requires_all=False)
    check_single_goal(target, unsafe)
    if target is not None and not isinstance(target, Mapping):
        actions = parse_target(mdp, target)
        target = {state: actions[state] for state in np.flatnonzero(model.nonterminal)}
    name, selection = ("unsafe", unsafe) if target is None else ("target", target)
    pairs = parse_pair_mask(name, selection, mdp, model.available)
    if not pairs.any():
        raise InputError(f"{name} names no available action; name at least one, or omit {name}")
    return Goal(pairs, requires_all=target is not None)
