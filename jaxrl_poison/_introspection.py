"""Reads the annotations and docstrings of `Spec` subclasses."""

import dataclasses
import inspect
import re
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from jaxtyping import PyTree

type TypeKind = Literal["any", "callable", "none", "pytree"]

# For an annotation that is text: a string, or one that names a class not yet defined.
_KIND_PATTERNS: dict[TypeKind, str] = {
    "any": r"^(typing\.)?Any$|^object$",
    "callable": r"\bCallable\b",
    "none": r"\b(None|Optional)\b",
    "pytree": r"^(jaxtyping\.)?PyTree\b",
}
_ATTRIBUTES_SECTION = re.compile(r"^Attributes:\n((?: +.*\n|\n)*)", re.MULTILINE)
_ATTRIBUTE_ENTRY = re.compile(r"^( +)(\w+):.*\n(?:\1 +.*\n)*", re.MULTILINE)


def iter_type_kinds(annotation: object) -> Iterator[TypeKind]:
    """Yields the kinds of type in a union, looking through aliases but not into type arguments."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, str | ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        yield from (kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, text))
    elif evaluate := getattr(annotation, "evaluate_value", None):  # A `type` statement's alias.
        yield from iter_type_kinds(call_evaluate_function(evaluate, Format.FORWARDREF))
    elif origin is Union or origin is Annotated:
        for member in arguments if origin is Union else arguments[:1]:
            yield from iter_type_kinds(member)
    elif annotation is Any or annotation is object:
        yield "any"
    elif (origin or annotation) is Callable:
        yield "callable"
    elif annotation in (None, type(None)) or (origin is Literal and None in arguments):
        yield "none"
    elif isinstance(annotation, type) and PyTree in annotation.__mro__:
        yield "pytree"


def merge_attribute_docs(cls: type) -> str:
    """Returns a dataclass's docstring, with its bases' entries added to `Attributes:`.

    `help` prints the docstring of no base class, so it would not describe inherited fields.
    """
    docstring = inspect.cleandoc(cls.__doc__ or "") + "\n"
    entries: dict[str, str] = {}
    for base in reversed(cls.__mro__[1:]):
        entries |= _parse_attributes(inspect.cleandoc(base.__doc__ or "") + "\n")
    documented = _parse_attributes(docstring)
    inherited = "".join(
        entries[field.name]
        for field in dataclasses.fields(cls)
        if field.name in entries and field.name not in documented
    )
    if section := _ATTRIBUTES_SECTION.search(docstring):
        return docstring[: section.start(1)] + inherited + docstring[section.start(1) :]
    return f"{docstring}\nAttributes:\n{inherited}" if inherited else docstring


def _parse_attributes(docstring: str) -> dict[str, str]:
    """Returns the lines of each entry under `Attributes:`, by the attribute's name."""
    section = _ATTRIBUTES_SECTION.search(docstring)
    entries = _ATTRIBUTE_ENTRY.finditer(section[1] if section else "")
    return {entry[2]: entry[0] for entry in entries}
