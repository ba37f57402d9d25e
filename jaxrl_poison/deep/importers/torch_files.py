"""Reads the state dicts that `torch.save` wrote, in its zip format or the one before Torch 1.6."""

import io
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl_poison.deep.importers.files import (
    ZIP_MAGIC,
    check_size,
    open_archive,
    read_member,
    reject_corrupt_data,
)
from jaxrl_poison.deep.importers.pickles import PickledObject, parse_pickle
from jaxrl_poison.errors import InputError

type StateDict = dict[str, Float[np.ndarray, " *dims"]]

LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19."
"""The first pickle of a file in the format before Torch 1.6."""

_STORAGE_DTYPES: dict[str, np.dtype] = {
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.LongStorage": np.dtype("<i8"),
}
_TENSOR, _PARAMETER = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"
_ALLOWED_NAMES = {"collections.OrderedDict", _TENSOR, _PARAMETER, *_STORAGE_DTYPES}


def read_state_dicts(content: bytes) -> list[StateDict]:
    """Reads a file that holds one state dict, or a tuple or list of them.

    Args:
        content: The file.

    Returns:
        The state dicts, with float32 arrays.

    Raises:
        InputError: If the file is corrupt or too large, or holds anything but tensors.
    """
    with reject_corrupt_data("a state dict that torch.save wrote"):
        parse_file = _parse_archive if content.startswith(ZIP_MAGIC) else _parse_legacy_file
        root, get_storage = parse_file(content)
        records = _list_tensor_records(root)
        shapes = [tensor.arguments[2] for tensors in records for tensor in tensors.values()]
        check_size("the state dict", sum(4 * abs(math.prod(map(int, shape))) for shape in shapes))
        return [
            {name: _read_tensor(tensor, get_storage) for name, tensor in tensors.items()}
            for tensors in records
        ]


def _parse_archive(content: bytes) -> tuple[Any, Callable[[str], bytes]]:
    """Returns the pickled value, and a function from a storage's key to its bytes."""
    archive = open_archive(content)
    (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    prefix = pickle_name.removesuffix("data.pkl")
    if f"{prefix}constants.pkl" in archive.namelist():
        raise InputError("the file is TorchScript, which is code; export the policy to ONNX")
    members = {name.removeprefix(prefix): read_member(archive, name) for name in archive.namelist()}
    if members.get("byteorder", b"little") != b"little":
        raise InputError("the tensors are big-endian; save them on a little-endian machine")
    root = parse_pickle(io.BytesIO(members["data.pkl"]), _ALLOWED_NAMES)
    return root, lambda key: members[f"data/{key}"]


def _parse_legacy_file(content: bytes) -> tuple[Any, Callable[[str], bytes]]:
    """Parses five pickles, and then each storage as an element count and little-endian data."""
    if not content.startswith(LEGACY_MAGIC):
        raise ValueError("unknown magic number")
    file = io.BytesIO(content)
    _, _, _, root, keys = (parse_pickle(file, _ALLOWED_NAMES) for _ in range(5))
    references = [
        tensor.arguments[0] for tensors in _list_tensor_records(root) for tensor in tensors.values()
    ]
    dtypes = {key: _STORAGE_DTYPES[kind.qualified_name] for _, kind, key, *_ in references}
    storages = {}
    for key in keys:
        (element_count,) = struct.unpack("<Q", file.read(8))
        storages[key] = file.read(element_count * dtypes[key].itemsize)
    return root, storages.__getitem__


def _list_tensor_records(root: Any) -> list[dict[str, PickledObject]]:
    """Returns each state dict's calls of `_rebuild_tensor_v2`, by the tensor's name."""
    records = []
    for state_dict in root if isinstance(root, tuple | list) else [root]:
        tensors = {}
        for name, value in state_dict.items():
            if getattr(value, "qualified_name", None) == _PARAMETER:
                value = value.arguments[0]
            if not isinstance(name, str) or getattr(value, "qualified_name", None) != _TENSOR:
                raise InputError(
                    f"the entry {name!r:.60} is not a tensor; save the policy's state_dict() alone"
                )
            tensors[name] = value
        records.append(tensors)
    return records


def _read_tensor(tensor: PickledObject, get_storage: Callable[[str], bytes]) -> np.ndarray:
    (_, storage_type, key, *_), offset, shape, strides = tensor.arguments[:4]
    dtype = _STORAGE_DTYPES[storage_type.qualified_name]
    storage = get_storage(key)
    extent = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, 0, *shape, *strides) < 0 or (offset + extent + 1) * dtype.itemsize > len(
        storage
    ):
        raise ValueError("a tensor lies outside its storage")
    byte_strides = [int(stride) * dtype.itemsize for stride in strides]
    view: np.ndarray = np.ndarray(shape, dtype, storage, offset * dtype.itemsize, byte_strides)
    with np.errstate(over="ignore"):
        return view.astype(np.float32)
