"""Writes the files of Torch, Stable-Baselines3 and ONNX without those libraries' writers."""

import base64
import io
import itertools
import json
import pickle
import struct
import zipfile

import numpy as np


class Raw(bytes):
    """Pickle opcodes, which `encode` copies."""


def encode_global(module, name):
    return Raw(f"c{module}\n{name}\n".encode())


def encode_call(module, name, *arguments):
    return Raw(encode_global(module, name) + encode(arguments) + pickle.REDUCE)


def encode_object(module, name, **attributes):
    prefix = encode_global(module, name) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return Raw(prefix + encode(attributes) + pickle.BUILD)


def encode(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(encode, value)) + pickle.TUPLE
    if isinstance(value, dict):
        return pickle.MARK + b"".join(map(encode, itertools.chain(*value.items()))) + pickle.DICT
    return pickle.dumps(value, 3)[2:-1]


def dump(value):
    return b"\x80\x02" + encode(value) + pickle.STOP


def encode_tensor(key, shape, strides, offset=0):
    reference = ("storage", encode_global("torch", "FloatStorage"), key, "cpu", 0)
    storage = Raw(encode(reference) + pickle.BINPERSID)
    hooks = encode_call("collections", "OrderedDict")
    arguments = storage, offset, shape, strides, False, hooks
    return encode_call("torch._utils", "_rebuild_tensor_v2", *arguments)


def make_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_torch_file(*state_dicts, is_legacy=False):
    """Stores each tensor in Fortran order at an offset, so that both must be read correctly."""
    storages, roots = {}, []
    for state_dict in state_dicts:
        tensors = {}
        for name, array in state_dict.items():
            key, array = str(len(storages)), np.asfortranarray(array, np.float32)
            storages[key] = bytes(4) + array.tobytes("F")
            strides = tuple(stride // 4 for stride in array.strides)
            tensors[name] = encode_tensor(key, array.shape, strides, offset=1)
        items = encode(tensors)[:-1] + pickle.SETITEMS
        metadata = encode({"_metadata": {}}) + pickle.BUILD
        roots.append(Raw(encode_call("collections", "OrderedDict") + items + metadata))
    root = dump(roots[0] if len(roots) == 1 else tuple(roots))
    if not is_legacy:
        members = {f"archive/data/{key}": content for key, content in storages.items()}
        return make_zip({"archive/data.pkl": root, **members})
    header = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {})]
    contents = [struct.pack("<Q", len(content) // 4) + content for content in storages.values()]
    return b"".join([*header, root, pickle.dumps(list(storages), 2), *contents])


def make_linear_layers(names, widths, seed=0):
    """Returns the state dict of random `nn.Linear` layers."""
    generator, tensors = np.random.default_rng(seed), {}
    for name, (inputs, outputs) in zip(names, itertools.pairwise(widths), strict=True):
        tensors[f"{name}.weight"] = np.float32(generator.normal(size=(outputs, inputs)))
        tensors[f"{name}.bias"] = np.float32(generator.normal(size=outputs))
    return tensors


def apply_linear_layers(tensors, names, activation, inputs):
    for index, name in enumerate(names):
        inputs = activation(inputs) if index else inputs
        inputs = inputs @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]
    return inputs


def describe_box(low, high):
    bounds = {"low": str(np.float32(low)), "high": str(np.float32(high))}
    return {":type:": "<class 'gymnasium.spaces.box.Box'>", "_shape": [len(low)], **bounds}


def describe_array(values, dtype=np.float32):
    content = base64.b64encode(pickle.dumps(np.array([values], dtype), 5)).decode()
    return {":type:": "<class 'numpy.ndarray'>", ":serialized:": content}


def make_sb3_file(package, tensors, **data):
    """Returns the zip of an agent for CartPole, unless `data` has other spaces."""
    defaults = {
        "policy_class": {"__module__": f"stable_baselines3.{package}.policies"},
        "policy_kwargs": {},
        "observation_space": describe_box(
            [-4.8, -np.inf, -0.42, -np.inf], [4.8, np.inf, 0.42, np.inf]
        ),
        "action_space": {":type:": "<class 'gymnasium.spaces.discrete.Discrete'>", "n": "2"},
    }
    return make_zip({"data": json.dumps(defaults | data), "policy.pth": make_torch_file(tensors)})


def make_vec_normalize_file(mean, var, **settings):
    moments = {"mean": np.array(mean, float), "var": np.array(var, float)}
    attributes = {
        "obs_rms": encode_object("stable_baselines3.common", "RunningMeanStd", **moments),
        "clip_obs": 10.0,
        "epsilon": np.float64(1e-8),
        "norm_obs": True,
    }
    return dump(encode_object("stable_baselines3.common", "VecNormalize", **attributes | settings))


def make_onnx_model(nodes, constants, outputs=("y",), opset=17):
    """Builds a model with the input x. A node is `(operator, inputs, output, attributes)`."""
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [
            helper.make_node(kind, inputs.split(), [output], **dict(*attributes))
            for kind, inputs, output, *attributes in nodes
        ],
        "policy",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "features"])],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
