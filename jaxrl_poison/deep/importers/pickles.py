"""Parses a pickle into plain data. No module is imported, and nothing that it names is called."""

import io
import pickle
import pickletools
import re
from collections.abc import Collection
from typing import Any, ClassVar, Self

import numpy as np

from jaxrl_poison.errors import InputError

_MAX_OPCODES = 2**20
_NUMERIC_DTYPE = re.compile(r"[fiub][1248]")


class PickledObject(dict[object, Any]):
    """A record of a call or an object in a pickle. Its items are those of a pickled mapping.

    Attributes:
        qualified_name: The module and the name of the class or function, joined by a dot.
        arguments: The arguments of the call.
        state: What `__setstate__` would receive, usually the attributes by name.
    """

    qualified_name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __init__(self, *arguments: object) -> None:
        pass  # dict would read the arguments as items.

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, allowed_names: Collection[str] | None) -> None:
        super().__init__(file)
        self._allowed_names = allowed_names

    def find_class(self, module: str, name: str) -> type[PickledObject]:
        qualified_name = f"{module}.{name}"
        if self._allowed_names is not None and qualified_name not in self._allowed_names:
            raise InputError(
                f"the file refers to the Python object {qualified_name!r:.80}, and only tensors "
                "are read; save the module's state_dict()"
            )
        return type("PickledObject", (PickledObject,), {"qualified_name": qualified_name})

    def persistent_load(self, identifier: object) -> object:
        return identifier


def parse_pickle(file: io.BytesIO, allowed_names: Collection[str] | None = None) -> Any:
    """Parses the next pickle of a stream, with a `PickledObject` for each object in it.

    Args:
        file: The stream, which is left at the end of the pickle.
        allowed_names: The only classes and functions that the pickle may name, or None for all.

    Returns:
        The pickled value. A persistent reference is replaced by its identifier.

    Raises:
        InputError: If the pickle names an object outside `allowed_names`.
        ValueError: If it is corrupt.
    """
    start = file.tell()
    # The unpickler allocates what a length or memo index declares, so those are checked first.
    for index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        is_memo_invalid = opcode.name.endswith("PUT") and int(argument or 0) > _MAX_OPCODES
        # An extension code can resolve to a real class without a call of `find_class`.
        if index > _MAX_OPCODES or is_memo_invalid or opcode.name.startswith("EXT"):
            raise ValueError(f"unsupported opcode {opcode.name} at index {index}")
    content = bytes(file.getbuffer()[start : file.tell()])
    return _InertUnpickler(io.BytesIO(content), allowed_names).load()


def convert_to_array(value: Any) -> np.ndarray:
    """Converts a parsed NumPy array, NumPy scalar or Python number to a numeric array.

    Raises:
        ValueError: If `value` is anything else.
    """
    if isinstance(value, int | float):
        return np.asarray(value)
    match value.qualified_name.rpartition(".")[2]:
        case "_reconstruct":
            _, shape, dtype, is_fortran, content = value.state
            order = "F" if is_fortran else "C"
        case "_frombuffer":  # Protocol 5.
            content, dtype, shape, order = value.arguments[:4]
        case "scalar":
            (dtype, content), shape, order = value.arguments, (), "C"
        case name:
            raise ValueError(f"{name} is not an array")
    if isinstance(content, PickledObject):  # Protocol 2 stores bytes as text.
        content = content.arguments[0].encode("latin-1")
    if not _NUMERIC_DTYPE.fullmatch(type_code := dtype.arguments[0]):
        raise ValueError(f"dtype {type_code} is not numeric")
    values = np.frombuffer(content, np.dtype(type_code).newbyteorder(dtype.state[1]))
    return values.reshape(shape, order=order)  # type: ignore[call-overload]
