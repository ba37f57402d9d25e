"""Atari games as a pure gymnax-style simulator, with the preprocessing of Mnih et al. 2015.

The emulator's serialised state is part of the carry, so runs fork, pause and resume exactly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from jaxrl_poison.deep.environments.batch_axes import flatten_batch_axes
from jaxrl_poison.deep.environments.emulator import (
    ACTION_REPEAT,
    FRAME_SIZE,
    RESET_ACTION,
    Emulator,
)
from jaxrl_poison.deep.environments.emulator_pool import EmulatorPool
from jaxrl_poison.deep.environments.properties import EnvironmentProperties
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    from gymnax.environments import spaces

STACK_SIZE = 4
MAX_NOOPS = 30
_POOL = EmulatorPool()

type _FrameStack = UInt8[Array, "84 84 4"]


class AtariState(NamedTuple):
    """The state of one game.

    Attributes:
        snapshot: The serialised emulator state.
        frames: The latest frames, newest last.
        last_action: Index of the action that the last frame executed.
    """

    snapshot: UInt8[Array, " bytes"]
    frames: _FrameStack
    last_action: Int[Array, ""]


class Atari:
    """An Atari game with action repeat 4, and stacks of four 84 x 84 greyscale frames.

    Each frame is the maximum of the last two screens. An episode is a whole game, and starts with
    up to 30 no-ops and FIRE. `info["life_lost"]` marks the steps that end a life, after which FIRE
    is pressed again.

    Attributes:
        name: The game, such as "ALE/Pong". It identifies the callback in a sweep's fingerprint.
    """

    default_params = None
    properties = EnvironmentProperties(
        unit=255.0,
        sticky_prob=0.25,  # As in ALE's v5 games.
        has_params=False,
        has_frame_stack=True,
        has_sticky_frames=True,
        clips_rewards=True,
        terminates_on_life_loss=True,
    )

    def __init__(self, name: str) -> None:
        self.name, self._rom_path = name.removesuffix("-v5"), _find_rom(name)
        emulator = Emulator(self._rom_path)
        self._num_actions, self._start_action = emulator.num_actions, emulator.start_action
        self._snapshot_size = emulator.snapshot_size

    def action_space(self, params: None) -> spaces.Discrete:
        """Returns the game's minimal action set."""
        from gymnax.environments import spaces

        return spaces.Discrete(self._num_actions)

    def observation_space(self, params: None) -> spaces.Box:
        """Returns the space of frame stacks."""
        from gymnax.environments import spaces

        return spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, STACK_SIZE), jnp.uint8)

    def reset(self, key: PRNGKeyArray, params: None) -> tuple[_FrameStack, AtariState]:
        """Starts a game, and returns its first observation and state."""
        empty_snapshot = jnp.zeros(self._snapshot_size, jnp.uint8)
        actions = jnp.full(ACTION_REPEAT, RESET_ACTION)
        snapshot, (_, reset_frame), _ = self._call_emulator(key, empty_snapshot, actions)
        frames = _make_initial_stack(reset_frame)
        return frames, AtariState(snapshot, frames, jnp.int32(self._start_action))

    def step(
        self,
        key: PRNGKeyArray,
        state: AtariState,
        action: Int[Array, ""],
        params: None,
        sticky_prob: float,
    ) -> tuple[_FrameStack, AtariState, Array, Array, Array, dict[str, Array]]:
        """Takes a step as gymnax does. Each frame repeats the last action with `sticky_prob`."""
        # Sampled here and not by the emulator, so that a step depends only on its key and state.
        is_sticky = jax.random.bernoulli(jax.random.fold_in(key, 1), sticky_prob, (ACTION_REPEAT,))
        actions = jnp.where(jnp.cumsum(~is_sticky) == 0, state.last_action, action)
        snapshot, (final_frame, reset_frame), (reward, *flags) = self._call_emulator(
            key, state.snapshot, actions
        )
        terminated, truncated, life_lost = (flag > 0 for flag in flags)
        ended = terminated | truncated
        last_action = jnp.where(ended | life_lost, self._start_action, actions[-1])
        final_frames = jnp.concatenate([state.frames[..., 1:], final_frame[..., None]], -1)
        frames = jnp.where(ended, _make_initial_stack(reset_frame), final_frames)
        next_state = AtariState(snapshot, frames, jnp.int32(last_action))
        info = {"final_observation": final_frames, "life_lost": life_lost}
        return frames, next_state, reward, terminated, truncated, info

    def _call_emulator(
        self, key: PRNGKeyArray, snapshot: UInt8[Array, " bytes"], actions: Int[Array, " 4"]
    ) -> tuple[UInt8[Array, " bytes"], UInt8[Array, "2 84 84"], Float[Array, " 4"]]:
        """Returns the results of `Emulator.run_steps`. Under vmap, one callback takes all steps."""
        shapes = (
            jax.ShapeDtypeStruct(snapshot.shape, jnp.uint8),
            jax.ShapeDtypeStruct((2, FRAME_SIZE, FRAME_SIZE), jnp.uint8),
            jax.ShapeDtypeStruct((4,), jnp.float32),
        )
        noop_count = jax.random.randint(key, (), 1, MAX_NOOPS + 1)
        request = jnp.concatenate([jnp.uint8(jnp.append(actions, noop_count)), snapshot])
        return jax.pure_callback(self._run_steps, shapes, request, vmap_method="broadcast_all")

    @flatten_batch_axes(item_rank=1)
    def _run_steps(self, requests: UInt8[np.ndarray, "steps bytes"]) -> tuple[np.ndarray, ...]:
        return _POOL.run_steps(self._rom_path, requests)


def _find_rom(name: str) -> str:
    try:
        from ale_py import ALEInterface, roms
    except ImportError:
        raise InputError(
            f"{name} requires ale-py; in the project's directory, run: pip install '.[atari]'"
        ) from None
    rom_ids = {rom_id.replace("_", ""): rom_id for rom_id in roms.get_all_rom_ids()}
    if (rom_id := rom_ids.get(name.removeprefix("ALE/").removesuffix("-v5").lower())) is None:
        raise InputError(f"unknown Atari game {name!r}; use one such as ALE/Pong")
    path = cast(Path, roms.get_rom_path(rom_id))
    if not ALEInterface.isSupportedROM(path):  # loadROM would exit the process.
        raise InputError(f"ALE has no one-player mode for {name!r}; use one such as ALE/Pong")
    return str(path)


def _make_initial_stack(frame: UInt8[Array, "84 84"]) -> _FrameStack:
    return jnp.pad(frame[..., None], ((0, 0), (0, 0), (STACK_SIZE - 1, 0)))
