"""Reads an ONNX policy: optional input scaling, an MLP, and the usual ways to form an action."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxrl_poison.deep.importers.agent import Dense, ImportedAgent, Network
from jaxrl_poison.deep.importers.files import reject_corrupt_data
from jaxrl_poison.deep.importers.normalisation import Normalisation
from jaxrl_poison.deep.importers.onnx_graph import Clip, OnnxGraph, Operation, Scale
from jaxrl_poison.errors import InputError

_VALUE_OUTPUT = re.compile(r"v|(state_)?values?|critic.*", re.IGNORECASE)


def read_onnx_agent(content: bytes, directory: Path, is_continuous: bool) -> ImportedAgent:
    """Reads the policy of a graph's first output, and a state value from another if there is one.

    Args:
        content: The model's file.
        directory: The directory of any external weights.
        is_continuous: Whether a plain linear output is an action, or else scores of actions.

    Raises:
        InputError: If the file is corrupt, or the policy is not an MLP.
    """
    with reject_corrupt_data("an ONNX model"), np.errstate(all="ignore"):
        graph = OnnxGraph(content, directory)
        names = sorted(graph.output_names, key=lambda name: bool(_VALUE_OUTPUT.fullmatch(name)))
        normalisation, actor, output_operations = _split_chain(graph.extract_operations(names[0]))
        agent = ImportedAgent(actor, "gaussian", normalisation=normalisation)
        for name in reversed(names[1:]):
            with suppress(InputError):  # The output is something else, such as a log-probability.
                critic_normalisation, critic, rest = _split_chain(graph.extract_operations(name))
                is_value = not rest and critic.layers[-1].bias.size == 1
                if is_value and _is_equal(normalisation, critic_normalisation):
                    agent = agent._replace(critics=(critic,))
        return _add_head(agent, output_operations, is_continuous)


def _is_equal(left: Normalisation | None, right: Normalisation | None) -> bool:
    if left is None or right is None:
        return left is right
    return np.array_equal(np.r_[left], np.r_[right])


def _split_chain(
    operations: list[Operation],
) -> tuple[Normalisation | None, Network, list[Operation]]:
    """Returns the input's normalisation, the layers, and the operations after the last layer."""
    indices = [index for index, item in enumerate(operations) if isinstance(item, Dense)]
    if not indices:
        raise InputError("unsupported architecture: the graph has no Gemm or MatMul node")
    end = indices[-1] + 1
    while end < len(operations) and isinstance(operations[end], Scale):
        end += 1
    first_layer = operations[indices[0]]
    assert isinstance(first_layer, Dense)
    normalisation, rest = _convert_input(operations[: indices[0]], len(first_layer.kernel))
    return normalisation, _fold_layers([*rest, *operations[indices[0] : end]]), operations[end:]


def _convert_input(
    operations: list[Operation], width: int
) -> tuple[Normalisation | None, list[Operation]]:
    """Converts scaling and one clip to a `Normalisation`, and returns the operations left over."""
    scale, rest = _compose_scales(operations)
    if not operations:
        return None, []
    limit = np.inf
    if rest and isinstance(clip := rest[0], Clip):
        # The interval is mapped to [-1, 1], and back in the first layer.
        centre, radius = (clip.high + clip.low) / 2, (clip.high - clip.low) / 2
        scale = Scale(scale.factor / radius, (scale.offset - centre) / radius)
        limit, rest = 1.0, [Scale(radius, centre), *rest[1:]]
    _check_width(scale, width)
    mean, factor = (
        np.broadcast_to(value, width) for value in (-scale.offset / scale.factor, scale.factor)
    )
    if not np.isfinite(mean).all():
        raise _make_order_error("scaling by 0, or a one-sided Clip, of the input")
    return Normalisation(mean, factor, limit), rest


def _compose_scales(operations: list[Operation]) -> tuple[Scale, list[Operation]]:
    """Returns the composition of the leading `Scale` operations, and the other operations."""
    total = Scale(np.ones(1), np.zeros(1))
    while operations and isinstance(scale := operations[0], Scale):
        total = Scale(total.factor * scale.factor, total.offset * scale.factor + scale.offset)
        operations = operations[1:]
    return total, operations


def _check_width(scale: Scale, width: int) -> None:
    if {scale.factor.size, scale.offset.size} - {1, width}:
        raise _make_order_error(f"a constant that is neither a scalar nor of width {width}")


def _fold_layers(operations: list[Operation]) -> Network:
    """Merges the affine operations between two activations into one layer."""
    layers: list[Dense] = []
    activations: list[str] = []
    while True:
        scale, operations = _compose_scales(operations)
        if not isinstance(layer := operations[0], Dense):
            raise _make_order_error(f"{_describe(layer)} where a linear layer is expected")
        _check_width(scale, len(layer.kernel))
        offset = np.broadcast_to(scale.offset, len(layer.kernel))
        layer = Dense(scale.factor[:, None] * layer.kernel, offset @ layer.kernel + layer.bias)
        if len(layers) > len(activations):
            previous = layers.pop()
            layer = Dense(previous.kernel @ layer.kernel, previous.bias @ layer.kernel + layer.bias)
        scale, operations = _compose_scales(operations[1:])
        _check_width(scale, layer.bias.size)
        layers.append(Dense(layer.kernel * scale.factor, layer.bias * scale.factor + scale.offset))
        if not operations:
            return Network(layers, tuple(activations))
        if isinstance(name := operations[0], str) and name not in ("softmax", "argmax"):
            activations.append(name)
            operations = operations[1:]


def _add_head(
    agent: ImportedAgent, operations: list[Operation], is_continuous: bool
) -> ImportedAgent:
    names = [_describe(operation) for operation in operations]
    if set(names) <= {"softmax", "argmax"} and "argmax" not in names[:-1]:
        if is_continuous and not names:
            return agent
        is_categorical = "softmax" in names or bool(agent.critics)
        return agent._replace(head="categorical" if is_categorical else "q")
    match operations:
        case [Clip(low, high)]:
            return agent._replace(action_bounds=(low, high))
        case [Clip(low, high), "tanh", *_] if np.all(high == high[0]) and np.all(low == -high):
            agent, operations = agent._replace(mean_limit=float(high[0])), operations[1:]
    match operations:
        case ["tanh"]:  # SB3 leaves the rescaling to the caller.
            return agent._replace(squash=True)
        case ["tanh", *rest]:
            scale, rest = _compose_scales(rest)
            low, high = scale.offset - scale.factor, scale.offset + scale.factor
            if all(_contains_interval(operation, low, high) for operation in rest):
                return agent._replace(squash=True, action_bounds=(low, high))
    raise _make_order_error(f"{', '.join(names[:6])} after the last linear layer")


def _contains_interval(operation: Operation, low: np.ndarray, high: np.ndarray) -> bool:
    """Returns whether the operation is a clip that leaves the interval unchanged."""
    return isinstance(operation, Clip) and all(
        np.allclose(bound.clip(*operation), bound) for bound in (low, high)
    )


def _describe(operation: Operation) -> str:
    return operation if isinstance(operation, str) else type(operation).__name__


def _make_order_error(description: str) -> InputError:
    return InputError(
        f"unsupported architecture: the graph has {description}; export a plain MLP, or wrap the "
        "network with Policy.from_function"
    )
