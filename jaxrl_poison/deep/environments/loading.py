"""Turns references to the user's code, and Gymnasium objects and factories, into simulators."""

import copy
import functools
import inspect
from pathlib import Path
from typing import Any

from jaxrl_poison.deep.environments.host import (
    GYMNASIUM_PREFIX,
    HostSimulator,
    is_gymnasium_builtin,
    make_registered_simulator,
)
from jaxrl_poison.deep.references import add_import_directory, import_object
from jaxrl_poison.errors import InputError


def resolve_game(game: object) -> Any:
    """Resolves everything that involves the user's code to an object.

    Only built-in environments remain names. A checkpoint stores a name, so loading one never
    imports a module that the file chose.

    Args:
        game: A name, `gymnasium:ID`, `module:object`, a Gymnasium environment, or a class or
            function without arguments that returns an environment.

    Returns:
        A `HostSimulator` for the user's Gymnasium environment, whatever else a reference or a
        factory gave, or `game` itself.

    Raises:
        InputError: If a reference cannot be imported, or an environment is unsupported.
    """
    if not isinstance(game, str):
        return _resolve_object(game, name=None)
    if game.startswith(GYMNASIUM_PREFIX):
        if is_gymnasium_builtin(game):
            return game
        add_import_directory(Path())  # For `gymnasium:module:ID`, which imports the module.
        return make_registered_simulator(game)
    return _resolve_object(import_object(game), name=game) if ":" in game else game


def _resolve_object(value: object, name: str | None) -> Any:
    import gymnasium

    is_factory = callable(value) and (inspect.isclass(value) or not hasattr(value, "step"))
    result = _call_factory(value, name) if is_factory else value
    if isinstance(result, gymnasium.vector.VectorEnv) or hasattr(result, "step_async"):
        raise InputError(
            f"env is the vector environment {type(result).__name__}; pass a single one, since "
            "episodes are batched here"
        )
    if isinstance(result, str) and result != name:
        return resolve_game(result)
    if not isinstance(result, gymnasium.Env):
        return result
    name = name or getattr(result.spec, "id", type(result.unwrapped).__name__)
    make_env: Any = value if is_factory else functools.partial(copy.deepcopy, _copy_env(result))
    return HostSimulator(name, make_env, result)


def _call_factory(factory: Any, name: str | None) -> object:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        label = name or getattr(factory, "__qualname__", type(factory).__name__)
        raise InputError(
            f"env={label} cannot be called without arguments ({error}); pass a function that can"
        ) from None
    return factory()


def _copy_env(env: object) -> object:
    try:
        return copy.deepcopy(env)
    except TypeError as error:
        raise InputError(
            f"env cannot be copied ({error}); pass a function that returns a new instance"
        ) from None
