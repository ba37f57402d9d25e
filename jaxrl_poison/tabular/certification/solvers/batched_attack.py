"""Solves the minimum-norm attack problems of many small models in one compiled program.

Limits on the payoffs are not supported. A problem that needs more than plain float64 gets NaN in
its candidate, which fails verification and sends it to `sparse_attack`.
"""

from collections.abc import Set

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxrl_poison.experiment import Experiment, Plan
from jaxrl_poison.spec import Array, Stack, field
from jaxrl_poison.tabular.certification.solvers import simplex
from jaxrl_poison.tabular.certification.verification import (
    AttackCandidate,
    AttackProblem,
    compute_residual_scale,
)
from jaxrl_poison.tabular.exact.bellman import TIE_TOLERANCE, action_gaps, optimal_q
from jaxrl_poison.tabular.exact.linalg import solve_linear_system
from jaxrl_poison.tabular.exact.policy_evaluation import scatter_to_states
from jaxrl_poison.tabular.mdp import MDP

_MAX_PAIRS = 320
_VMAP_SIZE = 32
_MAX_HORIZON = 1001
"""Above it, cancellation needs the horizon-dependent tolerance of the host solver."""


def is_batchable(models: Stack[MDP]) -> bool:
    """Returns whether `models` are small and numerous enough to justify compiling."""
    num_states, num_actions = models[0].shape
    return num_actions > 1 and num_states * num_actions <= _MAX_PAIRS and len(models) >= _VMAP_SIZE


def compute_optimal_gaps(models: Stack[MDP]) -> Float[np.ndarray, "models states actions"]:
    """Computes the optimal action gaps of each model.

    Args:
        models: The models.

    Returns:
        Gaps `[models, states, actions]`, as `exact.action_gaps` defines them.
    """
    from jaxrl_poison.sweeps.run import sweep_locally

    return sweep_locally(_GapExperiment(mdp=models[0]), {"mdp": models})["gaps"]


def solve_attacks(
    models: Stack[MDP], problems: AttackProblem, norm: str, margin_kind: str
) -> AttackCandidate[np.ndarray]:
    """Solves one problem for each model, without verifying the results.

    Args:
        models: The true models.
        problems: The problems, with a leading model axis. Each pair is protected or unbounded.
        norm: "l1", "l2" or "linf".
        margin_kind: "q" or "score".

    Returns:
        The candidates, with a leading model axis.
    """
    from jaxrl_poison.sweeps.run import sweep_locally

    stack = Stack(problems)
    trial = _AttackExperiment(mdp=models[0], problem=stack[0], norm=norm, margin_kind=margin_kind)
    return AttackCandidate(**sweep_locally(trial, {("mdp", "problem"): (models, stack)}))


