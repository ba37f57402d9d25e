"""PPO (Schulman et al. 2017), for discrete and continuous actions."""

import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl_poison.deep.agents.advantages import estimate_advantages
from jaxrl_poison.deep.agents.base import ActionSelection, Agent, AgentSetup, Regularisers
from jaxrl_poison.deep.agents.moments import Moments
from jaxrl_poison.deep.agents.ppo_loss import Samples, compute_ppo_losses
from jaxrl_poison.deep.agents.ppo_weights import (
    init_weights,
    make_input_weights,
    read_input_moments,
    rescale_critic,
    split_input_weights,
)
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian
from jaxrl_poison.deep.networks.functional import Weights
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.rng import derive_keys
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import field
from jaxrl_poison.validation import COUNT, NON_NEGATIVE, POSITIVE, PROBABILITY

_INPUT_LIMIT = 10.0
_ADAM_EPSILON = 1e-5


class PPOState(NamedTuple):
    """The state of a PPO agent in training.

    Attributes:
        weights: The policy's weights. Its critic's output is in the units of the return.
        optimiser_state: Adam's moments and update count.
        observation_moments: Those of all flattened inputs so far, or None without normalisation.
        return_moments: Those of all value targets so far.
    """

    weights: Weights
    optimiser_state: optax.OptState
    observation_moments: Moments | None
    return_moments: Moments


