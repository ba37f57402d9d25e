"""Imports the user's object that a `module:object` reference names."""

import importlib
import operator
import sys
from pathlib import Path

from jaxrl_poison.errors import InputError


def add_import_directory(directory: Path) -> None:
    """Makes the modules of `directory` importable, as `python -m` does for the working one."""
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.insert(0, entry)
    importlib.invalidate_caches()


def import_object(reference: str) -> object:
    """Imports a module, and gets one of its attributes. This runs the module's code.

    Args:
        reference: `module:object` or `path/to/file.py:object`. Both names may contain dots, and
            modules in the working directory are found.

    Returns:
        The object.

    Raises:
        InputError: If the reference is malformed, or the module or the object does not exist.
            Other exceptions of the module's own code propagate.
    """
    module_name, _, object_name = reference.rpartition(":")
    directory = Path()
    if module_name.endswith(".py"):
        directory, module_name = Path(module_name).parent, Path(module_name).stem
    if not all(module_name.split(".")) or not all(map(str.isidentifier, object_name.split("."))):
        raise InputError(f"expected module:object, such as my_module:MyClass, got {reference!r}")
    add_import_directory(directory)
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"cannot import {module_name!r} from {str(directory.resolve())!r} or the installed "
            f"packages: {cause}"
        ) from error
    try:
        return operator.attrgetter(object_name)(module)
    except AttributeError:
        raise InputError(
            f"{getattr(module, '__file__', module_name)!r} defines no {object_name!r}; correct "
            f"{reference!r}"
        ) from None
