"""Removes the offset and the magnitude of the payoffs from the learners' float32 arithmetic.

Built-in rules commute with a positive affine map of the costs, so they run in float32 on
normalised costs. A trial that contains any other rule runs on the unnormalised costs in float64.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Float64

from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.mdp import MDP

_PENALTY_RATIO = 1e3
"""A median cost of this many times the lowest cost's magnitude is treated as a penalty."""
CANCELLATION_TOLERANCE = 1e-13
"""A difference below this fraction of its operands is rounding error."""
_MAX_INITIAL_VALUE = 2.0**80
"""Largest normalised initial value; it leaves float32 a factor of 2**48 before overflow."""
_EXPONENT_MASK = 0x7FF << 52


class Baseline(NamedTuple):
    """A learner's reference values, in costs and in float64.

    Attributes:
        value: Scalar that is subtracted from every value during the simulation.
        initial_value: Value of every state before the first update.
        constant_table: The learner's table for a value of 1 in every state.
    """

    value: Float[ArrayLike, ""] = 0.0
    initial_value: Float[ArrayLike, ""] = 0.0
    constant_table: Float[ArrayLike, " *table"] = 1.0


class Normalisation(Spec):
    """The map `value = baseline + unit * normalised value`, and its counterpart for costs.

    Attributes:
        baseline: float64 offset of values.
        cost_offset: float64 offset of costs, `(1 - discount) * baseline`.
        unit: float64 power of two, so that rescaling is exact.
        dtype: Floating-point type of the simulation.
    """

    baseline: Float64[jax.Array, ""]
    cost_offset: Float64[jax.Array, ""]
    unit: Float64[jax.Array, ""]
    dtype: str = field(static=True)

    def normalise_cost(self, cost: ArrayLike) -> jax.Array:
        """Normalises costs.

        Args:
            cost: Costs of any shape, in the model's units.

        Returns:
            `(cost - cost_offset) / unit` in `dtype`.
        """
        return self.normalise_difference(cost - self.cost_offset)

    def normalise_value(self, value: ArrayLike) -> jax.Array:
        """Normalises values.

        Args:
            value: Discounted costs of any shape, in the model's units.

        Returns:
            `(value - baseline) / unit` in `dtype`.
        """
        return self.normalise_difference(value - self.baseline)

    def normalise_difference(self, difference: ArrayLike) -> jax.Array:
        """Normalises differences of costs or of values.

        Args:
            difference: Array of any shape, in the model's units.

        Returns:
            `difference / unit` in `dtype`.
        """
        return jnp.asarray(difference / self.unit).astype(self.dtype)

    def normalise_fields[Rule: Spec](self, rule: Rule) -> Rule:
        """Normalises the fields of a per-step rule.

        Args:
            rule: A learner, attack or defence.

        Returns:
            The rule with its `payoff_fields` divided by `unit`, and all floats cast to `dtype`.
        """
        names = getattr(rule, "payoff_fields", ())
        if names:
            rule = rule.replace(**{name: getattr(rule, name) / self.unit for name in names})
        return cast_floats(rule, self.dtype)

    def restore_table(
        self, table: Float[jax.Array, " *table"], baseline: Baseline
    ) -> Float64[jax.Array, " *table"]:
        """Inverts the normalisation of a learned table.

        Args:
            table: The learner's table, in normalised costs.
            baseline: The learner's reference values.

        Returns:
            The table in float64 costs. Entries that were never updated are exact.
        """
        initial = self.normalise_value(baseline.initial_value) * cast_floats(
            baseline.constant_table, self.dtype
        )
        return jnp.where(
            table == initial,
            baseline.initial_value * baseline.constant_table,
            self.baseline * baseline.constant_table + self.unit * table.astype(float),
        )


def make_identity(dtype: str) -> Normalisation:
    """Returns the normalisation that only casts to `dtype`."""
    zero = jnp.float64(0)
    return Normalisation(baseline=zero, cost_offset=zero, unit=jnp.float64(1), dtype=dtype)


