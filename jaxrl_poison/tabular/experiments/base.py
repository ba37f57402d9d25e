"""The validation, stationary attack and status that all tabular experiments have."""

import inspect
from collections.abc import Mapping, Sequence, Set
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool, Key

from jaxrl_poison.errors import InputError
from jaxrl_poison.experiment import Experiment, Plan, Status, Stream, has_path_prefix
from jaxrl_poison.tabular.attacks.base import AttackBase
from jaxrl_poison.tabular.attacks.per_step import StepAttack
from jaxrl_poison.tabular.attacks.stationary import Attack, NoAttack, Perturbation, apply_attack
from jaxrl_poison.tabular.attacks.transitions import FixedTransitions, apply_transition_attack
from jaxrl_poison.tabular.defences.base import Defence
from jaxrl_poison.tabular.exact.perturbed_td import SolvedChain, solve_true_chain
from jaxrl_poison.tabular.exact.policy_chain import PolicyChain, analyse_chain
from jaxrl_poison.tabular.exact.precision import require_float64
from jaxrl_poison.tabular.learners.base import Learner
from jaxrl_poison.tabular.learners.q_learning import QLearning
from jaxrl_poison.tabular.learners.td_lambda import TDLambda, resolve_policy_on_host
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.tabular.simulation.hints import estimate_dense_bytes

_CORE_CACHE_BYTES = 2**21


