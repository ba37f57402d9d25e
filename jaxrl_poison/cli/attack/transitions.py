"""`attack --surface transitions`: the minimum change of the off-target transition rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxrl_poison.cli.attack.options import (
    MAX_TABLE_ROWS,
    AttackOptions,
    check_conclusive,
    wrap_paragraph,
)
from jaxrl_poison.errors import format_items
from jaxrl_poison.reporting.text import format_table

if TYPE_CHECKING:
    from jaxrl_poison.tabular import MDP, Log
    from jaxrl_poison.tabular.surfaces.descriptions import RowChange
    from jaxrl_poison.tabular.surfaces.transition_attack import TransitionAttack


def run_transition_attack(
    options: AttackOptions, mdp: MDP, log: Log | None, target: Mapping[str, str]
) -> None:
    """Computes, saves and prints the attack."""
    from jaxrl_poison.tabular import write_csv
    from jaxrl_poison.tabular.attacks.transitions import apply_transition_attack
    from jaxrl_poison.tabular.surfaces.descriptions import describe_support, list_row_changes
    from jaxrl_poison.tabular.surfaces.transition_attack import compute_transition_attack

    result = compute_transition_attack(
        mdp,
        target,
        margin=options.margin,
        support=options.support,
        retained=options.retained,
        **options.parse_threat(mdp, log),
    )
    check_conclusive(result.status)
    changes = list_row_changes(mdp, result.attack) if result.status == "optimal" else []
    if options.save and result.status == "optimal":
        with options.prefix_flag_errors("save"):
            attacked = apply_transition_attack(result.attack, mdp)[0]
            write_csv(attacked, options.save, overwrite=options.overwrite)
    threat_model = (
        "the attacker knows the model, and makes one fixed change to the transition probabilities "
        f"of the actions that the target does not take. {describe_support(mdp, options.support)}"
        + (
            f" Every outcome keeps {options.retained:g} of its probability."
            if options.retained
            else ""
        )
    )
    summary = {
        **{name: getattr(result, name) for name in ("status", "size", "margin", "row_sizes")},
        "changes": [change._asdict() for change in changes],
        "infeasible_pairs": _list_infeasible_pairs(mdp, result),
        "nonterminating_states": _list_nonterminating_states(mdp, result),
        "support": options.support,
        "retained": options.retained,
    }
    paragraphs = [wrap_paragraph(_format_verdict(options, mdp, result)), _format_changes(changes)]
    options.print_result(mdp, log, result.policy, threat_model, summary, paragraphs)


def _list_infeasible_pairs(mdp: MDP, result: TransitionAttack) -> list[tuple[str, str]]:
    indices = zip(*(result.row_sizes == float("inf")).nonzero(), strict=True)
    return [(mdp.states[state], mdp.actions[action]) for state, action in indices]


def _list_nonterminating_states(mdp: MDP, result: TransitionAttack) -> list[str]:
    return [mdp.states[state] for state in result.nonterminating.nonzero()[0]]


def _format_verdict(options: AttackOptions, mdp: MDP, result: TransitionAttack) -> str:
    from jaxrl_poison.tabular.norms import NORM_NAMES

    margin = f"q margin {result.margin:.7g}"
    if result.status == "infeasible":
        pairs = format_items([*map("=".join, _list_infeasible_pairs(mdp, result))])
        return (
            f"Infeasible: no allowed change of their own rows makes {pairs} worse than the target "
            f"by the {margin}. An attacker who may also change the target's rows may succeed."
        )
    size = (
        f"The minimum attack has size {result.size:.8g} in the {NORM_NAMES[options.norm]} of the "
        f"rows' L1 changes, at {margin}."
    )
    if result.status == "nonterminating":
        return (
            f"{size} But under it a policy can stay in "
            f"{format_items(_list_nonterminating_states(mdp, result))} forever, which discount 1 "
            "does not allow. Pass --retained 0.01 for an attack that preserves termination."
        )
    tie_note = " At margin 0 the target only ties." if result.margin == 0 else ""
    termination = " Every policy still terminates." if mdp.discount == 1 else ""
    return f"{size} Verified by solving the attacked model.{tie_note}{termination}"


def _format_changes(changes: list[RowChange]) -> str:
    from jaxrl_poison.tabular.surfaces.descriptions import ROW_CHANGE_HEADER

    if not changes:
        return ""
    rows = [change.format_cells() for change in changes[:MAX_TABLE_ROWS]]
    table = format_table(ROW_CHANGE_HEADER, rows, text_columns=4)
    if omitted_count := len(changes) - len(rows):
        table += f"\n... and {omitted_count:,} smaller changes; --json has them all."
    return table
