"""The host side of a Gymnasium environment: pure batched steps over a cache of live instances.

An episode's state is its seed and its actions, which a digest identifies. A step looks for the
instance that is in that state, and otherwise replays the episode in a spare one. So JAX may repeat,
discard or reorder calls, and runs may fork, resume and share the pool between threads.
"""

import hashlib
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Real, UInt32

from jaxrl_poison.deep.environments.batch_axes import flatten_batch_axes
from jaxrl_poison.deep.environments.host_spaces import HostSpaces
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import gymnasium

DIGEST_WORDS = 4
_IDLE_CALLS = 64
"""Nothing reports the end of a run, so an instance is spare after this many calls without it."""

type _Outcome = tuple[float, bool, bool]
"""The reward, and whether the step terminated or truncated the episode."""


class _Step(NamedTuple):
    """The digest after any reset, the observations before and after it, and the other results."""

    digest: bytes
    observations: tuple[np.ndarray, np.ndarray]
    outcome: _Outcome


class HostPool:
    """The instances of one Gymnasium environment.

    Attributes:
        name: The environment's name. It identifies the callbacks in a sweep's fingerprint.
    """

    def __init__(
        self, name: str, make_env: Callable[[], gymnasium.Env], spaces: HostSpaces
    ) -> None:
        self.name, self._make_env, self._spaces = name, make_env, spaces
        self._lock = threading.Lock()
        self._call_index = 0
        # Several runs can be in one state. Each list is in the order of release.
        self._instances: dict[bytes, list[gymnasium.Env]] = {}
        # Both are ordered by the index of the last call that used an entry, which they hold.
        self._digests_by_id: OrderedDict[int, tuple[int, bytes]] = OrderedDict()
        self._replayed_steps: OrderedDict[bytes, tuple[int, _Step]] = OrderedDict()

    @flatten_batch_axes(item_rank=0)
    def run_resets(self, seeds: UInt32[np.ndarray, " batch"]) -> tuple[np.ndarray, ...]:
        """Starts an episode for each seed, and returns their digests and first observations."""
        rows = []
        with self._lock:
            self._call_index += 1
            for seed in seeds.tolist():
                env = self._acquire_spare_instance()
                rows.append(self._reset_instance(env, seed))
                self._release_instance(rows[-1][0], env)
        return _stack_rows(rows)

    @flatten_batch_axes(item_rank=1)
    def run_steps(
        self,
        headers: UInt32[np.ndarray, "batch 7"],
        histories: Real[np.ndarray, "batch history *action"],
        actions: Real[np.ndarray, " batch *action"],
    ) -> tuple[np.ndarray, ...]:
        """Takes one step in each episode, and resets those that end.

        Args:
            headers: Each episode's digest, seed and step count, and the seed of the episode that
                follows if this step ends it. They are packed because each argument costs a copy.
            histories: Each episode's first actions.
            actions: Each episode's next action.

        Returns:
            For each episode: the digests `[4]` after any reset, the observations
            `[2, *shape]` before and after it, and `[3]` the reward, terminated and truncated.
        """
        steps = []
        with self._lock:
            self._call_index += 1
            for index, (*_, seed, step_count, next_seed) in enumerate(headers.tolist()):
                digest, action = headers[index, :DIGEST_WORDS].tobytes(), actions[index]
                if digest in self._instances:
                    env = self._take_instance(digest, -1)
                    steps.append(self._advance_instance(env, digest, action, next_seed))
                    continue
                # Under vmap, a finished `while_loop` repeats its last step while other runs go on.
                call = digest + action.tobytes() + next_seed.to_bytes(4)
                if call in self._replayed_steps:
                    _, step = self._replayed_steps.pop(call)
                else:
                    env = self._replay_episode(digest, seed, histories[index], step_count)
                    step = self._advance_instance(env, digest, action, next_seed)
                self._replayed_steps[call] = self._call_index, step
                steps.append(step)
            while self._has_idle_entry(self._replayed_steps):
                self._replayed_steps.popitem(last=False)
        return _stack_rows(steps)

    def _advance_instance(
        self, env: gymnasium.Env, digest: bytes, action: np.ndarray, next_seed: int
    ) -> _Step:
        digest, final_observation, outcome = self._step_instance(env, digest, action)
        observation = final_observation
        if outcome[1] or outcome[2]:
            digest, observation = self._reset_instance(env, next_seed)
        self._release_instance(digest, env)
        return _Step(digest, (final_observation, observation), outcome)

    def _replay_episode(
        self, expected_digest: bytes, seed: int, history: np.ndarray, step_count: int
    ) -> gymnasium.Env:
        if step_count > len(history):
            raise InputError(
                f"an episode of env={self.name} cannot be restored after step {len(history):,}; "
                "wrap it in gymnasium.wrappers.TimeLimit"
            )
        env = self._acquire_spare_instance()
        digest, _ = self._reset_instance(env, seed)
        for action in history[:step_count]:
            digest, *_ = self._step_instance(env, digest, action)
        if digest != expected_digest:
            raise InputError(describe_nondeterminism(self.name))
        return env

    def _reset_instance(self, env: gymnasium.Env, seed: int) -> tuple[bytes, np.ndarray]:
        observation = self._spaces.encode_observation(env.reset(seed=seed)[0])
        return _extend_digest(seed.to_bytes(4), observation), observation

    def _step_instance(
        self, env: gymnasium.Env, digest: bytes, action: np.ndarray
    ) -> tuple[bytes, np.ndarray, _Outcome]:
        observation, reward, terminated, truncated, _ = env.step(self._spaces.decode_action(action))
        observation = self._spaces.encode_observation(observation)
        outcome = np.asarray(reward).item(), bool(terminated), bool(truncated)
        return _extend_digest(digest + action.tobytes(), observation), observation, outcome

    def _has_idle_entry[Key, Value](self, entries: OrderedDict[Key, tuple[int, Value]]) -> bool:
        return bool(entries) and next(iter(entries.values()))[0] < self._call_index - _IDLE_CALLS

    def _acquire_spare_instance(self) -> gymnasium.Env:
        if self._has_idle_entry(self._digests_by_id):
            _, digest = next(iter(self._digests_by_id.values()))
            return self._take_instance(digest, 0)
        return self._make_env()

    def _take_instance(self, digest: bytes, index: int) -> gymnasium.Env:
        env = self._instances[digest].pop(index)
        del self._digests_by_id[id(env)]
        if not self._instances[digest]:
            del self._instances[digest]
        return env

    def _release_instance(self, digest: bytes, env: gymnasium.Env) -> None:
        self._instances.setdefault(digest, []).append(env)
        self._digests_by_id[id(env)] = self._call_index, digest


def describe_nondeterminism(name: str) -> str:
    """Returns the error message for an environment whose episodes its seed does not determine."""
    return (
        f"env={name} gives different episodes for one seed and the same actions; call "
        "super().reset(seed=seed), draw only from self.np_random, and keep no state between "
        "episodes, such as that of NormalizeObservation"
    )


def _extend_digest(prefix: bytes, observation: np.ndarray) -> bytes:
    checksum = zlib.crc32(observation.tobytes()).to_bytes(4)
    return hashlib.blake2b(prefix + checksum, digest_size=4 * DIGEST_WORDS).digest()


def _stack_rows(rows: Sequence[tuple[Any, ...]]) -> tuple[np.ndarray, ...]:
    """Converts rows of a digest, observations and optionally an outcome to batched arrays."""
    digests, observations, *outcomes = zip(*rows, strict=True)
    return (
        np.frombuffer(b"".join(digests), np.uint32).reshape(-1, DIGEST_WORDS),
        np.array(observations),
        *(np.array(column, np.float32) for column in outcomes),
    )
