"""`ImportedAgent`, the record that every reader fills, and the parsing of Torch's linear layers."""

import re
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_poison.deep.importers.normalisation import Normalisation, NormalisationEvidence
from jaxrl_poison.deep.importers.torch_files import StateDict
from jaxrl_poison.errors import InputError, format_items

type ActionBounds = tuple[Float[np.ndarray, " actions"], Float[np.ndarray, " actions"]]


class Dense(NamedTuple):
    """The layer `x @ kernel + bias`."""

    kernel: Float[np.ndarray, "inputs outputs"]
    bias: Float[np.ndarray, " outputs"]


class Network(NamedTuple):
    """Dense layers, with the name of the activation after each but the last."""

    layers: list[Dense]
    activations: tuple[str, ...]

    @classmethod
    def from_layers(cls, layers: list[Dense], activation: str) -> Network:
        """Builds a network with one kind of activation."""
        return cls(layers, (activation,) * (len(layers) - 1))


class ImportedAgent(NamedTuple):
    """An agent as its file describes it, before it is checked against an environment.

    Attributes:
        actor: From the flat observation to Q-values, logits, or the mean action.
        head: Which of those the actor's output is.
        critics: Networks of one shape, whose minimum is the value.
        critic_actions: Whether the critics take an action after the observation: "none", as it is
            "executed", or "scaled" to [-1, 1].
        squash: Whether the action is the tanh of the mean, rescaled to the environment's bounds.
            Otherwise it is clipped to them.
        mean_limit: The mean is clipped to plus or minus this, before any squashing.
        std: How the standard deviation follows from `log_std`, as in `MLP`.
        log_std: A vector, a head on the actor's last hidden layer, or gSDE's matrix.
        action_bounds: The bounds in training, if the file has them.
        input_scale: Factor that the policy applies to its input, after any normalisation.
        normalisation: Statistics that are part of the file's network.
        evidence: What the file shows about statistics that are not part of it.
    """

    actor: Network
    head: Literal["q", "categorical", "gaussian"]
    critics: tuple[Network, ...] = ()
    critic_actions: Literal["none", "executed", "scaled"] = "none"
    squash: bool = False
    mean_limit: float | None = None
    std: Literal["constant", "clipped", "squashed", "sde"] | None = None
    log_std: np.ndarray | Dense | None = None
    action_bounds: ActionBounds | None = None
    input_scale: float = 1.0
    normalisation: Normalisation | None = None
    evidence: NormalisationEvidence = NormalisationEvidence()


def pop_dense(tensors: StateDict, name: str) -> Dense:
    """Removes the `torch.nn.Linear` of this name from `tensors`, and returns it."""
    if (weight := tensors.pop(f"{name}.weight", None)) is None:
        raise InputError(f"unsupported architecture: there is no linear layer {name!r}")
    if weight.ndim != 2:
        raise InputError(
            f"unsupported architecture: {name!r} has weights of shape {weight.shape}, and only "
            "MLPs of linear layers are imported; wrap it with Policy.from_function"
        )
    return Dense(weight.T, tensors.pop(f"{name}.bias", np.zeros(len(weight), np.float32)))


def pop_sequential(tensors: StateDict, name: str) -> list[Dense]:
    """Removes and returns the linear layers of a `Sequential` that alternates with activations."""
    pattern = re.compile(rf"{re.escape(name)}\.(\d{{1,4}})\.weight")
    indices = sorted(int(match[1]) for key in tensors if (match := pattern.fullmatch(key)))
    layers = [pop_dense(tensors, f"{name}.{index}") for index in indices]
    if indices != list(range(0, 2 * len(indices), 2)):
        raise InputError(
            f"unsupported architecture: {name!r} has linear layers at indices {indices}, so it "
            "does not alternate them with activations; export it to ONNX"
        )
    return layers


def pop_network(tensors: StateDict, name: str, activation: str) -> Network:
    """Removes and returns a `Sequential` that is a whole network."""
    if not (layers := pop_sequential(tensors, name)):
        raise InputError(f"unsupported architecture: there is no Sequential {name!r}")
    return Network.from_layers(layers, activation)


def check_all_used(tensors: StateDict, ignored: re.Pattern[str] | None = None) -> None:
    """Raises an `InputError` if a tensor remains that could affect the policy's actions."""
    if names := [name for name in tensors if not (ignored and ignored.match(name))]:
        raise InputError(
            f"unsupported architecture: the tensors {format_items(names, 3)} belong to no MLP "
            "policy; wrap the network with Policy.from_function"
        )
