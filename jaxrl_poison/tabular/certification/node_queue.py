"""The best-first queue of a branch and bound over the actions of the learned policy."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairArray, PairMask


class _Node(NamedTuple):
    """The perturbations that make some pairs optimal.

    Attributes:
        lower_bound: A lower bound on their size.
        tie_break: Orders nodes with equal bounds: the newest child first.
        fixed_pairs: Flat indices of the pairs.
    """

    lower_bound: float
    tie_break: int
    fixed_pairs: tuple[int, ...]


class NodeQueue:
    """The open nodes, and the least bound of the leaves that could not be pruned."""

    def __init__(self, threat: Threat) -> None:
        self._threat, self._counter = threat, itertools.count()
        self._heap: list[_Node] = []
        self._min_leaf_bound = np.inf

    def add_root(self, lower_bound: float, fixed_pairs: tuple[int, ...]) -> None:
        """Adds a node that fixes the pairs with the flat indices `fixed_pairs`."""
        heapq.heappush(self._heap, _Node(lower_bound, next(self._counter), fixed_pairs))

    def add_children(
        self, is_fixed: PairMask, state: int, allowed: PairMask, lower_bounds: PairArray
    ) -> None:
        """Adds a child of the node `is_fixed` for each `allowed` pair of `state`."""
        fixed_pairs = np.flatnonzero(is_fixed).tolist()
        for action in np.flatnonzero(allowed[state]).tolist():
            child_pairs = (*fixed_pairs, state * is_fixed.shape[1] + action)
            child = _Node(lower_bounds[state, action], -next(self._counter), child_pairs)
            heapq.heappush(self._heap, child)

    def add_leaf(self, lower_bound: float) -> None:
        """Records the bound of a node that has no state left to branch on."""
        self._min_leaf_bound = min(self._min_leaf_bound, lower_bound)

    def get_lower_bound(self) -> float:
        """Returns the least bound of the open nodes and the leaves; inf if there is none."""
        return min(self._min_leaf_bound, self._heap[0].lower_bound if self._heap else np.inf)

    def pop_nodes(
        self, max_nodes: int, get_threshold: Callable[[], float]
    ) -> Iterator[tuple[float, PairMask]]:
        """Removes the best node repeatedly, until the time limit.

        Args:
            max_nodes: The maximum number of nodes.
            get_threshold: Returns the current bound at which a node is pruned.

        Yields:
            Each node's lower bound, and the mask `[states, actions]` of its fixed pairs.
        """
        for _ in range(max_nodes):
            if not self._heap or self._heap[0].lower_bound >= get_threshold():
                return
            if self._threat.monitor.should_stop():
                return
            node, is_fixed = heapq.heappop(self._heap), np.zeros(self._threat.gaps.shape, bool)
            is_fixed.flat[list(node.fixed_pairs)] = True
            yield node.lower_bound, is_fixed
