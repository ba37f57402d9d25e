"""The flags of `audit` that select an attack surface other than the rewards."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from jaxrl_poison.cli.options import OptionalCsvPath, OptionalFloat, SupportOptions

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Int

    from jaxrl_poison.tabular import MDP

_REWARD_FLAGS = ("target", "unsafe", "norm", "weights", "protect", "effort")


@dataclass(kw_only=True)
class SurfaceOptions(SupportOptions):
    """Flags that define an attack on transitions, observations or actions."""

    # What the attacker changes: the rewards from which a policy is learned, or the transitions,
    # observations or actions of a fixed policy, which is --policy or else the optimal one.
    surface: Literal["rewards", "transitions", "observations", "actions"] = "rewards"
    # With --surface, the budget at which to report the worst attack and the robust policy: the L1
    # change of each transition row, or the probability that the attacker may act at a step.
    # Default: 1 with --allowed, and otherwise the regret radius.
    budget: OptionalFloat = None
    # With --surface observations or actions, the permitted substitutions, with the columns state
    # and shown_state, or state and executed_action. Default: all.
    allowed: OptionalCsvPath = None

    def check_surface_flags(self) -> None:
        """Raises InputError if a flag does not apply to `--surface`."""
        if self.surface != "transitions":
            self.reject_flags(("support",), "needs --surface transitions; add it, or remove this")
        if self.surface in ("rewards", "transitions"):
            self.reject_flags(("allowed",), "needs --surface observations or actions; use one")
        if self.surface == "rewards":
            self.reject_flags(
                ("budget",), "needs another --surface; for rewards use --regret-tolerance"
            )
        else:
            self.reject_flags(
                _REWARD_FLAGS, f"does not apply to --surface {self.surface}; remove it"
            )

    def read_allowed(self, mdp: MDP) -> Int[np.ndarray, "rows columns"] | None:
        """Reads the file of `--allowed`, if there is one."""
        from jaxrl_poison.tabular.io.policy_files import read_executed_actions, read_shown_states

        if self.allowed is None:
            return None
        read_rows = read_executed_actions if self.surface == "actions" else read_shown_states
        with self.prefix_flag_errors("allowed"):
            return read_rows(self.allowed, mdp)
