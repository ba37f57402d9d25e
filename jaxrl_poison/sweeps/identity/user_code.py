"""Decides whether a computation contains code that the package's source digest does not cover."""

import dataclasses
import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator, ValuesView

import jax
import numpy as np

from jaxrl_poison._runtime.source_digest import is_source_modified
from jaxrl_poison.spec import Stack

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_CONTAINER_TYPES = frozenset({list, tuple, range})
_PACKAGE_PREFIX = "jaxrl_poison."
_WATCHED_PREFIXES = (
    "jaxrl_poison.tabular",
    "jaxrl_poison.deep",
    "jaxrl_poison.experiment",
    "gymnax.environments",
)
"""The modules in which an assigned function counts as user code."""


def has_user_code(settings: object, *, is_stored: bool = True) -> bool:
    """Checks for anything except data and the built-in parts of an unmodified package.

    Unknown types count as user code, which is always safe: it only costs a trace.

    Args:
        settings: A trial, a study's configuration, or a container of them.
        is_stored: Whether results are saved or reused. The source files are then always read.
            Otherwise they are read only if code was loaded since the last check.

    Returns:
        Whether the programs must be traced to be identified.
    """
    if not _is_builtin_value(settings):
        return True
    snapshot = _get_snapshot()
    return snapshot.is_patched or snapshot.check_source_modified(force=is_stored)


def is_loaded_source_modified() -> bool:
    """Returns whether an import since `has_user_code` may have read an edited source file."""
    snapshot = _get_snapshot() if _snapshot.has_new_modules() else _snapshot
    return snapshot.check_source_modified(force=False)


def is_builtin_type(cls: type) -> bool:
    """Returns whether this package defines `cls`, or gymnax does (environment parameters)."""
    return cls.__module__.partition(".")[0] in ("jaxrl_poison", "gymnax") and (
        getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    )


def _is_builtin_value(value: object) -> bool:
    if type(value) in _SCALAR_TYPES:
        return True
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.dtype != object
    if isinstance(value, Stack):
        return _is_builtin_value(value.tree)
    if type(value) is dict:
        return all(map(_is_builtin_value, value.values()))
    if type(value) not in _CONTAINER_TYPES and not is_builtin_type(type(value)):
        return False
    if isinstance(value, list | tuple | range):
        return all(map(_is_builtin_value, value))
    return dataclasses.is_dataclass(value) and _is_builtin_value(vars(value))


class _CodeSnapshot:
    """The identities of the loaded code, which are much cheaper to compare than to inspect.

    An import changes `sys.modules`, `importlib.reload` a module's `__spec__`, an assignment a
    member of a namespace, and IPython's autoreload a function's `__code__`. While none of these
    changes, no edit to a source file can have reached the running code.

    Attributes:
        is_patched: Whether a user's function is assigned to a watched module or class.
    """

    def __init__(self, modules: dict[str, types.ModuleType]) -> None:
        self._module_count, self._last_module_name = len(modules), next(reversed(modules), None)
        self._package_names = [name for name in modules if name.startswith(_PACKAGE_PREFIX)]
        self._namespaces = list(_iter_namespaces(modules, _WATCHED_PREFIXES))
        package_members = itertools.chain(*_iter_namespaces(modules, (_PACKAGE_PREFIX,)))
        self._functions = list(set(filter(None, map(_unwrap_function, package_members))))
        self._identities = self._list_identities()
        self._is_source_verified = False
        watched_functions = map(_unwrap_function, itertools.chain(*self._namespaces))
        self.is_patched = any(map(_is_user_function, filter(None, watched_functions)))

    def has_new_modules(self) -> bool:
        """Returns whether a module was imported or removed since the snapshot."""
        newest = len(sys.modules), next(reversed(sys.modules))
        return newest != (self._module_count, self._last_module_name)

    def is_current(self) -> bool:
        """Returns whether the loaded code is still that of the snapshot."""
        if self.has_new_modules():
            return False
        identities = self._list_identities()
        return len(identities) == len(self._identities) and all(
            map(operator.is_, identities, self._identities, strict=True)
        )

    def check_source_modified(self, force: bool) -> bool:
        """Compares the files with the source digest, once for each snapshot unless `force`."""
        if force or not self._is_source_verified:
            self._is_source_verified = not is_source_modified()
        return not self._is_source_verified

    def _list_identities(self) -> list[object]:
        return [
            *(getattr(sys.modules.get(name), "__spec__", None) for name in self._package_names),
            *map(operator.attrgetter("__code__"), self._functions),
            *itertools.chain.from_iterable(self._namespaces),
        ]


def _get_snapshot() -> _CodeSnapshot:
    global _snapshot
    if not _snapshot.is_current():
        _snapshot = _CodeSnapshot(sys.modules.copy())
    return _snapshot


def _iter_namespaces(
    modules: dict[str, types.ModuleType], prefixes: tuple[str, ...]
) -> Iterator[ValuesView[object]]:
    """Yields live views of the members of the matching modules and of the classes they define."""
    for name, module in modules.items():
        if name.startswith(prefixes):
            yield vars(module).values()
            for member in list(vars(module).values()):
                if isinstance(member, type) and member.__module__ == name:
                    yield vars(member).values()


def _unwrap_function(member: object) -> types.FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    elif isinstance(member, functools.partial):
        member = member.func
    elif callable(member) and hasattr(member, "lower"):  # The result of `jax.jit`.
        member = getattr(member, "__wrapped__", member)
    return member if isinstance(member, types.FunctionType) else None


def _is_user_function(function: types.FunctionType) -> bool:
    # `functools.wraps` copies `__module__`, but not the globals.
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package == "jaxrl_poison" or package in sys.stdlib_module_names:
        return False
    is_generated = package.startswith("namedtuple_")
    return not is_generated and "-packages" not in str(function.__globals__.get("__file__"))


_snapshot = _CodeSnapshot({})
