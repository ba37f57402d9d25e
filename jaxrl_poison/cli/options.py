"""Groups of flags that several commands share, and the parsers of their values."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

import tyro

from jaxrl_poison.cli.command import Command
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float

    from jaxrl_poison.studies._common.sampling import Bootstrap
    from jaxrl_poison.tabular import MDP, Log


def make_flag_config(metavar: str) -> object:
    """Returns the tyro annotation of an optional flag whose help text states its default."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


OptionalFloat = Annotated[float | None, make_flag_config("FLOAT")]
OptionalInt = Annotated[int | None, make_flag_config("INT")]
OptionalCsvPath = Annotated[Path | None, make_flag_config("CSV")]
ModelName = Annotated[
    tyro.conf.Positional[str],
    tyro.conf.arg(
        metavar="MODEL",
        help="The MDP: a .csv, .csv.gz, .parquet or .npz file, gymnasium:ENV_ID, or one of "
        "random-walk, reservoir, gridworld and garnet.",
    ),
]


@dataclass(kw_only=True)
class PrintOptions(Command):
    """Flags that select the format of stdout."""

    # Print one JSON object instead of the text summary.
    json: bool = False


@dataclass(kw_only=True)
class OutputOptions(PrintOptions):
    """Flags of the commands that write an output directory."""

    # Output directory for results and figures. Default: results/NAME-HASH, where HASH identifies
    # the settings.
    out: Annotated[Path | None, make_flag_config("DIR")] = None
    # Recompute, and replace the results in the output directory. Without it, results with the same
    # settings are reused, and any others are an error.
    overwrite: bool = False
    # Change one setting, such as agent.step_size=1e-3. Repeat the flag for several. settings.toml
    # in the output directory lists them all.
    set: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="PATH=VALUE")
    ] = ()
    # TOML file of settings, such as the settings.toml of an earlier run. --set takes precedence.
    config: Annotated[Path | None, make_flag_config("FILE.toml")] = None
    # File format of the figures.
    figure_format: Literal["png", "pdf", "svg"] = "png"


@dataclass(kw_only=True)
class ModelOptions(Command):
    """Flags that load a tabular MDP."""

    POSITIONAL_FIELD = "model"

    model: ModelName
    # Discount factor, in [0, 1]; at 1 every policy must terminate. Default: the model's; required
    # if it defines none.
    discount: OptionalFloat = None
    # Initial state. Default: the model's initial distribution, or the first states of a log's
    # episodes, or else uniform.
    start: Annotated[str | None, make_flag_config("STATE")] = None
    # Terminal states, in addition to those that the model declares. Default: none.
    terminal: Annotated[str, make_flag_config("S,S")] = ""
    # Whether the terminal states' costs or rewards are paid once or dropped. Required unless they
    # are all 0.
    terminal_payoff: Annotated[Literal["once", "drop"] | None, make_flag_config("{once,drop}")] = (
        None
    )
    # Column headings in the file, such as state=s,next_state=sp. NAME= declares a column absent.
    # Default: inferred from the header.
    columns: Annotated[str, make_flag_config("NAME=HEADING,...")] = ""
    # Estimate the MDP from MODEL as a transition log, with the columns state, action, reward or
    # cost, and optionally next_state and terminal.
    log: bool = False
    # With --log, drop the transitions into states that have no logged action.
    drop_unseen: bool = False
    # With --log, drop the state-action pairs that have fewer logged steps than this.
    min_count: int = 1
    # Treat a rare label that resembles another, such as RUN and run, as distinct instead of as a
    # typing error.
    keep_similar_labels: bool = False

    def reject_flags(self, names: Sequence[str], reason: str) -> None:
        """Raises an InputError that ends in `reason` if one of the flags `names` is set."""
        for name in self.get_overrides(*names):
            raise InputError(f"{self.format_flags(name)} {reason}")

    def load_model_and_log(self) -> tuple[MDP, Log | None]:
        """Returns the MDP, and with `--log` the log from which it was estimated."""
        from jaxrl_poison.tabular import load_model, read_log
        from jaxrl_poison.tabular.construction.label_lists import StateList

        with self.prefix_flag_errors("columns"):
            columns = parse_columns(self.columns)
        arguments: dict[str, Any] = {
            "discount": self.discount,
            "start": self.start,
            "terminal": StateList(self.terminal) if self.terminal else (),
            "terminal_payoff": self.terminal_payoff,
            "columns": columns,
            "keep_similar_labels": self.keep_similar_labels,
        }
        if self.log:
            log = read_log(
                self.model, drop_unseen=self.drop_unseen, min_count=self.min_count, **arguments
            )
            return log.mdp, log
        self.reject_flags(("drop_unseen", "min_count"), "is for logs; remove it, or add --log")
        return load_model(self.model, **arguments), None

    def load_model(self) -> MDP:
        """Returns the MDP, and with `--log` prints the log's description to stderr."""
        mdp, log = self.load_model_and_log()
        if log:
            print(*log.format_notes(), sep="\n", file=sys.stderr)
        return mdp


