"""One model's transitions without padding, laid out on the host for batches of Bellman backups.

The available actions of a state occupy consecutive *slots*. Slots that remain repeat the first one,
so a minimum over slots needs no mask. Arrays of values have a trailing axis over the runs.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree, UInt32

from jaxrl_poison.spec import Array
from jaxrl_poison.tabular.exact.array_types import PairMask, Policy
from jaxrl_poison.tabular.exact.precision import EPSILON, MAX_EXACT_STATES

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Values = Float[jax.Array, "states runs"]
type SlotValues = Float[jax.Array, "slots states runs"]

_GATHER_COST = 6
"""A gathered multiply-add takes as long as this many in a dense matrix product."""
_MAX_DENSE_ENTRIES = 2**24
_MAX_UNROLLED_OUTCOMES = 32
_PRECONDITIONED_ITERATIONS = 25
"""The typical number of iterations that a solution takes with a `Preconditioner`."""
_ALWAYS_ITERATED_HORIZON = 32
_MAX_HORIZON = 1e4


class SparseRows(NamedTuple):
    """Transitions as lists of outcomes.

    Attributes:
        successor: Next states `[slots, outcomes, states]`.
        probability: Discounted probabilities, with the same shape.
    """

    successor: UInt32[Array, "slots outcomes states"]
    probability: Float[Array, "slots outcomes states"]


class DenseRows(NamedTuple):
    """Transitions as a matrix, which is faster if pairs have many successors.

    Attributes:
        matrix: Discounted probabilities `[pairs, states]` of the distinct pairs.
        row: The row `[slots, states]` of each slot.
    """

    matrix: Float[Array, "pairs states"]
    row: UInt32[Array, "slots states"]


class Preconditioner(NamedTuple):
    """The Jacobian of a reference policy, in the model whose self-transitions are eliminated.

    Actions that differ in how long they stay in a state differ much less in that model.

    Attributes:
        dwell_times: The expected discounted steps `[slots, states]` until the state changes.
        inverse: The inverse of I - discount P with each row multiplied by its dwell time.
    """

    dwell_times: Float[Array, "slots states"]
    inverse: Float[Array, "states states"]


class BackupOperator(NamedTuple):
    """The transitions of one model, and what accelerates value iteration on them.

    Attributes:
        transitions: The transitions of each slot.
        slot_pairs: The flat index `[slots, states]` of each slot's pair.
        pair_slots: The flat index `[states, actions]` of each available pair's slot.
        preconditioner: None if iteration is faster without one.
        extrapolation: discount / (1 - discount) if no episode ends, and otherwise 0.
        horizon: The model's horizon H.
        scale: A typical difference between payoffs. Each value is resolved relative to it.
    """

    transitions: SparseRows | DenseRows
    slot_pairs: UInt32[Array, "slots states"]
    pair_slots: UInt32[Array, "states actions"]
    preconditioner: Preconditioner | None
    extrapolation: float
    horizon: float
    scale: float


def build_backup_operator(
    matrix: csr_array, available: PairMask, policy: Policy, horizon: float, scale: float
) -> BackupOperator | None:
    """Selects the fastest layout and acceleration for a model.

    Args:
        matrix: Discounted transition probabilities `[states * actions, states]`.
        available: Mask `[states, actions]` of the available pairs.
        policy: Action indices `[states]` of a policy that is close to the solutions.
        horizon: The horizon H of those transitions.
        scale: A typical difference between payoffs.

    Returns:
        The operator, or None if the horizon is so long that factorising each run's systems is
        faster than value iteration in the worst case.
    """
    state_count, action_count = available.shape
    states, action_counts = np.arange(state_count), available.sum(-1)
    slots = np.arange(action_counts.max())[:, None]
    actions = np.argsort(~available, stable=True)[states, np.where(slots < action_counts, slots, 0)]
    slot_pairs = states * action_count + actions
    pair_slots = np.maximum(available.cumsum(-1) - 1, 0) * state_count + states[:, None]

    pairs, rows = np.unique(slot_pairs, return_inverse=True)
    outcome_count = max(1, np.diff(matrix.indptr).max())
    sparse_cost = _GATHER_COST * slot_pairs.size * outcome_count
    dense_cost = len(pairs) * state_count + _GATHER_COST * slot_pairs.size
    is_dense = dense_cost < min(sparse_cost, _MAX_DENSE_ENTRIES)
    backup_cost = dense_cost if is_dense else sparse_cost
    max_horizon = max(_ALWAYS_ITERATED_HORIZON, state_count**3 / (4 * backup_cost))
    if horizon > (max_horizon if state_count <= MAX_EXACT_STATES else _MAX_HORIZON):
        return None
    transitions = (
        DenseRows(matrix[pairs].toarray(), rows.astype(np.uint32))
        if is_dense
        else _list_outcomes(matrix, slot_pairs, outcome_count)
    )

    continuation = matrix.sum(1)[pairs]
    is_continuing = bool(np.ptp(continuation) <= 1e-12) and continuation[0] < 1
    extrapolation = float(continuation[0] / (1 - continuation[0])) if is_continuing else 0.0
    chain, preconditioner = matrix[states * action_count + policy], None
    max_sweeps = int(_PRECONDITIONED_ITERATIONS * (1 + state_count**2 / backup_cost))
    if state_count**2 <= _MAX_DENSE_ENTRIES and not _converges(chain, extrapolation, max_sweeps):
        stay_probability = matrix[slot_pairs.ravel(), np.tile(states, len(slots))]
        inverse = np.linalg.inv(np.eye(state_count) - chain.toarray()) * (1 - chain.diagonal())
        preconditioner = Preconditioner(
            1 / (1 - stay_probability.reshape(-1, state_count)), inverse
        )
    indices = slot_pairs.astype(np.uint32), pair_slots.astype(np.uint32)
    return BackupOperator(transitions, *indices, preconditioner, extrapolation, horizon, scale)


def _list_outcomes(
    matrix: csr_array, slot_pairs: Int[np.ndarray, "slots states"], outcome_count: int
) -> SparseRows:
    entries = matrix.indptr[slot_pairs][:, None] + np.arange(outcome_count)[:, None]
    entries = np.where(entries < matrix.indptr[slot_pairs + 1][:, None], entries, matrix.nnz)
    successor, probability = (
        np.append(table, 0)[entries] for table in (matrix.indices, matrix.data)
    )
    return SparseRows(successor.astype(np.uint32), probability)


def _converges(chain: csr_array, extrapolation: float, max_sweeps: int) -> bool:
    """Tests whether extrapolated iteration evaluates a policy within `max_sweeps` sweeps."""
    residual = np.random.default_rng(0).uniform(-1, 1, chain.shape[0])
    for _ in range(max_sweeps):
        residual = chain @ (residual - bool(extrapolation) * (residual.max() + residual.min()) / 2)
        if np.abs(residual).max() <= 64 * EPSILON:
            return True
    return False


def gather_rows(table: Float[jax.Array, "rows runs"], index: UInt32[Array, " *shape"]) -> jax.Array:
    """Computes `table[index]` for indices that are in bounds.

    Args:
        table: Array `[rows, runs]`.
        index: Row indices of any shape.

    Returns:
        Array `[*index.shape, runs]`.
    """
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def compute_next_values(operator: BackupOperator, values: Values) -> SlotValues:
    """Computes the discounted expected value of the next state.

    Args:
        operator: The transitions.
        values: Values `[states, runs]`.

    Returns:
        Array `[slots, states, runs]`.
    """
    if isinstance(rows := operator.transitions, DenseRows):
        return gather_rows(jnp.matmul(rows.matrix, values), rows.row)
    return jax.lax.map(lambda slot: _sum_outcomes(slot, values, jnp.zeros_like(values)), rows)


def compute_residuals(
    operator: BackupOperator,
    costs: SlotValues,
    values: Values,
    weights: Float[Array, "slots states"] | None = None,
) -> Values:
    """Computes the residuals of the Bellman optimality equation.

    Args:
        operator: The transitions.
        costs: One-step costs `[slots, states, runs]`.
        values: Values `[states, runs]`.
        weights: Positive factors on the slots' residuals, which do not change the solution.

    Returns:
        The minimum over slots of the cost plus the next value minus the value, `[states, runs]`.
    """
    rows, next_values = operator.transitions, None
    slots: Array | SparseRows
    if isinstance(rows, DenseRows):
        next_values = jnp.matmul(rows.matrix, values)
        slots, unroll = rows.row, _MAX_UNROLLED_OUTCOMES
    else:
        slots, unroll = rows, max(1, _MAX_UNROLLED_OUTCOMES // rows.successor.shape[1])

    # XLA fuses unrolled gathers into one vectorised loop. A reduction is four times slower.
    def update_minimum(minimum: Values, inputs: PyTree) -> tuple[Values, None]:
        slot, cost, weight = inputs
        q = (
            _sum_outcomes(slot, values, cost)
            if next_values is None
            else cost + gather_rows(next_values, slot)
        )
        residuals = q - values if weight is None else weight[:, None] * (q - values)
        return jnp.where(residuals < minimum, residuals, minimum), None

    initial = jnp.full_like(values, jnp.inf)
    return jax.lax.scan(update_minimum, initial, (slots, costs, weights), unroll=unroll)[0]


def _sum_outcomes(slot: SparseRows, values: Values, initial: Values) -> Values:
    """Adds the expected next value of one slot to `initial`."""

    def add_outcome(total: Values, outcome: SparseRows) -> tuple[Values, None]:
        return total + outcome.probability[:, None] * gather_rows(values, outcome.successor), None

    return jax.lax.scan(add_outcome, initial, slot, unroll=_MAX_UNROLLED_OUTCOMES)[0]
