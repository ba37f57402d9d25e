"""Resolves an environment's name to its simulator.

gymnax is imported inside functions throughout this package: its import initialises JAX's backend,
which must follow `hosts.join`.
"""

import difflib
import functools
import re

import jax

from jaxrl_poison.deep.environments.atari import Atari
from jaxrl_poison.deep.environments.host import is_gymnasium_builtin, make_registered_simulator
from jaxrl_poison.deep.environments.properties import Simulator
from jaxrl_poison.errors import InputError, format_items

_ATARI_NAME = re.compile(r"ALE/\w+(-v5)?")


def get_simulator(game: str | Simulator) -> Simulator:
    """Returns the simulator for a name, or `game` itself if it is a simulator.

    Args:
        game: A gymnax name, an Atari name such as "ALE/Pong", "gymnasium:ID" for an
            environment of Gymnasium's own, or a gymnax environment. No user code is imported.

    Returns:
        The simulator. Equal names give the same object.

    Raises:
        InputError: If the name is unknown, or the object is not a gymnax environment.
    """
    simulator = _make_simulator(game) if isinstance(game, str) else game
    if not hasattr(simulator, "default_params"):
        raise InputError(
            f"env must be a name, or a gymnax or Gymnasium environment, got {game!r:.60}"
        )
    return simulator


# Cached because two gymnax objects compare unequal, and would compile twice.
@functools.cache
def _make_simulator(name: str) -> Simulator:
    import gymnax

    with jax.ensure_compile_time_eval():
        if _ATARI_NAME.fullmatch(name):
            return Atari(name)
        if is_gymnasium_builtin(name):
            return make_registered_simulator(name)
        if name not in gymnax.registered_envs:
            names = [*gymnax.registered_envs, "ALE/Breakout", "ALE/Pong"]
            names += [f"gymnasium:{name}"] * is_gymnasium_builtin(f"gymnasium:{name}")
            suggestions = difflib.get_close_matches(name, names, cutoff=0.5) or names
            raise InputError(f"unknown environment {name!r}; use {format_items(suggestions, 30)}")
        return gymnax.make(name)[0]
