"""DQN (Mnih et al. 2015), with epsilon-greedy or NoisyNet exploration."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from jaxrl_poison.deep.agents.base import (
    ActionSelection,
    Agent,
    AgentSetup,
    Regularisers,
    TDRegulariser,
)
from jaxrl_poison.deep.buffers.codecs import ObservationPair, make_codec
from jaxrl_poison.deep.buffers.replay import Batch, BufferState, ReplayBuffer, Transition
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.architectures import QArchitecture
from jaxrl_poison.deep.networks.functional import (
    Network,
    NetworkBuilder,
    Weights,
    check_network_builder,
    get_builtin_network,
    get_custom_network,
)
from jaxrl_poison.deep.ops import bounded_fori_loop, select_action_values
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import (
    COUNT,
    DISCOUNT,
    POSITIVE,
    PROBABILITY,
    STEP,
    Range,
    convert_numbers,
)

_RETURN_STEPS_RANGE = Range(1, 32, "a whole number from 1 to 32")


class LearnerState(NamedTuple):
    """The part of a DQN's state that a gradient step changes.

    Attributes:
        online: Weights of the network that acts and is trained.
        target: Weights of the network that is bootstrapped from.
        optimiser_state: Adam's moments and update count.
    """

    online: Weights
    target: Weights
    optimiser_state: optax.OptState


class DQNState(NamedTuple):
    """The state of a DQN in training.

    Attributes:
        learner: The weights and the optimiser's state.
        buffer: The replay buffer's arrays.
    """

    learner: LearnerState
    buffer: BufferState


class DQN(Agent):
    """A deep Q-network agent (Mnih et al. 2015).

    It supports Double DQN (van Hasselt et al. 2016), n-step returns and NoisyNet exploration
    (Fortunato et al. 2018). The defaults suit CartPole with either exploration. All step counts are
    summed over the parallel environments.

    Attributes:
        hidden: Width of each hidden dense layer.
        convolutions: `(channels, size, stride)` of each convolution before the dense layers.
        network: A function from `(observation shape, number of actions, rngs)` to an `nnx.Module`.
            It replaces `hidden` and `convolutions`.
        exploration: "epsilon" for epsilon-greedy, or "noisy" for NoisyNet.
        double: Whether the online network selects the action to bootstrap from.
        steps_per_update: Environment steps for each gradient step.
        batch_size: Transitions in a minibatch.
        buffer_size: Capacity of the replay buffer, in transitions.
        return_steps: Rewards that are summed before bootstrapping; 1 is the original DQN.
        warmup_steps: Environment steps before the first gradient step.
        discount: Discount factor.
        step_size: Initial Adam learning rate.
        anneal: The learning rate decays linearly to `step_size * (1 - anneal)` at the last step.
        huber_limit: The TD error beyond which the loss is linear (Huber's delta).
        target_period: Gradient steps between copies to the target network.
        explore_prob: Final epsilon.
        explore_steps: Steps over which epsilon decays linearly from 1 to `explore_prob`.
    """

    hidden: tuple[int, ...] = field(default=(64, 64), static=True)
    convolutions: tuple[tuple[int, int, int], ...] = field(default=(), static=True)
    network: NetworkBuilder | None = field(default=None, static=True)
    exploration: str = field(default="epsilon", static=True, choices=("epsilon", "noisy"))
    double: bool = field(default=True, static=True, dtype=bool)
    steps_per_update: int = field(default=8, static=True, dtype=int, within=COUNT)
    batch_size: int = field(default=64, static=True, dtype=int, within=COUNT)
    buffer_size: int = field(default=200_000, static=True, dtype=int, within=COUNT)
    return_steps: int = field(default=3, static=True, dtype=int, within=_RETURN_STEPS_RANGE)
    warmup_steps: int = field(default=1000, dtype=int, within=STEP)
    discount: float = field(default=0.99, dtype=float, within=DISCOUNT)
    step_size: float = field(default=2e-3, dtype=float, within=POSITIVE)
    anneal: float = field(default=1.0, dtype=float, within=PROBABILITY)
    huber_limit: float = field(default=100.0, dtype=float, within=POSITIVE)
    target_period: int = field(default=100, dtype=int, within=COUNT)
    explore_prob: float = field(default=0.02, dtype=float, within=PROBABILITY)
    explore_steps: int = field(default=100_000, dtype=int, within=STEP)

    loss_channel = "loss"

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts the layer sizes to tuples, and checks `network`."""
        if name == "hidden":
            return tuple(np.ravel(convert_numbers(name, value, int, COUNT)).tolist())
        if name == "convolutions":
            layers = np.asarray(convert_numbers(name, value, int, COUNT))
            if layers.size and layers.shape[1:] != (3,):
                raise InputError(
                    f"convolutions must list (channels, size, stride), got {layers.tolist()}"
                )
            return tuple(map(tuple, layers.tolist()))
        if name == "network" and value is not None:
            check_network_builder(value)
        return super().convert_field(name, value)

    def get_network(self, shape: tuple[int, ...], num_actions: int) -> Network:
        """Gets the custom network if `network` is set, and otherwise a `QNetwork`.

        Args:
            shape: Shape of one observation.
            num_actions: Number of actions.

        Returns:
            The network, as pure functions of its weights.
        """
        noisy = self.exploration == "noisy"
        if self.network is None:
            return get_builtin_network(self.hidden, self.convolutions, shape, num_actions, noisy)
        return get_custom_network(self.network, shape, num_actions, noisy)

    def get_architecture(self, env: Environment) -> QArchitecture:
        """Gets the settings of the Q-network."""
        return QArchitecture(
            hidden=self.hidden,
            convolutions=self.convolutions,
            network=self.network,
            noisy=self.exploration == "noisy",
        )

    def check(self, env: Environment) -> None:
        """Checks the actions, the network, and that the replay buffer can store observations."""
        env.check_discrete("DQN", "use PPO")
        make_codec(env).check(env)
        self.get_network(env.shape, env.num_actions)

    def init(
        self, setup: AgentSetup, key: PRNGKeyArray, weights: Weights | None = None
    ) -> DQNState:
        """Initialises equal online and target networks, the optimiser and an empty buffer."""
        weights = self._get_network(setup).init(key) if weights is None else weights
        learner = LearnerState(weights, weights, optax.adam(self.step_size).init(weights))
        return DQNState(learner, self._make_buffer(setup).init())

    def quantise_observations(
        self, setup: AgentSetup, observations: ObservationPair
    ) -> ObservationPair:
        """Rounds perturbed observations to the replay buffer's format."""
        return make_codec(setup.env).quantise(observations)

    def select_action(
        self,
        setup: AgentSetup,
        state: DQNState,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        observations: Float[Array, " envs *shape"],
    ) -> ActionSelection:
        """Selects epsilon-greedy actions, or the greedy actions of sampled NoisyNet weights."""
        q = self._get_network(setup)(state.learner.online, observations, key)
        greedy_action = jnp.int32(q.argmax(-1))
        if self.exploration == "noisy":
            return ActionSelection(greedy_action, greedy_action)
        # optax requires a static duration and `explore_steps` is traced, so time is a fraction.
        epsilon_schedule = optax.linear_schedule(1.0, self.explore_prob, transition_steps=1)
        epsilon = epsilon_schedule((tick * self.num_envs + 1) / jnp.maximum(self.explore_steps, 1))
        explore_sample, action_sample = jax.random.uniform(key, (2, len(q)), jnp.float32)
        random_action = jnp.int32(action_sample * q.shape[-1])
        action = jnp.where(explore_sample < epsilon, random_action, greedy_action)
        return ActionSelection(action, greedy_action)

    def update(
        self,
        setup: AgentSetup,
        state: DQNState,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        trajectory: Trajectory,
        final_observations: Float[Array, " envs *shape"],
        regularisers: Regularisers,
    ) -> DQNState:
        """Adds the transitions to the buffer, and takes a gradient step per `steps_per_update`."""
        step, buffer = tick * self.num_envs, self._make_buffer(setup)
        network = self._get_network(setup)
        buffer_state = self.overwrite(setup, state, tick, trajectory).buffer
        # Built while tracing, so that a sweep over `step_size` or `anneal` compiles once.
        final_rate = self.step_size * (1 - self.anneal)
        learning_rate_schedule = optax.linear_schedule(self.step_size, final_rate, setup.num_steps)
        optimiser = optax.adam(learning_rate_schedule(step))

        def take_gradient_step(update_index: Int[Array, ""], learner: LearnerState) -> LearnerState:
            keys = derive_keys(key, update_index, 4)
            batch = buffer.sample(buffer_state, tick, keys[0], self.batch_size, self.discount)
            gradients = jax.grad(self._compute_loss)(
                learner.online, learner.target, network, batch, keys[1:], regularisers.td_loss
            )
            updates, optimiser_state = optimiser.update(gradients, learner.optimiser_state)
            online = optax.apply_updates(learner.online, updates)
            is_sync_due = optax.tree.get(optimiser_state, "count") % self.target_period == 0
            return _sync_target(LearnerState(online, learner.target, optimiser_state), is_sync_due)

        learner = bounded_fori_loop(
            self._count_due_updates(step),
            self._count_due_updates(step + self.num_envs),
            math.ceil(self.num_envs / self.steps_per_update),
            take_gradient_step,
            state.learner,
        )
        return DQNState(learner, buffer_state)

    def overwrite(
        self, setup: AgentSetup, state: DQNState, tick: Int[Array, ""], trajectory: Trajectory
    ) -> DQNState:
        """Writes one tick to the replay buffer without learning, replacing any earlier version.

        Args:
            setup: The constants of the run.
            state: The agent's state.
            tick: Index of the tick.
            trajectory: Its steps, with a time axis of length 1.

        Returns:
            The new state.
        """
        row = jax.tree.map(lambda array: array.squeeze(0), trajectory)
        observations = ObservationPair(row.clean_observation, row.observation)
        transition = Transition(observations, row.action, row.reward, ~row.terminated, row.is_valid)
        return state._replace(buffer=self._make_buffer(setup).add(state.buffer, tick, transition))

    def convert_buffer(self, setup: AgentSetup, state: DQNState) -> DQNState:
        """Unpacks a packed replay buffer, unless this run packs its own.

        Args:
            setup: The constants of this run.
            state: The state of a run that may differ in `setup.packs_replay`.

        Returns:
            The same state, in this run's format.
        """
        return state._replace(buffer=self._make_buffer(setup).convert(state.buffer))

    def get_weights(self, state: DQNState, *, target: bool = False) -> Weights:
        """Gets the weights of the online or the target network."""
        return state.learner.target if target else state.learner.online

    def sync_target(self, state: DQNState, condition: Bool[Array, ""]) -> DQNState:
        """Copies the online weights to the target network if `condition` holds."""
        return state._replace(learner=_sync_target(state.learner, condition))

    def estimate_memory(self, setup: AgentSetup, num_test_episodes: int) -> int:
        """Estimates the bytes of the buffer, the weights and the largest batch's activations."""
        columns = jax.eval_shape(self._make_buffer(setup).init).values()
        buffer_bytes = sum(column.size * column.dtype.itemsize for column in columns)
        input_size = max(self.batch_size, num_test_episodes) * math.prod(setup.env.shape)
        # The buffer counts twice, because forking or saving a run copies it.
        return 2 * buffer_bytes + 48 * self._get_network(setup).size + 256 * input_size

    def _compute_loss(
        self,
        online: Weights,
        target: Weights,
        network: Network,
        batch: Batch,
        noise_keys: Key[Array, " 3"],
        regulariser: TDRegulariser,
    ) -> Float[Array, ""]:
        """Computes the mean of Huber(Q(s, a) - (r + discount * Q_target(s', a'))), regularised."""
        online_key, target_key, selector_key = noise_keys
        next_q = selector_q = network(target, batch.successor, target_key)
        if self.double:
            selector_q = network(jax.lax.stop_gradient(online), batch.successor, selector_key)
        next_value = select_action_values(next_q, selector_q.argmax(-1))
        td_target = batch.reward + batch.discount * next_value

        q = network(online, batch.observation, online_key)
        prediction = select_action_values(q, batch.action)
        td_loss = optax.huber_loss(prediction, td_target, delta=self.huber_limit)
        bounds_fn = functools.partial(network.compute_bounds, online, key=online_key)
        return (batch.weight * regulariser(td_loss, q, bounds_fn, batch)).sum()

    def _count_due_updates(self, step: Int[Array, ""]) -> Int[Array, ""]:
        """Returns the number of gradient steps that are due after `step` environment steps."""
        # A transition cannot be sampled until its successor is stored.
        first_step = jnp.maximum(self.warmup_steps, self.num_envs * self.return_steps)
        return jnp.maximum(step - first_step, 0) // self.steps_per_update

    def _get_network(self, setup: AgentSetup) -> Network:
        return self.get_network(setup.env.shape, setup.env.num_actions)

    def _make_buffer(self, setup: AgentSetup) -> ReplayBuffer:
        capacity = min(self.buffer_size, setup.num_steps)
        codec = make_codec(setup.env, setup.packs_replay)
        return ReplayBuffer(codec, capacity, self.num_envs, self.return_steps, setup.replay_keeps)


def _sync_target(learner: LearnerState, condition: Bool[Array, ""]) -> LearnerState:
    # Unlike `where` and `cond`, a loop of zero iterations does not copy the weights on a CPU.
    target = bounded_fori_loop(
        0, jnp.int32(condition), 1, lambda _index, _target: learner.online, learner.target
    )
    return learner._replace(target=target)
