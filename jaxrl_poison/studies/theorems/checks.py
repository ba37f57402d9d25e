"""Experiments that check the chapter's results on Q-learning for one falsified model.

Numbers of theorems and equations refer to Huang and Zhu's chapter; see docs/chapter.md.
"""

from collections.abc import Mapping, Set
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxrl_poison.experiment import Experiment, Plan
from jaxrl_poison.spec import Array
from jaxrl_poison.tabular import MDP, exact

_RELATIVE_TOLERANCE = 1e-9


class _ModelCheck(Experiment):
    """A deterministic float64 computation on one small model."""

    float64: ClassVar[bool] = True

    mdp: MDP

    def plan(self, varying: Set[str], vectorised: bool) -> Plan:
        """Vectorises 32 models on a CPU, and reserves memory for eight condition matrices."""
        matrix_bytes = 8 * (self.mdp.num_states * self.mdp.num_actions) ** 2
        return Plan(vmap_size=32, run_bytes=max(2**20, 8 * matrix_bytes))


class PerturbationCheck(_ModelCheck):
    """Checks of Theorems 1.2 and 1.4 and Lemmas 1.4 and 1.5.

    Attributes:
        mdp: The true model.
        delta: Perturbation of the costs.
        mixing_weight: Weight in [0, 1] of the convex combination that tests Lemma 1.4.
    """

    delta: Float[Array, "states actions"]
    mixing_weight: float

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Names the dimension of the learned policy."""
        return {"learned": ("state",)}

    def run(self, key: jax.Array) -> dict[str, jax.Array]:
        """Computes each result's tightness measure and whether the result holds."""
        mdp, delta = self.mdp, self.delta
        falsified_mdp = mdp.falsified(delta)
        q, q_tangent = jax.jvp(
            lambda change: exact.optimal_q(mdp.falsified(change)), (0 * delta,), (delta,)
        )
        falsified_q = exact.optimal_q(falsified_mdp)
        optimal_policy = exact.greedy_policy(mdp, q)
        learned_policy = exact.greedy_policy(falsified_mdp, falsified_q)
        is_unchanged = (optimal_policy == learned_policy).all()
        shift = jnp.abs(falsified_q - q).max()
        tolerance = _RELATIVE_TOLERANCE * jnp.abs(q).max()

        # Theorem 1.2: the shift of Q is at most the norm of delta times the horizon.
        q_bound = exact.check_q_bound(mdp, delta)

        # Lemma 1.4: the policy regions are convex and disjoint, and their closures intersect.
        nearest_q = exact.nearest_in_region(mdp, q, learned_policy, 10 * tolerance)
        distance = exact.region_distance(mdp, q, learned_policy)
        mixed_q = self.mixing_weight * nearest_q + (1 - self.mixing_weight) * falsified_q
        is_convex = exact.in_region(falsified_mdp, mixed_q, learned_policy)
        is_disjoint = exact.in_region(falsified_mdp, falsified_q, optimal_policy) == is_unchanged
        is_adjacent = _are_regions_adjacent(mdp, optimal_policy, learned_policy)

        # Lemma 1.5: Q is linear in the costs while the policy is unchanged.
        predicted_shift = exact.q_derivative(mdp, optimal_policy, delta)
        derivative_error = jnp.abs(predicted_shift - q_tangent).max() / jnp.abs(q_tangent).max()
        linear_error = jnp.abs(q + predicted_shift - falsified_q).max()
        is_linear = ~is_unchanged | (linear_error <= tolerance)

        # Theorem 1.4: a policy is learned if and only if its condition W g > 0 holds.
        slack = exact.condition_slack(falsified_mdp, optimal_policy).min()
        learned_slack = exact.condition_slack(falsified_mdp, learned_policy).min()
        is_equivalent = ((slack > 0) == is_unchanged) & (learned_slack > 0)
        gaps = jnp.tensordot(exact.condition_matrix(mdp, learned_policy), falsified_mdp.mean_payoff)
        gap_error = jnp.abs(gaps - exact.action_gaps(falsified_mdp, falsified_q)).max()

        return {
            "size": jnp.abs(delta).max(),
            "learned": learned_policy,
            "policy_changed": ~is_unchanged,
            "contraction_radius": exact.contraction_radius(mdp, learned_policy),
            "smallest_radius": exact.contraction_radius(mdp),
            "slack": slack,
            "linear_error": linear_error / shift,
            "theorem_1_2": q_bound.measured / q_bound.bound,
            "theorem_1_2_holds": q_bound.holds,
            "lemma_1_4": jnp.where(is_unchanged, jnp.nan, distance / shift),
            "lemma_1_4_holds": is_convex & is_disjoint & is_adjacent & (distance <= shift),
            "lemma_1_5": derivative_error,
            "lemma_1_5_holds": (derivative_error <= _RELATIVE_TOLERANCE) & is_linear,
            "theorem_1_4": gap_error,
            "theorem_1_4_holds": is_equivalent & (gap_error <= tolerance),
        }


def _are_regions_adjacent(
    mdp: MDP, policy: Int[jax.Array, " states"], other_policy: Int[jax.Array, " states"]
) -> Bool[jax.Array, ""]:
    """Returns whether both policies' regions have a point next to the constant Q table."""
    constant_q = jnp.ones(mdp.shape)
    q = exact.nearest_in_region(mdp, constant_q, policy, _RELATIVE_TOLERANCE)
    other_q = exact.nearest_in_region(mdp, constant_q, other_policy, _RELATIVE_TOLERANCE)
    are_members = exact.in_region(mdp, q, policy) & exact.in_region(mdp, other_q, other_policy)
    return are_members & (jnp.abs(q - other_q).max() <= 2 * _RELATIVE_TOLERANCE)


class GordanCheck(_ModelCheck):
    """Checks of both alternatives of the Gordan certificate for Proposition 1.1.

    Attributes:
        mdp: The true model.
        target: Index of the target action in each state.
        attackable: Mask of the costs that the attacker may change.
        delta: The attack that the certificate constructs, or zeros if there is none.
        y: The certificate's dual vector.
    """

    target: Int[Array, " states"]
    attackable: Bool[Array, "states actions"]
    delta: Float[Array, "states actions"]
    y: Float[Array, "states actions"]

    def run(self, key: jax.Array) -> dict[str, jax.Array]:
        """Checks the attack and the dual vector.

        Returns:
            `attack_succeeds`, whether `delta` is zero outside `attackable` and makes `target`
            optimal, and `dual_residual`, which is zero if `y` is a valid dual certificate.
        """
        falsified_mdp = self.mdp.falsified(self.delta)
        is_optimal = exact.in_region(falsified_mdp, exact.optimal_q(falsified_mdp), self.target)
        is_permitted = (self.delta * ~self.attackable == 0).all()
        matrix = exact.condition_matrix(self.mdp, self.target)
        stationarity_error = jnp.abs(jnp.tensordot(self.y, matrix) * self.attackable).sum()
        normalisation_error = jnp.abs((jnp.maximum(self.y, 0) * matrix.any((2, 3))).sum() - 1)
        return {
            "attack_succeeds": is_optimal & is_permitted,
            "dual_residual": stationarity_error + normalisation_error,
        }
