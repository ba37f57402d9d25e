"""Selects between the fast paths and plain JAX, and reports which of them a program contains."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, cast, get_args

import jax

from jaxrl_poison.errors import InputError

Backend = Literal["auto", "reference", "gpu-kernel"]
BACKEND_VARIABLE = "JAXRL_POISON_BACKEND"

_SCOPE_PATTERN = re.compile(r"jaxrl_poison_backend_([0-9a-f]*)_([0-9a-f]*)_")
# Process-wide, not thread-local, because a sweep traces in worker threads.
_selected_backend: Backend | None = None


class BackendFallbackWarning(UserWarning):
    """A warning that a fast path was not used. Results are unaffected unless it says otherwise."""


class BackendUsage(NamedTuple):
    """One backend that a program contains.

    Attributes:
        name: Name of the backend, such as `"cpu-loop"`.
        fallback_reason: Why a faster backend was not used, or `""`.
    """

    name: str
    fallback_reason: str


def get_backend() -> Backend:
    """Returns the backend selected by `use_backend`, else by JAXRL_POISON_BACKEND, else "auto"."""
    return _selected_backend or _parse_backend(
        BACKEND_VARIABLE, os.environ.get(BACKEND_VARIABLE) or "auto"
    )


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Selects the backend for all threads of this process while the block runs.

    The selection is read while tracing, so it does not affect a function that your own `jax.jit`
    has already traced.

    Args:
        backend: `"auto"` uses each fast path where it has been tested. `"reference"` uses none.
            `"gpu-kernel"` is `"auto"`, and also tries the kernel on untested NVIDIA GPUs.

    Returns:
        A context manager that restores the previous selection on exit.

    Raises:
        InputError: If `backend` is none of these.
    """
    global _selected_backend
    previous, _selected_backend = _selected_backend, _parse_backend("backend", backend)
    try:
        yield
    finally:
        _selected_backend = previous


def mark_backend(name: str, fallback_reason: str = "") -> AbstractContextManager[None]:
    """Labels the operations that are traced in the block, for `find_backends`.

    The label is debug information, so it changes no compiled code. Unlike a log written while
    tracing, it omits code that a batching rule traced and then replaced.

    Args:
        name: Name of the backend, such as `"cpu-loop"`.
        fallback_reason: Why a faster backend was not used, or `""`.

    Returns:
        A `jax.named_scope` whose name encodes both arguments.
    """
    return jax.named_scope(
        f"jaxrl_poison_backend_{name.encode().hex()}_{fallback_reason.encode().hex()}_"
    )


def find_backends(lowered: jax.stages.Lowered) -> frozenset[BackendUsage]:
    """Returns the backends whose operations a lowered program contains."""
    labels = set(_SCOPE_PATTERN.findall(lowered.as_text(debug_info=True)))
    return frozenset(
        BackendUsage(*(bytes.fromhex(field).decode() for field in label)) for label in labels
    )


def report_backends(usages: Iterable[BackendUsage]) -> dict[str, str]:
    """Warns of each fallback, and returns the attributes that record the backends.

    Args:
        usages: The results of `find_backends` for all programs of a computation.

    Returns:
        `backend`, the sorted names, and `backend_fallback`, the reasons, if there are any. Without
        a labelled operation the name is `"reference"` if that was selected, and otherwise `"xla"`.
    """
    attributes = _format_attributes(set(usages))
    if reasons := attributes.get("backend_fallback"):
        message = f"fell back to a slower backend ({attributes['backend']}): {reasons}"
        warnings.warn(message, BackendFallbackWarning, stacklevel=2)
    return attributes


def merge_backend_attributes(attribute_sets: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Combines the backend attributes of several sweeps into those of their study.

    Args:
        attribute_sets: The dataset attributes of each sweep.

    Returns:
        The union of their backends and fallback reasons, in the format of `report_backends`.
    """
    return _format_attributes(
        {
            BackendUsage(name, reason)
            for attributes in attribute_sets
            for name in attributes["backend"].split(", ")
            for reason in attributes.get("backend_fallback", "").split("; ")
        }
    )


def _format_attributes(usages: set[BackendUsage]) -> dict[str, str]:
    names = ", ".join(sorted({usage.name for usage in usages} - {"xla"}))
    reasons = "; ".join(sorted({usage.fallback_reason for usage in usages} - {""}))
    default = "reference" if not usages and get_backend() == "reference" else "xla"
    return {"backend": names or default} | ({"backend_fallback": reasons} if reasons else {})


def _parse_backend(source: str, value: str) -> Backend:
    if value not in get_args(Backend):
        raise InputError(f"{source} must be one of {get_args(Backend)}, got {value!r}")
    return cast(Backend, value)
