"""Records which command and which input files a report comes from."""

import dataclasses
import hashlib
import json
import shlex
from pathlib import Path

from jaxrl_poison.cli.options import ModelOptions


def build_provenance(name: str, command: ModelOptions) -> dict[str, str]:
    """Builds the dataset attribute `provenance`.

    Args:
        name: The name of the subcommand.
        command: Its parsed flags.

    Returns:
        A dict whose `provenance` is a JSON object: `command`, with the flags that differ from their
        defaults, and `sha256`, the digest of each input file by its path.
    """
    from jaxrl_poison.tabular.io.loading import BUILTIN_MODELS

    flags = [field.name for field in dataclasses.fields(command) if field.name != "model"]
    overrides = command.get_overrides(*flags)
    paths = [
        value for flag, value in overrides.items() if isinstance(value, Path) and flag != "out"
    ]
    if command.model not in BUILTIN_MODELS and (model := Path(command.model)).is_file():
        paths.insert(0, model)
    line = f"jaxrl-poison {name} {shlex.quote(command.model)} {command.format_flags(*overrides)}"
    digests = {str(path): _compute_file_digest(path) for path in paths}
    return {"provenance": json.dumps({"command": line.rstrip(), "sha256": digests})}


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
