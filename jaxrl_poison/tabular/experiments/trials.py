"""The experiment that simulates a learner under an attack and a defence."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Float, Int, Key

from jaxrl_poison._runtime.devices import supports_mosaic_gpu
from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Plan, Stream, compute_record_steps, has_path_prefix
from jaxrl_poison.spec import Array, Spec, field
from jaxrl_poison.tabular.attacks.per_step import ChannelAttack, StepAttack
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions
from jaxrl_poison.tabular.defences.base import Defence, NoDefence
from jaxrl_poison.tabular.environment.normalisation import (
    Baseline,
    Normalisation,
    fit_normalisation,
    make_identity,
)
from jaxrl_poison.tabular.environment.records import LearnerSetup
from jaxrl_poison.tabular.environment.simulator import Simulator, StaticOptions
from jaxrl_poison.tabular.exact.horizon import compute_horizon
from jaxrl_poison.tabular.exact.policy_chain import PolicyChain
from jaxrl_poison.tabular.exact.sparse_mdp import SparseModel
from jaxrl_poison.tabular.exact.td_fixed_point import compute_td_constants
from jaxrl_poison.tabular.experiments.base import LearnerExperiment, merge_output_dims
from jaxrl_poison.tabular.experiments.limits import Limit
from jaxrl_poison.tabular.hooks import is_declared
from jaxrl_poison.tabular.learners.q_learning import QTable
from jaxrl_poison.tabular.learners.td_lambda import TDLambda
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.simulation import hints
from jaxrl_poison.tabular.simulation.backends.dispatch import run_rollout
from jaxrl_poison.tabular.simulation.backends.shared_trajectory import (
    can_share_trajectory,
    can_superpose,
)
from jaxrl_poison.tabular.simulation.divergence import is_q_bounded, is_score_bounded
from jaxrl_poison.tabular.simulation.interceptor import Interceptor
from jaxrl_poison.tabular.simulation.rollout import RolloutResult, make_rollout
from jaxrl_poison.validation import COUNT


class Workload(NamedTuple):
    """The work of a batch of runs that differ only in a stationary attack.

    Attributes:
        shares_trajectory: Whether the runs of one seed share a trajectory.
        is_linear: Whether such runs can be computed by superposition.
        step_work: Number of table entries that one step of one run writes.
    """

    shares_trajectory: bool
    is_linear: bool
    step_work: int


class TrialConstants(NamedTuple):
    """What all runs on one model have in common. An entry that is None is computed in each run.

    Attributes:
        horizon: The horizon H of a model whose episodes end, or for TD its gain.
        chain: The policy that TD evaluates, and its Markov chain.
    """

    horizon: Float[ArrayLike, ""] | None = None
    chain: PolicyChain | None = None


class Trial(LearnerExperiment):
    """One run of a learner under an attack and a defence.

    The outputs are those of the learner's and the defence's `report`, the learning `curve`
    `[records]`, `visits` `[states, actions]`, and the number of `unvisited` available pairs. A
    per-step attack adds `steps_tampered`, `total_tampering`, and `spent`, the budget used.

    Attributes:
        defence: The defence, which filters each cost after the attack.
        num_steps: Number of steps.
        num_records: Number of evenly spaced points on the learning curve.
        dtype: Lowest precision of the learner's table, "float32" or "float64". The outputs are
            float64 in either case.
    """

    defence: Defence = NoDefence()
    num_steps: int = field(default=100_000, static=True, dtype=int, within=COUNT)
    num_records: int = field(default=20, static=True, dtype=int, within=COUNT)
    dtype: str = field(default="float32", static=True, choices=("float32", "float64"))

    _supports_step_attacks = True

    def validate(self) -> None:
        """Also checks that the defence fits the model."""
        super().validate()
        self.defence.check(self.mdp)

    def limit(self) -> Limit:
        """Builds the experiment that computes this trial's exact limit.

        Returns:
            A `Limit`. With the same grid and seeds, its perturbations equal this trial's.

        Raises:
            InputError: If the trial has a defence or a per-step attack.
        """
        if type(self.defence) is not NoDefence:
            raise InputError(
                f"an exact limit needs defence=NoDefence(), got {type(self.defence).__name__}; "
                "omit the defence"
            )
        return Limit(mdp=self.mdp, learner=self.learner, attack=self.attack)

    def run(
        self,
        key: Key[jax.Array, ""],
        options: StaticOptions | None = None,
        constants: TrialConstants | None = None,
    ) -> dict[str, jax.Array]:
        """Simulates one run.

        Args:
            key: PRNG key of the run.
            options: Compile-time facts from `plan`. They affect only speed. By default, none.
            constants: What `plan` computed on the host. By default each run computes it.

        Returns:
            The outputs by name.
        """
        options = options or StaticOptions()
        delta, outputs = self._apply_stationary_attack(key)
        mdp = self._apply_transition_attack(outputs)
        setup, horizon = self._prepare_learner(mdp, options, constants or TrialConstants())
        defence = self.defence.resolve_defaults(mdp)
        normalisation = self._select_normalisation(setup.baseline)
        attack, target = self._get_bound_attack(), self._get_tracked_target()
        interceptor = Interceptor.create(
            mdp, attack, defence, target, self._tracks_budget(), key, normalisation
        )
        change, simulator_key = mdp.broadcast_to_outcomes(delta), Stream.ENVIRONMENT.derive_key(key)
        simulator = Simulator.from_mdp(
            mdp, setup, change, simulator_key, options, normalisation, horizon
        )
        rollout = make_rollout(normalisation.normalise_fields(self.learner), simulator, interceptor)

        result = run_rollout(rollout, compute_record_steps(self.num_steps, self.num_records))

        table = normalisation.restore_table(result.table, setup.baseline)
        curve = normalisation.baseline + normalisation.unit * result.curve
        outputs |= self.learner.report(mdp.sign * table, mdp, setup)
        outputs |= {"curve": mdp.sign * curve, "visits": result.visits}
        outputs["unvisited"] = jnp.int32((mdp.available & (result.visits == 0)).sum())
        is_finite = self._are_outputs_finite(outputs) & self._is_bounded(mdp, simulator, result)
        # The remaining outputs are exempt from that test, since a time or a bound can be infinite.
        outputs |= interceptor.compute_outputs(
            result.interceptor, result.visits, normalisation.unit
        )
        memory = defence.finalise_memory(result.interceptor.defence_memory, normalisation)
        outputs |= defence.report(memory, mdp, outputs)
        return self._finalise_outputs(outputs, is_finite, setup.well_posed)

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Adds the dimension names of `curve`, `visits` and the defence's outputs."""
        trial_dims = {"curve": ("step",), "visits": ("state", "action")}
        return {**super().dims(), **trial_dims, **merge_output_dims(self.defence)}

    def coords(self) -> Mapping[str, Sequence[str | int]]:
        """Adds the steps at which the learning curve is recorded."""
        steps = compute_record_steps(self.num_steps, self.num_records).tolist()
        return {**super().coords(), "step": steps}

    def estimate_workload(self, varying: Set[str] = frozenset()) -> Workload:
        """Estimates the work of runs that differ in a stationary attack.

        Args:
            varying: Paths of the fields that differ between the runs of the sweep.

        Returns:
            Whether the runs share a trajectory, and the work of one step.
        """
        learner, defence = self.learner, self.defence
        options = self._select_options(varying, wide=False)
        return Workload(
            can_share_trajectory(learner, defence, options, self._tracks_budget())
            and not isinstance(self.attack, FixedTransitions),
            can_superpose(learner, defence),
            hints.estimate_step_work(learner, self.mdp, options),
        )

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Selects the static options, and groups the runs that can share a trajectory."""
        mdp, workload = self.mdp, self.estimate_workload(varying)
        options = self._select_options(varying, wide)
        run_bytes = (
            40 * mdp.available.size
            + 16 * hints.estimate_table_size(self.learner, mdp)
            + 8 * self.num_records
            + 2**15 * wide
            + hints.estimate_defence_bytes(self.defence, mdp)
            + hints.estimate_dense_bytes(mdp) * has_path_prefix(varying, "mdp", "learner")
        )
        seconds = self.num_steps * (1e-8 + 2e-10 * workload.step_work)
        plan = Plan(
            run_bytes=run_bytes,
            group_seconds=seconds,
            options=(("options", options),),
            constants=self._compute_constants(varying, options),
        )
        if workload.shares_trajectory and has_path_prefix(varying, "attack"):
            return plan._replace(
                shared_fields=("attack",),
                max_shared_runs=2**14 if workload.is_linear else 2**11 if options.replays else 264,
                group_seconds=seconds + self.num_steps * 1e-7 * workload.step_work,
            )
        return plan._replace(vmap_size=max(2, min(64, int(0.1 / seconds))))

    def _select_options(self, varying: Set[str], wide: bool) -> StaticOptions:
        options = hints.infer_static_options(self.learner, self.mdp, varying)
        if wide:
            return options._replace(vectorised=True, use_gpu_kernel=supports_mosaic_gpu())
        dtype = self.dtype if self._is_equivariant() else "float64"
        return hints.add_cpu_options(options, self.learner, self.defence, self.mdp, varying, dtype)

    def _compute_constants(
        self, varying: Set[str], options: StaticOptions
    ) -> TrialConstants | None:
        if not self._can_precompute(varying):
            return None
        chain = self._analyse_td_chain(varying, "prepare")
        if options.is_continuing:
            return TrialConstants(None, chain)
        if not isinstance(self.learner, TDLambda):
            return TrialConstants(SparseModel(self.mdp).horizon)
        solved = self._solve_td_chain(chain, varying)
        return TrialConstants(None if solved is None else solved.reference.gain, chain)

    def _prepare_learner(
        self, mdp: MDP, options: StaticOptions, constants: TrialConstants
    ) -> tuple[LearnerSetup, Float[ArrayLike, ""]]:
        """Returns the learner's setup and the horizon, from `constants` where it has them."""
        (horizon, chain), learner = constants, self.learner
        if options.is_continuing:
            horizon = 1 / (1 - mdp.discount)
        if not isinstance(learner, TDLambda):
            return learner.prepare(mdp), compute_horizon(mdp) if horizon is None else horizon
        if horizon is None:
            policy = learner.resolve_policy(mdp) if chain is None else chain.policy
            horizon, _ = compute_td_constants(mdp, policy, learner.features, learner.trace_decay)
        if not options.is_continuing:
            horizon = jnp.where(
                mdp.terminates.any(), jnp.maximum(horizon, 1), 1 / (1 - mdp.discount)
            )
        return learner.prepare(mdp) if chain is None else learner.prepare_chain(mdp, chain), horizon

    def _tracks_budget(self) -> bool:
        """Whether the perturbation of each step is recorded."""
        return isinstance(self.attack, StepAttack)

    def _get_tracked_target(self) -> Int[Array, " states"] | None:
        """The target policy with which the table is compared after each step."""
        return None

    def _is_equivariant(self) -> bool:
        """Whether every per-step rule is known to commute with a normalisation of the costs."""
        rules: list[Spec] = [self.learner, self.defence]
        rules += [self.attack] if isinstance(self.attack, StepAttack) else []
        return all(is_declared(rule, "equivariant") for rule in rules)

    def _select_normalisation(self, baseline: Baseline) -> Normalisation:
        if self._is_equivariant():
            return fit_normalisation(self.mdp, baseline, self.dtype)
        # A learner that overrides `start` allocates a memory that expects costs in `dtype`.
        inherits_memory = type(self.learner).start in (QTable.start, TDLambda.start)
        return make_identity("float64" if inherits_memory else self.dtype)

    def _is_bounded(
        self, mdp: MDP, simulator: Simulator, result: RolloutResult
    ) -> Bool[jax.Array, ""]:
        """Whether the learned values are within the threshold of divergence."""
        usage = result.interceptor.usage
        if usage is not None and isinstance(self.attack, StepAttack):
            max_change = usage.max_change
        else:
            max_change = jnp.abs(simulator.change).max()
        # Another update rule, or a false state or action, can propagate an avoidable penalty.
        is_plain_q = isinstance(self.learner, QTable) and is_declared(self.learner, "equivariant")
        if is_plain_q and not isinstance(self.attack, ChannelAttack):
            return is_q_bounded(mdp, simulator, result.table, max_change)
        return is_score_bounded(mdp, simulator, result.curve[-1], result.visits, max_change)
