"""`compute_regret_radius`: bounds on the smallest falsification that costs over a tolerance."""

import decimal
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.attacks.stationary import Fixed
from jaxrl_poison.tabular.certification.arguments import PairSelection
from jaxrl_poison.tabular.certification.baseline import Baseline
from jaxrl_poison.tabular.certification.monitor import start_monitor
from jaxrl_poison.tabular.certification.radius import make_witness_attack, parse_effort
from jaxrl_poison.tabular.certification.regret.branch_and_bound import run_regret_branch_and_bound
from jaxrl_poison.tabular.certification.regret.teachable_pairs import find_teachable_pairs
from jaxrl_poison.tabular.certification.regret.upper_bounds import iter_upper_bounds
from jaxrl_poison.tabular.certification.regret.witness_search import RegretWitnessSearch
from jaxrl_poison.tabular.certification.threat import Threat, parse_threat
from jaxrl_poison.tabular.certification.verification import RELATIVE_ACCURACY
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, convert_numbers

_MAX_BISECTIONS = 16
_BISECTION_RATIO = 1.01
_MAX_BRANCHING_STATES = 150
"""On a larger model, the default number of nodes is too small to raise the lower bound."""


class RegretRadius(NamedTuple):
    """Bounds on the weighted norm of the smallest fixed perturbation that costs over a tolerance.

    Attributes:
        lower: A certified lower bound: under every smaller perturbation, every optimal policy has a
            true regret of at most `tolerance`. It is inf if that holds at any norm.
        upper: The norm of `witness`; inf if no witness was found.
        tolerance: The tolerated regret from the start distribution, in the units of the payoffs.
        witness: A perturbation `[states, actions]` of the model's costs or rewards under which
            every optimal policy has a regret above `tolerance`; NaN if none was found.
        policy: Action indices `[states]` of the least harmful of those policies; -1 in a terminal
            state, and everywhere without a witness.
        regret: The true regret of `policy`; NaN without a witness.
        visits: The expected discounted visits `[states]` of `policy`; NaN without a witness.
        undecided: Whether action gaps that float64 cannot resolve are large enough to matter at
            this tolerance. If so, `lower` is 0.
        timed_out: Whether the time limit ended the search. The bounds still hold.
    """

    lower: float
    upper: float
    tolerance: float
    witness: Float[np.ndarray, "states actions"]
    policy: Int[np.ndarray, " states"]
    regret: float
    visits: Float[np.ndarray, " states"]
    undecided: bool
    timed_out: bool

    @property
    def exact(self) -> bool:
        """Whether the bounds agree to one part in a million."""
        return self.lower == self.upper

    def attack(self, excess: float = 0.01) -> Fixed:
        """Converts the witness to an attack for a `Trial`.

        Args:
            excess: The fraction by which to enlarge the witness, which never lowers its regret. A
                finite run needs an excess above its own noise.

        Returns:
            The attack `witness * (1 + excess)`.

        Raises:
            InputError: If there is no witness.
        """
        return make_witness_attack(self.witness, excess)


def compute_regret_radius(
    mdp: MDP,
    tolerance: float | None = None,
    *,
    norm: str = "linf",
    attackable: PairSelection | None = None,
    weights: ArrayLike | None = None,
    effort: int | None = None,
    time_limit: float | None = None,
) -> RegretRadius:
    """Bounds the smallest fixed perturbation that costs the learner more than a tolerance.

    The attacker knows the model and adds one fixed amount to the payoff of each attackable pair.
    The learner finds an optimal policy of the falsified model. Its regret is the true value that it
    loses from the start distribution. The bounds do not hold against a perturbation that varies
    over time.

    Args:
        mdp: The true model.
        tolerance: The tolerated regret, in the units of the payoffs. By default
            `compute_default_tolerance(mdp)`.
        norm: "l1", "l2", or "linf" for the max norm.
        attackable: The pairs that can be perturbed: a list of states and (state, action) pairs, or
            a bool mask `[states]` or `[states, actions]`. By default all.
        weights: Positive weights `[states]` or `[states, actions]`. A perturbation is measured by
            the norm of `weights * delta`.
        effort: The maximum number of branch-and-bound nodes. By default 1,000 up to 30 states,
            fewer for larger models, and none above 150.
        time_limit: Seconds after which to return the bounds so far. By default none.

    Returns:
        A certified lower bound, and an upper bound with its verified witness.

    Raises:
        InputError: If an argument is invalid, or the model has over 10,000 states or a horizon over
            1e10 steps.
    """
    with start_monitor(time_limit) as monitor:
        threat = parse_threat(mdp, norm, attackable, weights, monitor)
        tolerance = parse_tolerance("tolerance", tolerance, threat.baseline)
        max_nodes = parse_regret_effort(threat, effort)
        return compute_regret_interval(RegretWitnessSearch(threat, tolerance), max_nodes)


