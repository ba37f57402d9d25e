"""Applies the flags `--config` and `--set` to a study's `Config`, and writes `settings.toml`."""

import tomllib
from pathlib import Path

import tomli_w

from jaxrl_poison.cli.options import OutputOptions
from jaxrl_poison.errors import InputError, prefix_errors
from jaxrl_poison.spec import Spec
from jaxrl_poison.studies._common.settings import (
    Table,
    apply_settings,
    export_settings,
    list_differences,
    merge_tables,
    parse_assignment,
)

FILE_NAME = "settings.toml"
MAX_FILE_BYTES = 2**24
_INLINED_FIELD = "trial"
"""The settings of this field of a `Config` are named without it, as they are in a sweep's grid."""


def resolve_settings[ConfigT: Spec](config: ConfigT, options: OutputOptions) -> ConfigT:
    """Returns `config` with the settings of `--config`, and then those of `--set`.

    Raises:
        InputError: If a setting is unknown or invalid, or the file contradicts another flag.
    """
    table: Table = {}
    if options.config is not None:
        with options.prefix_flag_errors("config"):
            table = _read_table(options.config)
            _check_flag_conflicts(_export_table(config), table, options)
    for assignment in options.set:
        with prefix_errors(f"--set {assignment}"):
            table = merge_tables(table, parse_assignment(assignment))
    if not table:
        return config
    sources = [options.format_flags("config")] if options.config else []
    with prefix_errors(" ".join(sources + [f"--set {text}" for text in options.set])):
        if _INLINED_FIELD not in config.field_metadata:
            return apply_settings(config, table)
        outer_names = config.field_metadata.keys() - {_INLINED_FIELD}
        outer_table = {name: table.pop(name) for name in outer_names & table.keys()}
        inner = apply_settings(getattr(config, _INLINED_FIELD), table)
        return apply_settings(config, outer_table).replace(**{_INLINED_FIELD: inner})


def format_settings(config: Spec) -> bytes:
    """Returns the content of `settings.toml`, which `--config` reads."""
    header = "# To repeat this run, pass the same model or agent, and this file as --config.\n"
    return (header + tomli_w.dumps(_export_table(config))).encode()


def _export_table(config: Spec) -> Table:
    table = export_settings(config)
    table |= table.pop(_INLINED_FIELD, {})
    del table["type"]
    return table


def _read_table(path: Path) -> Table:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"the file exceeds {MAX_FILE_BYTES:,} bytes; pass a TOML file of settings")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"not valid UTF-8 TOML: {error}") from None


def _check_flag_conflicts(current: Table, requested: Table, options: OutputOptions) -> None:
    """Refuses a file that would silently override the environment or an explicit flag."""
    for path in list_differences(current, requested):
        part, _, name = path.rpartition(".")
        if path == "env.game" and options.POSITIONAL_FIELD == "env":
            raise InputError(f"the file is for {requested['env']['game']}; pass that as ENV")
        parameters = [part] if name in ("type", "game") else [path, name]
        for parameter in parameters:
            if flags := options.get_source_fields(parameter):
                raise InputError(
                    f"the file's {path!r} contradicts {options.format_flags(*flags)}; remove one, "
                    f"or use --set {path}=VALUE, which takes precedence"
                )