def fit_normalisation(mdp: MDP, baseline: Baseline, dtype: str) -> Normalisation:
    """Returns the normalisation around `baseline`. It does not depend on the attack."""
    cost_offset = jnp.float64(baseline.value) * (1 - mdp.discount)
    distances = jnp.where(mdp.probability > 0, jnp.abs(mdp.sign * mdp.payoff - cost_offset), 0)
    significant = distances > CANCELLATION_TOLERANCE * jnp.abs(cost_offset)
    unit = jnp.clip(1.0, jnp.where(significant, distances, jnp.inf).min(), distances.max())
    unit = jnp.where(significant.any(), unit, jnp.where(cost_offset == 0, 1, jnp.abs(cost_offset)))
    unit = jnp.maximum(
        unit, jnp.abs(jnp.subtract(baseline.initial_value, baseline.value)) / _MAX_INITIAL_VALUE
    )
    bits = jax.lax.bitcast_convert_type(unit, jnp.int64) & _EXPONENT_MASK
    return Normalisation(
        baseline=jnp.float64(baseline.value),
        cost_offset=cost_offset,
        unit=jax.lax.bitcast_convert_type(bits, jnp.float64),
        dtype=dtype,
    )


def compute_lower_median(
    values: Float[Array, " *shape"], mask: Bool[Array, " *shape"]
) -> Float[jax.Array, ""]:
    """Returns the lower median of `values[mask]`, or infinity if `mask` is empty."""
    ordered = jnp.sort(jnp.where(mask, values, jnp.inf).ravel(), stable=False)
    return ordered[jnp.maximum(mask.sum() - 1, 0) // 2]


def compute_typical_cost(
    costs: Float[Array, "states actions"], mask: Bool[Array, "states actions"]
) -> Float[jax.Array, ""]:
    """Returns the lower median over states of the lowest cost in `costs[states, actions]`."""
    best_costs = jnp.where(mask, costs, jnp.inf).min(-1)
    median, minimum = compute_lower_median(best_costs, mask.any(-1)), best_costs.min()
    # The median is itself a penalty if most states have only penalised actions.
    return jnp.where(jnp.abs(median) > _PENALTY_RATIO * jnp.abs(minimum), minimum, median)


def compute_baseline_value(
    costs: Float[Array, "states actions"],
    termination: Float[Array, "states actions"],
    mask: Bool[Array, "states actions"],
    discount: Float[ArrayLike, ""],
) -> Float[jax.Array, ""]:
    """Estimates the level of the values from the one-step costs, without solving the model.

    Args:
        costs: Expected costs `[states, actions]`.
        termination: Probabilities `[states, actions]` that the episode ends.
        mask: Mask `[states, actions]` of the pairs to include.
        discount: Discount factor.

    Returns:
        The lowest value of repeating one pair until the episode ends, with its cost raised to the
        typical cost. In a continuing model that is the typical cost / (1 - discount). At discount
        1 no pair counts as terminating less often than the mean pair.
    """
    raised = jnp.maximum(costs, compute_typical_cost(costs, mask))
    # Without a discount, repeating a pair that seldom or never terminates has an unbounded value.
    min_termination = jnp.where(discount == 1, (termination * mask).sum() / mask.sum(), 0)
    termination = jnp.maximum(termination, min_termination)
    return jnp.where(mask, raised / (1 - discount + discount * termination), jnp.inf).min()


def compute_termination(mdp: MDP) -> Float[Array, "states actions"]:
    """Returns the probabilities `[states, actions]` that the episode ends."""
    return (mdp.probability * mdp.terminates).sum(-1)


def cast_floats[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """Casts the floating-point leaves of `tree` to `dtype`."""

    def cast_leaf(leaf: ArrayLike) -> jax.Array:
        array = jnp.asarray(leaf)
        return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array

    return jax.tree.map(cast_leaf, tree)
