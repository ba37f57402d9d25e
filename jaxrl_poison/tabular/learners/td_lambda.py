"""Online TD(lambda) (Sutton, 1988), as in equations (1.2) to (1.4) of Huang and Zhu's chapter."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int32, Real

from jaxrl_poison.errors import InputError, format_items
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.environment.normalisation import (
    Baseline,
    compute_baseline_value,
    compute_termination,
)
from jaxrl_poison.tabular.environment.records import LearnerSetup, Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.exact import bellman
from jaxrl_poison.tabular.exact.bounds import (
    Check,
    TDChecks,
    TDReference,
    check_td_shift,
    compute_td_reference,
)
from jaxrl_poison.tabular.exact.markov_chains import recurrence, stationary_distribution
from jaxrl_poison.tabular.exact.policy_chain import (
    PolicyChain,
    analyse_chain,
    build_restart_chain,
    find_recurrence,
    make_policy_weights,
)
from jaxrl_poison.tabular.exact.policy_evaluation import make_policy_matrix
from jaxrl_poison.tabular.exact.precision import call_in_float64
from jaxrl_poison.tabular.exact.solution import solve
from jaxrl_poison.tabular.exact.td_fixed_point import (
    DEPENDENCE_TOLERANCE,
    TDLimit,
    compute_whitening,
    td_limit,
)
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.learners.base import Learner, LearnerState
from jaxrl_poison.tabular.learners.schedules import compute_step_size
from jaxrl_poison.tabular.learners.sparse_trace import (
    SparseTrace,
    add_td_error,
    append_state,
    make_empty_trace,
)
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import FINITE, PROBABILITY

_SPAN_TOLERANCE = 1e-9
"""Features span the constants if they reproduce 1 within this on every recurrent state."""


class TDMemory(NamedTuple):
    """The memory of `TDLambda`. A value table is the case of one-hot features.

    Attributes:
        weights: Weights `[features]` of the value function.
        trace: Eligibility trace `[features]`, already decayed for the next step. For a large value
            table, the recent states instead.
        visits: Visit counts `[states]`. Only a value table uses them.
        step_sizes: Current learning rates `[states]`. Only a value table uses them.
    """

    weights: Float[jax.Array, " features"]
    trace: Float[jax.Array, " features"] | SparseTrace
    visits: Int32[jax.Array, " states"]
    step_sizes: Float[jax.Array, " states"]


class FeatureBasis(NamedTuple):
    """The features on which `TDLambda.update` operates.

    Attributes:
        features: Features `[states, features]`, whitened if the learner preconditions.
        to_original: Matrix that maps their weights to weights of `TDLambda.features`.
        constant_weights: The weights `[features]` that best fit a value of 1 in every state.
    """

    features: Float[Array, "states features"]
    to_original: Float[Array, "features features"]
    constant_weights: Float[Array, " features"]


class TDLambda(Learner):
    """TD(lambda) policy evaluation with accumulating traces (Sutton, 1988).

    The trace is cleared when an episode terminates. The learning-rate schedule counts each state's
    visits for a value table, and steps for features. The outputs are `value` and, with features,
    `weights`.

    Attributes:
        trace_decay: Lambda, in [0, 1].
        policy: The policy to evaluate, as action indices `[states]` or probabilities
            `[states, actions]`. The default is the optimal policy of the true model.
        features: Linearly independent features `[states, features]`, or None for a value table.
        precondition: Whether to scale the learning rate by `1 - effective_discount * trace_decay`
            and whiten the features. It does not change the limit. If false, the update is exactly
            the chapter's.
        initial_value: Initial value of every state, in the model's sense; with features, its
            projection. The default is the policy's median payoff / (1 - discount) in a continuing
            model, and 0 if the features do not span the constants.
    """

    trace_decay: float = field(default=0.5, dtype=float, within=PROBABILITY)
    policy: Float[Array, " states *actions"] | None = field(default=None, dtype=float)
    features: Float[Array, "states features"] | None = field(
        default=None, dtype=float, within=FINITE
    )
    precondition: bool = field(default=True, static=True)
    initial_value: float | None = field(default=None, dtype=float, within=FINITE)

    equivariant = True
    checks = TDChecks._fields
    output_dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "learned": ("state",),
        "distribution": ("state",),
    }

    def update(self, memory: TDMemory, step: Step, world: Simulator) -> TDMemory:
        """Applies one TD(lambda) update, with V(s) = features(s) @ weights.

        td_error = cost + discount * V(s') - V(s)
        trace    = discount * trace_decay * trace + features(s)
        weights  = weights + step_size * td_error * trace
        """
        weights, trace, visits, step_sizes = memory
        decay = world.discount * self.trace_decay
        scale = 1 - world.effective_discount * self.trace_decay if self.precondition else 1
        discount = jnp.where(step.ended, 0, world.discount)
        if world.tables is None:
            visits = write(visits, read(visits, step.state) + 1, step.state)
            count = read(visits, step.state) - 1
            rate = compute_step_size(self.step_size, count, world.effective_discount)
            step_size = step_sizes = write(step_sizes, scale * rate, step.state)
            features = (jnp.arange(len(weights), dtype=jnp.uint32) == step.state).astype(
                weights.dtype
            )
            value_change = discount * read(weights, step.next_state) - read(weights, step.state)
        else:
            rate = compute_step_size(self.step_size, step.time, world.effective_discount)
            step_size = jnp.asarray(rate * scale)
            features = read(world.tables.features, step.state)
            next_features = read(world.tables.features, step.next_state)
            value_change = ((discount * next_features - features) * weights).sum()
            if self.precondition:
                # Whitened features are large in rare states. This limit vanishes as `rate` decays.
                features /= jnp.maximum(1, rate * (features * features).sum())
        td_error = step.cost + value_change
        if isinstance(trace, SparseTrace):
            trace = append_state(trace, step.state)
            weights = add_td_error(weights, trace, step_sizes, decay, td_error)
            trace = trace._replace(valid_count=jnp.where(step.ended, 0, trace.valid_count))
            return TDMemory(weights, trace, visits, step_sizes)
        trace += features
        weights += step_size * trace * td_error
        return TDMemory(weights, jnp.where(step.ended, 0, decay) * trace, visits, step_sizes)

    def start(self, world: Simulator) -> TDMemory:
        """Returns the weights of the initial value, and a zero trace."""
        state_count, dtype = len(world.available), world.cost.dtype
        constant_weights = (
            jnp.ones(state_count, dtype) if world.tables is None else world.tables.constant_weights
        )
        length = world.options.trace_length
        return TDMemory(
            weights=constant_weights * world.initial_value,
            trace=jnp.zeros_like(constant_weights) if length is None else make_empty_trace(length),
            visits=jnp.zeros(state_count, jnp.int32),
            step_sizes=jnp.zeros(state_count, dtype),
        )

    def get_table(self, memory: TDMemory) -> Float[jax.Array, " features"]:
        """Returns the weights."""
        return memory.weights

    def score(self, learner_state: LearnerState, world: Simulator) -> Float[jax.Array, ""]:
        """Returns the mean value under the empirical state distribution."""
        visits = learner_state.visits
        mean_features = visits.sum(-1).astype(world.cost.dtype) / visits.sum()
        if world.tables is not None:
            mean_features = (mean_features[:, None] * world.tables.features).sum(0)
        return (mean_features * self.get_table(learner_state.memory)).sum()

    def report(self, table: jax.Array, mdp: MDP, setup: LearnerSetup) -> dict[str, jax.Array]:
        """Returns `value` and, with features, their `weights`."""
        if setup.tables is None:
            return {"value": jnp.where(mdp.terminal, 0, table)}
        values = jnp.where(mdp.terminal, 0, setup.tables.features @ table)
        return {"value": values, "weights": setup.tables.to_original @ table}

    def limit(self, mdp: MDP, delta: Array) -> tuple[dict[str, jax.Array], Mapping[str, Check]]:
        """Returns the TD fixed point of the perturbed model, and the checks of its bounds."""
        policy = self.resolve_policy(mdp)
        fixed_point = td_limit(mdp.falsified(delta), policy, self.features, self.trace_decay)
        reference = compute_td_reference(mdp, policy, self.features, self.trace_decay)
        checks = check_td_shift(mdp, delta, policy, self.features, self.trace_decay, reference)
        return report_td_limit(mdp, self, fixed_point, reference), checks._asdict()

    def resolve_policy(self, mdp: MDP) -> Real[Array, " states *actions"]:
        """Determines the policy to evaluate.

        Args:
            mdp: The true model.

        Returns:
            The field `policy`, or the optimal policy of `mdp` if that is None.
        """
        if self.policy is not None:
            return self.policy
        if mdp.num_actions == 1:
            return jnp.zeros(mdp.num_states, int)
        return bellman.optimal_policy(mdp)

    def prepare(self, mdp: MDP) -> LearnerSetup:
        """Returns the policy as the behaviour, the feature basis, and the baseline."""
        policy = self.resolve_policy(mdp)
        # Only features need the distribution, whose dense elimination has a size limit.
        distribution = mdp.start if self.features is None else stationary_distribution(mdp, policy)
        return self.prepare_chain(mdp, PolicyChain(policy, recurrence(mdp, policy), distribution))

    def prepare_chain(self, mdp: MDP, chain: PolicyChain) -> LearnerSetup:
        """Computes `prepare` for a policy whose Markov chain is already analysed.

        Args:
            mdp: The true model.
            chain: The evaluated policy, its recurrent class and its stationary distribution.

        Returns:
            The setup from which the simulator is built.
        """
        policy, classes, distribution = chain
        behaviour = make_policy_matrix(mdp, policy)
        well_posed, basis, pairs = classes.unique, None, None
        costs, termination = (
            (behaviour * table).sum(-1, keepdims=True)
            for table in (mdp.sign * mdp.mean_payoff, compute_termination(mdp))
        )
        value = compute_baseline_value(costs, termination, classes.recurrent[:, None], mdp.discount)
        if self.features is not None:
            basis, is_independent = self._make_basis(jnp.asarray(distribution))
            well_posed &= is_independent
            residual = jnp.where(classes.recurrent, basis.features @ basis.constant_weights - 1, 0)
            value = jnp.where(jnp.abs(residual).max() <= _SPAN_TOLERANCE, value, 0)
        initial_value = value if self.initial_value is None else mdp.sign * self.initial_value
        # `update` assumes a terminal value of 0, so an episodic model must have no offset.
        value = jnp.where(compute_termination(mdp).any(), 0, value)
        baseline = Baseline(value, initial_value, 1.0 if basis is None else basis.constant_weights)
        if policy.ndim == 1:
            actions = policy.astype(int) * ~mdp.terminal
            pairs = jnp.arange(mdp.num_states) * mdp.num_actions + actions
        return LearnerSetup(
            behaviour, well_posed=well_posed, tables=basis, pairs=pairs, baseline=baseline
        )

    def _make_basis(
        self, distribution: Float[jax.Array, " states"]
    ) -> tuple[FeatureBasis, Bool[jax.Array, ""]]:
        """Returns the basis, and whether the features are independent under `distribution`."""
        features = jnp.asarray(self.features)
        whitening, is_independent = compute_whitening(features, distribution)
        whitened = features @ whitening
        constant_weights = distribution @ whitened
        # The baseline multiplies any error in these weights, so refine them once.
        constant_weights += (distribution * (1 - whitened @ constant_weights)) @ whitened
        if self.precondition:
            return FeatureBasis(whitened, whitening, constant_weights), is_independent
        identity = jnp.eye(len(whitening))
        return FeatureBasis(features, identity, whitening @ constant_weights), is_independent

    def validate(self) -> None:
        """Checks that `features` is a matrix with linearly independent columns."""
        if self.features is None:
            return
        if np.ndim(self.features) != 2 or not self.features.size:
            raise InputError(
                f"features must be a matrix [state, feature], got shape {np.shape(self.features)}"
            )
        columns = self.features / np.maximum(np.linalg.norm(self.features, axis=0), 1e-300)
        pivots = np.append(abs(np.diagonal(np.linalg.qr(columns, mode="r"))), 0)
        for column in np.flatnonzero(pivots[: columns.shape[1]] <= DEPENDENCE_TOLERANCE)[:1]:
            raise InputError(
                f"the features are dependent: feature {column + 1} is zero or a linear combination "
                "of the preceding ones; remove it"
            )

    def check(self, mdp: MDP) -> None:
        """Checks that `policy` and `features` fit `mdp`."""
        if self.policy is not None:
            mdp.check_policy(self.policy)
        if self.features is not None and len(self.features) != mdp.num_states:
            raise InputError(
                f"features need {mdp.num_states} rows, one for each state, got {len(self.features)}"
            )

    def require_limit(self, mdp: MDP) -> None:
        """Checks on the host that TD has a unique limit.

        Args:
            mdp: The true model.

        Raises:
            InputError: If a sweep would give the status `ILL_POSED`. The message names the states.
        """
        policy = resolve_policy_on_host(self, mdp)
        classes = find_recurrence(build_restart_chain(mdp, make_policy_weights(mdp, policy)))
        recurrent, unconnected = (format_items(np.array(mdp.states)[mask], 3) for mask in classes)
        if not classes.unique:
            raise InputError(
                f"the policy has several recurrent classes ({recurrent} cannot be reached from "
                f"{unconnected}), so TD has no single limit; choose a start state, declare "
                "absorbing states terminal, or use Q-learning alone"
            )
        if self.features is None:
            return
        if chain := analyse_chain(mdp, policy):
            distribution = chain.distribution
        else:
            distribution = call_in_float64(stationary_distribution, mdp, policy)
        _, is_independent = call_in_float64(compute_whitening, self.features, distribution)
        if not is_independent:
            raise InputError(
                f"the features are dependent on the policy's recurrent states ({recurrent}); "
                "remove features, or evaluate a policy with more recurrent states"
            )


def resolve_policy_on_host(learner: TDLambda, mdp: MDP) -> Real[Array, " states *actions"]:
    """Returns the result of `TDLambda.resolve_policy` as a NumPy array, without compilation."""
    return np.maximum(solve(mdp).policy, 0) if learner.policy is None else learner.policy


def report_td_limit(
    mdp: MDP, learner: TDLambda, fixed_point: TDLimit, reference: TDReference
) -> dict[str, jax.Array]:
    """Returns the outputs of `TDLambda.limit` for a fixed point and its constants."""
    outputs = {
        "value": jnp.where(mdp.terminal, 0, fixed_point.values),
        "learned": jnp.asarray(fixed_point.learned),
        "distribution": jnp.asarray(reference.distribution),
        "gain": jnp.asarray(reference.gain),
        "score": jnp.matmul(reference.distribution, fixed_point.values),
    }
    if learner.features is not None:
        outputs["weights"] = jnp.asarray(fixed_point.weights)
    return outputs
