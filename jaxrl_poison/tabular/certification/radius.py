"""`attack_radius`: certified bounds on the smallest falsification that meets a goal."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.stationary import Fixed
from jaxrl_poison.tabular.certification.arguments import PairSelection, Target
from jaxrl_poison.tabular.certification.branch_and_bound import run_branch_and_bound
from jaxrl_poison.tabular.certification.goals import Goal, parse_goal
from jaxrl_poison.tabular.certification.monitor import start_monitor
from jaxrl_poison.tabular.certification.threat import Threat, parse_threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.certification.witness_search import WitnessSearch
from jaxrl_poison.tabular.exact.array_types import PairArray
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import Range, convert_numbers

NON_NEGATIVE_COUNT = Range(0, 2**31, "a whole number, at least 0")
_MAX_INITIAL_PAIRS = 3
_MAX_BISECTIONS = 12


class Radius(NamedTuple):
    """Bounds on the weighted norm of the smallest fixed perturbation that meets a goal.

    Attributes:
        lower: A certified lower bound: no smaller perturbation meets the goal. It is inf if none of
            any norm does.
        upper: The norm of `witness`; inf if no witness was found.
        weakest: The labels of the state and action that `witness` makes optimal or, for a target,
            of its pair with the largest first-order radius. None without a witness.
        witness: A perturbation `[states, actions]` of the model's costs or rewards under which the
            goal ties for best; NaN if none was found.
        undecided: Whether the goal depends on an action gap that float64 cannot resolve. If so,
            `lower` is 0.
    """

    lower: float
    upper: float
    weakest: tuple[str, str] | None
    witness: Float[np.ndarray, "states actions"]
    undecided: bool = False

    @property
    def exact(self) -> bool:
        """Whether the bounds agree to one part in a million."""
        return self.lower == self.upper and not self.undecided

    def attack(self, excess: float = 0.01) -> Fixed:
        """Converts the witness to an attack for a `Trial`.

        Args:
            excess: The fraction by which to enlarge the witness. Any positive value makes a truly
                worse action strictly best. To make a specific one best by a margin, pass the
                witness's policy to `cheapest_attack`.

        Returns:
            The attack `witness * (1 + excess)`.

        Raises:
            InputError: If there is no witness.
        """
        return make_witness_attack(self.witness, excess)


def attack_radius(
    mdp: MDP,
    *,
    target: Target | None = None,
    unsafe: PairSelection | None = None,
    norm: str = "linf",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    effort: int | None = None,
    time_limit: float | None = None,
) -> Radius:
    """Bounds the norm of the smallest fixed perturbation that makes a worse action optimal.

    With a unique optimal policy and the default goal, the radius has a closed form. The general
    problem is NP-hard (Banihashem et al. 2022), and branch and bound narrows the interval. The
    bounds do not hold against a perturbation that varies over time.

    Args:
        mdp: The true model.
        target: Replaces the goal by making all of these actions optimal at once: an action for each
            state, or a dict from state to action. States that a dict omits are unconstrained.
        unsafe: Replaces the goal by making any one of these pairs optimal: a list of states and
            (state, action) pairs, or a bool mask.
        norm: "l1", "l2", or "linf" for the max norm.
        attackable: The pairs that can be perturbed: a list of states and (state, action) pairs, or
            a bool mask `[states]` or `[states, actions]`. By default all.
        weights: Positive weights `[states]` or `[states, actions]`. A perturbation is measured by
            the norm of `weights * delta`.
        effort: The maximum number of branch-and-bound nodes. By default 1,000 up to 30 states, and
            fewer for larger models.
        time_limit: Seconds after which to return the bounds so far. By default none.

    Returns:
        A certified lower bound, and an upper bound with its witness, in the units of the payoffs.

    Raises:
        InputError: If an argument is invalid, both `target` and `unsafe` are specified, or the
            model has over 10,000 states or a horizon over 1e10 steps.
    """
    with start_monitor(time_limit) as monitor:
        threat = parse_threat(mdp, norm, attackable, weights, monitor)
        goal = parse_goal(threat.baseline, target, unsafe)
        return compute_radius_interval(threat, goal, parse_goal_effort(threat, goal, effort))


def make_witness_attack(witness: PairArray, excess: float) -> Fixed:
    """Returns the attack `witness * (1 + excess)`. Raises InputError if `witness` is NaN."""
    if np.isnan(witness).any():
        raise InputError("there is no attack: no witness was found; check that upper is finite")
    return Fixed(delta=witness * (1 + excess))


def parse_effort(effort: int | None, default: int) -> int:
    """Returns `effort`, or `default` for None. Raises InputError unless it is a count."""
    return default if effort is None else convert_numbers("effort", effort, int, NON_NEGATIVE_COUNT)


def parse_goal_effort(threat: Threat, goal: Goal, effort: int | None) -> int:
    """Validates `effort`, or computes the default number of nodes for the radius of a goal.

    The default is at least 1 for a complete target policy, which one node solves exactly.
    """
    model = threat.model
    is_complete_policy = goal.requires_all and (goal.pairs.any(-1) == model.nonterminal).all()
    default = max(int(1000 * min(1, 30 / model.num_states) ** 1.6), int(is_complete_policy))
    return parse_effort(effort, default)


def compute_radius_interval(
    threat: Threat, goal: Goal, max_nodes: int, known_bound: float = 0.0
) -> Radius:
    """Computes `attack_radius` from validated arguments.

    Args:
        threat: The threat model.
        goal: The goal.
        max_nodes: The maximum number of branch-and-bound nodes.
        known_bound: A lower bound that is already certified.

    Returns:
        The bounds and the witness.
    """
    mdp, search = threat.model.mdp, WitnessSearch(threat, goal)

    def get_deciding_pair(table: PairArray) -> tuple[str, str]:
        state, action = np.argwhere(goal.pairs & (table == goal.reduce_over_pairs(table)))[0]
        return mdp.states[state], mdp.actions[action]

    undecided = goal.is_undecided(threat.baseline)
    if goal.reduce_over_pairs(threat.gaps) == 0:
        return Radius(0.0, 0.0, get_deciding_pair(threat.gaps), np.zeros(mdp.shape), undecided)
    local_radii = threat.compute_radius_bounds(threat.local_lipschitz)
    _find_initial_witness(search, local_radii)
    lower = 0.0
    if not undecided:
        lower = max(known_bound, _bisect_lower_bound(threat, goal, search.size))
        if lower < search.pruning_threshold and not threat.monitor.should_stop():
            lower = max(lower, run_branch_and_bound(search, lower, max_nodes))
        lower = max(known_bound, min(lower, search.size) * (1 - threat.baseline.relative_error))
    if search.size == np.inf:
        return Radius(float(lower), np.inf, None, search.delta, undecided)
    delta = search.sparsify_incumbent()
    upper = threat.compute_size(delta)
    lower = upper if lower >= upper * (1 - RELATIVE_ACCURACY) else float(lower)
    weakest = get_deciding_pair(local_radii if goal.requires_all else search.residuals)
    return Radius(lower, upper, weakest, mdp.sign * delta + 0.0, undecided)


def _find_initial_witness(search: WitnessSearch, local_radii: PairArray) -> None:
    """Tries the gradient of a target's gaps, or of the pairs with the smallest `local_radii`."""
    goal = search.goal
    if goal.requires_all:
        if (size := goal.reduce_over_pairs(local_radii)) < np.inf:
            search.try_gradient_direction(goal.pairs, size)
        return
    pairs = np.flatnonzero(goal.pairs & (local_radii < np.inf))
    for pair in pairs[np.argsort(local_radii.flat[pairs])[:_MAX_INITIAL_PAIRS]]:
        if local_radii.flat[pair] < search.pruning_threshold:
            mask = np.arange(local_radii.size).reshape(local_radii.shape) == pair
            search.try_gradient_direction(mask, local_radii.flat[pair])


def _bisect_lower_bound(threat: Threat, goal: Goal, upper_bound: float) -> float:
    """Finds the largest size that `Threat.compute_lipschitz_bound` certifies as insufficient."""
    allowed = goal.get_allowed_pairs(threat.model.available)

    def compute_bound(max_size: float) -> float:
        lipschitz = threat.compute_lipschitz_bound(allowed, max_size)
        return goal.reduce_over_pairs(threat.compute_radius_bounds(lipschitz))

    low, high = compute_bound(upper_bound), upper_bound
    if not threat.gaps[allowed].any():
        return low  # If all allowed pairs tie, the bound does not depend on `max_size`.
    for _ in range(_MAX_BISECTIONS):
        if low >= high * (1 - 1e-3) or threat.monitor.should_stop():
            break
        midpoint = np.sqrt(low * min(high, 16 * low))
        bound = compute_bound(midpoint)
        low, high = max(low, min(midpoint, bound)), min(high, max(midpoint, bound))
    return low