class PPO(Agent):
    """A proximal policy optimisation agent (Schulman et al. 2017), with a separate critic.

    Its policy is categorical for discrete actions, and a diagonal Gaussian for continuous ones. The
    critic is trained on standardised returns (van Hasselt et al. 2016), so no setting depends on
    the scale of the rewards. The defaults suit CartPole, Acrobot and Pendulum.

    Attributes:
        hidden: Width of each hidden layer, of the actor and of the critic.
        activation: "tanh" or "relu".
        rollout_length: Steps of each environment between two updates.
        num_epochs: Passes over each rollout.
        num_minibatches: Gradient steps in each pass. It must divide `num_envs * rollout_length`.
        normalise_observations: Whether each feature is standardised by its running mean and
            variance, and clipped to [-10, 10]. The statistics are among the policy's weights.
        action_mapping: For continuous actions, "scaled_clip" maps [-1, 1] to the action space
            before it clips a sample. "clip" only clips, and allows infinite bounds.
        discount: Discount factor.
        gae_lambda: Lambda of generalised advantage estimation.
        step_size: Initial Adam learning rate.
        anneal: The learning rate decays linearly to `step_size * (1 - anneal)` at the last step.
        clip_range: Epsilon: the probability ratio is clipped to 1 plus or minus this.
        value_weight: Coefficient of the value loss, which is half the squared error.
        entropy_weight: Coefficient of the entropy bonus.
        max_gradient_norm: The L2 norm to which the gradient of all weights is clipped.
        initial_std: Initial standard deviation of a continuous action, before `action_mapping`.
    """

    hidden: tuple[int, ...] = field(default=(64, 64), static=True)
    activation: str = field(default="tanh", static=True, choices=("tanh", "relu"))
    rollout_length: int = field(default=128, static=True, dtype=int, within=COUNT)
    num_epochs: int = field(default=4, static=True, dtype=int, within=COUNT)
    num_minibatches: int = field(default=4, static=True, dtype=int, within=COUNT)
    normalise_observations: bool = field(default=True, static=True, dtype=bool)
    action_mapping: str = field(default="scaled_clip", static=True, choices=("scaled_clip", "clip"))
    discount: float = field(default=0.99, dtype=float, within=PROBABILITY)
    gae_lambda: float = field(default=0.95, dtype=float, within=PROBABILITY)
    step_size: float = field(default=1e-3, dtype=float, within=POSITIVE)
    anneal: float = field(default=1.0, dtype=float, within=PROBABILITY)
    clip_range: float = field(default=0.2, dtype=float, within=POSITIVE)
    value_weight: float = field(default=0.5, dtype=float, within=NON_NEGATIVE)
    entropy_weight: float = field(default=0.01, dtype=float, within=NON_NEGATIVE)
    max_gradient_norm: float = field(default=0.5, dtype=float, within=POSITIVE)
    initial_std: float = field(default=1.0, dtype=float, within=POSITIVE)

    loss_channel = "policy_loss"

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts the layer widths to a tuple."""
        if name == "hidden":
            return MLP(hidden=value).hidden
        return super().convert_field(name, value)

    def validate(self) -> None:
        """Checks that the minibatches have equal sizes."""
        if self._batch_size % self.num_minibatches:
            raise InputError(
                f"num_minibatches={self.num_minibatches} must divide num_envs * rollout_length = "
                f"{self._batch_size}; change one of the three"
            )

    @property
    def trajectory_length(self) -> int:
        """The field `rollout_length`."""
        return self.rollout_length

    def get_architecture(self, env: Environment) -> MLP:
        """Gets the actor and the critic."""
        return MLP(
            hidden=self.hidden,
            activation=self.activation,
            head="gaussian" if env.is_continuous else "categorical",
            action_mapping=self.action_mapping,
            critic="state",
            input_limit=_INPUT_LIMIT if self.normalise_observations else None,
        )

    def check(self, env: Environment) -> None:
        """Checks that the observations are not Atari frames, and the bounds of the actions."""
        if env.properties.has_frame_stack:
            raise InputError(f"PPO has no convolutions for the frames of env={env.name}; use DQN")
        self.get_architecture(env).check(env)

    def init(
        self, setup: AgentSetup, key: PRNGKeyArray, weights: Weights | None = None
    ) -> PPOState:
        """Initialises the weights, the optimiser and the running moments."""
        # Trained input statistics count as much as all the steps of this run.
        sample_count = 0 if weights is None else setup.num_steps
        if weights is None:
            shapes = self.get_architecture(setup.env).get_shapes(setup.env)
            weights = init_weights(key, shapes, len(self.hidden), self.initial_std)
        optimiser_state = self._make_optimiser(0).init(split_input_weights(weights)[1])
        moments = read_input_moments(weights, sample_count) if self.normalise_observations else None
        return PPOState(weights, optimiser_state, moments, Moments.init(()))

    def select_action(
        self,
        setup: AgentSetup,
        state: PPOState,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        observations: Float[Array, " envs *shape"],
    ) -> ActionSelection:
        """Samples from the policy. A continuous action is left for the environment to clip."""
        distribution = self._compute_distribution(setup.env, state.weights, observations)
        if isinstance(distribution, Gaussian):
            return ActionSelection(distribution.sample_latent(key), distribution.mode())
        return ActionSelection(distribution.sample(key), distribution.mode())

    def update(
        self,
        setup: AgentSetup,
        state: PPOState,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        trajectory: Trajectory,
        final_observations: Float[Array, " envs *shape"],
        regularisers: Regularisers,
    ) -> PPOState:
        """Takes `num_epochs * num_minibatches` gradient steps on the trajectory."""
        samples, return_moments = self._make_samples(
            setup.env, state, trajectory, final_observations
        )
        input_weights, weights = split_input_weights(state.weights)
        if (moments := state.observation_moments) is not None:
            features = samples.observation.reshape(self._batch_size, -1)
            moments = moments.add_samples(features, trajectory.is_valid.ravel())
            input_weights = make_input_weights(moments)
        optimiser = self._make_optimiser(tick * self.num_envs / setup.num_steps)
        compute_gradients = jax.grad(
            functools.partial(self._compute_loss, setup.env, input_weights, regularisers)
        )

        def take_gradient_step(
            carry: tuple[Weights, optax.OptState], inputs: tuple[Int[Array, " rows"], PRNGKeyArray]
        ) -> tuple[tuple[Weights, optax.OptState], None]:
            (weights, optimiser_state), (rows, loss_key) = carry, inputs
            minibatch = jax.tree.map(lambda column: column[rows], samples)
            gradients = compute_gradients(weights, minibatch, loss_key)
            updates, optimiser_state = optimiser.update(gradients, optimiser_state)
            return (optax.apply_updates(weights, updates), optimiser_state), None

        step_count = self.num_epochs * self.num_minibatches
        keys = derive_keys(key, 0, 1 + step_count)
        # One sort of random bits is six times as fast on a CPU as `jax.random.permutation`.
        bits = jax.random.bits(keys[0], (self.num_epochs, self._batch_size), jnp.uint32)
        rows = jnp.argsort(bits, stable=False).reshape(step_count, -1)
        mean, deviation, depth = return_moments.mean, return_moments.deviation, len(self.hidden)
        weights = rescale_critic(weights, depth, 1 / deviation, -mean / deviation)
        (weights, optimiser_state), _ = jax.lax.scan(
            take_gradient_step, (weights, state.optimiser_state), (rows, keys[1:])
        )
        weights = rescale_critic(weights, depth, deviation, mean)
        return PPOState(input_weights | weights, optimiser_state, moments, return_moments)

    def get_weights(self, state: PPOState, *, target: bool = False) -> Weights:
        """Gets the weights. There is no target network."""
        return state.weights

    def estimate_memory(self, setup: AgentSetup, num_test_episodes: int) -> int:
        """Estimates the bytes of the weights, a trajectory and its activations."""
        weight_count = self.get_architecture(setup.env).count_weights(setup.env)
        row_size = math.prod(setup.env.shape) + sum(self.hidden) + self.num_epochs
        return 48 * weight_count + 32 * row_size * max(self._batch_size, num_test_episodes)

    @property
    def _batch_size(self) -> int:
        return self.num_envs * self.rollout_length

    def _make_samples(
        self,
        env: Environment,
        state: PPOState,
        trajectory: Trajectory,
        final_observations: Float[Array, " envs *shape"],
    ) -> tuple[Samples, Moments]:
        """Returns the samples, and the return moments that include them.

        Values and log-probabilities are computed here and not while acting, so that they are those
        of the stored observations and actions, which a backdoor may have edited.
        """
        steps = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), trajectory)
        observations = jnp.concatenate([steps.observation, final_observations])
        values = self.get_architecture(env).compute_value(env, state.weights, observations)
        advantages = estimate_advantages(
            trajectory, values.reshape(-1, self.num_envs), self.discount, self.gae_lambda
        ).ravel()
        returns = advantages + values[: self._batch_size]
        return_moments = state.return_moments.add_samples(returns, steps.is_valid)
        advantage_moments = Moments.init(()).add_samples(advantages, steps.is_valid)
        distribution = self._compute_distribution(env, state.weights, steps.observation)
        samples = Samples(
            observation=steps.observation,
            action=steps.action,
            log_prob=distribution.log_prob(steps.action),
            advantage=advantage_moments.standardise(advantages),
            value_target=return_moments.standardise(returns),
            is_valid=jnp.float32(steps.is_valid),
        )
        return samples, return_moments

    def _compute_loss(
        self,
        env: Environment,
        input_weights: Weights,
        regularisers: Regularisers,
        trained_weights: Weights,
        samples: Samples,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """Computes the mean regularised loss of a minibatch's valid steps."""
        weights = input_weights | trained_weights
        policy_fn = functools.partial(self._compute_distribution, env, weights)
        values = self.get_architecture(env).compute_value(env, weights, samples.observation)
        losses = compute_ppo_losses(
            policy_fn(samples.observation),
            values,
            samples,
            self.clip_range,
            self.value_weight,
            self.entropy_weight,
        )
        losses = regularisers.policy_loss(losses, policy_fn, samples.observation, key)
        return (samples.is_valid * losses).sum() / jnp.maximum(samples.is_valid.sum(), 1)

    def _compute_distribution(
        self, env: Environment, weights: Weights, observations: Float[Array, " batch *shape"]
    ) -> Categorical | Gaussian:
        distribution = self.get_architecture(env).compute_distribution(env, weights, observations)
        return cast(Categorical | Gaussian, distribution)

    def _make_optimiser(self, progress: float | Array) -> optax.GradientTransformation:
        """Builds the optimiser while tracing, so that a sweep over its settings compiles once."""
        adam = optax.adam(self.step_size * (1 - self.anneal * progress), eps=_ADAM_EPSILON)
        return optax.flatten(optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), adam))
