"""Generates docs/api.md and docs/api/ from the docstrings. Run it as `make api`."""

import dataclasses
import enum
import inspect
import re
import sys
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import docstring_parser

DOCS_DIRECTORY = Path(__file__).parent
NOTICE = "<!-- Generated from the docstrings by `make api`. -->"
STUDIES = (
    "simulate",
    "audit",
    "surfaces",
    "train",
    "robustness",
    "scan",
    "random_walk",
    "theorems",
    "reservoir",
    "resilience",
    "tabular_arena",
    "deep_arena",
    "backdoors",
    "calibration",
)
STUDY_MEMBERS = ("Config", "configure", "run", "summarise", "describe", "figures", "report")
INTRODUCTION = """# API reference

`help(name)` shows the same text, and `jaxrl-poison COMMAND --help` the flags.

Trials, learners, attacks and defences are frozen dataclasses that take keywords, and
`.replace(...)` returns a changed copy. Invalid input raises `jp.InputError`, whose message names
the argument and the remedy. The kernels of `tabular.exact` run inside `with jax.enable_x64(True):`.
The *max norm* is the L∞ norm."""


class Page(NamedTuple):
    """One page of the reference.

    Attributes:
        title: Heading.
        members: Functions and classes by the name that users write.
    """

    title: str
    members: dict[str, object]


def _get_members(module_name: str, prefix: str, names: tuple[str, ...] = ()) -> dict[str, object]:
    module = import_module(f"jaxrl_poison.{module_name}".rstrip("."))
    return {
        f"{prefix}.{name}": getattr(module, name)
        for name in names or module.__all__
        if hasattr(module, name)
    }


def iter_methods(cls: type) -> Iterator[tuple[str, FunctionType, bool]]:
    """Yields the name, function and property flag of each public method that `cls` introduces.

    Methods of private bases count as its own. Overrides are documented on the public base.
    """
    bases = [base for base in cls.__mro__[1:] if not base.__name__.startswith("_")]
    for owner in (owner for owner in cls.__mro__ if owner not in bases):
        for name, member in vars(owner).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            function = getattr(function, "func", function)
            is_public = name == "__call__" or not name.startswith("_")
            is_override = any(name in vars(base) for base in bases)
            is_hidden = inspect.getattr_static(cls, name) is not member
            if isinstance(function, FunctionType) and is_public and not (is_override or is_hidden):
                yield name, function, not callable(getattr(member, "__func__", member))


def get_fields(cls: type) -> dict[str, object]:
    """Returns the default of each public field of a dataclass or named tuple, or `MISSING`."""
    if dataclasses.is_dataclass(cls):
        fields = (field for field in dataclasses.fields(cls) if field.init)
        return {field.name: field.default for field in fields if not field.name.startswith("_")}
    defaults = getattr(cls, "_field_defaults", {})
    return {name: defaults.get(name, dataclasses.MISSING) for name in getattr(cls, "_fields", ())}


def parse_docstring(member: object) -> docstring_parser.Docstring:
    """Parses a member's own docstring, or for a method the one that it inherits."""
    text = vars(member).get("__doc__") if isinstance(member, type) else inspect.getdoc(member)
    return docstring_parser.parse(text or "", docstring_parser.Style.GOOGLE)


def get_field_descriptions(cls: type) -> dict[str, str]:
    """Collects the `Attributes:` entries of a class and its bases."""
    return {
        parameter.arg_name: parameter.description
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("jaxrl_poison")
        for parameter in parse_docstring(base).params
    }


def _iter_referenced_types(member: object) -> Iterator[type]:
    """Yields the package's classes that a member derives from or names in its annotations."""
    owners = [member]
    if isinstance(member, type):
        yield from member.__mro__[1:]
        owners += [function for _, function, _ in iter_methods(member)]
    for owner in map(inspect.unwrap, owners):
        namespace = vars(sys.modules[owner.__module__])
        annotations = " ".join(get_annotations(owner, format=Format.STRING).values())
        yield from (x for x in map(namespace.get, re.findall(r"\w+", annotations)) if x)


