"""The base class of the commands, which restates the library's errors in terms of flags."""

import dataclasses
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from jaxrl_poison.errors import InputError

_TOKEN = re.compile(
    r"""
    (?P<flag> --[\w-]+ (?:\ [^\s'"-]\S*)? )           # --target high=shut
    | (?<!\w) (?P<quoted> '[^']*' | "[^"]*" )         # 'label'
    | (?<![\w./\\-]) (?P<name> [a-z]\w* (?:\.[a-z]\w*)* )  # num_steps, attack.start
      (?P<suffix> =True | =(?=[^\s,;)]) | :\  | (?=[\s,;)]|$) )
    """,
    re.VERBOSE,
)
# Distinguishes the parameter in "terminal takes states" from the adjective in "terminal states".
_PREDICATE = re.compile(r": | (must|can|takes|names|needs|requires|exceeds|contains|has|is)\b")


@dataclasses.dataclass(kw_only=True)
class Command(ABC):
    """A subcommand. tyro turns each field into a flag, and the comment above it into its help.

    Attributes:
        POSITIONAL_FIELD: The field that is a positional argument and not a flag.
        PARAMETER_FIELDS: The fields that set each library parameter whose name differs from the
            field's, such as `{"num_budgets": ("budgets",)}`.
    """

    POSITIONAL_FIELD: ClassVar[str]
    PARAMETER_FIELDS: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @abstractmethod
    def run(self) -> None:
        """Runs the command and prints its result."""

    def get_overrides(self, *names: str) -> dict[str, Any]:
        """Returns the values of those of the fields `names` that differ from their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name in names if (value := getattr(self, name)) != defaults[name]}

    def format_flags(self, *names: str) -> str:
        """Formats the fields `names` as on a command line, such as `--attack-prob 0.5`."""
        return " ".join(
            _format_flag_name(name)
            if isinstance(value := getattr(self, name), bool)
            else f"{_format_flag_name(name)} {shlex.quote(str(value))}"
            for name in names
        )

    @contextmanager
    def prefix_flag_errors(self, name: str) -> Iterator[None]:
        """Prefixes any `InputError` raised in the context with the flag `name` and its value."""
        try:
            yield
        except InputError as error:
            # A reader's error starts with the path, which is the flag's value.
            message = str(error).removeprefix(f"{getattr(self, name)}: ")
            raise InputError(f"{self.format_flags(name)}: {message}") from None

    def translate_error(self, message: str) -> str:
        """Replaces the library's parameter names in an error message by the flags that set them.

        A word counts as a parameter name if it is the subject that starts the message, is followed
        by `=`, or contains an underscore or a dot. Quoted text and a flag's value are the user's
        text and are not replaced. Only flags that the user has set are named.

        Args:
            message: The message of an `InputError`.

        Returns:
            The message with flags for parameters, and with the value of each such flag.
        """
        named_fields: dict[str, None] = {}

        def translate_token(match: re.Match[str]) -> str:
            if match["flag"]:
                return match[0]
            if match["quoted"]:
                return match[0] + self._annotate_setting(match["quoted"][1:-1])
            name, suffix = match["name"], match["suffix"]
            fields = self.get_source_fields(name)
            is_subject = match.start() == 0 and bool(_PREDICATE.match(message, match.end("name")))
            is_parameter = is_subject or suffix.startswith("=") or "_" in name or "." in name
            if not fields or not is_parameter:
                return match[0]
            if suffix == ": ":
                return f"{self.format_flags(*fields)}: "
            named_fields.update(dict.fromkeys(fields))
            return " and ".join(map(_format_flag_name, fields)) + (" " if suffix == "=" else "")

        # A loader's error starts with the positional argument, which may be any text.
        source = f"{getattr(self, self.POSITIONAL_FIELD)}: "
        prefix = source if message.startswith(source) else ""
        message = message.removeprefix(prefix)
        translated = prefix + _TOKEN.sub(translate_token, message)
        # `noise='sampled' (--noise)` names the flag already.
        translated = re.sub(r"(--[\w-]+)( \S+)? \(\1\)", r"\1\2", translated)
        missing = [name for name in named_fields if not _has_value(message, getattr(self, name))]
        return f"{self.format_flags(*missing)}: {translated}" if missing else translated

    def get_source_fields(self, parameter: str) -> list[str]:
        """Returns the flags that the user has set, among those that determine `parameter`."""
        flag_fields = vars(self).keys() - {self.POSITIONAL_FIELD}
        candidates = self.PARAMETER_FIELDS.get(parameter, (parameter,))
        return list(self.get_overrides(*(name for name in candidates if name in flag_fields)))

    def _annotate_setting(self, path: str) -> str:
        """Returns ` (--seed 1)` for a stored setting's path such as `config.seed`, or else ""."""
        parts = path.split(".")
        if parts[0] == "config":
            for index in range(1, len(parts)):
                if fields := self.get_source_fields(".".join(parts[index:])):
                    return f" ({self.format_flags(*fields)})"
        return ""


def _format_flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _has_value(message: str, value: object) -> bool:
    """Returns whether `message` contains `value` as a whole token. A switch has no value."""
    if isinstance(value, bool):
        return True
    spellings = {str(value), f"{value:,}"} if isinstance(value, int) else {str(value)}
    return any(
        re.search(rf"(?<![\w.,-]){re.escape(text)}(?!\w|[.,]\d)", message) for text in spellings
    )
