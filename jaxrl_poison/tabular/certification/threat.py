"""The threat model, and Lipschitz bounds on how fast a perturbation can close each action gap.

Everything here uses the true action gaps as costs. That model has the same optimal policies under
every perturbation and has values of zero, so large values cause no loss of precision.
"""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxrl_poison.errors import InputError
from jaxrl_poison.tabular.certification import arguments, sensitivity, verification
from jaxrl_poison.tabular.certification.baseline import Baseline
from jaxrl_poison.tabular.certification.monitor import Monitor
from jaxrl_poison.tabular.exact.array_types import Indices, PairArray, PairMask
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.norms import NORMS, check_norm

MAX_BLOCK_ENTRIES = 2**21
"""The approximate limit on the size of a block of sensitivities."""
_DUAL_NORMS = {"l1": "linf", "l2": "l2", "linf": "l1"}


class Threat:
    """A weighted norm on the perturbations of a model's attackable pairs.

    The size of a perturbation is its weighted norm.

    Attributes:
        baseline: The solution of the true model.
        inverse_weights: 1 / weight `[states, actions]`; 0 for a protected or unavailable pair.
        norm: "l1", "l2" or "linf".
        monitor: The time limit of the searches, and their progress display.
        dual_order: The order of the dual norm.
        model: `baseline.model`.
        gaps: `baseline.gaps`.
        policy: `baseline.policy`.
        policy_mask: Mask `[states, actions]` of the pairs of `policy`.
    """

    def __init__(
        self, baseline: Baseline, inverse_weights: PairArray, norm: str, monitor: Monitor
    ) -> None:
        self.baseline, self.inverse_weights, self.norm = baseline, inverse_weights, norm
        self.monitor, self.dual_order = monitor, NORMS[_DUAL_NORMS[norm]]
        self.model, self.gaps, self.policy = baseline.model, baseline.gaps, baseline.policy
        self.policy_mask = self.model.make_policy_mask(self.policy)

    def protect_state(self, state: int) -> Threat:
        """Returns the threat that cannot perturb any pair of the state with index `state`."""
        inverse_weights = self.inverse_weights * (self.model.states != state)[:, None]
        return Threat(self.baseline, inverse_weights, self.norm, self.monitor)

    def compute_size(self, delta: PairArray) -> float:
        """Returns the weighted norm of the perturbation `delta`."""
        divisor = np.where(self.inverse_weights > 0, self.inverse_weights, 1)
        return float(verification.compute_norm(delta / divisor, self.norm))

    def rescale_perturbation(self, delta: PairArray, size: float) -> PairArray:
        """Returns the multiple of `delta` whose size is `size`, or zeros if `delta` is zero."""
        return delta * (size / (self.compute_size(delta) or 1))

    def compute_dual_norm(self, gradient: PairArray) -> float:
        """Returns the maximum of `gradient . delta` over the perturbations of size 1."""
        return float(np.linalg.norm((gradient * self.inverse_weights).ravel(), self.dual_order))

    def compute_ascent_direction(self, gradient: PairArray) -> PairArray:
        """Returns a perturbation of size 1 that attains the dual norm, or zeros if that is 0."""
        weighted = gradient * self.inverse_weights
        if self.norm == "l1":
            is_largest = np.arange(weighted.size) == np.abs(weighted).argmax()
            weighted = weighted * is_largest.reshape(gradient.shape)
        elif self.norm == "linf":
            weighted = np.sign(weighted)
        return self.rescale_perturbation(self.inverse_weights * weighted, 1)

    def iter_sensitivities(
        self, pairs: Indices
    ) -> Iterator[tuple[Indices, Float[np.ndarray, "pairs states"]]]:
        """Computes the absolute derivatives of gaps in the weighted costs of the baseline's pairs.

        Args:
            pairs: Flat indices of the pairs whose gaps are differentiated.

        Yields:
            Consecutive blocks of `pairs`, each with its derivatives `[pairs, states]`.
        """
        model = self.model
        policy_weights = self.inverse_weights[model.states, self.policy]
        has_protected_pairs = not policy_weights[model.nonterminal].all()
        for block in np.array_split(pairs, 1 + len(pairs) * model.num_states // MAX_BLOCK_ENTRIES):
            derivatives = sensitivity.compute_sensitivities(
                model, self.policy, block, model.states, self.baseline.inverse, has_protected_pairs
            )
            yield block, np.abs(derivatives, out=derivatives) * policy_weights

    @functools.cached_property
    def local_lipschitz(self) -> PairArray:
        """The largest decrease of each gap per unit of size, while the baseline stays optimal."""
        constants = np.zeros(self.gaps.shape)
        other_pairs = np.flatnonzero(self.model.available & ~self.policy_mask)
        for pairs, derivatives in self.iter_sensitivities(other_pairs):
            indirect = np.linalg.norm(derivatives, self.dual_order, axis=1)
            direct = self.inverse_weights.flat[pairs]
            constants.flat[pairs] = np.linalg.norm([indirect, direct], self.dual_order, axis=0)
        return constants

    def compute_lipschitz_bound(self, allowed: PairMask, max_size: float) -> PairArray:
        """Bounds the decrease of each gap per unit of size, even if the optimal policy changes.

        This is the minimum of two bounds on the decrease. Both are convex in the size and vanish at
        0, so their chords at `max_size` hold for all smaller sizes.

        Args:
            allowed: Mask of pairs. The bound holds while some optimal policy takes only these.
            max_size: The largest size for which the bound must hold; may be infinite.

        Returns:
            Bounds `[states, actions]`; 0 for the baseline's pairs and unavailable ones.
        """
        model, gaps, inverse_weights = self.model, self.gaps / max_size, self.inverse_weights
        # Another policy improves on the baseline by at most its discounted sum of negative gaps.
        min_values = model.solve_optimum(gaps - self.local_lipschitz, allowed).values
        indirect = self.baseline.excess_transitions @ np.maximum(-min_values, 0)
        gap_bound = self.local_lipschitz + indirect.reshape(gaps.shape)
        # A value is at least the optimum with all costs lowered, and at most the baseline's value
        # with all costs raised.
        min_values = model.solve_optimum(gaps - inverse_weights, allowed).values
        max_increase = model.evaluate_policy(inverse_weights, self.policy)
        value_bound = model.apply_backup(inverse_weights, -min_values) + max_increase[:, None]
        return np.minimum(gap_bound, value_bound).clip(0) * (model.available & ~self.policy_mask)

    def compute_radius_bounds(self, lipschitz: PairArray) -> PairArray:
        """Computes the size below which each pair cannot become optimal.

        Args:
            lipschitz: The largest decrease `[states, actions]` of each gap per unit of size.

        Returns:
            Sizes `[states, actions]`; 0 where the gap is 0, and otherwise inf where `lipschitz` is.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.gaps > 0, self.gaps / lipschitz, 0)


def parse_threat(
    mdp: MDP,
    norm: str,
    attackable: arguments.PairSelection | None,
    weights: ArrayLike | None,
    monitor: Monitor,
) -> Threat:
    """Validates the arguments of `attack_radius` that define the threat, and solves the model.

    Args:
        mdp: The true model.
        norm: "l1", "l2" or "linf".
        attackable: The pairs that can be perturbed, or None for all.
        weights: The weights of the norm, or None for 1.
        monitor: The time limit and the progress display.

    Returns:
        The threat.

    Raises:
        InputError: If an argument is invalid.
    """
    check_norm(norm)
    if not isinstance(mdp, MDP):
        raise InputError(f"mdp must be one tabular.MDP, got {type(mdp).__name__}")
    available = np.asarray(mdp.available)
    is_attackable = arguments.parse_pair_mask("attackable", attackable, mdp, available)
    inverse_weights = is_attackable / arguments.parse_weights(weights, available)
    return Threat(Baseline(mdp), inverse_weights, norm, monitor)
