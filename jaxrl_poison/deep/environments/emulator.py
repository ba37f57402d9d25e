"""The host side of Atari: stateless steps of an ale-py emulator.

`emulator_pool` runs this file as a script, so it must import nothing from the package.
"""

import functools
import os
import pickle
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FRAME_SIZE = 84
ACTION_REPEAT = 4
MAX_EPISODE_FRAMES = 108_000
NOOP, FIRE = 0, 1
RESET_ACTION = 255
_HEADER_BYTES = ACTION_REPEAT + 1

type _Frame = UInt8[np.ndarray, "84 84"]


class StepResults(NamedTuple):
    """The results of a batch of agent steps.

    Attributes:
        snapshots: The serialised states, after any reset.
        frames: The frame at the end of each step, and the first of the next game if this one ended.
        outcomes: The reward, and the flags terminated, truncated and life lost.
    """

    snapshots: UInt8[np.ndarray, "steps snapshot_bytes"]
    frames: UInt8[np.ndarray, "steps 2 84 84"]
    outcomes: Float[np.ndarray, "steps 4"]

    @classmethod
    def allocate(cls, requests: UInt8[np.ndarray, "steps bytes"]) -> StepResults:
        """Returns zeros of the shapes that answer `requests`."""
        step_count, byte_count = requests.shape
        return cls(
            np.zeros((step_count, byte_count - _HEADER_BYTES), np.uint8),
            np.zeros((step_count, 2, FRAME_SIZE, FRAME_SIZE), np.uint8),
            np.zeros((step_count, 4), np.float32),
        )


class Emulator:
    """One Atari game. Each step restores a snapshot, so no state persists between steps.

    Attributes:
        num_actions: Size of the game's minimal action set.
        start_action: Index of FIRE, without which some games never start, or else of NOOP.
        snapshot_size: Number of bytes of a serialised state.
    """

    def __init__(self, rom_path: str) -> None:
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale = ale_py.ALEInterface()
        ale.setInt("random_seed", 0)
        ale.setFloat("repeat_action_probability", 0.0)
        ale.loadROM(rom_path)
        self._initial_snapshot = ale.cloneState().serialize()
        # The first frame initialises emulator state that restoreState does not cover, without
        # which Q*bert and Tetris play differently on a new emulator.
        ale.act(NOOP)
        self._parse_state, self._screens = ale_py.ALEState, np.empty((2, *ale.getScreenDims()), "B")
        self._actions = [action.value for action in ale.getMinimalActionSet()]
        self._row_weights, self._column_weights = map(_compute_area_weights, ale.getScreenDims())
        self.num_actions, self.snapshot_size = len(self._actions), len(self._initial_snapshot)
        self.start_action = self._actions.index(FIRE) if FIRE in self._actions else NOOP

    def run_steps(self, requests: UInt8[np.ndarray, "steps bytes"]) -> StepResults:
        """Runs one agent step for each request, and starts a new game where that ends one.

        Args:
            requests: The action index of each of the four frames, the number of no-op frames at
                the start of a new game, and the snapshot to start from. They are packed because
                each argument of a callback costs a copy. `RESET_ACTION` only starts a new game.

        Returns:
            The results of the steps.
        """
        results = StepResults.allocate(requests)
        for request, snapshot, frames, outcome in zip(requests, *results, strict=True):
            outcome[:] = self._run_step(request, frames)
            snapshot.data[:] = self._ale.cloneState().serialize()
        return results

    def _run_step(
        self, request: UInt8[np.ndarray, " bytes"], frames: UInt8[np.ndarray, "2 84 84"]
    ) -> tuple[float, bool, bool, bool]:
        """Writes `frames`, and returns the outcome."""
        ale, (*actions, noop_count) = self._ale, request[:_HEADER_BYTES].tolist()
        reward, terminated, truncated, life_lost = 0.0, False, False, False
        is_reset = actions[0] == RESET_ACTION
        if not is_reset:
            ale.restoreState(self._parse_state(request[_HEADER_BYTES:].tobytes()))
            lives = ale.lives()
            reward = self._run_frames(actions, frames[0])
            life_lost = ale.lives() < lives
            if life_lost and not ale.game_over():
                reward += self._press_fire(frames[0])
            terminated = ale.game_over()
            truncated = ale.getEpisodeFrameNumber() >= MAX_EPISODE_FRAMES
        if is_reset or terminated or truncated:
            ale.restoreState(self._parse_state(self._initial_snapshot))
            for _ in range(noop_count):
                ale.act(NOOP)
            self._press_fire(frames[1])
        return reward, terminated, truncated, life_lost

    def _press_fire(self, frame: _Frame) -> float:
        return self._run_frames([self.start_action] * ACTION_REPEAT, frame)

    def _run_frames(self, actions: Iterable[int], frame: _Frame) -> float:
        """Runs each action index for a frame. Writes `frame`, and returns the total reward."""
        ale, reward, (screen, maximum) = self._ale, 0.0, self._screens
        maximum.fill(0)
        for index, action in enumerate(actions):
            was_over = ale.game_over()
            reward += ale.act(self._actions[action])
            # A finished game renders nothing, so its screen may be left from another call.
            if not was_over and (index >= ACTION_REPEAT - 2 or ale.game_over()):
                ale.getScreenGrayscale(screen)
                np.maximum(maximum, screen, out=maximum)
        resized: Float[np.ndarray, "84 84"] = self._column_weights @ (self._row_weights @ maximum).T
        frame[:] = np.rint(resized).T
        return reward


def _compute_area_weights(length: int) -> csr_array:
    """Returns the `[FRAME_SIZE, length]` matrix that resizes one axis by area averaging."""
    from scipy.sparse import csr_array

    edges, pixels = np.linspace(0, length, FRAME_SIZE + 1)[:, None], np.arange(length)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return csr_array(np.float32(overlap.clip(0) * FRAME_SIZE / length))


def _serve_requests() -> None:
    """Answers pickled `(rom_path, requests)` with the bytes of `StepResults`, until input ends."""
    # A scheduler signals every process of a job, and the parent still has a segment to finish.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    get_emulator = functools.cache(Emulator)
    with suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # ALE's messages must not enter the results.
        while True:
            rom_path, requests = pickle.load(sys.stdin.buffer)
            output.writelines(array.data for array in get_emulator(rom_path).run_steps(requests))
            output.flush()
    get_emulator.cache_clear()  # Otherwise ale-py reports the emulators as leaks.


if __name__ == "__main__":
    _serve_requests()
