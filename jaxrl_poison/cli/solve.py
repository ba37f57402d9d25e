"""The `jaxrl-poison solve` command."""

from dataclasses import dataclass

from jaxrl_poison.cli.options import ModelOptions, PrintOptions
from jaxrl_poison.cli.output import print_json, print_text
from jaxrl_poison.errors import format_items, prefix_errors
from jaxrl_poison.reporting.text import format_table


@dataclass(kw_only=True)
class SolveCommand(PrintOptions, ModelOptions):
    """Print the exact optimal values and policy of an MDP."""

    def run(self) -> None:
        from jaxrl_poison.tabular import solve

        mdp = self.load_model()
        with prefix_errors(self.model):
            solution = solve(mdp)
        policy = mdp.policy_labels(solution.policy)
        if self.json:
            labels = {"states": mdp.states, "actions": mdp.actions, "sense": mdp.sense}
            print_json({**labels, **solution._asdict(), "policy": policy, "discount": mdp.discount})
            return
        header = ("state", "optimal action", f"value (discounted {mdp.sense})")
        rows = [
            (state, action or "(terminal)", f"{value:.8g}")
            for state, action, value in zip(mdp.states, policy, solution.values, strict=True)
        ]
        print_text(format_table(header, rows, text_columns=2))
        print_text(
            f"\nExpected value of the initial state, at discount {mdp.discount:g}: "
            f"{solution.start_value:.8g}"
        )
        if undecided_states := [mdp.states[index] for index in solution.undecided.nonzero()[0]]:
            print_text(
                f"Undecided in {format_items(undecided_states)}: rounding the input to float64 can "
                "change which action is optimal."
            )
