"""The default `attack`: the minimum fixed perturbation of the costs or rewards."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl_poison.cli.attack.options import MAX_TABLE_ROWS, AttackOptions, check_conclusive
from jaxrl_poison.cli.output import print_text
from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.text import format_table

if TYPE_CHECKING:
    from jaxrl_poison.tabular import MDP, CheapestAttack, Log


def run_reward_attack(
    options: AttackOptions, mdp: MDP, log: Log | None, target: Mapping[str, str]
) -> None:
    """Computes, saves and prints the attack."""
    from jaxrl_poison.tabular import cheapest_attack

    solve_attack = partial(
        cheapest_attack,
        mdp,
        target,
        margin_kind=options.margin_kind,
        limits=(options.low, options.high) if options.get_overrides("low", "high") else None,
        **options.parse_threat(mdp, log),
    )
    solution = solve_attack(margin=options.margin)
    check_conclusive(str(solution.status))
    if options.save and solution.status == "optimal":
        with options.prefix_flag_errors("save"):
            _write_perturbation(options.save, mdp, log, solution, options.overwrite)
    threat_model = (
        f"the attacker knows the model, and makes one fixed change to its {mdp.sense}s, but none "
        "to its transitions."
    )
    summary = {**vars(solution), "delta": solution.delta if solution.status == "optimal" else None}
    paragraphs = [
        _format_verdict(options, mdp, solution),
        _format_perturbation_table(mdp, solution, target),
    ]
    options.print_result(mdp, log, solution.policy, threat_model, summary, paragraphs)
    if solution.status == "infeasible" and solution.margin > 0 and not options.json:
        tie = solve_attack(margin=0)
        if tie.status == "optimal":
            print_text(
                f"\nOnly the margin is infeasible: at margin 0, a tie has norm {tie.size:.8g}."
            )


def _format_verdict(options: AttackOptions, mdp: MDP, solution: CheapestAttack) -> str:
    """Formats the norm of the optimal attack, or the certificate of infeasibility."""
    import numpy as np

    from jaxrl_poison.tabular.norms import NORM_NAMES

    margin = f"{options.margin_kind} margin {solution.margin:.7g}"
    if solution.status == "optimal":
        tie_note = " At margin 0 the target only ties." if solution.margin == 0 else ""
        return (
            f"The minimum attack has size {solution.size:.8g} in the {NORM_NAMES[options.norm]} "
            f"(units of {mdp.sense}), at {margin}.\n"
            f"Verified by solving the perturbed model.{tie_note}"
        )
    pairs = [
        f"{mdp.states[state]}={mdp.actions[action]}"
        for state, action in np.argwhere(solution.proof > 0)
    ]
    certificate = (
        f"the target cannot beat all of {format_items(pairs)} at once; --json has the dual "
        "weights in `proof`"
        if pairs
        else "the bounds --low and --high cannot be met"
    )
    return (
        f"Infeasible: no allowed perturbation makes this policy optimal at {margin}.\n"
        f"Certificate: {certificate}."
    )


def _write_perturbation(
    path: Path, mdp: MDP, log: Log | None, solution: CheapestAttack, overwrite: bool
) -> None:
    """Writes a CSV row for each available pair, or for each row of `log`."""
    import numpy as np

    from jaxrl_poison.tabular.io.edit_files import write_log_edits, write_pair_edits

    if log:
        changes = log.edits(solution.delta)
        edits = (np.arange(len(changes)), log.row_counts, changes, log.payoff + changes)
        write_log_edits(path, log, *edits, overwrite)
    else:
        write_pair_edits(path, mdp, solution.delta, overwrite)


def _format_perturbation_table(
    mdp: MDP, solution: CheapestAttack, target_states: Collection[str]
) -> str:
    """Formats the target policy and, if the attack is feasible, the perturbation of each pair."""
    import numpy as np

    delta = solution.delta if solution.status == "optimal" else np.zeros((mdp.num_states, 0))
    is_specified = np.isin(mdp.states, list(target_states))
    # Terminal states come last; before them the states of --target, then the most perturbed.
    priority_order = np.lexsort((-np.abs(delta).sum(-1), ~is_specified, mdp.terminal))
    policy, available = mdp.policy_labels(solution.policy), mdp.available
    rows = [
        (
            mdp.states[state],
            policy[state] or "(terminal)",
            "--target" if is_specified[state] else "" if policy[state] is None else "optimal",
            *(
                f"{value:+.6g}" if available[state, action] else ""
                for action, value in enumerate(delta[state])
            ),
        )
        for state in np.sort(priority_order[:MAX_TABLE_ROWS])
    ]
    delta_headings = [f"{mdp.sense} change: {action}" for action in mdp.actions[: delta.shape[1]]]
    table = format_table(("state", "target", "source", *delta_headings), rows, text_columns=3)
    if omitted_count := mdp.num_states - len(rows):
        table += f"\n... and {omitted_count:,} more states; --json has them all."
    return table
