"""`Policy`: a network with its weights, its input scaling and the environment that it acts in."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

import jax
import numpy as np
from flax import linen, nnx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, Real

from jaxrl_poison.deep.agents.base import Agent
from jaxrl_poison.deep.attacks.victim import Victim, make_victim
from jaxrl_poison.deep.defences.base import Defence, NoDefence, apply_filter, check_defence_channels
from jaxrl_poison.deep.environments.base import Environment, Unit, compute_unit_ratio, convert_unit
from jaxrl_poison.deep.environments.construction import EnvironmentLike, convert_to_environment
from jaxrl_poison.deep.networks.architectures import (
    Architecture,
    QArchitecture,
    check_parameter_shapes,
)
from jaxrl_poison.deep.networks.distributions import Action, Distribution
from jaxrl_poison.deep.networks.functional import Network, Weights
from jaxrl_poison.deep.networks.sequential import Layer
from jaxrl_poison.deep.policies import certification
from jaxrl_poison.deep.policies.wrappers import split_module, wrap_function
from jaxrl_poison.deep.validation import check_field_types
from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Spec, field, is_traced
from jaxrl_poison.validation import NON_NEGATIVE, POSITIVE, convert_numbers

type _Raw = Real[ArrayLike, " *dims"]
type _Batch = Float[Array, " batch *shape"]

# An architecture caches its custom network, so each policy keeps the one that its agent built.
_ARCHITECTURE_CACHE: WeakKeyDictionary[Policy, Architecture] = WeakKeyDictionary()


class Policy(Spec):
    """A policy, from `Trial.policy`, `deep.load`, `deep.import_policy` or a `from_*` method.

    Attributes:
        env: The environment. Budgets are multiples of `env.unit`. Without `agent`, a name or a
            gymnax object gets the unit 1, so budgets are raw.
        agent: The settings that trained the policy, which define its network.
        architecture: The network of a policy that has no `agent`.
        weights: `[weight]` the network's parameters, concatenated in the order of their names.
        defence: The defence whose filter precedes the network.
        input_unit: The divisor of the network's input. Defaults to `env.input_unit` with `agent`,
            and otherwise to 1. Replacing `env` does not change it, so another `env.unit` changes
            the budgets and not the actions.
        deterministic: Whether the policy takes its distribution's mode, with a NoisyNet's mean
            weights. If false, it samples.
    """

    env: Environment
    agent: Agent | None = None
    architecture: Architecture | None = None
    weights: Float[np.ndarray | Array, " weight"] = field(dtype=np.float32)
    defence: Defence = NoDefence()
    input_unit: Unit = field(default=None, dtype=float, within=POSITIVE)
    deterministic: bool = field(default=True, static=True, dtype=bool)

    def __post_init__(self) -> None:
        env = convert_to_environment(self.env, "raw" if self.agent is None else None)
        object.__setattr__(self, "env", env)
        if self.input_unit is None:
            object.__setattr__(self, "input_unit", 1.0 if self.agent is None else env.input_unit)
        super().__post_init__()

    @classmethod
    def convert_field(cls, name: str, value: Any) -> Any:
        """Converts a name or a gymnax object in `env` to an `Environment`."""
        if name == "env":
            return convert_to_environment(value)
        return super().convert_field(name, value)

    def validate(self) -> None:
        """Checks that the components and the weights fit each other and the environment."""
        if (self.agent is None) == (self.architecture is None):
            raise InputError("a Policy needs exactly one of agent and architecture; pass one")
        source = {"architecture": Architecture} if self.agent is None else {"agent": Agent}
        check_field_types(self, defence=Defence, **source)
        check_defence_channels(self.defence)
        architecture = self.get_architecture()
        architecture.check(self.env)
        if np.shape(self.weights) != (size := architecture.count_weights(self.env),):
            raise InputError(
                f"weights must be one run's vector of {size:,} numbers, got shape "
                f"{np.shape(self.weights)}; select one seed and setting"
            )
        self.env.check_unit("input_unit", self.input_unit)
        if not self.deterministic and not architecture.can_sample:
            raise InputError(
                "deterministic=False needs logits, a Gaussian's standard deviation or a NoisyNet, "
                "which this policy lacks; pass deterministic=True"
            )

    @classmethod
    def from_parameters(
        cls,
        env: EnvironmentLike,
        architecture: Architecture,
        parameters: Mapping[str, ArrayLike],
        *,
        input_unit: Unit = 1.0,
        deterministic: bool = True,
    ) -> Self:
        """Builds a policy from named arrays.

        Args:
            env: The environment.
            architecture: The network, such as an `MLP`.
            parameters: An array for each name in `architecture.get_shapes(env)`.
            input_unit: The divisor of raw observations for the network.
            deterministic: Whether the policy takes the mode.

        Returns:
            The policy.

        Raises:
            InputError: If the names or shapes differ from those of the architecture in `env`.
        """
        env = convert_to_environment(env, "raw")
        architecture.check(env)
        remedy = "pass the environment that the policy was trained on"
        check_parameter_shapes(parameters, architecture.get_shapes(env), remedy)
        parts = [np.ravel(parameters[name]) for name in sorted(parameters)]
        return cls(
            env=env,
            architecture=architecture,
            weights=np.concatenate([np.zeros(0, np.float32), *parts]),
            input_unit=input_unit,
            deterministic=deterministic,
        )

    @classmethod
    def from_function(
        cls,
        apply_fn: Callable[[Array], Any],
        env: EnvironmentLike,
        *,
        output: str | None = None,
        value_fn: Callable[[Array], Array] | None = None,
        deterministic: bool = True,
    ) -> Self:
        """Wraps a JAX function of one raw observation. A discrete observation is one-hot.

        Args:
            apply_fn: Maps an observation `[*env.shape]` to what `output` names.
            env: The environment.
            output: "q" or "logits" for a score for each discrete action, "action" for an action, or
                "gaussian" for the pair `(mean, log_std)` of a continuous one. Defaults to "action"
                if the actions are continuous or the result is a scalar, and otherwise to "q".
            value_fn: Maps an observation to its value, for the attacks that use a critic.
            deterministic: Whether the policy takes the mode.

        Returns:
            The policy.

        Raises:
            InputError: If JAX cannot trace a function, or its result does not fit the action space.
        """
        env = convert_to_environment(env, "raw")
        architecture = wrap_function(env, lambda _, raw: apply_fn(raw), {}, output, value_fn)
        return cls.from_parameters(env, architecture, {}, deterministic=deterministic)

    @classmethod
    def from_module(
        cls,
        module: nnx.Module | linen.Module,
        env: EnvironmentLike,
        variables: PyTree | None = None,
        *,
        output: str | None = None,
        output_fn: Callable[[Any], Any] | None = None,
        value_fn: Callable[[Array], Array] | None = None,
        deterministic: bool = True,
    ) -> Self:
        """Wraps a Flax module, which is called on a batch of one raw observation.

        Args:
            module: A Linen module, or an NNX module, which is copied and put in evaluation mode.
            env: The environment.
            variables: A Linen module's variables, as `module.init` returns them.
            output: As in `from_function`.
            output_fn: Selects the output from the module's result, such as `(logits, value)`.
            value_fn: As in `from_function`.
            deterministic: Whether the policy takes the mode.

        Returns:
            The policy, whose `weights` are the module's float arrays.

        Raises:
            InputError: If the module cannot be called, or its result does not fit the action space.
        """
        env = convert_to_environment(env, "raw")
        apply_fn, weights = split_module(module, variables, output_fn)
        architecture = wrap_function(env, apply_fn, weights, output, value_fn)
        return cls.from_parameters(env, architecture, weights, deterministic=deterministic)

    def get_architecture(self) -> Architecture:
        """Returns `architecture`, or that of `agent`."""
        if self.agent is None:
            return cast("Architecture", self.architecture)
        if self not in _ARCHITECTURE_CACHE:
            _ARCHITECTURE_CACHE[self] = self.agent.get_architecture(self.env)
        return _ARCHITECTURE_CACHE[self]

    @property
    def network(self) -> Network:
        """A DQN's network, as pure functions of its weights."""
        if not isinstance(architecture := self.get_architecture(), QArchitecture):
            raise InputError("policy.network exists only for a DQN; use policy.get_architecture()")
        return architecture.get_network(self.env)

    @property
    def parameters(self) -> Weights:
        """The arrays in `weights` by name, such as "layers.0.kernel"."""
        return self.get_architecture().unflatten(self.env, self.weights)

    @property
    def output_kind(self) -> str:
        """The kind of distribution: "q", "categorical" or "gaussian"."""
        return self.get_architecture().output_kind

    @property
    def is_noisy(self) -> bool:
        """Whether the network is a NoisyNet."""
        return self.get_architecture().is_noisy

    @property
    def is_differentiable(self) -> bool:
        """Whether gradient attacks apply. They do not if a function returns a discrete action."""
        return self.get_architecture().is_differentiable

    @property
    def has_value(self) -> bool:
        """Whether the policy has Q-values or a critic."""
        return self.get_architecture().has_value

    @property
    def has_action_value(self) -> bool:
        """Whether the policy has a critic of continuous actions."""
        return self.get_architecture().has_action_value

    @property
    def can_certify(self) -> bool:
        """Whether the policy is deterministic, with a bounded network and a monotone filter."""
        return self._find_certificate_obstacle() is None

    def __call__(self, observations: _Raw, key: PRNGKeyArray | None = None) -> Distribution:
        """Computes the distribution over actions.

        Args:
            observations: Raw observations `[..., *env.shape]`.
            key: Samples a NoisyNet's weights. None uses the mean weights.

        Returns:
            `QValues`, a `Categorical` or a `Gaussian`, with the batch shape `[...]`.

        Raises:
            InputError: If the trailing axes differ from `env.shape`.
        """
        return self._map_over_raw(lambda batch: self.compute_distribution(batch, key), observations)

    def act(self, observations: _Raw, key: PRNGKeyArray | None = None) -> Action:
        """Selects actions: the mode if `deterministic`, and otherwise a sample.

        Args:
            observations: Raw observations `[..., *env.shape]`.
            key: PRNG key, which only a policy that samples requires.

        Returns:
            Action indices `[...]`, or continuous actions `[..., actions]`.

        Raises:
            InputError: If the trailing axes differ from `env.shape`, or `key` is missing.
        """
        if self.deterministic:
            return self(observations).mode()
        if key is None:
            raise InputError("a policy with deterministic=False samples its actions; pass key")
        weights_key, action_key = jax.random.split(key)
        return self(observations, weights_key).sample(action_key)

    def q_values(self, observations: _Raw) -> Float[Array, " ... actions"]:
        """Computes Q-values.

        Args:
            observations: Raw observations `[..., *env.shape]`.

        Returns:
            Q-values `[..., actions]`.

        Raises:
            InputError: If the trailing axes differ from `env.shape`, or there are no Q-values.
        """
        return self._map_over_raw(self.compute_q_from_normalised, observations)

    def certified(self, observations: _Raw, budget: float) -> Bool[Array, " *dims"]:
        """Proves, where possible, that no perturbation within `budget` changes a discrete action.

        The proof includes float32 rounding. It covers a NoisyNet's mean weights, and
        perturbations that stay within the bounds of the observation space.

        Args:
            observations: Raw observations `[..., *env.shape]`, as for `act`.
            budget: L-infinity radius, as a multiple of `env.unit`. The L2 ball lies within it.

        Returns:
            A bool array `[...]`. False means unproven, not that an attack exists.

        Raises:
            InputError: If `budget` is negative, actions are continuous, or `can_certify` is false.
        """
        return self._map_over_raw(
            lambda batch: self.certify_normalised(batch, budget), observations
        )

    def bound_action_change(
        self, observations: _Raw, budget: float
    ) -> Float[Array, " ... actions"]:
        """Bounds how far a perturbation within `budget` can move a continuous action.

        Args:
            observations: Raw observations `[..., *env.shape]`, as for `act`.
            budget: L-infinity radius, as a multiple of `env.unit`. The L2 ball lies within it.

        Returns:
            An upper bound `[..., actions]` on the absolute change of each component.

        Raises:
            InputError: If `budget` is negative, actions are discrete, or `can_certify` is false.
        """
        bound_fn = functools.partial(self.bound_change_from_normalised, budget=budget)
        return self._map_over_raw(bound_fn, observations)

    def compute_distribution(
        self, observations: _Batch, key: PRNGKeyArray | None = None
    ) -> Distribution:
        """Computes the distribution for a batch of normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
            key: Samples a NoisyNet's weights. None uses the mean weights.

        Returns:
            A distribution with the batch shape `[batch]`.
        """
        inputs = self._preprocess(observations)
        return self.get_architecture().compute_distribution(self.env, self.parameters, inputs, key)

    def compute_q_from_normalised(
        self, observations: _Batch, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch actions"]:
        """Computes `q_values` for a batch of normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
            key: Samples a NoisyNet's weights. None uses the mean weights.

        Returns:
            Q-values `[batch, actions]`.

        Raises:
            InputError: If the policy has no Q-values.
        """
        if self.output_kind != "q":
            raise InputError(
                f"a {self.output_kind} policy has no Q-values; call the policy instead"
            )
        return self.compute_distribution(observations, key).scores

    def compute_value(self, observations: _Batch) -> Float[Array, " batch"]:
        """Computes the critic's value, or the largest Q-value, of normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.

        Returns:
            The values `[batch]`.

        Raises:
            InputError: If `has_value` is false.
        """
        if not self.has_value:
            raise InputError("the policy has neither Q-values nor a critic; check policy.has_value")
        inputs = self._preprocess(observations)
        return self.get_architecture().compute_value(self.env, self.parameters, inputs)

    def compute_action_value(
        self, observations: _Batch, actions: Float[Array, "batch actions"]
    ) -> Float[Array, " batch"]:
        """Computes the critic's value of continuous actions at normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
            actions: Actions `[batch, actions]`, as the environment receives them.

        Returns:
            The values `[batch]`.

        Raises:
            InputError: If `has_action_value` is false.
        """
        if not self.has_action_value:
            raise InputError("the policy has no critic of actions; check policy.has_action_value")
        architecture, inputs = self.get_architecture(), self._preprocess(observations)
        return architecture.compute_action_value(self.env, self.parameters, inputs, actions)

    def certify_normalised(self, observations: _Batch, budget: float) -> Bool[Array, " batch"]:
        """Computes `certified` for a batch of normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
            budget: L-infinity radius, as a multiple of `env.unit`.

        Returns:
            A bool array `[batch]`.

        Raises:
            InputError: As `certified`.
        """
        self.env.check_discrete("policy.certified", "use policy.bound_action_change")
        boxes = self._compute_input_boxes(observations, budget)
        return certification.certify_actions(
            self.env, self.get_architecture(), self.parameters, boxes
        )

    def bound_change_from_normalised(
        self, observations: _Batch, budget: float
    ) -> Float[Array, "batch actions"]:
        """Computes `bound_action_change` for a batch of normalised observations.

        Args:
            observations: Observations `[batch, *env.shape]`, divided by `env.unit`.
            budget: L-infinity radius, as a multiple of `env.unit`.

        Returns:
            The bounds `[batch, actions]`.

        Raises:
            InputError: As `bound_action_change`.
        """
        if not self.env.is_continuous:
            raise InputError(f"env={self.env.name} has discrete actions; use policy.certified")
        architecture, boxes = (
            self.get_architecture(),
            self._compute_input_boxes(observations, budget),
        )
        return certification.bound_action_changes(self.env, architecture, self.parameters, boxes)

    def check_certifiable(self) -> None:
        """Checks `can_certify`.

        Raises:
            InputError: If it is false, with the reason.
        """
        if obstacle := self._find_certificate_obstacle():
            raise InputError(obstacle)

    def get_layers(self) -> tuple[Layer, ...] | None:
        """Returns the layers from the network's input to its scores, or None if unknown."""
        architecture = self.get_architecture()
        return (
            architecture.get_layers(self.env, self.parameters) if architecture.has_layers else None
        )

    def make_victim(self, key: PRNGKeyArray) -> Victim:
        """Builds the white-box view that an attack receives.

        Args:
            key: PRNG key from which each `draw` derives a NoisyNet's weights.

        Returns:
            A victim that takes observations divided by `env.unit`.
        """
        filter_fn = functools.partial(apply_filter, self.defence)
        victim = make_victim(self.env, self.get_architecture(), self.parameters, filter_fn, key)
        return victim.scale_input(compute_unit_ratio(self.env.unit, self.input_unit))

    def _find_certificate_obstacle(self) -> str | None:
        architecture = self.get_architecture()
        return certification.find_obstacle(self.env, architecture, self.defence, self.deterministic)

    def _compute_input_boxes(self, observations: _Batch, budget: float) -> certification.InputBoxes:
        self.check_certifiable()
        if not is_traced(budget):
            budget = convert_numbers("budget", budget, float, NON_NEGATIVE)
        return certification.compute_input_boxes(self.env, observations, budget, self._preprocess)

    def _preprocess(self, observations: _Batch) -> _Batch:
        """Converts a batch from `env.unit` to `input_unit`, and applies the defence's filter."""
        rescaled = convert_unit(observations, self.env.unit, self.input_unit)
        return jax.vmap(functools.partial(apply_filter, self.defence))(rescaled)

    def _map_over_raw[Result](self, batch_fn: Callable[[_Batch], Result], raw: _Raw) -> Result:
        """Applies a function of a normalised batch to raw observations of any batch shape."""
        normalised = self.env.normalise_observations(raw)
        batch_shape = normalised.shape[: normalised.ndim - len(self.env.shape)]
        results = batch_fn(normalised.reshape(-1, *self.env.shape))
        return jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), results)
