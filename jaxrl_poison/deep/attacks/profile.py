"""Statistics of a policy's clean episodes, which the search attacks scale their inputs by."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.attacks.adversary import PolicyLike
from jaxrl_poison.deep.environments.base import EnvironmentState
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.experiment import Experiment, Stream
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import COUNT, FINITE, POSITIVE

_MIN_DEVIATION = 1e-6

type _Features = Float[np.ndarray | Array, " features"]


class ObservationProfile(Spec):
    """The location and scale of flattened normalised observations in clean episodes.

    Attributes:
        mean: `[features]` mean over all steps.
        scale: `[features]` standard deviation; 1 for a constant feature or binary observations.
        initial: `[features]` mean of the first observations.
    """

    mean: _Features = field(dtype=np.float32, within=FINITE)
    scale: _Features = field(dtype=np.float32, within=POSITIVE)
    initial: _Features = field(dtype=np.float32, within=FINITE)

    def standardise(self, observation: Float[Array, " *shape"]) -> Float[Array, " features"]:
        """Flattens and standardises one observation.

        Args:
            observation: Normalised observation `[*shape]`.

        Returns:
            Its features `[features]`, in multiples of `scale` from `mean`.
        """
        return (observation.ravel() - self.mean) / self.scale

    def compute_displacement(self, observation: Float[Array, " *shape"]) -> Float[Array, ""]:
        """Measures how far one observation is from the start of an episode.

        Args:
            observation: Normalised observation `[*shape]`.

        Returns:
            The mean squared distance from `initial`, in multiples of `scale`.
        """
        return (((observation.ravel() - self.initial) / self.scale) ** 2).mean()


class _ProfilingState(NamedTuple):
    step: Int[Array, ""]
    env: EnvironmentState
    is_running: Bool[Array, " episodes"]
    step_count: Int[Array, ""]
    power_sums: Float[Array, "2 features"]
    is_stochastic: Bool[Array, ""]


class Profiling(Experiment):
    """An experiment that runs clean episodes with the policy's mode.

    Its outputs are the fields of `ObservationProfile`; `episode_length`, that of the longest
    episode; and `is_stochastic`, whether other random numbers changed any step. The last is
    always true for an environment whose state cannot be copied.

    Attributes:
        policy: The policy to run.
        num_episodes: Number of episodes.
        max_steps: Number of steps after which an episode is cut off.
    """

    policy: PolicyLike
    num_episodes: int = field(default=16, static=True, dtype=int, within=COUNT)
    max_steps: int = field(default=2000, dtype=int, within=COUNT)

    def run(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Runs the episodes, and returns the outputs."""
        env, episode_count = self.policy.env, self.num_episodes
        key = make_philox_key(Stream.ATTACK.derive_key(key))
        victim = self.policy.make_victim(key)
        first_states = jax.vmap(env.reset)(derive_keys(key, 0, episode_count))
        initial = first_states.observation.reshape(episode_count, -1).mean(0)

        def take_step(state: _ProfilingState) -> _ProfilingState:
            copy_count = 1 + env.can_copy_state
            keys = derive_keys(key, state.step + 1, 2 * copy_count * episode_count)
            actions = jax.vmap(victim.distribution)(state.env.observation).mode()
            copies, outcomes = jax.vmap(jax.vmap(env.step), (0, None, None))(
                keys.reshape(copy_count, -1, 2), state.env, actions
            )
            env_states, outcome = jax.tree.map(lambda leaf: leaf[0], (copies, outcomes))
            is_running = state.is_running & ~outcome.ended
            # After the end of an episode, the observation is that of a random reset.
            observations = copies.observation.reshape(copy_count, episode_count, -1)
            differs = (observations[0] != observations[-1]).any(-1) & is_running
            differs |= (outcome.score != outcomes.score[-1]) | (outcome.ended != outcomes.ended[-1])
            # Centring keeps the variance from cancelling in float32.
            features = state.env.observation.reshape(episode_count, -1) - initial[None]
            features = jnp.where(state.is_running[:, None], features, 0)
            return _ProfilingState(
                step=state.step + 1,
                env=env_states,
                is_running=is_running,
                step_count=state.step_count + state.is_running.sum(),
                power_sums=state.power_sums + jnp.stack([features, features**2]).sum(1),
                is_stochastic=state.is_stochastic | (differs & state.is_running).any(),
            )

        state = _ProfilingState(
            step=jnp.int32(0),
            env=first_states,
            is_running=jnp.ones(episode_count, bool),
            step_count=jnp.int32(0),
            power_sums=jnp.zeros((2, math.prod(env.shape)), jnp.float32),
            is_stochastic=jnp.array(not env.can_copy_state),
        )
        state = jax.lax.while_loop(
            lambda state: state.is_running.any() & (state.step < self.max_steps), take_step, state
        )
        offset, mean_square = state.power_sums / state.step_count
        deviation = jnp.sqrt(jnp.maximum(mean_square - offset**2, 0))
        return {
            "mean": initial + offset,
            "scale": jnp.where((deviation > _MIN_DEVIATION) & (not env.binary), deviation, 1),
            "initial": initial,
            "episode_length": state.step,
            "is_stochastic": state.is_stochastic,
        }

    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the dimensions of `mean`, `scale` and `initial`."""
        return dict.fromkeys(("mean", "scale", "initial"), ("feature",))
