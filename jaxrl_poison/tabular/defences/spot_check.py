"""Random audits of the costs through a trusted channel."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float64, Int32

from jaxrl_poison.spec import field
from jaxrl_poison.tabular.defences.base import Defence, TrustedInput
from jaxrl_poison.tabular.environment.records import Step
from jaxrl_poison.tabular.environment.simulator import Simulator
from jaxrl_poison.tabular.indexing import read, write
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import PROBABILITY


class AuditMemory(NamedTuple):
    """The audits of each pair.

    Attributes:
        audit_count: Number of audits.
        total_cost: Sum of the audited true costs.
        is_flagged: Whether an audit has detected a perturbation.
    """

    audit_count: Int32[jax.Array, "states actions"]
    total_cost: Float64[jax.Array, "states actions"]
    is_flagged: Bool[jax.Array, "states actions"]


class SpotCheck(Defence):
    """A defence that compares a random sample of the costs with a trusted channel.

    Once an audit detects a perturbation of a pair, the learner observes the mean of that pair's
    audited costs. It assumes that the attacker can neither change nor predict an audit. The outputs
    are the number of `audits`, and the mask `caught` `[states, actions]` of the detected pairs.

    Attributes:
        share: Probability that a step is audited.
    """

    share: float = field(default=0.05, dtype=float, within=PROBABILITY)

    equivariant = True
    output_dims: ClassVar[Mapping[str, tuple[str, ...]]] = {"caught": ("state", "action")}

    def start(self, world: Simulator) -> AuditMemory:
        """Returns a memory without audits."""
        shape = world.available.shape
        return AuditMemory(*(jnp.zeros(shape, dtype) for dtype in (jnp.int32, jnp.float64, bool)))

    def screen(
        self, memory: AuditMemory, step: Step, trusted: TrustedInput
    ) -> tuple[AuditMemory, jax.Array]:
        """Audits with probability `share`. Returns the audited mean if the pair is flagged."""
        pair, is_audited = (step.state, step.action), trusted.coin < self.share
        increments = AuditMemory(
            audit_count=is_audited,
            total_cost=jnp.where(is_audited, trusted.cost, 0),
            is_flagged=is_audited & (step.cost != trusted.cost),
        )
        memory = AuditMemory._make(
            write(table, read(table, *pair) + increment, *pair)
            for table, increment in zip(memory, increments, strict=True)
        )
        audit_count, total_cost, is_flagged = (read(table, *pair) for table in memory)
        mean_cost = total_cost.astype(step.cost.dtype) / audit_count.astype(step.cost.dtype)
        return memory, jnp.where(is_flagged, mean_cost, step.cost)

    def report(
        self, memory: AuditMemory, mdp: MDP, learned: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        """Returns `audits` and `caught`."""
        audit_count, _, is_flagged = memory
        return {"audits": audit_count.sum(), "caught": is_flagged}
