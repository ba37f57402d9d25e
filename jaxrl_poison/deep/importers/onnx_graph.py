"""Extracts from an ONNX graph the chain of operations between its input and one output."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_poison.deep.importers.agent import Dense
from jaxrl_poison.deep.importers.files import check_size
from jaxrl_poison.errors import InputError

if TYPE_CHECKING:
    import onnx

# These keep the order of one observation's values. Any that changes their number fails a later
# check of the layers' widths.
_RESHAPES = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Expand")
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Sqrt": np.sqrt,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
}
_ACTIVATIONS = {
    "Relu": "relu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Elu": "elu",
    "LeakyRelu": "leaky_relu",
    "Gelu": "gelu",
}
_DEFAULT_ALPHAS = {"Elu": 1.0, "LeakyRelu": 0.01}
_FLOAT_TYPES = (1, 11)  # TensorProto.FLOAT and DOUBLE.


class Scale(NamedTuple):
    """The elementwise operation `x * factor + offset`."""

    factor: np.ndarray
    offset: np.ndarray


class Clip(NamedTuple):
    """The elementwise operation `clip(x, low, high)`."""

    low: np.ndarray
    high: np.ndarray


type Operation = Dense | Scale | Clip | str
"""A string is the name of an activation, "softmax" or "argmax"."""


class OnnxGraph:
    """An ONNX model with one input.

    Args:
        content: The model's file.
        directory: The directory of any external weights.

    Attributes:
        output_names: The graph's outputs, in order.
    """

    def __init__(self, content: bytes, directory: Path) -> None:
        graph = _load_model(content, directory).graph
        self.output_names = [output.name for output in graph.output]
        self._initialisers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._constants: dict[str, np.ndarray] = {}
        inputs = [value for value in graph.input if value.name not in self._initialisers]
        if not inputs or not self.output_names:
            raise ValueError("the graph is empty")
        if len(inputs) > 1:
            raise InputError(
                f"unsupported architecture: the graph has {len(inputs)} inputs; export a policy "
                "whose only input is the observation"
            )
        self._input_name = inputs[0].name
        self._is_batched = len(inputs[0].type.tensor_type.shape.dim) != 1
        # Nodes are in topological order. These values depend on more than the input's shape.
        self._variables = {self._input_name}
        for node in graph.node:
            if node.op_type != "Shape" and self._variables.intersection(node.input):
                self._variables.update(node.output)

    def extract_operations(self, name: str) -> list[Operation]:
        """Returns the operations from the input to the value `name`, in order."""
        operations: list[Operation] = []
        visited_names = set()
        has_integer_cast = False
        while name != self._input_name:
            if name in visited_names:
                raise ValueError("the graph has a cycle")
            visited_names.add(name)
            node = self._producers[name]
            if node.op_type == "Cast" and _get_attribute(node, "to") not in _FLOAT_TYPES:
                has_integer_cast = True
            name, operation = self._convert_node(node)
            if operation is not None:
                if has_integer_cast and operation != "argmax":
                    break
                has_integer_cast = False
                operations.append(operation)
        if has_integer_cast:
            raise InputError("unsupported architecture: a Cast rounds values; export in float32")
        return operations[::-1]

    def _convert_node(self, node: onnx.NodeProto) -> tuple[str, Operation | None]:
        """Returns the node's variable input, and what it does to that."""
        kind, variables = node.op_type, [name for name in node.input if name in self._variables]
        if node.domain not in ("", "ai.onnx") or not variables:
            raise _make_unsupported_error(node)
        if len(variables) == 2:
            return self._convert_branch(node)
        (source,) = variables
        is_first = source == node.input[0]
        if kind in ("Add", "Sub", "Mul") or (kind == "Div" and is_first):
            return source, _convert_arithmetic(kind, self._evaluate(node.input[is_first]), is_first)
        if not is_first:
            raise _make_unsupported_error(node)
        if kind in (*_RESHAPES, "Cast"):
            return source, None
        if kind in ("Gemm", "MatMul") and not _get_attribute(node, "transA"):
            return source, self._convert_product(node)
        if kind == "Clip":
            # Before opset 11 the bounds are attributes.
            defaults = _get_attribute(node, "min", -np.inf), _get_attribute(node, "max", np.inf)
            low, high = (self._evaluate_input(node, 1 + index, defaults[index]) for index in (0, 1))
            return source, Clip(low.ravel(), high.ravel())
        if kind in ("Softmax", "LogSoftmax", "ArgMax"):
            if _get_attribute(node, "axis", 0 if kind == "ArgMax" else -1) or not self._is_batched:
                return source, "argmax" if kind == "ArgMax" else "softmax"
        elif kind in _ACTIVATIONS and _has_default_attributes(node):
            return source, _ACTIVATIONS[kind]
        raise _make_unsupported_error(node)

    def _convert_branch(self, node: onnx.NodeProto) -> tuple[str, Operation]:
        """Recognises x - logsumexp(x) and x * sigmoid(x), which Torch writes as two nodes."""
        source, branch = node.input[0], self._producers.get(node.input[1])
        patterns = {("Sub", "ReduceLogSumExp"): "softmax", ("Mul", "Sigmoid"): "silu"}
        if branch and branch.input[0] == source and (node.op_type, branch.op_type) in patterns:
            return source, patterns[node.op_type, branch.op_type]
        raise InputError(
            f"unsupported architecture: a {node.op_type!r:.40} node joins two branches, which no "
            "MLP has; export with deterministic=True, and GELU with opset_version=20"
        )

    def _convert_product(self, node: onnx.NodeProto) -> Dense:
        kernel = self._evaluate(node.input[1]) * _get_attribute(node, "alpha", 1.0)
        kernel = kernel.T if _get_attribute(node, "transB") else kernel
        _, width = kernel.shape
        bias = self._evaluate_input(node, 2, 0.0) * _get_attribute(node, "beta", 1.0)
        return Dense(kernel, np.broadcast_to(bias.ravel(), width))

    def _evaluate_input(self, node: onnx.NodeProto, index: int, default: float) -> np.ndarray:
        is_present = index < len(node.input) and node.input[index]
        return self._evaluate(node.input[index]) if is_present else np.asarray(default, float)

    def _evaluate(self, name: str) -> np.ndarray:
        """Returns a constant, as float64."""
        if name not in self._constants:
            with np.errstate(all="ignore"):
                self._constants[name] = np.asarray(self._compute_constant(name), float)
            check_size("the weights", sum(4 * value.size for value in self._constants.values()))
        return self._constants[name]

    def _compute_constant(self, name: str) -> object:
        from onnx import TensorProto, helper, numpy_helper

        if name in self._initialisers:
            return numpy_helper.to_array(self._initialisers[name])
        node = self._producers[name]
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, TensorProto) and value.data_location != TensorProto.DEFAULT:
                raise _make_unsupported_error(node)
            return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        is_float_cast = node.op_type == "Cast" and _get_attribute(node, "to") in _FLOAT_TYPES
        if is_float_cast or node.op_type in ("Identity", "Squeeze", "Unsqueeze"):
            return self._evaluate(node.input[0])
        if node.op_type == "Transpose":
            return self._evaluate(node.input[0]).transpose(_get_attribute(node, "perm"))
        if node.op_type not in _ARITHMETIC:
            raise _make_unsupported_error(node)
        operands = [self._evaluate(name) for name in node.input[:2]]
        check_size("a constant", 8 * math.prod(np.broadcast_shapes(*map(np.shape, operands))))
        return _ARITHMETIC[node.op_type](*operands)


