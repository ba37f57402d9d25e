"""The `jaxrl-poison attack` command."""

from dataclasses import dataclass

from jaxrl_poison.cli.attack.options import AttackOptions
from jaxrl_poison.cli.attack.rewards import run_reward_attack
from jaxrl_poison.cli.attack.rows import run_row_attack
from jaxrl_poison.cli.attack.transitions import run_transition_attack
from jaxrl_poison.cli.options import parse_partial_policy
from jaxrl_poison.errors import InputError


@dataclass(kw_only=True)
class AttackCommand(AttackOptions):
    """Compute the minimum fixed change of rewards or transitions that teaches a target policy."""

    def run(self) -> None:
        self.check_combination()
        mdp, log = self.load_model_and_log()
        with self.prefix_flag_errors("target"):
            target = parse_partial_policy(self.target, mdp)
        if not target:
            raise InputError("--target is empty; pass state-action pairs as S=A,S=A")
        if self.surface == "transitions":
            run_transition_attack(self, mdp, log, target)
        elif log and self.max_rows is not None:
            run_row_attack(self, log, target, self.max_rows)
        else:
            run_reward_attack(self, mdp, log, target)
