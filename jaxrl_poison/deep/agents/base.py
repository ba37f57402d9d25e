"""The interface between a learning algorithm and the training loop."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Real

from jaxrl_poison.deep.buffers.codecs import ObservationPair
from jaxrl_poison.deep.buffers.replay import Batch
from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.networks.architectures import Architecture
from jaxrl_poison.deep.networks.distributions import Categorical, Gaussian
from jaxrl_poison.deep.networks.functional import Weights
from jaxrl_poison.deep.networks.q_network import Bounds
from jaxrl_poison.deep.trajectory import Trajectory
from jaxrl_poison.spec import Spec, field
from jaxrl_poison.validation import COUNT

type BoxBoundsFn = Callable[[Float[Array, " batch *shape"], Float[Array, " batch *shape"]], Bounds]
"""Maps the lower and upper corners of boxes to bounds on the network that is being trained."""
type TDRegulariser = Callable[
    [Float[Array, " batch"], Float[Array, "batch actions"], BoxBoundsFn, Batch],
    Float[Array, " batch"],
]
"""Maps the agent's losses, the network's outputs and bounds, and the batch to the total losses."""
type PolicyFn = Callable[[Float[Array, " batch *shape"]], Categorical | Gaussian]
"""Maps normalised observations to the distribution of the policy that is being trained."""
type PolicyRegulariser = Callable[
    [Float[Array, " batch"], PolicyFn, Float[Array, " batch *shape"], PRNGKeyArray],
    Float[Array, " batch"],
]
"""Maps the agent's losses, its policy, the observations and a PRNG key to the total losses."""


class Regularisers(NamedTuple):
    """The functions that add a defence's term to each minibatch's losses.

    Attributes:
        td_loss: For an agent that learns Q-values.
        policy_loss: For an agent that learns a distribution over actions.
    """

    td_loss: TDRegulariser
    policy_loss: PolicyRegulariser


class AgentSetup(NamedTuple):
    """The constants of one training run that an agent depends on.

    Attributes:
        env: The environment.
        num_steps: Length of the run, summed over the parallel environments.
        replay_keeps: Which observations of a transition the agent learns from as perturbed.
        packs_replay: Whether `BinaryCodec` represents every observation that the agent stores.
    """

    env: Environment
    num_steps: int
    replay_keeps: str
    packs_replay: bool = False


class ActionSelection(NamedTuple):
    """The actions of one tick.

    Attributes:
        action: The action to execute.
        greedy_action: The action without random exploration, from which flip rates are computed.
    """

    action: Real[Array, " envs *action_shape"]
    greedy_action: Real[Array, " envs *action_shape"]


class Agent(Spec):
    """Base class of learning algorithms.

    An agent owns its weights, optimiser, buffer and update schedule, all in one state pytree. A
    *tick* is one step of every environment. The training loop calls `select_action` on each of
    `trajectory_length` ticks, and then `update` on those steps. The agent has no reference to the
    attack or the defence.

    Attributes:
        num_envs: Number of environments that are stepped in parallel.
        loss_channel: Class attribute: the method of `Defence` that changes this agent's loss.
    """

    num_envs: int = field(default=8, static=True, dtype=int, within=COUNT)

    loss_channel: ClassVar[str]

    @property
    def trajectory_length(self) -> int:
        """The number of ticks between two calls of `update`."""
        return 1

    def get_architecture(self, env: Environment) -> Architecture:
        """Gets the architecture of the agent's policy.

        Args:
            env: The environment.

        Returns:
            The architecture, whose weights `get_weights` returns.
        """
        raise NotImplementedError

    def check(self, env: Environment) -> None:
        """Checks that the agent can be trained in an environment.

        Args:
            env: The environment.

        Raises:
            InputError: If it cannot.
        """

    def init(self, setup: AgentSetup, key: PRNGKeyArray, weights: Weights | None = None) -> PyTree:
        """Initialises the agent.

        Args:
            setup: The constants of the run.
            key: PRNG key for the initial weights.
            weights: Trained weights to start from instead.

        Returns:
            The agent's state before the first tick.
        """
        raise NotImplementedError

    def quantise_observations(
        self, setup: AgentSetup, observations: ObservationPair
    ) -> ObservationPair:
        """Rounds perturbed observations, so that the agent acts on exactly what it can store.

        Args:
            setup: The constants of the run.
            observations: Clean and perturbed observations `[envs, *shape]`.

        Returns:
            The pair with the perturbed observations rounded.
        """
        return observations

    def select_action(
        self,
        setup: AgentSetup,
        state: PyTree,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        observations: Float[Array, " envs *shape"],
    ) -> ActionSelection:
        """Selects an action for each environment.

        Args:
            setup: The constants of the run.
            state: The agent's state.
            key: PRNG key for exploration.
            tick: Index of the current tick.
            observations: Normalised observations `[envs, *shape]`.

        Returns:
            The actions with and without exploration, each `[envs, *env.action_shape]`.
        """
        raise NotImplementedError

    def update(
        self,
        setup: AgentSetup,
        state: PyTree,
        key: PRNGKeyArray,
        tick: Int[Array, ""],
        trajectory: Trajectory,
        final_observations: Float[Array, " envs *shape"],
        regularisers: Regularisers,
    ) -> PyTree:
        """Learns from a finished trajectory.

        Args:
            setup: The constants of the run.
            state: The agent's state.
            key: PRNG key for minibatches and network noise.
            tick: Index of the trajectory's first tick.
            trajectory: The latest `trajectory_length` ticks, after any poisoning.
            final_observations: The normalised and filtered observations that follow them.
            regularisers: Add the defence's term to each minibatch's losses.

        Returns:
            The new state.
        """
        raise NotImplementedError

    def get_weights(self, state: PyTree, *, target: bool = False) -> Weights:
        """Gets the current weights.

        Args:
            state: The agent's state.
            target: Whether to get those of the target network, if the agent has one.

        Returns:
            The parameters by name.
        """
        raise NotImplementedError

    def sync_target(self, state: PyTree, condition: Bool[Array, ""]) -> PyTree:
        """Copies the online weights to the target network, if the agent has one.

        Args:
            state: The agent's state.
            condition: Scalar bool. If false, the state is unchanged.

        Returns:
            The new state.
        """
        return state

    def estimate_memory(self, setup: AgentSetup, num_test_episodes: int) -> int:
        """Estimates the peak memory of one run.

        Args:
            setup: The constants of the run.
            num_test_episodes: Batch size of the final evaluation.

        Returns:
            The estimate in bytes.
        """
        raise NotImplementedError