def collect_pages() -> dict[str, Page]:
    """Returns the pages by file name. Types that are reachable but not exported get their own."""
    studies: dict[str, object] = {}
    for name in STUDIES:
        studies |= _get_members(f"studies.{name}", f"studies.{name}", STUDY_MEMBERS)
    tabular = _get_members("tabular", "tabular")
    del tabular["tabular.exact"]
    tabular |= _get_members("tabular.indexing", "tabular.indexing", ("read", "write", "lowest"))
    core = _get_members("", "jp") | _get_members("sweeps.hosts", "sweeps.hosts", ("join",))
    pages = {
        "core": Page("Sweeps and base classes", core),
        "tabular": Page("Tabular models, learners, attacks and defences", tabular),
        "exact": Page("Exact kernels", _get_members("tabular.exact", "exact")),
        "deep": Page("Deep agents", _get_members("deep", "deep")),
        "studies": Page("Studies, one for each command", studies),
    }
    members = [member for page in pages.values() for member in page.members.values()]
    types = {}
    for member in members:
        for cls in _iter_referenced_types(member):
            is_public = isinstance(cls, type) and not cls.__name__.startswith("_")
            if is_public and cls.__module__.startswith("jaxrl_poison.") and cls not in members:
                members.append(cls)
                types[f"{cls.__module__.removeprefix('jaxrl_poison.')}.{cls.__name__}"] = cls
    title = "Types that extensions receive and functions return"
    return pages | {"types": Page(title, dict(sorted(types.items())))}


def _format_default(value: object) -> str:
    if value is dataclasses.MISSING:
        return "MISSING"
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return getattr(value, "__name__", None) or repr(value)


def _format_signature(name: str, function: object) -> str:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parts = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is not parameter.empty:
            text += f"={_format_default(parameter.default)}"
        parts += [text] * (text not in ("self", "cls"))
    return f"{name}({', '.join(parts)})"


def _join_lines(text: str | None) -> str:
    return " ".join((text or "").split())


def _format_prose(docstring: docstring_parser.Docstring) -> list[str]:
    return [text for text in (docstring.short_description, docstring.long_description) if text]


def _format_function(member: object) -> list[str]:
    docstring = parse_docstring(member)
    items = [f"`{item.arg_name}`: {item.description}" for item in docstring.params]
    for item in docstring.many_returns:
        verb = "Yields" if item.is_generator else "Returns"
        items.append(f"**{verb}:** {': '.join(filter(None, (item.type_name, item.description)))}")
    items += [f"**Raises** `{item.type_name}`: {item.description}" for item in docstring.raises]
    item_list = "\n".join(f"- {_join_lines(item)}" for item in items)
    return _format_prose(docstring) + [item_list] * bool(items)


def _format_class(cls: type) -> list[str]:
    blocks, descriptions = _format_prose(parse_docstring(cls)), get_field_descriptions(cls)
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("jaxrl_poison")]
    if names := [f"`{base.__name__}`" for base in bases if not base.__name__.startswith("_")]:
        blocks.append(f"Inherits from {', '.join(names)}.")
    fields = (
        {item.name: item.value for item in cls} if enum.Enum in cls.__mro__ else get_fields(cls)
    )
    items = []
    for name in {**fields, **descriptions}:
        default = fields.get(name, dataclasses.MISSING)
        label = name if default is dataclasses.MISSING else f"{name}={_format_default(default)}"
        items.append(f"- `{label}`: {_join_lines(descriptions.get(name))}")
    blocks += ["\n".join(items)] * bool(items)
    for name, function, is_property in iter_methods(cls):
        heading = name if is_property else _format_signature(name, function)
        blocks += [f"### `{cls.__name__}.{heading}`", *_format_function(function)]
    return blocks


def render_pages() -> dict[Path, str]:
    """Returns the text of every generated file, by path."""
    texts, index = {}, [NOTICE, INTRODUCTION]
    for file_name, page in collect_pages().items():
        blocks, rows = [NOTICE, f"# {page.title}"], []
        for name, member in page.members.items():
            blocks.append(f"## `{name}`")
            if isinstance(member, type):
                blocks += _format_class(member)
            else:
                blocks += [f"`{_format_signature(name, member)}`", *_format_function(member)]
            anchor = name.replace(".", "").lower()
            rows.append(f"[`{name.removeprefix(f'{file_name}.')}`](api/{file_name}.md#{anchor})")
        texts[DOCS_DIRECTORY / "api" / f"{file_name}.md"] = "\n\n".join(blocks) + "\n"
        index += [f"## [{page.title}](api/{file_name}.md)", ",\n".join(rows)]
    return texts | {DOCS_DIRECTORY / "api.md": "\n\n".join(index) + "\n"}


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