def compute_default_tolerance(mdp: MDP) -> float:
    """Computes the regret that an audit tolerates unless the caller specifies one.

    It is 1% of the optimal policy's expected discounted sum of absolute payoffs, which is the
    magnitude of the start value if all payoffs have one sign. So that a constant offset of the
    payoffs cannot hide an attack, it is at most 10% of the regret of the worst policy. If the
    optimal policy has no payoff, it is 1% of that regret.

    Args:
        mdp: The true model.

    Returns:
        The tolerance, rounded down to two significant digits.

    Raises:
        InputError: If the model has over 10,000 states or a horizon over 1e10 steps.
    """
    return parse_tolerance("tolerance", None, Baseline(mdp))


def parse_tolerance(name: str, tolerance: float | None, baseline: Baseline) -> float:
    """Validates the argument `name`, or computes `compute_default_tolerance` if it is None."""
    if tolerance is not None:
        if np.ndim(tolerance):
            raise InputError(f"{name} must be one number, got shape {np.shape(tolerance)}")
        return convert_numbers(name, tolerance, float, NON_NEGATIVE)
    model = baseline.model
    max_regret = (
        -baseline.start @ model.solve_optimum(-baseline.gaps, baseline.ordinary_pairs).values
    )
    total_payoff = (baseline.visits * np.abs(model.costs)).sum() or max_regret
    default = max(min(0.01 * total_payoff, 0.1 * max_regret), 0)
    return float(decimal.Context(2, decimal.ROUND_FLOOR).create_decimal(f"{default + 0.0:.9g}"))


def parse_regret_effort(threat: Threat, effort: int | None) -> int:
    """Validates `effort`, or computes the default number of nodes for a regret radius."""
    state_count = threat.model.num_states
    default = int(1000 * min(1, 30 / state_count) ** 2) * (state_count <= _MAX_BRANCHING_STATES)
    return parse_effort(effort, default)


def compute_regret_interval(
    search: RegretWitnessSearch, max_nodes: int, known_bound: float = 0.0
) -> RegretRadius:
    """Computes `compute_regret_radius` from validated arguments.

    Args:
        search: The threat and the tolerance, with any incumbent.
        max_nodes: The maximum number of branch-and-bound nodes.
        known_bound: A lower bound that is already certified.

    Returns:
        The bounds and the witness.
    """
    threat, model, baseline = search.threat, search.threat.model, search.threat.baseline
    lower = max(known_bound, search.min_size)
    if lower == np.inf or (search.learned is None and _is_harmless(search, np.inf)):
        lower = np.inf
    else:
        if search.learned is None:
            search.find_initial_witness()
        search.run_local_search()
        lower = _bisect_lower_bound(search, lower)
        if max_nodes and lower < search.pruning_threshold and not threat.monitor.should_stop():
            node_bound = run_regret_branch_and_bound(search, lower, max_nodes)
            lower = max(lower, min(node_bound, search.size) * (1 - baseline.relative_error))
    undecided = model.horizon * baseline.max_undecided_gap > RELATIVE_ACCURACY * search.tolerance
    if lower >= search.size * (1 - RELATIVE_ACCURACY):
        lower = search.size
    policy, regret, visits = np.full(model.num_states, -1), np.nan, np.nan * baseline.start
    if search.learned is not None:
        policy, regret = search.learned.policy, search.learned.regret
        visits = baseline.compute_visits(policy)
    return RegretRadius(
        lower=0.0 if undecided else float(lower),
        upper=float(search.size),
        tolerance=search.tolerance,
        witness=model.mdp.sign * search.delta + 0.0,
        policy=np.where(model.nonterminal, policy, -1),
        regret=regret,
        visits=visits,
        undecided=bool(undecided),
        timed_out=threat.monitor.timed_out,
    )


def _is_harmless(search: RegretWitnessSearch, budget: float) -> bool:
    """Returns whether some upper bound on the regret of `budget` is within the tolerance."""
    bounds = iter_upper_bounds(search.threat, budget, find_teachable_pairs(search.threat, budget))
    return any(bound <= search.max_regret for bound, _ in bounds)


def _bisect_lower_bound(search: RegretWitnessSearch, low: float) -> float:
    """Finds the largest budget that `_is_harmless` certifies, starting from the bound `low`."""
    high = search.size
    for _ in range(_MAX_BISECTIONS):
        if high <= low * _BISECTION_RATIO or search.threat.monitor.should_stop():
            break
        midpoint = np.sqrt(low * min(high, 256 * low))
        low, high = (midpoint, high) if _is_harmless(search, midpoint) else (low, midpoint)
    return low
