"""Which pairs a budget can make optimal, by interval propagation around the baseline policy.

Let V be the optimal values for the costs `gaps + d`, and u = V - P V under the baseline's
transitions P. With G the gap sensitivities, a pair i is optimal only if gaps[i] <= G[i] u - d[i].
u[s] is at most the perturbation of the baseline's pair in s. It is at least the smallest
perturbation in s minus a *drift*: the most by which the successors of another action, net of its
gap, are better than the baseline's. The drifts depend on u, so they are a fixed point.
"""

import numpy as np
from jaxtyping import Float

from jaxrl_poison.tabular.certification.threat import Threat
from jaxrl_poison.tabular.exact.array_types import PairMask, StateArray

_MAX_ITERATIONS = 200
_RELATIVE_SLACK = 1e-4


def find_teachable_pairs(threat: Threat, budget: float) -> PairMask:
    """Finds a superset of the pairs that some perturbation within a budget makes optimal.

    Args:
        threat: The threat model.
        budget: The maximum size, which is positive and may be infinite.

    Returns:
        Mask `[states, actions]`, which includes the baseline's pairs.
    """
    model, gaps = threat.model, threat.gaps
    budget *= 1 + 4 * threat.baseline.relative_error  # The tolerance of policy iteration.
    lipschitz = threat.compute_lipschitz_bound(model.available, budget)
    min_sizes = threat.compute_radius_bounds(lipschitz)
    teachable = model.available & (min_sizes <= budget) & (min_sizes < np.inf)
    if budget == np.inf:
        return teachable
    pairs, sensitivities = threat.baseline.closest_sensitivities
    is_candidate = teachable.flat[pairs]
    pairs, sensitivities = pairs[is_candidate], sensitivities[is_candidate]

    # The advantage of a pair over the baseline's action bounds the drift that it causes.
    advantages = np.maximum(budget * lipschitz - gaps, 0) * teachable
    max_drifts = advantages.max(-1)
    advantages.flat[pairs] = 0
    weights = (threat.inverse_weights * teachable).max(-1)
    successor_terms = sensitivities.copy()
    successor_terms[np.arange(len(pairs)), pairs // gaps.shape[1]] -= 1
    offsets = budget * _bound_product(threat, successor_terms, weights) - gaps.flat[pairs]
    coupling = np.maximum(-successor_terms, 0)
    slack = _RELATIVE_SLACK * budget * weights.max()

    def propagate_drifts(drifts: StateArray) -> StateArray:
        advantages.flat[pairs] = offsets + coupling @ drifts
        return np.minimum(advantages.max(-1), max_drifts).clip(0)

    # The drifts are continuous in the perturbation and start at 0, so they cannot leave a box that
    # the propagation maps into its interior.
    drifts = np.zeros(model.num_states)
    for _ in range(_MAX_ITERATIONS):
        if ((propagated := propagate_drifts(drifts)) < drifts).all():
            break
        drifts = propagated + slack
    else:
        return teachable
    terms = [threat.inverse_weights.flat[pairs], _bound_product(threat, sensitivities, weights)]
    max_gaps = budget * np.linalg.norm(terms, threat.dual_order, axis=0)
    max_gaps += np.maximum(-sensitivities, 0) @ drifts
    teachable.flat[pairs] = gaps.flat[pairs] <= max_gaps
    return teachable


def _bound_product(
    threat: Threat, rows: Float[np.ndarray, "pairs states"], max_inverse_weights: StateArray
) -> Float[np.ndarray, " pairs"]:
    """Bounds `rows @ u` per unit of size without the drifts, including the rounding of `rows`."""
    model = threat.model
    policy_weights = threat.inverse_weights[model.states, threat.policy]
    terms = np.where(rows > 0, policy_weights, max_inverse_weights) * rows
    rounding = 4 * threat.baseline.relative_error * model.horizon * max_inverse_weights.max()
    return np.linalg.norm(terms, threat.dual_order, axis=1) + rounding
