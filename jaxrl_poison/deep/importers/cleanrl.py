"""Reads the state dicts of CleanRL's DQN, PPO, SAC, TD3 and DDPG, which their names identify.

A state dict does not record activations, so they are those of CleanRL's scripts.
"""

from jaxrl_poison.deep.importers.agent import (
    ImportedAgent,
    Network,
    check_all_used,
    pop_dense,
    pop_network,
)
from jaxrl_poison.deep.importers.files import reject_corrupt_data
from jaxrl_poison.deep.importers.normalisation import NormalisationEvidence
from jaxrl_poison.deep.importers.torch_files import StateDict, read_state_dicts
from jaxrl_poison.errors import InputError, format_items

_CONTINUOUS_PPO_EVIDENCE = NormalisationEvidence(
    "used", "CleanRL's continuous PPO runs behind NormalizeObservation, and does not save its state"
)


def read_cleanrl_agent(content: bytes) -> ImportedAgent:
    """Reads a state dict, or the tuple of an actor's and its critics'.

    Raises:
        InputError: If the file is corrupt, or the architecture is none of CleanRL's MLPs.
    """
    with reject_corrupt_data("a state dict of CleanRL"):
        tensors, *critics = read_state_dicts(content)
        if "fc_mu.weight" in tensors or "fc_mean.weight" in tensors:
            agent = _read_squashed_agent(tensors, critics)
        elif "actor_logstd" in tensors:
            agent = ImportedAgent(
                actor=pop_network(tensors, "actor_mean", "tanh"),
                head="gaussian",
                critics=(pop_network(tensors, "critic", "tanh"),),
                std="constant",
                log_std=tensors.pop("actor_logstd").ravel(),
                evidence=_CONTINUOUS_PPO_EVIDENCE,
            )
        elif "actor.0.weight" in tensors:
            actor, critic = (pop_network(tensors, name, "tanh") for name in ("actor", "critic"))
            agent = ImportedAgent(actor, "categorical", (critic,))
        elif "network.0.weight" in tensors:
            agent = ImportedAgent(pop_network(tensors, "network", "relu"), "q")
        else:
            raise InputError(
                f"unsupported architecture: the tensors {format_items(list(tensors), 3)} are not "
                "those of CleanRL's DQN, PPO, SAC, TD3 or DDPG; export the policy to ONNX"
            )
        check_all_used(tensors)
        return agent


def _read_squashed_agent(tensors: StateDict, critic_tensors: list[StateDict]) -> ImportedAgent:
    """Reads SAC, TD3 or DDPG, whose critics take the executed action."""
    is_sac = "fc_mean.weight" in tensors
    layers = [pop_dense(tensors, name) for name in ("fc1", "fc2", "fc_mean" if is_sac else "fc_mu")]
    critics = []
    for critic in critic_tensors:
        critic_layers = [pop_dense(critic, name) for name in ("fc1", "fc2", "fc3")]
        critics.append(Network.from_layers(critic_layers, "relu"))
        check_all_used(critic)
    scale, centre = (tensors.pop(name).ravel() for name in ("action_scale", "action_bias"))
    return ImportedAgent(
        actor=Network.from_layers(layers, "relu"),
        head="gaussian",
        critics=tuple(critics),
        critic_actions="executed",
        squash=True,
        std="squashed" if is_sac else None,
        log_std=pop_dense(tensors, "fc_logstd") if is_sac else None,
        action_bounds=(centre - scale, centre + scale),
    )
