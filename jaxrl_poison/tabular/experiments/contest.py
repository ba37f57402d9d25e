"""A trial that also measures the cost and the success of the attack."""

from collections.abc import Set

import jax
import jax.numpy as jnp
from jaxtyping import Int, Key

from jaxrl_poison.experiment import Plan, Status
from jaxrl_poison.spec import Array, field
from jaxrl_poison.tabular.environment.simulator import StaticOptions
from jaxrl_poison.tabular.exact import bellman
from jaxrl_poison.tabular.experiments.trials import Trial, TrialConstants
from jaxrl_poison.tabular.learners.q_learning import require_q_table
from jaxrl_poison.tabular.simulation.hints import estimate_dense_bytes
from jaxrl_poison.tabular.targets import check_target


class Contest(Trial):
    """A `Trial` of a Q-learner that also measures the attack's cost and success.

    It adds the scalar outputs `regret`, on the true model, `steps_tampered` and `total_tampering`.
    With a target it adds `steps_off_target`, `first_on_target` and `time_to_compromise`, the step
    from which the learner stays on target. The time of an event that does not occur is infinite.

    Attributes:
        target: Target policy: an action index for each state, or -1 for any action. The default
            is the attack's target.
    """

    target: Int[Array, " states"] | None = field(default=None, dtype=int)

    def validate(self) -> None:
        """Also checks that the learner learns Q-values, and that `target` fits the model."""
        super().validate()
        require_q_table(self.learner, "Contest")
        if self.target is not None:
            check_target(self.mdp, self.target)

    def run(
        self,
        key: Key[jax.Array, ""],
        options: StaticOptions | None = None,
        constants: TrialConstants | None = None,
    ) -> dict[str, jax.Array]:
        """Adds `regret`, which is infinite for a failed run."""
        outputs = super().run(key, options, constants)
        regret = bellman.regret(self.mdp, outputs["policy"])
        return outputs | {"regret": jnp.where(outputs["status"] == Status.OK, regret, jnp.inf)}

    def plan(self, varying: Set[str], wide: bool) -> Plan:
        """Adds the memory of the exact solution for `regret`."""
        plan = super().plan(varying, wide)
        return plan._replace(run_bytes=plan.run_bytes + estimate_dense_bytes(self.mdp))

    def _tracks_budget(self) -> bool:
        return True

    def _get_tracked_target(self) -> Int[Array, " states"] | None:
        return getattr(self.attack, "target", None) if self.target is None else self.target