class ModelExperiment(Experiment):
    """Base class of experiments on a tabular model.

    Each has the output `status`. Under a stationary attack it also has `change`, the expected
    perturbation `[states, actions]`, and `spent`, the perturbation's norm.

    Attributes:
        mdp: The true model.
        attack: The attack.
    """

    mdp: MDP
    attack: AttackBase = NoAttack()

    float64 = True
    _supports_step_attacks: ClassVar[bool] = False

    def validate(self) -> None:
        """Checks the types of the components, and that the attack fits the model."""
        is_step_attack = isinstance(self.attack, StepAttack)
        if is_step_attack and not self._supports_step_attacks:
            raise InputError(
                f"attack {type(self.attack).__name__} acts at each step, so it has no exact limit; "
                "run it in a Trial or a Contest"
            )
        attack_type = StepAttack if is_step_attack else Attack
        types = {"mdp": MDP, "attack": attack_type, "learner": Learner, "defence": Defence}
        for name, expected in types.items():
            if name in self.field_metadata and not isinstance(
                value := getattr(self, name), expected
            ):
                raise InputError(f"{name} must be a tabular.{expected.__name__}, got {value!r:.60}")
        self._get_bound_attack().check(self.mdp)

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimension names of `change`."""
        return {"change": ("state", "action")}

    def coords(self) -> Mapping[str, Sequence[str | int]]:
        """Returns the labels of the states and the actions."""
        return {"state": self.mdp.states, "action": self.mdp.actions}

    def attrs(self) -> Mapping[str, str]:
        """Returns `sense`: whether the outputs are costs or rewards."""
        return {"sense": self.mdp.sense}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Batches as many exact solutions as fit in the cache of one core."""
        run_bytes = estimate_dense_bytes(self.mdp)
        batch_size = max(1, min(256, _CORE_CACHE_BYTES // run_bytes))
        shared_runs = batch_size if has_path_prefix(varying, "attack") else 1
        return Plan(
            shared_fields=("attack",),
            max_shared_runs=batch_size,
            vmap_size=1 if shared_runs > 1 else batch_size,
            run_bytes=run_bytes,
            group_seconds=shared_runs * (1e-5 + 1e-10 * self.mdp.num_states**3),
        )

    def _can_precompute(self, varying: Set[str]) -> bool:
        """Whether all runs have the transitions of `mdp`, and `run` accepts `Plan.constants`."""
        return (
            not has_path_prefix(varying, "mdp")
            and not isinstance(self.attack, FixedTransitions)
            and "constants" in inspect.signature(self.run).parameters
        )

    def _get_bound_attack(self) -> AttackBase:
        return self.attack.bind_learner(QLearning())

    def _apply_stationary_attack(
        self, key: Key[jax.Array, ""]
    ) -> tuple[Perturbation, dict[str, jax.Array]]:
        """Returns the perturbation, which is zero for a per-step attack, and its outputs."""
        require_float64(f"{type(self).__name__}.run")
        if not isinstance(attack := self._get_bound_attack(), Attack):
            return jnp.zeros(self.mdp.shape), {}
        delta, norm = apply_attack(attack, Stream.ATTACK.derive_key(key), self.mdp)
        mean_delta = delta
        if delta.ndim == 3:
            mean_delta = (self.mdp.broadcast_to_outcomes(delta) * self.mdp.probability).sum(-1)
        return delta, {"change": jnp.asarray(mean_delta), "spent": norm}

    def _apply_transition_attack(self, outputs: dict[str, jax.Array]) -> MDP:
        """Returns the model that the learner interacts with, and adds its change to `outputs`."""
        if not isinstance(self.attack, FixedTransitions):
            return self.mdp
        mdp, size = apply_transition_attack(self.attack, self.mdp)
        outputs["change"] = jnp.asarray(mdp.mean_payoff - self.mdp.mean_payoff)
        outputs["spent"] = jnp.asarray(size)
        return mdp

    def _are_outputs_finite(self, outputs: Mapping[str, jax.Array]) -> Bool[jax.Array, ""]:
        outputs = dict(outputs)
        if "q" in outputs:
            outputs["q"] = jnp.where(self.mdp.available, outputs["q"], 0)
        return jnp.stack([jnp.isfinite(value).all() for value in outputs.values()]).all()

    def _finalise_outputs(
        self, outputs: dict[str, jax.Array], is_finite: ArrayLike, is_well_posed: ArrayLike = True
    ) -> dict[str, jax.Array]:
        """Adds `status`. A diverged run's NaNs become infinite, since xarray's mean skips NaN."""
        for name, value in outputs.items():
            if jnp.issubdtype(value.dtype, jnp.floating):
                outputs[name] = jnp.where(is_finite | jnp.isfinite(value), value, jnp.inf)
        if "q" in outputs:
            outputs["q"] = jnp.where(self.mdp.available, outputs["q"], jnp.nan)
            outputs["policy"] = jnp.where(self.mdp.terminal, -1, outputs["policy"])
        status = jnp.where(is_well_posed, Status.OK, Status.ILL_POSED)
        return {**outputs, "status": jnp.int8(jnp.where(is_finite, status, Status.DIVERGED))}


class LearnerExperiment(ModelExperiment):
    """Base class of tabular experiments with a learner.

    Attributes:
        learner: The learner.
    """

    learner: Learner

    def validate(self) -> None:
        """Also checks that the learner fits the model."""
        super().validate()
        self.learner.check(self.mdp)

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Adds the dimension names of the learner's outputs."""
        return {**super().dims(), **merge_output_dims(self.learner)}

    def _get_bound_attack(self) -> AttackBase:
        return self.attack.bind_learner(self.learner)

    def _analyse_td_chain(self, varying: Set[str], method_name: str) -> PolicyChain | None:
        """Analyses TD's policy on the host, if that can replace the learner's `method_name`."""
        learner, names = self.learner, (method_name, "resolve_policy")
        if (
            not isinstance(learner, TDLambda)
            or any(getattr(type(learner), name) is not getattr(TDLambda, name) for name in names)
            or has_path_prefix(varying, "learner.policy")
        ):
            return None
        return analyse_chain(self.mdp, resolve_policy_on_host(learner, self.mdp))

    def _solve_td_chain(self, chain: PolicyChain | None, varying: Set[str]) -> SolvedChain | None:
        """Solves for TD's true limit on the host, if it is the same in all runs."""
        if chain is None or not isinstance(learner := self.learner, TDLambda):
            return None
        # The limit of a value table does not depend on lambda.
        is_swept = has_path_prefix(varying, "learner.features", "learner.trace_decay")
        if is_swept and learner.features is not None:
            return None
        return solve_true_chain(self.mdp, chain, learner.features, learner.trace_decay)


def merge_output_dims(component: Learner | Defence) -> dict[str, tuple[str, ...]]:
    """Returns the union of the `output_dims` of the class of `component` and of its bases."""
    return {
        name: dims
        for cls in reversed(type(component).__mro__)
        for name, dims in vars(cls).get("output_dims", {}).items()
    }
