"""Checks an imported agent against an environment, and converts it to a `Policy` with an `MLP`."""

import math

import numpy as np

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.deep.importers.agent import Dense, ImportedAgent, Network
from jaxrl_poison.deep.importers.normalisation import Normalisation
from jaxrl_poison.deep.networks.mlp import MLP
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError

_REMEDY = "pass the environment that it was trained on, with its wrappers, as env (--env)"


def check_spaces(agent: ImportedAgent, env: Environment) -> None:
    """Raises an `InputError` unless the agent's observations and actions are the environment's."""
    layers = agent.actor.layers
    if (input_size := len(layers[0].kernel)) != math.prod(env.shape):
        raise InputError(
            f"the agent takes {input_size} features, but observations of env={env.name} have shape "
            f"{env.shape}; {_REMEDY}"
        )
    actions = _describe_actions(agent.head == "gaussian", layers[-1].kernel.shape[1])
    if actions != (expected := _describe_actions(env.is_continuous, env.num_actions)):
        raise InputError(f"the agent has {actions}, but env={env.name} has {expected}; {_REMEDY}")
    if agent.action_bounds is None:
        return
    bounds = np.asarray(env.get_action_bounds())
    for bound, expected_bound in zip(agent.action_bounds, bounds, strict=True):
        is_equal = bound.size in (1, env.num_actions) and np.allclose(
            bound, expected_bound, 1e-5, 1e-6
        )
        if not is_equal:
            raise InputError(
                f"the agent's actions are in {_format_interval(*agent.action_bounds)}, but those "
                f"of env={env.name} are in {_format_interval(*bounds)}; {_REMEDY}"
            )


def convert_agent(
    agent: ImportedAgent, env: Environment, normalisation: Normalisation | None, deterministic: bool
) -> Policy:
    """Builds the policy of an agent that passed `check_spaces`.

    Args:
        agent: The agent.
        env: Its environment.
        normalisation: The map from raw observations to the agent's input.
        deterministic: Whether the policy takes the mode of its distribution.

    Raises:
        InputError: If the weights are not finite, or their shapes are inconsistent.
    """
    feature_count = math.prod(env.shape)
    parameters = _name_layers("actor", _fold_input(agent.actor, agent, env, "none"))
    for index, critic in enumerate(agent.critics):
        parameters |= _name_layers(
            f"critic.{index}", _fold_input(critic, agent, env, agent.critic_actions)
        )
    if isinstance(agent.log_std, Dense):
        parameters |= {"log_std.kernel": agent.log_std.kernel, "log_std.bias": agent.log_std.bias}
    elif agent.log_std is not None:
        parameters["log_std"] = agent.log_std
    if normalisation is not None:
        if normalisation.mean.size != feature_count:
            raise InputError(
                f"the normalisation statistics have {normalisation.mean.size} features, but the "
                f"agent takes {feature_count}; pass its own as vec_normalize (--vec-normalize)"
            )
        parameters |= {"input.mean": normalisation.mean, "input.scale": normalisation.scale}
    for name, array in parameters.items():
        if not (abs(array) <= np.finfo(np.float32).max).all():
            raise InputError(f"parameter {name!r} is not finite; import an earlier checkpoint")
    architecture = _build_architecture(agent, normalisation)
    return Policy.from_parameters(
        env, architecture, parameters, input_unit=1.0, deterministic=deterministic
    )


def _build_architecture(agent: ImportedAgent, normalisation: Normalisation | None) -> MLP:
    architecture = MLP(
        hidden=_get_hidden_widths(agent.actor),
        activation=agent.actor.activations,
        head=agent.head,
        action_mapping="tanh" if agent.squash else "clip",
        mean_limit=agent.mean_limit,
        std=agent.std,
        input_limit=None if normalisation is None else normalisation.limit,
    )
    if not agent.critics:
        return architecture
    return architecture.replace(
        critic="state" if agent.critic_actions == "none" else "action",
        critic_hidden=_get_hidden_widths(agent.critics[0]),
        critic_activation=agent.critics[0].activations,
        num_critics=len(agent.critics),
    )


def _get_hidden_widths(network: Network) -> tuple[int, ...]:
    return tuple(layer.kernel.shape[1] for layer in network.layers[:-1])


def _fold_input(
    network: Network, agent: ImportedAgent, env: Environment, actions: str
) -> list[Dense]:
    """Returns the layers, with `input_scale` and any scaling of actions folded into the first."""
    (kernel, bias), *other_layers = network.layers
    factors = np.full(math.prod(env.shape), agent.input_scale)
    offsets = np.zeros_like(factors)
    if actions != "none":
        unit_bounds = np.outer((-1, 1), np.ones(env.num_actions))
        low, high = np.asarray(
            env.get_action_bounds() if actions == "scaled" else unit_bounds, float
        )
        factors = np.append(factors, 2 / (high - low))
        offsets = np.append(offsets, -(high + low) / (high - low))
    if kernel.shape != (len(factors), len(bias)):
        raise InputError(
            f"a first layer has weights of shape {kernel.shape}, but its input and bias require "
            f"{(len(factors), len(bias))}; save the agent again"
        )
    return [Dense(factors[:, None] * kernel, offsets @ kernel + bias), *other_layers]


def _name_layers(prefix: str, layers: list[Dense]) -> dict[str, np.ndarray]:
    return {
        f"{prefix}.{depth}.{name}": array
        for depth, layer in enumerate(layers)
        for name, array in layer._asdict().items()
    }


def _describe_actions(is_continuous: bool, count: int) -> str:
    return f"continuous actions of length {count}" if is_continuous else f"{count} discrete actions"


def _format_interval(low: np.ndarray, high: np.ndarray) -> str:
    texts = (" ".join(f"{value:g}" for value in bound[:4]) for bound in (low, high))
    return f"[{', '.join(texts)}]"
