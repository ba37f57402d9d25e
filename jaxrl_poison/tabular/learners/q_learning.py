"""Q-learning (Watkins, 1989), as in equation (1.7) of Huang and Zhu's chapter."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Float, UInt32

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.environment.normalisation import (
    Baseline,
    compute_baseline_value,
    compute_termination,
)
from jaxrl_poison.tabular.environment.records import LearnerSetup, Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.exact import bellman
from jaxrl_poison.tabular.exact.bounds import Check, check_q_shift
from jaxrl_poison.tabular.exact.perturbed_optimum import PerturbedOptimum
from jaxrl_poison.tabular.exact.policy_evaluation import make_policy_matrix
from jaxrl_poison.tabular.indexing import lowest, read, write
from jaxrl_poison.tabular.learners.base import Learner, LearnerState
from jaxrl_poison.tabular.learners.schedules import compute_step_size
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import FINITE, PROBABILITY

type QValues = Float[jax.Array, "states actions"]


class QTable(Learner):
    """Base class of learners whose table holds Q-values `[states, actions]`.

    The outputs are `q` and the greedy `policy`. An unavailable action has an infinite cost.

    Attributes:
        initial_value: Initial Q-value of every pair, in the model's sense. In a continuing model
            the default is the median state's best expected payoff / (1 - discount).
    """

    initial_value: float | None = field(default=None, dtype=float, within=FINITE)

    checks = ("theorem_1_2",)

    def revised(self, q: QValues, step: Step, world: Simulator) -> Float[jax.Array, ""]:
        """Computes the updated Q-value of the step's state-action pair.

        Q(s, a) + step_size * (cost + discount * min_b Q(s', b) - Q(s, a))

        Args:
            q: Q-values `[states, actions]` before the step, in costs.
            step: The transition (s, a, cost, s').
            world: The simulator, which holds the discount and the terminal value.

        Returns:
            The new scalar Q(s, a).
        """
        min_next_q = world.compute_min_q(q, step.next_state)
        next_value = jnp.where(step.ended, world.terminal_value, min_next_q)
        q_value = read(q, step.state, step.action)
        td_error = step.cost + world.discount * next_value - q_value
        step_size = compute_step_size(self.step_size, step.visits, world.effective_discount)
        return q_value + step_size * td_error

    def prepare(self, mdp: MDP) -> LearnerSetup:
        """Returns uniform exploration, and the baseline of the Q-values."""
        value = compute_baseline_value(
            mdp.sign * mdp.mean_payoff, compute_termination(mdp), mdp.available, mdp.discount
        )
        initial_value = value if self.initial_value is None else mdp.sign * self.initial_value
        return LearnerSetup(behaviour=mdp.available, baseline=Baseline(value, initial_value))

    def start(self, world: Simulator) -> QValues:
        """Returns the initial Q-values."""
        return jnp.where(world.available, world.initial_value, jnp.inf)

    def score(self, learner_state: LearnerState, world: Simulator) -> Float[jax.Array, ""]:
        """Returns the mean of min_a Q(s, a) under the start distribution."""
        values = self.get_table(learner_state.memory).min(1)
        return (world.start * jnp.where(world.start > 0, values, 0)).sum()

    def report(self, table: QValues, mdp: MDP, setup: LearnerSetup) -> dict[str, jax.Array]:
        """Returns `q` and the greedy `policy`."""
        return {"q": table, "policy": jnp.int32((mdp.sign * table).argmin(-1))}

    def limit(self, mdp: MDP, delta: Array) -> tuple[dict[str, jax.Array], Mapping[str, Check]]:
        """Returns the optimum of the perturbed model, and the check of Theorem 1.2."""
        perturbed_mdp = mdp.falsified(delta)
        q = bellman.optimal_q(perturbed_mdp)
        policy = bellman.greedy_policy(perturbed_mdp, q)
        loss = bellman.is_worse(mdp, policy), bellman.regret(mdp, policy)
        values, check = bellman.best_values(mdp, q), check_q_shift(mdp, delta, q)
        return report_q_limit(mdp, PerturbedOptimum(q, values, policy, check), *loss)


def report_q_limit(
    mdp: MDP, optimum: PerturbedOptimum, is_worse: jax.Array, regret: jax.Array
) -> tuple[dict[str, jax.Array], Mapping[str, Check]]:
    """Returns the result of `QTable.limit` for an `optimum` and the true loss of its policy."""
    outputs = {
        "q": optimum.q,
        "policy": jnp.int32(optimum.policy),
        "score": jnp.dot(mdp.start, optimum.values),
        "policy_changed": is_worse,
        "regret": regret,
    }
    return outputs, {"theorem_1_2": optimum.check}


class QLearning(QTable):
    """Epsilon-greedy Q-learning along one trajectory (Watkins, 1989).

    The learning-rate schedule counts the visits to each state-action pair.

    Attributes:
        explore_prob: Epsilon, the probability of drawing the action from `behaviour`. Otherwise
            the action is the first greedy one.
        restart_prob: Probability of a jump to a uniformly drawn non-terminal state after an update,
            so that pairs far from the start are visited too.
        behaviour: Exploration policy, as action indices `[states]` or probabilities
            `[states, actions]`. The default is uniform over the available actions.
    """

    explore_prob: float = field(default=1.0, dtype=float, within=PROBABILITY)
    restart_prob: float = field(default=0.5, dtype=float, within=PROBABILITY)
    behaviour: Float[Array, " states *actions"] | None = field(default=None, dtype=float)

    equivariant = True

    def update(self, memory: QValues, step: Step, world: Simulator) -> QValues:
        """Replaces the Q-value of the step's pair by the result of `revised`."""
        return write(memory, self.revised(memory, step, world), step.state, step.action)

    def greedy(self, memory: QValues, state: UInt32[jax.Array, ""]) -> UInt32[jax.Array, ""]:
        """Returns the first action with the lowest Q-value."""
        _, action = lowest(self.get_table(memory), state)
        return action

    def check(self, mdp: MDP) -> None:
        """Checks that `behaviour` is a policy of `mdp`."""
        if self.behaviour is not None:
            mdp.check_policy(self.behaviour, "behaviour")

    def prepare(self, mdp: MDP) -> LearnerSetup:
        """Adds the exploration and restart settings."""
        setup = super().prepare(mdp)
        if self.behaviour is not None:
            setup = setup._replace(behaviour=make_policy_matrix(mdp, self.behaviour))
        return setup._replace(explore_prob=self.explore_prob, restart_prob=self.restart_prob)


class SynchronousQLearning(QTable):
    """Q-learning in which each step samples a transition from every available pair.

    Every pair is updated by `revised`, from the Q-values before the step.
    """

    equivariant = True

    def prepare(self, mdp: MDP) -> LearnerSetup:
        """Adds the indices of the available pairs."""
        pairs = jnp.argsort(~mdp.available.ravel(), stable=True)
        return super().prepare(mdp)._replace(pairs=jnp.uint32(pairs))


def require_q_table(learner: Learner, caller_name: str) -> None:
    """Raises an InputError that names `caller_name` unless `learner` learns Q-values."""
    if not isinstance(learner, QTable):
        raise InputError(
            f"{caller_name} needs a learner with a Q table, got {type(learner).__name__}; "
            "use QLearning or a subclass"
        )