def _load_model(content: bytes, directory: Path) -> onnx.ModelProto:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise InputError(
            "ONNX files require onnx; in the project's directory, run: pip install '.[onnx]'"
        ) from None
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ValueError("invalid protocol buffer") from error
    # Torch's newer exporter stores the weights in a second file. onnx confines it to `directory`.
    byte_count = 0
    for tensor in filter(onnx.external_data_helper.uses_external_data, model.graph.initializer):
        source = onnx.external_data_helper.ExternalDataInfo(tensor)
        try:
            byte_count += source.length or (directory / source.location).stat().st_size
            check_size("the external data", abs(byte_count))
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        except onnx.checker.ValidationError, FileNotFoundError:
            raise InputError(
                f"cannot read the weights from {source.location!r:.80}; copy that file into the "
                "model's directory, as a regular file"
            ) from None
        tensor.data_location = onnx.TensorProto.DEFAULT
    return model


def _get_attribute(node: onnx.NodeProto, name: str, default: object = None) -> Any:
    from onnx import helper

    values = (helper.get_attribute_value(item) for item in node.attribute if item.name == name)
    return next(values, default)


def _has_default_attributes(node: onnx.NodeProto) -> bool:
    alpha = _DEFAULT_ALPHAS.get(node.op_type, 0.0)
    return (
        math.isclose(_get_attribute(node, "alpha", alpha), alpha, rel_tol=1e-6)
        and _get_attribute(node, "approximate", b"none") == b"none"
    )


def _convert_arithmetic(kind: str, constant: np.ndarray, is_variable_first: bool) -> Scale:
    constant, zero, one = constant.ravel(), np.zeros(1), np.ones(1)
    if kind == "Add":
        return Scale(one, constant)
    if kind == "Sub":
        return Scale(one, -constant) if is_variable_first else Scale(-one, constant)
    with np.errstate(divide="ignore"):
        return Scale(constant if kind == "Mul" else 1 / constant, zero)


def _make_unsupported_error(node: onnx.NodeProto) -> InputError:
    return InputError(
        f"unsupported architecture: the graph has a {node.op_type!r:.40} node that is not part of "
        "a deterministic MLP; export one, or wrap the network with Policy.from_function"
    )
