"""A gradient-free search over linear attackers, by the cross-entropy method."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.actuators import Actuator, Command, GradientActuator
from jaxrl_poison.deep.attacks.adversary import AdversaryEnvironment
from jaxrl_poison.deep.attacks.base import Attack
from jaxrl_poison.deep.attacks.profile import ObservationProfile
from jaxrl_poison.deep.attacks.victim import Victim
from jaxrl_poison.deep.environments.base import EnvironmentState
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.experiment import Experiment, Stream
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, FINITE, STEP, Range

EPISODES_PER_CANDIDATE = 2
_GAIN = 3.0
"""Multiplies the input of tanh, so that most commands use the whole budget."""
_ELITE_DIVISOR = 8
_FINAL_REPEATS = 4
"""A finalist takes the rows of this many candidates, and so runs that many times the episodes."""
_POPULATION_RANGE = Range(16, COUNT.high, "an integer of at least 16")

type _Observation = Float[Array, " *shape"]
type _Kernel = Float[Array, "inputs commands"]
type _Kernels = Float[Array, "candidates inputs commands"]


def _select_command(
    kernel: _Kernel, profile: ObservationProfile, observation: _Observation, is_continuous: bool
) -> Command:
    # A sum of products, since a batch of small matrix products is slow on a CPU.
    outputs = (profile.standardise(observation)[:, None] * kernel[:-1]).sum(0) + kernel[-1]
    return jnp.tanh(_GAIN * outputs) if is_continuous else jnp.int32(outputs.argmax())


class LinearAttack(Attack):
    """An attacker whose command is the tanh or the argmax of an affine map of the observation.

    Attributes:
        kernel: `[features + 1, commands]` weights, with the bias last, from `PolicySearch`.
        profile: Standardises the observation.
        actuator: Turns the command into a perturbation.
    """

    kernel: Float[np.ndarray | Array, "inputs commands"] = field(dtype=np.float32, within=FINITE)
    profile: ObservationProfile
    actuator: Actuator

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        """Whether the actuator differentiates the victim."""
        return isinstance(self.actuator, GradientActuator)

    def __call__(self, key: PRNGKeyArray, q: Victim, observation: _Observation) -> _Observation:
        """Computes the perturbation that the linear map commands."""
        _, is_continuous = self.actuator.get_command_space(q.env)
        command = _select_command(
            jnp.asarray(self.kernel), self.profile, observation, is_continuous
        )
        return self.actuator.compute_perturbation(q, self.threat, observation, command)


class _Episodes(NamedTuple):
    """A batch of episodes. `displacements` holds the largest of each."""

    step: Int[Array, ""]
    env: EnvironmentState
    is_running: Bool[Array, " episodes"]
    returns: Float[Array, " episodes"]
    lengths: Float[Array, " episodes"]
    displacements: Float[Array, " episodes"]


class _SearchState(NamedTuple):
    """The search after `round_count` rounds, of which the last is the final if `is_finished`."""

    round_count: Int[Array, ""]
    step_count: Float[Array, ""]
    is_final_next: Bool[Array, ""]
    is_finished: Bool[Array, ""]
    mean: _Kernel
    variance: _Kernel
    finalists: _Kernels
    best_kernel: _Kernel
    best_return: Float[Array, ""]


class PolicySearch(Experiment):
    """An experiment that searches for the `LinearAttack` with the lowest victim's return.

    Each generation runs all candidates under `vmap`, from the same initial states. Equal returns
    are ranked by the longer episode and then by the larger displacement, so the search has a signal
    while every candidate leaves the maximum return. The last generations' means and best
    candidates then run further episodes. The outputs are the winner's `kernel` and its `return`.

    Attributes:
        env: The attacker's environment.
        profile: Statistics of clean episodes.
        population: Number of candidates in a generation, rounded down to a multiple of 8.
        max_generations: The search stops after this many generations,
        max_total_steps: or after this many steps over all episodes, finished ones included,
        target_return: or when each of the elite, the best eighth, leaves at most this return.
        max_steps: Number of steps after which an episode is cut off.
        restart: Selects the random candidates. The episodes depend only on the seed.
    """

    env: AdversaryEnvironment
    profile: ObservationProfile
    population: int = field(default=64, static=True, dtype=int, within=_POPULATION_RANGE)
    max_generations: int = field(default=20, dtype=int, within=COUNT)
    max_total_steps: float = field(default=math.inf, dtype=float)
    target_return: float = field(default=-math.inf, dtype=float)
    max_steps: int = field(default=2000, dtype=int, within=COUNT)
    restart: int = field(default=0, dtype=int, within=STEP)

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs the search, and returns the outputs."""
        key = make_philox_key(Stream.ATTACK.derive_key(key))
        shape = math.prod(self.env.shape) + 1, self.env.num_actions
        zeros, false = jnp.zeros(shape, jnp.float32), jnp.array(False)
        finalists = jnp.zeros((self._population // _FINAL_REPEATS, *shape), jnp.float32)
        count, total = jnp.int32(0), jnp.float32(0)
        state = jax.lax.while_loop(
            lambda state: ~state.is_finished,
            functools.partial(self._run_round, key),
            _SearchState(count, total, false, false, zeros, zeros + 1, finalists, zeros, total),
        )
        return {"kernel": state.best_kernel, "return": state.best_return}

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of `kernel`."""
        return {"kernel": ("input", "command")}

    @property
    def _population(self) -> int:
        return self.population // _ELITE_DIVISOR * _ELITE_DIVISOR

    def _run_round(self, key: PRNGKeyArray, state: _SearchState) -> _SearchState:
        """Runs a generation or the final. They share this code, which is slow to compile."""
        is_final, index = state.is_final_next, state.round_count
        noise_key = jax.random.fold_in(derive_keys(key, index, 1)[0], self.restart)
        noise = jax.random.normal(noise_key, (self._population, *state.mean.shape))
        samples = state.mean[None] + jnp.sqrt(state.variance)[None] * noise
        candidates = jnp.where(is_final, jnp.repeat(state.finalists, _FINAL_REPEATS, 0), samples)
        # Restarts stop after different generations, and still meet the same episodes in the final.
        episode_key = derive_keys(key, jnp.where(is_final, COUNT.high, index), 2)[1]
        episode_count = EPISODES_PER_CANDIDATE * jnp.where(is_final, _FINAL_REPEATS, 1)
        episodes = self._run_episodes(episode_key, candidates, episode_count)

        def average(values: Float[Array, " episodes"]) -> Float[Array, " candidates"]:
            means = values.reshape(-1, EPISODES_PER_CANDIDATE).mean(1)
            final_means = means.reshape(-1, _FINAL_REPEATS).mean(1).repeat(_FINAL_REPEATS)
            return jnp.where(is_final, final_means, means)

        returns = average(episodes.returns)
        order = jnp.lexsort((-average(episodes.displacements), -average(episodes.lengths), returns))
        ranked, elite_count = candidates[order], self._population // _ELITE_DIVISOR
        elite, finalist_count = ranked[:elite_count], len(state.finalists)
        previous = jnp.where(index == 0, ranked[1 : finalist_count + 1], state.finalists)
        step_count = state.step_count + jnp.float32(episodes.step) * len(episodes.returns)
        is_exhausted = (index + 1 >= self.max_generations) | (step_count >= self.max_total_steps)
        return _SearchState(
            round_count=index + 1,
            step_count=step_count,
            is_final_next=is_exhausted | (returns[order[elite_count - 1]] <= self.target_return),
            is_finished=is_final,
            mean=elite.mean(0),
            # Smoothing keeps a lucky elite from ending the exploration.
            variance=(state.variance + elite.var(0)) / 2,
            finalists=jnp.concatenate([elite.mean(0)[None], elite[:1], previous[:-2]]),
            best_kernel=ranked[0],
            best_return=returns[order[0]],
        )

    def _run_episodes(
        self, key: PRNGKeyArray, candidates: _Kernels, distinct_count: Int[Array, ""]
    ) -> _Episodes:
        """Runs each candidate's episodes, whose random numbers repeat after `distinct_count`."""
        env, kernels = self.env, jnp.repeat(candidates, EPISODES_PER_CANDIDATE, 0)
        episode_indices = jnp.arange(len(kernels)) % distinct_count
        episode_count = EPISODES_PER_CANDIDATE * _FINAL_REPEATS

        def select_command(kernel: _Kernel, observation: _Observation) -> Command:
            return _select_command(kernel, self.profile, observation, env.is_continuous)

        def take_step(episodes: _Episodes) -> _Episodes:
            keys = derive_keys(key, episodes.step + 1, 2 * episode_count).reshape(-1, 2)
            observations, is_running = episodes.env.observation, episodes.is_running
            commands = jax.vmap(select_command)(kernels, observations)
            env_states, outcome = jax.vmap(env.step)(keys[episode_indices], episodes.env, commands)
            displacements = is_running * jax.vmap(self.profile.compute_displacement)(observations)
            return _Episodes(
                step=episodes.step + 1,
                env=env_states,
                is_running=is_running & ~outcome.ended,
                returns=episodes.returns - jnp.where(is_running, outcome.score, 0),
                lengths=episodes.lengths + is_running,
                displacements=jnp.maximum(episodes.displacements, displacements),
            )

        zeros = jnp.zeros(len(kernels), jnp.float32)
        first_states = jax.vmap(env.reset)(derive_keys(key, 0, episode_count)[episode_indices])
        return jax.lax.while_loop(
            lambda episodes: episodes.is_running.any() & (episodes.step < self.max_steps),
            take_step,
            _Episodes(jnp.int32(0), first_states, zeros == 0, zeros, zeros, zeros),
        )
