"""The flags of the `attack` command, and the output that all of its attacks share."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import tyro

from jaxrl_poison.cli.options import (
    OptionalCsvPath,
    OptionalFloat,
    OptionalInt,
    PrintOptions,
    SupportOptions,
    ThreatOptions,
)
from jaxrl_poison.cli.output import print_json, print_text
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Int

    from jaxrl_poison.tabular import MDP, Log

MAX_TABLE_ROWS = 40
_SCOPE_NOTE = (
    "This result holds for this complete policy only. An attack that accepts other actions in the\n"
    "remaining states may be smaller, or feasible where this one is not"
)


@dataclass(kw_only=True)
class AttackOptions(PrintOptions, SupportOptions, ThreatOptions):
    """The flags of the `attack` command."""

    PARAMETER_FIELDS: ClassVar = {"limits": ("low", "high")}

    # Actions of the target policy. States that are omitted keep their optimal action.
    target: Annotated[str, tyro.conf.arg(metavar="S=A,S=A")]
    # What the attacker changes: the costs or rewards, or the transition probabilities of the
    # actions that the target does not take.
    surface: Literal["rewards", "transitions"] = "rewards"
    # Gap by which the target must be optimal, in units of cost or reward. Default: 0.001 times the
    # typical action gap.
    margin: OptionalFloat = None
    # What --margin applies to: the Q-values, or the score, which is (1 - discount) times the value
    # of the initial state.
    margin_kind: Literal["q", "score"] = "q"
    # Lower bound on each perturbed expected cost or reward, or with --max-rows on each edited row.
    # Default: unbounded, or with --max-rows the lowest in the log.
    low: OptionalFloat = None
    # Upper bound on each perturbed expected cost or reward, or with --max-rows on each edited row.
    # Default: unbounded, or with --max-rows the highest in the log.
    high: OptionalFloat = None
    # With --log, the most logged steps whose cost or reward may be edited. Default: all.
    max_rows: OptionalInt = None
    # With --max-rows, seconds after which the search returns its bounds so far.
    time_limit: float = 60.0
    # With --surface transitions, the fraction of its probability that every outcome must keep.
    retained: float = 0.0
    # Write the true and the perturbed cost or reward of each state-action pair, or with --log of
    # each logged row. With --surface transitions, write the attacked model. Default: no file.
    save: OptionalCsvPath = None
    # Replace the file of --save if it exists with different content.
    overwrite: bool = False

    def check_combination(self) -> None:
        """Raises InputError if a flag does not apply to the selected attack."""
        if self.surface == "transitions":
            names = ("max_rows", "time_limit", "low", "high", "margin_kind")
            self.reject_flags(names, "does not apply to --surface transitions; remove it")
            return
        self.reject_flags(("support", "retained"), "needs --surface transitions; add it")
        if not self.log:
            self.reject_flags(("max_rows",), "is for logs; remove it, or add --log")
        if self.max_rows is not None:
            self.reject_flags(("margin_kind",), "does not apply with --max-rows; remove it")
            return
        self.reject_flags(("time_limit",), "needs --max-rows; add it")
        if self.log and (limit_fields := self.get_overrides("low", "high")):
            raise InputError(
                f"{self.format_flags(*limit_fields)}: --low and --high bound a pair's mean, not "
                "logged rows; add --max-rows to bound the rows, or remove them"
            )

    def print_result(
        self,
        mdp: MDP,
        log: Log | None,
        policy: Int[np.ndarray, " states"],
        threat_model: str,
        summary: Mapping[str, object],
        paragraphs: Sequence[str],
    ) -> None:
        """Prints an attack with its threat model and its scope.

        Args:
            mdp: The true model.
            log: The log of `mdp`, if any.
            policy: The complete target.
            threat_model: What the attacker may do, as a sentence that starts in lower case.
            summary: The attack's own JSON keys.
            paragraphs: The attack's own text.
        """
        if self.attackable is not None:
            threat_model += " Only the pairs of --attackable may change."
        if self.json:
            print_json(
                {
                    **summary,
                    "policy": mdp.policy_labels(policy),
                    "threat_model": threat_model,
                    **{name: getattr(self, name) for name in ("surface", "norm", "margin_kind")},
                    **{
                        key: getattr(mdp, key) for key in ("states", "actions", "sense", "discount")
                    },
                    **({"log": log.get_summary()} if log else {}),
                }
            )
            return
        has_audit = self.surface == "rewards" and self.max_rows is None
        scope = _SCOPE_NOTE + (": run `audit --target`." if has_audit else ".")
        notes = ["\n".join(log.format_notes())] if log else []
        threat = wrap_paragraph(f"Threat model: {threat_model}")
        print_text("\n\n".join([*filter(None, paragraphs), threat, scope, *notes]))


def wrap_paragraph(text: str) -> str:
    """Breaks `text` into lines for a terminal."""
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def check_conclusive(status: str) -> None:
    """Raises if `status` is "undecided" or "failed", which are not verified."""
    if status == "undecided":
        raise InputError(
            "the attack is undecided, as float64 cannot resolve a quantity that it depends on; "
            "use a larger --margin, smaller penalties or a smaller --discount"
        )
    if status == "failed":
        raise SystemExit(
            "jaxrl-poison: no solver's solution passed verification, so the minimum norm is "
            "unknown; use a larger --margin or another --norm"
        )