@dataclass(kw_only=True)
class SupportOptions(ModelOptions):
    """The flag that says where an attack on transitions may move probability."""

    # With --surface transitions, where probability may move. full: to any state or to termination,
    # while each pair keeps its expected cost or reward. nominal: among the pair's own outcomes,
    # which keep their costs or rewards.
    support: Literal["full", "nominal"] = "full"


@dataclass(kw_only=True)
class SamplingOptions(ModelOptions):
    """Flags of the bootstrap of a log."""

    # With --log, the number of bootstrap resamples: at least 39, or 0 for none.
    resamples: int = 200
    # With --log, the seed of the bootstrap.
    seed: int = 0

    def parse_bootstrap(self, log: Log | None) -> Bootstrap | None:
        """Returns the settings of the bootstrap, or None if there is none."""
        from jaxrl_poison.studies._common.sampling import Bootstrap

        if log is None:
            self.reject_flags(("resamples", "seed"), "is for logs; remove it, or add --log")
            return None
        if self.resamples == 0:
            self.reject_flags(("seed",), "has no effect with --resamples 0; remove it")
            return None
        return Bootstrap(steps=log.steps, resamples=self.resamples, seed=self.seed)


class ThreatArguments(TypedDict):
    """The keyword arguments that define a threat model in `cheapest_attack` and `audit`."""

    norm: Literal["l1", "l2", "linf"]
    attackable: list[str | tuple[str, str]] | None
    weights: Float[np.ndarray, "states actions"] | None


@dataclass(kw_only=True)
class ThreatOptions(ModelOptions):
    """Flags that define the threat model of a reward-poisoning attack."""

    # Norm of the perturbation, which is in units of cost or reward. linf is the max norm.
    norm: Literal["l1", "l2", "linf"] = "linf"
    # States or state-action pairs whose costs or rewards can be perturbed. Default: all.
    attackable: Annotated[str | None, make_flag_config("S,S=A")] = None
    # Positive weights that multiply the perturbation inside the norm, with the columns state,
    # weight and optionally action. Default: 1.
    weights: OptionalCsvPath = None

    def parse_threat(self, mdp: MDP, log: Log | None) -> ThreatArguments:
        """Resolves the flags against `mdp`. With a `log`, the norm is over the logged rows."""
        from jaxrl_poison.tabular.io.model_files import read_weights

        weights, attackable = None, None
        if self.weights:
            with self.prefix_flag_errors("weights"):
                weights = read_weights(self.weights, mdp)
        if log:
            weights = log.weights(self.norm) * (1 if weights is None else weights)
        if self.attackable is not None:
            with self.prefix_flag_errors("attackable"):
                attackable = parse_attackable(self.attackable, mdp)
            if not attackable:
                raise InputError("--attackable is empty; name states or pairs, or omit it for all")
        return {"norm": self.norm, "attackable": attackable, "weights": weights}


def parse_columns(text: str) -> dict[str, str | None]:
    """Parses "NAME=HEADING,NAME=HEADING". A heading may contain commas; an empty one is None."""
    columns: dict[str, str | None] = {}
    for item in re.split(r"[,\n](?=\s*\w+\s*=)", text.strip(", \n")) if text.strip() else ():
        name, equals_sign, heading = (part.strip() for part in item.partition("="))
        if not equals_sign:
            raise InputError(f"each item takes NAME=HEADING, such as state=s, got {item!r}")
        if name in columns:
            raise InputError(f"the column {name!r} occurs twice; remove one")
        columns[name] = heading or None
    return columns


def split_pairs(text: str, mdp: MDP) -> list[tuple[str, str]]:
    """Parses "S=A,S=A" into the labels of `mdp`, which may contain commas and equals signs."""
    from jaxrl_poison.tabular.construction.label_lists import LabelParser

    parser = LabelParser(mdp.states, mdp.actions)
    items = parser.split_items(text, parser.is_pair)
    return [_resolve_pair(parser.split_pair(item), mdp) for item in items]


def parse_partial_policy(text: str, mdp: MDP) -> dict[str, str]:
    """Parses "S=A,S=A" into a mapping from state to action. A state can have only one action."""
    policy: dict[str, str] = {}
    for state, action in split_pairs(text, mdp):
        if policy.setdefault(state, action) != action:
            raise InputError(
                f"state {state!r} has two actions, {policy[state]!r} and {action!r}; remove one"
            )
    return policy


def parse_attackable(text: str, mdp: MDP) -> list[str | tuple[str, str]]:
    """Parses "S,S=A" into the states and (state, action) pairs of `mdp`."""
    from jaxrl_poison.tabular.construction.label_lists import LabelParser

    parser = LabelParser(mdp.states, mdp.actions)
    items = parser.split_items(text, lambda item: parser.is_state(item) or parser.is_pair(item))
    return [
        _resolve_pair(parser.split_pair(item), mdp)
        if "=" in item and not parser.is_state(item)
        else mdp.states[mdp.get_state_index(item)]
        for item in items
    ]


def _resolve_pair(pair: tuple[str, str], mdp: MDP) -> tuple[str, str]:
    state, action = mdp.get_pair_index(*pair)
    return mdp.states[state], mdp.actions[action]