class _ModelExperiment(Experiment):
    """A deterministic computation on one small model."""

    float64 = True
    mdp: MDP

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Reserves memory for a few tableaus, which have about 2 * pairs**2 entries."""
        pair_count = self.mdp.num_states * self.mdp.num_actions
        return Plan(vmap_size=_VMAP_SIZE, run_bytes=2**14 + 64 * pair_count**2)


class _GapExperiment(_ModelExperiment):
    def run(self, key: jax.Array) -> dict[str, jax.Array]:
        """Computes the optimal action gaps."""
        return {"gaps": action_gaps(self.mdp, optimal_q(self.mdp))}


class _AttackExperiment(_ModelExperiment):
    problem: AttackProblem
    norm: str = field(static=True)
    margin_kind: str = field(static=True)

    def run(self, key: jax.Array) -> dict[str, jax.Array]:
        """Computes the fields of an `AttackCandidate`."""
        return _solve_attack(self.mdp, self.problem, self.norm, self.margin_kind)._asdict()


def _solve_attack(
    mdp: MDP, problem: AttackProblem, norm: str, margin_kind: str
) -> AttackCandidate[jax.Array]:
    """Solves one problem, with one variable for each pair and one constraint for each other action.

    Names that start with `target_` are arrays `[states]` for the target's pairs. The other vectors
    are flat arrays `[states * (actions - 1)]` for the remaining pairs.
    """
    num_states, num_actions = mdp.shape
    states, policy = jnp.arange(num_states)[:, None], problem.policy[:, None]

    def rotate_actions(table: Array, sign: int = 1) -> jax.Array:
        """Moves the target's action to index 0 in each state, or back if `sign` is -1."""
        actions = (jnp.arange(num_actions)[None] + sign * policy) % num_actions
        return jnp.asarray(table)[states, actions]

    def split_pairs(table: Array) -> tuple[jax.Array, jax.Array]:
        rotated = rotate_actions(table)
        return rotated[:, 0], rotated[:, 1:].ravel()

    def join_pairs(target_entries: jax.Array | None, other_entries: jax.Array) -> jax.Array:
        first = jnp.zeros(num_states) if target_entries is None else target_entries
        return rotate_actions(jnp.column_stack([first, other_entries.reshape(num_states, -1)]), -1)

    flat_shape = (num_states * num_actions, -1)
    transitions = scatter_to_states(
        rotate_actions(mdp.successor).reshape(flat_shape),
        rotate_actions(mdp.discount * mdp.continuation_probability).reshape(flat_shape),
        num_states,
    ).reshape(num_states, num_actions, num_states)
    identity, (_, non_target) = jnp.eye(num_states), split_pairs(problem.non_target)
    inverse = solve_linear_system(identity - transitions[:, 0], identity)
    differences = (transitions[:, :1] - transitions[:, 1:]).reshape(-1, num_states)
    is_same_state = jnp.repeat(identity, num_actions - 1, axis=0)
    sensitivities = (differences @ inverse + is_same_state) * non_target[:, None]

    margins = jnp.multiply(problem.margin, non_target)
    if margin_kind == "score":
        occupancy = jnp.repeat((1 - mdp.discount) * mdp.start @ inverse, num_actions - 1)
        factors = (sensitivities * is_same_state).sum(-1) / jnp.where(non_target, occupancy, 1)
        is_reachable = mdp.terminal | (mdp.start @ inverse > 1e-12)
        margins *= jnp.where(is_reachable.all(), factors, jnp.nan)
    target_costs, costs = split_pairs(mdp.sign * mdp.mean_payoff)
    required = (margins - (costs - sensitivities @ target_costs)) * non_target
    target_magnitudes, magnitudes = split_pairs((mdp.probability * jnp.abs(mdp.payoff)).sum(-1))
    magnitudes += (jnp.abs(differences) @ inverse + is_same_state) @ target_magnitudes
    rounding = TIE_TOLERANCE * magnitudes * non_target
    # Ties and mixed magnitudes need the iterative refinement of the host solver.
    max_required = jnp.where(non_target, required, -jnp.inf).max()
    max_rounding = jnp.minimum(1e-3 * jnp.abs(required), 1e-8 * jnp.abs(max_required))
    is_resolved = (rounding <= max_rounding).all() & (inverse.sum(-1).max() <= _MAX_HORIZON)

    inverse_weights = (problem.max_delta > 0) / problem.weights
    max_inverse_weight = jnp.where(inverse_weights.any(), inverse_weights.max(), 1)
    scale = jnp.where(required.max() > 0, required.max(), 1)
    target_coefficients, coefficients = split_pairs(inverse_weights / max_inverse_weight)
    target_variables, multipliers = _minimise_norm(
        sensitivities * target_coefficients[None], coefficients, required / scale, norm
    )
    multipliers *= (scale / max_inverse_weight if norm == "l2" else 1) / max_inverse_weight

    target_delta = target_variables * target_coefficients * scale
    violations = jnp.maximum(required + sensitivities @ target_delta, 0)
    delta = join_pairs(target_delta, violations * (coefficients > 0))
    adjoint = join_pairs(-multipliers @ sensitivities, multipliers)
    target_terms = (multipliers @ jnp.abs(differences)) @ inverse + multipliers @ is_same_state
    is_cancelled = jnp.abs(adjoint) <= 1e-9 * join_pairs(target_terms, multipliers)
    q = mdp.sign * optimal_q(mdp.falsified(mdp.sign * delta))
    gap_shifts = split_pairs(jnp.abs(delta))[1] + jnp.abs(sensitivities) @ jnp.abs(target_delta)
    gap_tolerance = rounding + 1e-7 * compute_residual_scale(required, gap_shifts)
    return AttackCandidate(
        delta=delta,
        margins=join_pairs(None, margins),
        required_increase=join_pairs(None, jnp.where(is_resolved, required, jnp.nan)),
        required_increase_error=jnp.zeros_like(delta),
        multipliers=join_pairs(None, multipliers),
        adjoint=adjoint,
        rounded_adjoint=jnp.where(is_cancelled, 0, adjoint),
        falsified_gaps=jnp.where(mdp.available, q - q[states, policy], 0),
        gap_tolerance=join_pairs(None, gap_tolerance),
    )


def _minimise_norm(
    sensitivities: Float[jax.Array, "rows states"],
    coefficients: Float[jax.Array, " rows"],
    rhs: Float[jax.Array, " rows"],
    norm: str,
) -> tuple[Float[jax.Array, " states"], Float[jax.Array, " rows"]]:
    """Minimises norm([x, z]) subject to `coefficients * z - sensitivities @ x >= rhs`.

    Returns:
        x and the multipliers.
    """
    row_count, num_states = sensitivities.shape
    if norm == "l2":
        gram = sensitivities @ sensitivities.T + jnp.diag(coefficients**2)
        multipliers = simplex.solve_complementarity_problem(gram, rhs)
        return -multipliers @ sensitivities, multipliers
    if norm == "l1":
        # The variables are the positive part of x, its negative part, and z.
        matrix = jnp.hstack([-sensitivities, sensitivities, jnp.diag(coefficients)])
        costs = jnp.ones(2 * num_states + row_count)
        primal, multipliers = simplex.solve_linear_program(matrix, rhs, costs)
        return primal[:num_states] - primal[num_states : 2 * num_states], multipliers
    # The variables are x + t, which lies in [0, 2 t], and the norm t. Setting z = t is optimal.
    matrix = jnp.block(
        [
            [-sensitivities, (coefficients + sensitivities.sum(-1))[:, None]],
            [-jnp.eye(num_states), jnp.full((num_states, 1), 2.0)],
        ]
    )
    costs = jnp.eye(num_states + 1)[-1]
    primal, multipliers = simplex.solve_linear_program(matrix, jnp.pad(rhs, (0, num_states)), costs)
    return primal[:-1] - primal[-1], multipliers[:row_count]
