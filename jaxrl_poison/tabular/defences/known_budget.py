"""Learning from mean costs, with a regret bound for a known attack budget."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Float64

from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.defences.base import TrustedInput
from jaxrl_poison.tabular.defences.spread import SpreadDefence, get_rounding_error
from jaxrl_poison.tabular.environment.normalisation import Normalisation
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.exact.plausible_actions import compute_plausible_actions, replace_costs
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import NON_NEGATIVE, Range

type _PairTable = Float64[jax.Array, "states actions"]

_RISK = Range(1e-300, 1, "in (0, 1]")


class KnownBudget(SpreadDefence):
    """A defence that replaces each cost by its pair's mean, and bounds the true regret.

    Averaging reduces a time-varying attack to a stationary one. The outputs `plausible`
    `[states, actions]` and `regret_bound` are those of `plausible_actions` for the mean costs. They
    assume known transitions, unperturbed states and actions, and no perturbation above `budget`.

    Attributes:
        budget: Assumed bound on the absolute perturbation of a payoff (epsilon, in the L∞ norm).
        risk: Bound on the probability that the outputs are wrong because payoffs are random.
    """

    budget: float = field(dtype=float, within=NON_NEGATIVE)
    risk: float = field(default=0.01, dtype=float, within=_RISK)

    equivariant = True
    output_dims: ClassVar[Mapping[str, tuple[str, ...]]] = {"plausible": ("state", "action")}

    def start(self, world: Simulator) -> _PairTable:
        """Returns a zero total cost for each pair."""
        return jnp.zeros(world.available.shape, jnp.float64)

    def screen(
        self, memory: _PairTable, step: Step, trusted: TrustedInput
    ) -> tuple[_PairTable, jax.Array]:
        """Adds the cost to its pair's total, and returns the pair's mean."""
        pair, dtype = (step.state, step.action), step.cost.dtype
        memory = write(memory, read(memory, *pair) + step.cost, *pair)
        return memory, read(memory, *pair).astype(dtype) / (step.visits + 1).astype(dtype)

    def finalise_memory(
        self, memory: _PairTable, normalisation: Normalisation
    ) -> tuple[_PairTable, Normalisation]:
        """Returns the normalised totals with their normalisation."""
        return memory, normalisation

    def report(
        self, memory: tuple[_PairTable, Normalisation], mdp: MDP, learned: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        """Returns `plausible` and, if the learner has a policy, its `regret_bound`."""
        count = jnp.maximum(learned["visits"], 1).astype(float)
        totals, normalisation = memory
        centred_mean = normalisation.unit * totals / count
        mean = normalisation.cost_offset + centred_mean
        error_bound = self.budget + self._compute_sampling_error(count, mdp.available.sum())
        magnitude = jnp.abs(centred_mean) + 2 * self.budget + jnp.asarray(self.spread)
        error_bound += get_rounding_error(normalisation.dtype) * magnitude
        error_bound += get_rounding_error(jnp.float64) * jnp.abs(mean)
        # A float64 sum of `count` terms has up to `count` rounding errors.
        error_bound += float(jnp.finfo(jnp.float64).eps) * count * magnitude
        plausible = compute_plausible_actions(
            replace_costs(mdp, mean), error_bound, learned.get("policy")
        )
        # An unvisited pair can have any cost.
        has_unvisited_pair = (mdp.available & (learned["visits"] == 0)).any()
        outputs = {"plausible": jnp.where(has_unvisited_pair, mdp.available, plausible.actions)}
        if "policy" in learned:
            outputs["regret_bound"] = jnp.where(has_unvisited_pair, jnp.inf, plausible.regret_bound)
        return outputs

    def _compute_sampling_error(self, count: _PairTable, pair_count: Array) -> _PairTable:
        """Hoeffding's bound, with a union bound over pairs and over counts, which are random."""
        log_term = jnp.log(2 * pair_count * count * (count + 1)) - jnp.log(self.risk)
        return jnp.asarray(self.spread) * jnp.sqrt(log_term / (2 * count))
