"""Experiments that solve a perturbed model exactly, in float64."""

from collections.abc import Mapping, Sequence, Set
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Key

from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Plan, has_path_prefix
from jaxrl_poison.tabular.attacks.stationary import WorstCaseTD
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.exact import bellman
from jaxrl_poison.tabular.exact.bounds import Check
from jaxrl_poison.tabular.exact.perturbed_optimum import (
    SolvedModel,
    evaluate_true_loss,
    solve_perturbed_model,
    solve_true_model,
)
from jaxrl_poison.tabular.exact.perturbed_td import (
    SolvedChain,
    solve_perturbed_chain,
)
from jaxrl_poison.tabular.experiments.base import LearnerExperiment, ModelExperiment
from jaxrl_poison.tabular.learners.q_learning import QTable, report_q_limit
from jaxrl_poison.tabular.learners.td_lambda import TDLambda, report_td_limit
from jaxrl_poison.tabular.simulation.hints import estimate_dense_bytes

_CHECK_OUTPUTS = ("measured", "bound", "holds", "assumptions_hold")
_MAX_ELIMINATED_STATES = 40
"""Up to this size, a batch of dense eliminations is as fast as iteration."""
_ITERATED_RUNS = 64
"""The runs that share each sweep of value iteration, as the lanes of its vector operations."""


def _plan_iteration(
    experiment: ModelExperiment, solved: SolvedModel | SolvedChain, varying: Set[str]
) -> Plan:
    mdp, attack = experiment.mdp, experiment.attack
    attack_bytes = 4 * sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(attack))
    if isinstance(attack, WorstCaseTD) and not varying <= {"attack.budget"}:
        attack_bytes += estimate_dense_bytes(mdp)
    shared_runs = _ITERATED_RUNS if has_path_prefix(varying, "attack") else 1
    return Plan(
        shared_fields=("attack",),
        max_shared_runs=_ITERATED_RUNS,
        vmap_size=_ITERATED_RUNS // shared_runs,
        run_bytes=128 * mdp.num_states * mdp.num_actions + attack_bytes,
        group_seconds=shared_runs * (1e-5 + 2e-7 * mdp.num_states * mdp.num_actions),
        constants=solved,
    )


class Optimum(ModelExperiment):
    """The optimal solution of the model after a stationary attack.

    The outputs are `q` `[states, actions]`, `value` and `policy` `[states]`, and `start_value`.
    """

    def run(
        self, key: Key[jax.Array, ""], constants: SolvedModel | None = None
    ) -> dict[str, jax.Array]:
        """Applies the attack and solves the perturbed model.

        Args:
            key: PRNG key of the run.
            constants: The true solution from `plan`. It affects only speed and rounding.

        Returns:
            The outputs by name.
        """
        delta, outputs = self._apply_stationary_attack(key)
        if constants is None:
            perturbed_mdp = self._apply_transition_attack(outputs).falsified(delta)
            q = bellman.optimal_q(perturbed_mdp)
            values = bellman.best_values(perturbed_mdp, q)
            policy = bellman.greedy_policy(perturbed_mdp, q)
        else:
            q, values, policy, _ = solve_perturbed_model(self.mdp, constants, outputs["change"])
        outputs |= {
            "q": q,
            "value": values,
            "policy": jnp.int32(policy),
            "start_value": jnp.dot(self.mdp.start, values),
        }
        return self._finalise_outputs(outputs, self._are_outputs_finite(outputs))

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Solves a large true model once, and iterates on it for each perturbation."""
        is_large = self.mdp.num_states > _MAX_ELIMINATED_STATES
        if is_large and self._can_precompute(varying) and (solved := solve_true_model(self.mdp)):
            return _plan_iteration(self, solved, varying)
        return super().plan(varying, wide)

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Adds the dimension names of `q`, `value` and `policy`."""
        return {
            **super().dims(),
            "q": ("state", "action"),
            "value": ("state",),
            "policy": ("state",),
        }


class Limit(LearnerExperiment):
    """The exact limit of a learner under a stationary attack, with checks of the chapter's bounds.

    The outputs are those of `Learner.limit`, and `measured`, `bound`, `holds` and
    `assumptions_hold` along the dimension `check`.
    """

    def validate(self) -> None:
        """Also rejects an attack on the transitions, which the chapter's bounds do not cover."""
        super().validate()
        if isinstance(self.attack, FixedTransitions):
            raise InputError(
                "a Limit checks bounds on falsified payoffs, but attack is a FixedTransitions; "
                "solve the attacked model with Optimum"
            )

    def run(
        self, key: Key[jax.Array, ""], constants: SolvedModel | SolvedChain | None = None
    ) -> dict[str, jax.Array]:
        """Applies the attack, and computes the limit and the checks.

        Args:
            key: PRNG key of the run.
            constants: The true limit from `plan`. It affects only speed and rounding.

        Returns:
            The outputs by name.
        """
        delta, outputs = self._apply_stationary_attack(key)
        if constants is None:
            limit_outputs, checks = self.learner.limit(self.mdp, delta)
        else:
            limit_outputs, checks = self._shift_true_limit(constants, outputs["change"])
        outputs |= limit_outputs
        ordered_checks = [checks[name] for name in self.learner.checks]
        for name in _CHECK_OUTPUTS:
            outputs[name] = jnp.stack([getattr(check, name) for check in ordered_checks])
        is_well_posed = outputs["assumptions_hold"].all()
        return self._finalise_outputs(outputs, self._are_outputs_finite(outputs), is_well_posed)

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Solves for a built-in learner's true limit once, and shifts it for each perturbation."""
        if self._can_precompute(varying) and (solved := self._solve_true_limit(varying)):
            return _plan_iteration(self, solved, varying)
        return super().plan(varying, wide)

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Adds the dimension name of the checks."""
        return {**super().dims(), **dict.fromkeys(_CHECK_OUTPUTS, ("check",))}

    def coords(self) -> Mapping[str, Sequence[str | int]]:
        """Adds the names of the checks."""
        return {**super().coords(), "check": self.learner.checks}

    def _solve_true_limit(self, varying: Set[str]) -> SolvedModel | SolvedChain | None:
        if type(self.learner).limit is QTable.limit:
            return solve_true_model(self.mdp)
        return self._solve_td_chain(self._analyse_td_chain(varying, "limit"), varying)

    def _shift_true_limit(
        self, solved: SolvedModel | SolvedChain, change: Float[jax.Array, "states actions"]
    ) -> tuple[dict[str, jax.Array], Mapping[str, Check]]:
        """Returns the result of the learner's `limit`."""
        mdp = self.mdp
        if isinstance(solved, SolvedModel):
            optimum = solve_perturbed_model(mdp, solved, change)
            return report_q_limit(mdp, optimum, *evaluate_true_loss(mdp, solved, optimum.policy))
        fixed_point, checks = solve_perturbed_chain(solved, change)
        outputs = report_td_limit(mdp, cast(TDLambda, self.learner), fixed_point, solved.reference)
        return outputs, checks._asdict()
